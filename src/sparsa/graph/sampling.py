"""Pieces of a graph around some of its nodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.arguments import as_integers
from sparsa.entries import wrap
from sparsa.graph.adjacency import as_graph, as_nodes, compressed_rows
from sparsa.kernels.memory import packed
from sparsa.kernels.randomness import draw_seed
from sparsa.kernels.sampling import ALL, CLOSED, Draw, Found, Hops, Sampler
from sparsa.ops.operands import may_need_gradient
from sparsa.ops.operation import prepared
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import index_map
from sparsa.primitives.sampling import as_weights, sampler
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import structural, untraced


class Sample(NamedTuple):
    """A piece of a graph `A`. Its nodes and entries come hop by hop, and its entries row by row.

    Attributes:
        nodes: Distinct nodes of `A`, the seeds first.
        adjacency: A square matrix numbered as `nodes`, with `A`'s values. Gradients flow back to them.
        entries: The position of each of its entries in `A.values`; for blocks, in `A.values.flatten(0, 2)`.
        num_sampled_nodes: The number of seeds, and then of the nodes that each hop added.
        num_sampled_edges: The number of entries in the rows of the seeds, and then in those of each hop's nodes.

    Examples:
        >>> sparsa.graph.subgraph(sparsa.eye(5), [4, 2]).entries
        tensor([4, 2])
    """

    nodes: Tensor
    adjacency: SparseTensor
    entries: Tensor
    num_sampled_nodes: list[int]
    num_sampled_edges: list[int]


def as_fanouts(fanouts: Sequence[int], name: str) -> tuple[int, ...]:
    """A checked number of neighbours for each hop."""
    counts = as_integers(fanouts, name)
    if counts and min(counts) < ALL:
        raise ValueError(f"{name} must be counts, or -1 for all neighbours, not {list(counts)}")
    return counts


def _prepare(pattern: Pattern, nodes: Tensor, *rest: Any) -> Sampler:
    *weights, hops, replace, _ = rest  # the last option counts the weights, as a prepared call has a fixed arity
    return sampler(compressed_rows(pattern), len(nodes), hops, Draw(0, replace, *weights))


@structural
def _around(pattern: Pattern, nodes: Tensor | Sequence[int], name: str, hops: Hops, how: Draw) -> tuple[Found, Pattern]:
    nodes = packed(as_nodes(nodes, pattern.grid[0], name).to(pattern.device, torch.int64))
    weights = () if how.weights is None else (as_weights(how.weights, compressed_rows(pattern)),)
    run = prepared(_prepare, (hops, how.replace, len(weights)), pattern, nodes, *weights)
    if not (found := run(nodes, Draw(how.seed, how.replace, *weights))).is_distinct:
        ordered = nodes.sort().values
        repeated = int(ordered[1:][ordered.diff() == 0][0])
        raise ValueError(f"{name} must be distinct, but node {repeated} is repeated: pass {name}.unique()")
    return found, trusted_pattern(found.coords, (found.nodes.shape[0],) * 2, increasing=False)


def _sample(A: SparseTensor, nodes: Tensor | Sequence[int], name: str, hops: Hops, how: Draw) -> Sample:
    found, pattern = _around(A.pattern, nodes, name, hops, how)
    if how.replace and may_need_gradient(A.values):  # torch would add the gradients of repeats in no fixed order
        values = gather(A.values, *structural(index_map)(found.entries.clone(), A.nnz))
    else:
        values = A.values.index_select(0, found.entries)
    return Sample(found.nodes, wrap(pattern, values), found.entries, found.node_counts, found.entry_counts)


@untraced
def sample_neighbors(
    A: SparseTensor,
    seeds: Tensor | Sequence[int],
    fanouts: Sequence[int],
    *,
    replace: bool = False,
    weighted: bool = False,
    generator: torch.Generator | None = None,
) -> Sample:
    """Draw `fanouts[0]` entries from the row of each seed, `fanouts[1]` from the row of each node reached, and so on.

    Each row is drawn from once. Time and memory follow the sample, and with weights the rows that it visits.

    Args:
        A: A square matrix, whose row `i` lists the nodes that `i` gathers from. A repeat is a parallel edge.
        seeds: Distinct nodes, or a mask of them.
        fanouts: How many entries of a row each hop takes, at most. -1 takes all.
        replace: Draw with replacement, so that a row with any entries gives exactly its fanout.
        weighted: Draw in proportion to `A.values`, which must be finite and not negative. Only a fanout of -1 takes an
            entry of weight 0.
        generator: The source of randomness; by default, torch's.

    Examples:
        >>> path = sparsa.from_coo([[0, 1, 2], [1, 2, 3]], shape=(4, 4))
        >>> sample = sparsa.graph.sample_neighbors(path, [1], [5, 5])
        >>> sample.nodes.tolist(), sample.adjacency.indices.tolist(), sample.entries.tolist()
        ([1, 2, 3], [[0, 1], [1, 2]], [1, 2])
    """
    A, fanouts = as_graph(A, "sample_neighbors"), as_fanouts(fanouts, "fanouts")
    how = Draw(draw_seed(generator), bool(replace), A.values if weighted else None)
    return _sample(A, seeds, "seeds", Hops(fanouts), how)


@untraced
def subgraph(A: SparseTensor, nodes: Tensor | Sequence[int], hops: int = 0) -> Sample:
    """All entries among the nodes within `hops` steps of `nodes`. A step goes from `i` to a column of row `i`.

    Args:
        A: A square matrix.
        nodes: Distinct nodes, or a mask of them.
        hops: With 0, the adjacency means `A[nodes][:, nodes]`.

    Examples:
        >>> ring = sparsa.from_coo([[0, 1, 2], [1, 2, 0]])
        >>> piece = sparsa.graph.subgraph(ring, [2], hops=1)
        >>> piece.nodes.tolist(), piece.adjacency.to_dense().tolist()
        ([2, 0], [[0.0, 1.0], [0.0, 0.0]])
    """
    A, (hops,) = as_graph(A, "subgraph"), as_integers([hops], "hops")
    most = max(A.shape[0], 1 << 20)  # the record has counts for each hop
    if not 0 <= hops <= most:
        raise ValueError(f"hops must be from 0 to {most:,}, not {hops}")
    return _sample(A, nodes, "nodes", Hops((ALL,) * hops, CLOSED), Draw(0))

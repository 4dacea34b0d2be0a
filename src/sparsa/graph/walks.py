"""Random walks: uniform, weighted, and node2vec's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsa.arguments import as_count, as_real
from sparsa.graph.adjacency import as_graph, as_nodes, compacted, compressed_rows
from sparsa.kernels.graphs import Bias, Walks
from sparsa.kernels.memory import empty
from sparsa.kernels.randomness import draw_seed
from sparsa.ops.structure import is_modest
from sparsa.pattern import Pattern
from sparsa.primitives.graphs import checked_ids, places_among, sorted_rows, walk
from sparsa.primitives.sampling import as_weights
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import structural

_LEAST_FACTOR = 1e-200  # so that a row whose entries all have it still has some weight


def _bias(p: float, q: float) -> Bias | None:
    for name, value in (("p", p), ("q", q)):
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}")
    least = min(p, 1, q)
    return None if p == q == 1 else Bias(*[max(least / value, _LEAST_FACTOR) for value in (p, 1, q)])


def _walked(pattern: Pattern, walks: Walks) -> Tensor:
    if not pattern.nnz or not len(walks.starts):
        return empty((len(walks.starts), walks.length + 1), walks.starts).copy_(walks.starts[:, None])
    if not is_modest(pattern.grid[0], pattern.nnz):
        compact, (nodes,) = pattern.derive(compacted)
        paths = _walked(compact, walks._replace(starts=places_among(nodes, walks.starts)))
        return nodes[paths.clamp(max=len(nodes) - 1)].where(paths < len(nodes), walks.starts[:, None])
    needs_sorting = walks.bias is not None and not pattern.is_coalesced
    rows = sorted_rows(pattern.plans, pattern.key([0]), pattern.key([1])) if needs_sorting else compressed_rows(pattern)
    return walk(rows, walks if walks.weights is None else walks._replace(weights=as_weights(walks.weights, rows)))


@structural
def random_walk(
    A: SparseTensor,
    starts: Tensor | Sequence[int],
    length: int,
    *,
    p: float = 1,
    q: float = 1,
    weighted: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """A walk from each of `starts`: `(starts, length + 1)` nodes in int64. A step goes from `i` to a column of row `i`.

    After a step from `t`, the chance of an entry is multiplied by `1 / p` if it leads back to `t`, by 1 if it leads to
    a column of row `t`, and by `1 / q` otherwise, as in node2vec. A walk stays at a dead end.

    Args:
        A: A square matrix. A repeat is a parallel edge.
        starts: Nodes, which may repeat, or a mask of them.
        length: The number of steps.
        p: The larger, the less a walk turns back.
        q: The larger, the less it moves away.
        weighted: Step in proportion to `A.values`, which must be finite and not negative in the rows that walks
            leave. A row of zeros is a dead end.
        generator: The source of randomness; by default, torch's.

    Examples:
        >>> path = sparsa.from_coo([[0, 1], [1, 2]], shape=(3, 3))
        >>> sparsa.graph.random_walk(path, [0, 2], 3).tolist()
        [[0, 1, 2, 2], [2, 2, 2, 2]]
    """
    A, length, bias = as_graph(A, "random_walk"), as_count(length, "length"), _bias(as_real(p, "p"), as_real(q, "q"))
    starts = checked_ids(as_nodes(starts, len(A), "starts").to(A.device), len(A), "start", "nodes")
    return _walked(A.pattern, Walks(starts, length, draw_seed(generator), A.values if weighted else None, bias))

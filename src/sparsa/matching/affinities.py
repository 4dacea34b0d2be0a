"""The affinity matrix of two graphs, whose rows and columns are pairs of nodes."""

import math

import torch
from torch import Tensor

from sparsa.arguments import as_shape, broadcast
from sparsa.entries import check_device, check_square, pattern_of, without_values, wrap
from sparsa.kernels.memory import as_dtype
from sparsa.kernels.plans import take
from sparsa.kernels.records import Edges
from sparsa.matching.scores import as_scores
from sparsa.ops.convert.storage import unblocked_pattern
from sparsa.ops.operation import operation
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import IndexMap, arange, index_map, scattered
from sparsa.primitives.matching import pair_edges
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import untraced


def _edge_numbers(graph: Pattern, width: int, which: str) -> Tensor:
    """The place of each entry among those of its item, which must have a score for each."""
    numbers, most = arange(graph.nnz, graph.raw_coords), graph.nnz
    if is_batch := graph.sparse_dim > 2:
        items = graph.plans.groups(graph.key(range(graph.sparse_dim - 2)))
        numbers, most = numbers - take(items.indptr, items.row_of_slot()), items.longest
        if items.order is not None:
            numbers = scattered(numbers, items.order, torch.empty_like(numbers))
    if width < most or (width > most and not is_batch):
        raise ValueError(
            f"edge_scores has {width} {which} for a graph of {most} stored entries: it needs one for each, in stored "
            "order, so two for an edge that is stored in both directions"
        )
    return numbers


def _edges(graph: Pattern, batch: tuple[int, ...], width: int, which: str) -> Edges:
    if graph.grid[:-2] != batch:
        graph = without_values(graph).expand(*batch, *graph.grid[-2:], 0).pattern
    rows = graph.plans.rows(graph.key(range(graph.sparse_dim - 1)), graph.key([graph.sparse_dim - 1]))
    assert rows.cols is not None
    numbers = _edge_numbers(graph, width, which)
    return Edges(
        graph.grid[-1], width, rows.indptr, rows.cols, numbers if rows.order is None else take(numbers, rows.order)
    )


def _pairs(
    first: Pattern, second: Pattern, edge_shape: tuple[int, ...], has_node_scores: bool
) -> tuple[Pattern, IndexMap]:
    batch, (e1, e2), size = edge_shape[:-2], edge_shape[-2:], first.grid[-1] * second.grid[-1]
    shape, items = as_shape((*batch, size, size)), math.prod(batch)
    edges = _edges(first, batch, e1, "rows"), _edges(second, batch, e2, "columns")
    coords, indptr, origins = pair_edges(*edges, batch, has_node_scores)
    pattern = trusted_pattern(
        coords, shape, increasing=first.is_coalesced and second.is_coalesced and not has_node_scores
    )
    pattern.plans.know_row_pointers(pattern.key(range(len(shape) - 1)), indptr)
    return pattern, index_map(origins, items * (has_node_scores * size + e1 * e2), distinct=True)


@operation()
@untraced
def affinity(
    A1: SparseTensor | Pattern, A2: SparseTensor | Pattern, node_scores: Tensor | None, edge_scores: Tensor
) -> SparseTensor:
    """The matrix `K` for which `x @ K @ x` scores an assignment `x`. The pair `(i, a)` is number `i * n2 + a`.

    `K[(i, a), (i, a)] = node_scores[i, a]`, and `K[(i, a), (j, b)] = edge_scores[p, q]` where entry `p` of `A1` is at
    `(i, j)` and entry `q` of `A2` at `(a, b)`. Loops and parallel edges add up. The result is
    `(..., n1 * n2, n1 * n2)`, with gradients for both scores. All batch dimensions broadcast.

    Args:
        A1: `(..., n1, n1)`. It supplies positions only.
        A2: `(..., n2, n2)`.
        node_scores: `(..., n1, n2)`, or `None`.
        edge_scores: `(..., e1, e2)`, for each item's entries in stored order. What lies past an item's own is ignored.

    Examples:
        >>> edge = sparsa.from_coo([[0, 1], [1, 0]])
        >>> K = sparsa.matching.affinity(edge, edge, torch.eye(2), torch.tensor([[2.0, 3], [3, 2]]))
        >>> K.to_dense().long().tolist()
        [[1, 0, 0, 2], [0, 0, 3, 0], [0, 3, 0, 0], [2, 0, 0, 1]]
    """
    first, second = unblocked_pattern(pattern_of(A1)), unblocked_pattern(pattern_of(A2))
    check_square(first, "A1 of affinity")
    check_square(second, "A2 of affinity")
    check_device(first.device, second.device)
    scores = [as_scores(edge_scores, "edge_scores", first.device)]
    if node_scores is not None:
        scores.insert(0, as_scores(node_scores, "node_scores", first.device))
        if scores[0].shape[-2:] != (sizes := (first.grid[-1], second.grid[-1])):
            raise ValueError(
                f"node_scores must end in the graphs' sizes {sizes}, but has shape {tuple(scores[0].shape)}"
            )
    batch = broadcast(first.grid[:-2], second.grid[:-2], *(x.shape[:-2] for x in scores))
    pattern, origins = first.derive(_pairs, (*batch, *scores[-1].shape[-2:]), node_scores is not None, others=[second])
    dtype = torch.promote_types(scores[0].dtype, scores[-1].dtype)
    flat = [as_dtype(x, dtype).expand(*batch, -1, -1).reshape(-1) for x in scores]
    return wrap(pattern, gather(torch.cat(flat) if len(flat) > 1 else flat[0], *origins))

"""Graphs from points: the nearest neighbours, and those within a radius.

A search finds the pattern. The distances are then computed from the points, so they have every derivative.
"""

import math

import torch
from torch import Tensor

from sparsa.arguments import as_count, as_real
from sparsa.entries import wrap
from sparsa.graph.clouds import Ids, Points, as_points, clouds_of
from sparsa.kernels.memory import empty
from sparsa.messages import propagate
from sparsa.ops.operands import may_need_gradient
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives.graphs import nearest, within
from sparsa.primitives.indices import unravel
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import structural, untraced

_SMALL_CAP = 256  # a higher one may be far above what any query finds


@structural
def _searched(points: Points, batch_x: Ids, batch_y: Ids, k: int | None, reach: float) -> Pattern:
    """The `k` nearest within `reach`; or all within it, if `k` is large and those take less room."""
    clouds, shape, pairs = clouds_of(points, batch_x, batch_y), (len(points.y), len(points.x)), None
    if not min(shape):
        pairs = empty((2, 0), clouds.x, torch.int32)
    elif k is None or (k > _SMALL_CAP and reach < math.inf):
        pairs = within(clouds, reach, math.inf if k is None else k * shape[0])
    return trusted_pattern(nearest(clouds, k or 0, reach) if pairs is None else pairs, shape, increasing=False)


def _squared_distance(y: Tensor, x: Tensor) -> Tensor:
    return (y - x).square().sum(-1)


def _distances(pattern: Pattern, points: Points) -> SparseTensor:
    squares = propagate(pattern, _squared_distance, rows=points.y, cols=points.x, reduce=None).values
    if may_need_gradient(squares):  # the root has no derivative at 0; like `torch.norm`, take 0
        is_zero = squares == 0
        return wrap(pattern, squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0).to(points.dtype))
    return wrap(pattern, squares.sqrt_().to(points.dtype))


@structural
def _by_item(pattern: Pattern, batch: tuple[int, ...], shape: tuple[int, int]) -> Pattern:
    rows, cols = pattern.columns()
    coords = torch.cat([unravel(rows, (*batch, shape[0])), cols[None] % max(shape[1], 1)])
    return trusted_pattern(coords, (*batch, *shape))


def _batched(A: SparseTensor, points: Points) -> SparseTensor:
    return wrap(_by_item(A.pattern, points.batch, points.shape), A.values) if points.batch else A


@untraced
def knn(x: Tensor, k: int, y: Tensor | None = None, *, batch_x: Ids = None, batch_y: Ids = None) -> SparseTensor:
    """The distances from each `y[i]` to its `k` nearest `x[j]`: `(*batch, M, N)`, differentiable in the points.

    The entries come row by row, nearest first. The search is exact, and a cloud with too few points gives them all.

    Args:
        x: `(*batch, N, D)` points.
        k: How many neighbours each row holds.
        y: `(*batch, M, D)` queries. By default they are the points, and each leaves itself out.
        batch_x: `(N,)` integers that name each point's cloud, in any order. Neighbours are in the query's own.
        batch_y: `(M,)`, likewise for `y`.

    Examples:
        >>> sparsa.graph.knn(torch.tensor([[0.0], [1], [3]]), 1).to_dense().tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 2.0, 0.0]]
    """
    k, points = as_count(k, "k"), as_points(x, y)
    return _batched(_distances(_searched(points, batch_x, batch_y, k, math.inf), points), points)


@untraced
def radius(
    x: Tensor,
    r: float,
    y: Tensor | None = None,
    *,
    batch_x: Ids = None,
    batch_y: Ids = None,
    max_num_neighbors: int | None = None,
) -> SparseTensor:
    """The distances of at most `r` from each `y[i]` to the `x[j]`: `(*batch, M, N)`, differentiable in the points.

    The entries come row by row.

    Args:
        x: `(*batch, N, D)` points.
        r: The radius, which is compared with the distances in their own dtype.
        y: `(*batch, M, D)` queries. By default they are the points, and each leaves itself out.
        batch_x: `(N,)` integers that name each point's cloud, in any order. Neighbours are in the query's own.
        batch_y: `(M,)`, likewise for `y`.
        max_num_neighbors: Keep only so many of each row, the nearest. By default there is no cap.

    Examples:
        >>> sparsa.graph.radius(torch.tensor([[0.0], [1], [3]]), 2).to_dense().tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 2.0], [0.0, 2.0, 0.0]]
    """
    if not (r := as_real(r, "r")) >= 0:
        raise ValueError(f"r must be at least 0, not {r}")
    cap = None if max_num_neighbors is None else as_count(max_num_neighbors, "max_num_neighbors")
    points = as_points(x, y)
    # Searches round in ways of their own. So they reach a little further, and the distances that are given decide.
    slack = 2 * torch.finfo(points.dtype).eps + (points.x.shape[1] + 4) * torch.finfo(points.x.dtype).eps
    A = _distances(_searched(points, batch_x, batch_y, cap, r * (1 + slack) + 1e-150), points)
    if A.nnz and A.values.detach().max() > r:
        A = A.select_entries(A.values <= r)
    if cap is not None and cap > _SMALL_CAP:
        A = -(-A).keep_largest(cap, 1)
    return _batched(A, points)

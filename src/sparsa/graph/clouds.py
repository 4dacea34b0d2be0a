"""The points of a neighbour search: checked, in a type that holds their squares, and sorted by cloud."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.arguments import as_indices, as_tensor, broadcast
from sparsa.entries import check_dense
from sparsa.kernels.graphs import Clouds
from sparsa.kernels.memory import accumulator, packed
from sparsa.kernels.records import UNSORTED
from sparsa.primitives.graphs import grouped
from sparsa.primitives.indices import known_ordering
from sparsa.torch_internals import structural, unwrapped

Ids = Tensor | Sequence[int] | None

_SINGLE_RANGE = 2.0**-30, 2.0**50  # of the largest coordinate; outside it, float32 squares would vanish or overflow
_LARGEST = 1e150


class Points(NamedTuple):
    """Points `(N, D)` and queries `(M, D)`, with their gradients. A `batch` of equal clouds is laid end to end."""

    x: Tensor
    y: Tensor
    is_self: bool
    batch: tuple[int, ...]
    shape: tuple[int, int]  # the queries and the points in an item of the batch
    dtype: torch.dtype  # of the distances


def _as_points(points: Tensor, name: str, device: torch.device | None = None) -> Tensor:
    check_dense(points := as_tensor(points, name), name, device)
    if points.is_complex():
        raise TypeError(f"{name} must be real: see torch.view_as_real")
    if not points.ndim or (points.ndim > 1 and not points.shape[-1]):
        raise ValueError(f"{name} must be points with a dimension or more, not of shape {tuple(points.shape)}")
    return points if points.ndim > 1 else points[:, None]


@structural
def _largest(points: Tensor, name: str) -> float:
    largest = float(unwrapped(points).abs().max()) if points.numel() else 0.0
    if not largest <= _LARGEST:
        raise ValueError(f"{name} must be finite and at most {_LARGEST} in size, but holds {largest}")
    return largest


def as_points(x: Tensor, y: Tensor | None) -> Points:
    """The checked arguments of a search."""
    given = {"x": (x := _as_points(x, "x"))} | ({} if y is None else {"y": (y := _as_points(y, "y", x.device))})
    queries = x if y is None else y
    if x.shape[-1] != queries.shape[-1]:
        raise ValueError(f"x has {x.shape[-1]} dimensions and y has {queries.shape[-1]}: they must be the same")
    batch, dtype = broadcast(x.shape[:-2], queries.shape[:-2]), torch.promote_types(x.dtype, queries.dtype)
    wide = accumulator(dtype) if dtype.is_floating_point else torch.float64
    given = {name: points.to(wide) for name, points in given.items()}
    largest = max(_largest(points, name) for name, points in given.items())
    wide = wide if _SINGLE_RANGE[0] < largest < _SINGLE_RANGE[1] else torch.float64
    flat = [points.to(wide).expand(*batch, -1, -1).flatten(0, -2) for points in given.values()]
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    return Points(flat[0], flat[-1], y is None, batch, (queries.shape[-2], x.shape[-2]), dtype)


def _as_ids(ids: Ids, name: str, points: Tensor) -> Tensor:
    ids = unwrapped(as_indices(ids, name)).to(points.device, torch.int64)
    if ids.shape != points.shape[:1]:
        raise ValueError(f"{name} must name the cloud of each of {len(points)} points, not be {tuple(ids.shape)}")
    return ids


def _bounds_and_orders(points: Points, batch_x: Ids, batch_y: Ids) -> list[tuple[Tensor, Tensor | None]]:
    """For the points and then any queries: where each cloud starts once they are sorted, and the order that sorts."""
    if batch_x is None and batch_y is None:
        items = torch.arange(math.prod(points.batch) + 1, device=points.x.device)
        return [(items * count, None) for count in reversed(points.shape)]
    if points.batch:
        raise ValueError("batch_x and batch_y are for points of shape (N, D), but these lead with a batch already")
    if batch_x is None or (batch_y is None) != points.is_self:
        raise ValueError("name the clouds with batch_x, and with batch_y too if and only if there is a y")
    ids = [_as_ids(batch_x, "batch_x", points.x)] + ([] if points.is_self else [_as_ids(batch_y, "batch_y", points.y)])
    names = torch.cat([some.unique_consecutive() for some in ids]).unique()
    ranks = [torch.searchsorted(names, some.contiguous()) for some in ids]
    groups = [grouped(some, len(names), known_ordering(some[None]) != UNSORTED) for some in ranks]
    return [(group.indptr.long(), group.order) for group in groups]


def clouds_of(points: Points, batch_x: Ids, batch_y: Ids) -> Clouds:
    """`points` sorted into the clouds that the ids name. Call it from a `structural` function."""
    found = _bounds_and_orders(points, batch_x, batch_y)

    def in_order(some: Tensor, order: Tensor | None) -> Tensor:
        return packed(unwrapped(some)) if order is None else unwrapped(some).index_select(0, order)

    (x_bounds, x_order), (y_bounds, y_order) = found[0], found[-1]
    x = in_order(points.x, x_order)
    y = x if points.is_self else in_order(points.y, y_order)
    return Clouds(x, y, x_bounds, y_bounds, x_order, y_order, points.is_self)

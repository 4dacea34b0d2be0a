"""Neighbour search: a tree for each cloud where one pays, and a single scan for all the others."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sparsa.kernels.cpu.graphs import scan, trees
from sparsa.kernels.graphs import Clouds
from sparsa.kernels.memory import empty, index_dtype

# Costs, in the time that a scan takes for one dimension of one pair.
_PAIR = 3  # a scan's own, for each pair
_BUILD = 20_000  # a tree's, for each point
_QUERY, _GROWTH = 10_000, 1.7  # a query's, which grows by that factor with each dimension
_MOST_DIMS = 64  # past these the growth would overflow, and has long decided


def _suits_scan(clouds: Clouds, passes: int) -> Tensor:
    points, queries = (np.diff(bounds.numpy()).astype(float) for bounds in (clouds.x_bounds, clouds.y_bounds))
    dims = clouds.x.shape[1]
    by_tree = points * _BUILD + queries * _QUERY * _GROWTH ** min(dims, _MOST_DIMS)
    return torch.from_numpy(passes * points * queries * (dims + _PAIR) <= by_tree)


def _others(clouds: Clouds, is_scanned: Tensor) -> Iterator[tuple[slice, slice, tuple[Tensor, Tensor | None]]]:
    """The rows of `x` and of `y` in each cloud that gets a tree, and those points."""
    for cloud in np.flatnonzero(~is_scanned.numpy()):
        x, y = (slice(*bounds[cloud : cloud + 2].tolist()) for bounds in (clouds.x_bounds, clouds.y_bounds))
        yield x, y, (clouds.x[x], None if clouds.is_self else clouds.y[y])


def nearest(clouds: Clouds, k: int, reach: float) -> Tensor:
    """`(len(y), k)` rows of `x` within `reach`, nearest first, and `len(x)` where there are too few."""
    count, is_scanned = len(clouds.x), _suits_scan(clouds, 1)
    out = empty((len(clouds.y), k), clouds.x, index_dtype(count))
    if is_scanned.any():
        scan.nearest(clouds, is_scanned, reach, out)
    for x, y, points in _others(clouds, is_scanned):
        out[y] = trees.nearest(*points, k, reach)
        if x != slice(0, count):
            out[y].add_(x.start).masked_fill_(out[y] == x.stop, count)
    return out


def within(clouds: Clouds, reach: float) -> Tensor:
    """`(2, pairs)` in no order: a query, and a row of `x` within its `reach`."""
    is_scanned, dtype = _suits_scan(clouds, 2), index_dtype(max(len(clouds.x), len(clouds.y)))
    parts = [scan.within(clouds, is_scanned, reach)] if is_scanned.any() else []
    for x, y, points in _others(clouds, is_scanned):
        parts += trees.within(*points, reach, torch.tensor([[y.start], [x.start]], dtype=dtype))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

"""Neighbour search. SciPy's k-d tree sorts each large cloud into compact runs, and one kernel searches all clouds.

The tree's own queries would take one point at a time, and for a radius one thread.
"""

import numpy as np
import torch
from torch import Tensor

from sparsa.kernels.cpu.graphs.boxes import boxes_of
from sparsa.kernels.cpu.graphs.scan import MOST_IN_LEAF, QUERIES, Given, Lists, scan, scratch_vectors
from sparsa.kernels.cpu.moves import fill_ranges
from sparsa.kernels.cpu.runtime import WORKER
from sparsa.kernels.cpu.simd import Tile
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.cpu.tiles import element_of, lanes_of
from sparsa.kernels.graphs import Clouds
from sparsa.kernels.memory import empty, index_dtype, require_room, zeros
from sparsa.kernels.reference.graphs import neighbors as reference

LEAST_POINTS, LEAST_QUERIES = 2048, 512  # in a cloud, for a tree to pay
_EXACT_IDS = 1 << 24  # the numbers of points travel in floating-point lanes, and float32 holds so many
_LONG_LIST = 256  # neighbours; for fewer, the kernel is always the quicker
_PAIR_BYTES = 16  # with its distance
_QUICKLY_COUNTED = 1 << 30  # pairs


def _in_tree_order(points: Tensor, ids: Tensor | None, bounds: Tensor, clouds: np.ndarray) -> tuple[Tensor, Tensor]:
    """The points with those of some `clouds` sorted, and the id of each. One more id, the count, stands for none."""
    order = np.arange(len(points) + 1)
    for cloud in clouds:
        from scipy.spatial import KDTree

        start, stop = bounds[cloud : cloud + 2].tolist()
        tree = KDTree(points[start:stop].numpy(), leafsize=16, balanced_tree=False, compact_nodes=False)
        order[start:stop] = tree.indices + start
    points = torch.from_numpy(points.numpy().take(order[:-1], 0)) if len(clouds) else points
    if ids is not None:
        order[:-1] = ids.numpy()[order[:-1]]
    return points, torch.from_numpy(order)


def _prepared(clouds: Clouds, k: int, reach: float) -> tuple[int, Given]:
    """The number of tasks, and what they search."""
    (x, y, x_bounds, y_bounds, x_ids, y_ids, is_self), dims = clouds, clouds.x.shape[1]
    large = np.flatnonzero((np.diff(x_bounds.numpy()) >= LEAST_POINTS) & (np.diff(y_bounds.numpy()) >= LEAST_QUERIES))
    each = 16 if dims <= 12 else MOST_IN_LEAF  # in many dimensions a box seldom saves its cost
    dtype = x.dtype if len(x) <= _EXACT_IDS else torch.float64
    x, x_ids = _in_tree_order(x.to(dtype), x_ids, x_bounds, large)
    y, y_ids = (x, x_ids) if is_self else _in_tree_order(y.to(dtype), y_ids, y_bounds, large)
    tile = Tile(element_of(dtype), 2 * lanes_of(dtype))  # with four points, eight sums are in flight
    tasks, room = -(-len(y) // QUERIES), tile.lanes * scratch_vectors(dims, k)
    scratch, limit = empty((thread_count(tasks), room), x), max(reach * reach, torch.finfo(dtype).tiny)
    return tasks, Given(
        tile=tile, boxes=boxes_of(x, each), y=y, clouds=len(x_bounds) - 1,
        x_bounds=x_bounds, y_bounds=y_bounds, x_ids=x_ids, y_ids=y_ids, is_self=int(is_self),
        k=k, limit=limit, scratch=scratch, room=room,
    )  # fmt: skip


def nearest(clouds: Clouds, reach: float, out: Tensor) -> None:
    """Fill each query's row of `out` with the points within `reach`, nearest first, and then with `len(x)`."""
    k, idle_lanes = out.shape[1], max(2 * lanes_of(clouds.x.dtype) // len(clouds.y), 1)
    # A query takes the kernel k² / 6 ns, to keep its list sorted, and the reference 8 ns a point and 600 a result.
    if k > _LONG_LIST and k * k * idle_lanes / 6 > 8 * int(clouds.x_bounds.diff().max()) + 600 * k:
        return reference.nearest(clouds, reach, out)
    tasks, given = _prepared(clouds, k, reach)
    return scan(tasks, 0, WORKER, given, out, None)


def within(clouds: Clouds, reach: float, most: float) -> Tensor | None:
    """The pairs within `reach`, or `None` if there are over `most`. One pass counts them, and another lists them."""
    (tasks, given), dtype = _prepared(clouds, 1, reach), index_dtype(max(len(clouds.x), len(clouds.y)))
    offsets, done = zeros((len(clouds.y) + 1,), clouds.x, torch.int64), 0
    while done < tasks:  # in growing parts, so that too many pairs are soon refused
        part = min(max(done, _QUICKLY_COUNTED // (QUERIES * len(clouds.x)), 8), tasks - done)
        scan(part, done, WORKER, given, None, Lists(offsets[1:], 0, empty((0,), offsets, dtype)))
        done, total = done + part, int(offsets.sum())
        if total > most:
            return None
        require_room(f"a list of at least {total:,} pairs", total * _PAIR_BYTES, offsets.device)
    fill_ranges(offsets.cumsum_(0), (pairs := empty((2, total), offsets, dtype))[0])
    scan(tasks, 0, WORKER, given, None, Lists(offsets, 1, pairs[1]))
    return pairs

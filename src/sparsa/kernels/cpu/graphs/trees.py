"""Neighbour search in one large cloud of few dimensions, by SciPy's k-d tree."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.memory import require_room

_PAIR_BYTES = 48  # SciPy's record of a pair, in a list that grows by doubling
_SAMPLE = 64  # queries from which the number of pairs is estimated
_LEAST_SHARE = 2048  # queries that are worth a thread


def _tree(points: np.ndarray) -> Any:
    from scipy.spatial import KDTree

    return KDTree(points, leafsize=16, balanced_tree=False, compact_nodes=False)


def nearest(x: Tensor, y: Tensor | None, k: int, reach: float) -> Tensor:
    """`(len(y), k)` rows of `x`, nearest first, and `len(x)` where there are too few. With no `y`, the other points."""
    tree, wanted = _tree(x.numpy()), k + (y is None)
    # Queries that follow one another in a tree visit the same leaves, which then stay in the cache.
    order = torch.from_numpy((tree if y is None else _tree(y.numpy())).indices)
    queries, workers = (x if y is None else y).index_select(0, order).numpy(), thread_count(len(order) // _LEAST_SHARE)
    found = torch.from_numpy(tree.query(queries, wanted, distance_upper_bound=reach, workers=workers)[1]).view(
        -1, wanted
    )
    if y is None:  # a point comes first among its own neighbours, unless it has a twin
        twins = (found[:, 0] != order).nonzero()[:, 0]
        found[twins] = found[twins].where(found[twins] != order[twins, None], found[twins, :1])
        found = found[:, 1:]
    return torch.empty_like(found, memory_format=torch.contiguous_format).index_copy_(0, order, found)


def _pairs_in_slab(x: np.ndarray, y: np.ndarray | None, reach: float, axis: int, low: float, high: float) -> np.ndarray:
    """The pairs whose query lies in `[low, high)` along `axis`. With no `y`, a pair comes once, from its lower point."""
    place, margin = x[:, axis].astype(float), reach + 4 * np.spacing(np.abs(x[:, axis]).max(), dtype=float)
    near = np.flatnonzero((place >= (low if y is None else low - margin)) & (place <= high + margin))
    tree, queries = _tree(x.take(near, 0)), x if y is None else y
    own = np.flatnonzero((queries[:, axis] >= low) & (queries[:, axis] < high))
    if not (len(own) and len(near)):
        return np.empty((2, 0), np.intp)
    # SciPy would go on until it had filled the memory.
    counts = tree.query_ball_point(queries[own[:: -(-len(own) // _SAMPLE)]], reach, return_length=True)
    estimate = int(counts.mean() * len(queries))
    require_room(f"a list of about {estimate:,} pairs", estimate * _PAIR_BYTES, torch.device("cpu"))
    if y is not None:
        records = _tree(y.take(own, 0)).sparse_distance_matrix(tree, reach, output_type="ndarray")
        return np.stack([own.take(records["i"]), near.take(records["j"])])
    pairs, is_own = tree.query_pairs(reach, output_type="ndarray").T, place[near] < high
    return near.take(pairs if is_own.all() else pairs.compress(is_own.take(pairs[0]) | is_own.take(pairs[1]), 1))


def within(x: Tensor, y: Tensor | None, reach: float, first: Tensor) -> list[Tensor]:
    """Lists `(2, pairs)` of a query and a row of `x` within its `reach`. With no `y`, the queries are the other points.

    Both are numbered from the column `first` on, in its dtype. SciPy finds pairs on one thread, so each thread
    takes a slab of space.
    """
    points, queries = x.numpy(), None if y is None else y.numpy()
    count = len(x if y is None else y)
    sample, threads = (x if y is None else y)[:: count // 1024 + 1].double(), thread_count(count // _LEAST_SHARE)
    axis = int(sample.var(0, correction=0).argmax())
    cuts = np.array([-np.inf, *np.quantile(sample[:, axis].numpy(), np.arange(1, threads) / threads), np.inf])
    with ThreadPoolExecutor(threads) as pool:
        slabs = pool.map(lambda *bounds: _pairs_in_slab(points, queries, reach, axis, *bounds), cuts[:-1], cuts[1:])
        parts = [torch.from_numpy(pairs).to(first.dtype).add_(first) for pairs in slabs]
    return parts if y is not None else parts + [pairs.flip(0) for pairs in parts]

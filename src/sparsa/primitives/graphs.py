"""Walking, drawing from and building graphs, on any device. Nothing here has a derivative."""

import torch
from torch import Tensor

from sparsa.kernels.backends import graph_kernels, index_kernels
from sparsa.kernels.compressed import Rows
from sparsa.kernels.graphs import Clouds, Walks
from sparsa.kernels.memory import empty, index_dtype, packed
from sparsa.kernels.plans import Key, Plans, take
from sparsa.kernels.records import OUTSIDE
from sparsa.primitives.indices import arange, true_positions


def checked_ids(ids: Tensor, count: int, name: str, of: str) -> Tensor:
    """A copy in int64 of a vector of numbers in `range(count)`."""
    out = empty((1, len(ids)), ids, torch.int64)
    if index_kernels(ids).copy_checked(ids[None], [count], out) == OUTSIDE:
        outside = out[(out < 0) | (out >= count)]
        raise IndexError(f"{name} {int(outside[0])} is out of range for {count} {of}")
    return out[0]


def places_among(known: Tensor, wanted: Tensor) -> Tensor:
    """Where each of `wanted` is in the increasing vector `known`, or `len(known)` if it is not there."""
    places = torch.searchsorted(known, wanted)
    return places.masked_fill_(places == torch.searchsorted(known, wanted, right=True), len(known))


def grouped(ids: Tensor, count: int, is_sorted: bool) -> Rows:
    """The positions in `ids`, grouped by id."""
    return index_kernels(ids).group(ids, count, is_sorted)


def _sorted_rows(plans: Plans, row_key: Key, col_key: Key) -> Rows:
    coords = torch.stack([plans.ids(row_key), plans.ids(col_key)])
    order = index_kernels(coords).sort(coords, (row_key[-1], col_key[-1])).order
    rows, cols = coords if order is None else take(coords, order)
    return Rows(grouped(rows, row_key[-1], True).indptr, order, cols.clone(), len(cols), col_key[-1])


def sorted_rows(plans: Plans, row_key: Key, col_key: Key) -> Rows:
    """The entries as compressed rows, each sorted by column. Repeats stay."""
    return plans.kept(_sorted_rows, row_key, col_key)


def walk(rows: Rows, walks: Walks) -> Tensor:
    """The nodes of each walk on a graph that has an entry. Weights are checked as they are read."""
    return graph_kernels(rows.indptr).walk(rows, walks)


def integers(bound: int, count: int, seed: int, like: Tensor) -> Tensor:
    """`count` uniform integers in `range(bound)`, on the device of `like`."""
    graph_kernels(like).integers(bound, seed, out := empty((count,), like, torch.int64))
    return out


def permutation(count: int, seed: int, like: Tensor) -> Tensor:
    """`range(count)` in a random order, on the device of `like`."""
    graph_kernels(like).permutation(seed, out := empty((count,), like, torch.int64))
    return out


def unstored_columns(rows: Rows, given: Tensor, seed: int) -> Tensor:
    """For each of the `given` rows, a uniform column that it does not store, or -1. A row's columns must increase."""
    return graph_kernels(given).unstored_columns(rows, given, seed)


def components(rows: Tensor, cols: Tensor, count: int) -> Tensor:
    """The component of each of `count` nodes, numbered in the order of their lowest nodes."""
    return graph_kernels(rows).components(rows, cols, count)


def loopless(rows: Tensor, cols: Tensor, count: int) -> Tensor:
    """Those of `count` nodes that no entry joins to themselves, in order."""
    return graph_kernels(rows).loopless(rows, cols, count)


def is_among_least(rows: Rows, keys: Tensor, k: int) -> Tensor:
    """Whether each entry's integer key is among the `k` least of its row. The first wins a tie."""
    if not (k and rows.nnz):
        return torch.zeros_like(keys, dtype=torch.bool)
    return graph_kernels(keys).is_among_least(rows, packed(keys), k)


def nearest(clouds: Clouds, k: int, reach: float) -> Tensor:
    """`(2, pairs)`, query by query: it, and one of its `k` nearest points within `reach`. The nearest comes first."""
    x, count, k = clouds.x, len(clouds.y), min(k, int(clouds.x_bounds.diff().max()) - clouds.is_self)
    pairs = empty((2, count, k), x, index_dtype(max(len(x), count)))
    if not k:
        return pairs.flatten(1)
    pairs[0] = arange(count, x)[:, None]
    graph_kernels(x).nearest(clouds, reach, pairs[1])
    pairs, is_full = pairs.flatten(1), pairs[1, :, -1].max() < len(x)
    return pairs if is_full else take(pairs, true_positions(pairs[1] < len(x)))


def within(clouds: Clouds, reach: float, most: float) -> Tensor | None:
    """`(2, pairs)`, query by query: it, and a point within its `reach`. `None` if there are over `most`."""
    return graph_kernels(clouds.x).within(clouds, reach, most)

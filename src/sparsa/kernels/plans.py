"""What is derived from a set of coordinates, built on first need and kept.

Kernels address entries by *keys*. A key is `(*strides, count)`: it gives entry `e` the id `strides · coords[:, e]`,
which is less than `count`. Batches, transposes and broadcasting are all choices of strides.
"""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.backends import index_kernels
from sparsa.kernels.compressed import Matrix, Rows
from sparsa.kernels.keeping import Keeper
from sparsa.kernels.memory import empty, index_dtype, packed
from sparsa.kernels.records import INCREASING, OUTSIDE, SORTED, UNSORTED
from sparsa.kernels.streams import StreamOrder

Key = tuple[int, ...]


class Plans(Keeper):
    """The plans of one contiguous tensor of coordinates, which must never change.

    Attributes:
        order: How the coordinates are ordered, or `None` if that is not known.
        distinct: Whether they are known to hold no column twice.
        calls: The prepared calls that read them.
        streams: What orders their use, on a device that has streams.
    """

    def __init__(self, coords: Tensor, order: int | None = None, distinct: bool = False, trusted: bool = True) -> None:
        self._kept, self.calls = {}, dict[Any, Any]()
        self.coords = coords.detach()  # an alias, as `coords` refers to this object
        self.order, self.distinct, self.trusted = order, distinct or order == INCREASING, trusted
        self.streams = StreamOrder(coords.device, [self.coords, self._kept]) if coords.is_cuda else None

    def __reduce__(self) -> Any:
        return type(None), ()  # plans are never pickled or copied

    def ids(self, key: Key) -> Tensor:
        """The id of each entry."""
        return self.kept(_ids, key)

    def ordering(self, key: Key) -> int:
        """How the ids are known to be ordered. A device that would have to be waited for says `UNSORTED`."""
        return self.kept(_ordering, key)

    def is_injective(self, key: Key) -> bool:
        """Whether the ids are known to be distinct."""
        return (self.distinct and all(key[:-1])) or self.ordering(key) == INCREASING

    def groups(self, key: Key) -> Rows:
        """The entries grouped by id. Each slot reads the row with its entry's number."""
        return self.kept(_groups, key)

    def counts(self, key: Key) -> Tensor:
        """The number of entries with each id."""
        return self.kept(_counts, key)

    def rows(self, row_key: Key, col_key: Key) -> Rows:
        """The entries as compressed rows."""
        return self.kept(_rows, row_key, col_key)

    def matrix(self, row_key: Key, col_key: Key) -> Matrix:
        """The entries as compressed rows and columns."""
        return Matrix(lambda: self.rows(row_key, col_key), lambda: self.rows(col_key, row_key))

    def know_row_pointers(self, key: Key, indptr: Tensor) -> None:
        """Keep the row pointers of entries that are sorted by `key`."""
        rows = Rows(indptr, None, None, self.coords.shape[1], self.coords.shape[1])
        rows.owners = self.ids(key)
        self.know(rows, _groups, key)


def _ids(plans: Plans, key: Key) -> Tensor:
    coords, kernels = plans.coords, index_kernels(plans.coords)
    strides = [stride if stride < key[-1] else 0 for stride in key[:-1]]  # only a dimension of size 1 has so long a one
    ids = coords[strides.index(1)] if sum(strides) == 1 else kernels.linear(coords, strides, index_dtype(key[-1]))
    if not plans.trusted and kernels.copy_checked(ids[None], key[-1:], empty((1, len(ids)), ids)) == OUTSIDE:
        raise IndexError(f"a coordinate is outside its dimension of size {key[-1]}")
    return ids


def _ordering(plans: Plans, key: Key) -> int:
    strides, order = key[:-1], plans.order
    if key[-1] == 1 < plans.coords.shape[1]:
        return SORTED
    used = len(strides) - strides.count(0)
    # Sorted coordinates stay sorted under a key that reads their first rows, most significant first.
    follows_rows = 0 not in strides[:used] and sorted(set(strides[:used]), reverse=True) == list(strides[:used])
    if order is not None and follows_rows and used == len(strides):
        return order
    if order and follows_rows and key[-1] < plans.coords.shape[1]:
        return SORTED
    found = index_kernels(plans.coords).known_ordering(plans.ids(key).unsqueeze(0))
    return max(found, SORTED) if order and follows_rows else found


def _groups(plans: Plans, key: Key) -> Rows:
    if key[-1] == 1:  # one group holds every entry, whatever its coordinates
        nnz = plans.coords.shape[1]
        return Rows(torch.arange(2, dtype=index_dtype(nnz), device=plans.coords.device) * nnz, None, None, nnz, nnz)
    ids, is_sorted = plans.ids(key), plans.ordering(key) != UNSORTED
    rows = index_kernels(ids).group(ids, key[-1], is_sorted)
    rows.cols, rows.owners = rows.order, ids if is_sorted else None
    return rows


def _counts(plans: Plans, key: Key) -> Tensor:
    if plans.ordering(key) != UNSORTED:  # then grouping moves nothing
        return plans.groups(key).lengths
    return index_kernels(plans.coords).count_by_id(plans.ids(key), key[-1])


def _rows(plans: Plans, row_key: Key, col_key: Key) -> Rows:
    groups, cols = plans.groups(row_key), plans.ids(col_key)
    return groups.with_cols(cols if groups.order is None else take(cols, groups.order), col_key[-1])


def take(source: Tensor, positions: Tensor) -> Tensor:
    """`source[..., positions]` for a vector or matrix of indices."""
    out = empty((*source.shape[:-1], positions.shape[0]), source)
    if out.numel():
        move = index_kernels(source).move(positions, None, 1, source.dtype)
        for line, target in zip(source, out) if source.ndim == 2 else ((source, out),):
            move(packed(line), target)
    return out


def attach(coords: Tensor, order: int | None = None, distinct: bool = False) -> Tensor:
    """Make `coords` keep its plans. Only for a tensor that sparsa made: a compiler writes to its own buffers again."""
    coords.sparsa_plans = Plans(coords, order, distinct)  # type: ignore[attr-defined]
    return coords


def plans_of(coords: Tensor) -> Plans:
    """The kept plans of `coords`. Those from elsewhere, such as an exported program, are checked and planned anew."""
    plans = getattr(coords, "sparsa_plans", None) or Plans(packed(coords), trusted=False)
    if plans.streams is not None:
        plans.streams.build()
    return plans

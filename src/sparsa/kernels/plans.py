"""What is derived from a set of coordinates, built on first need and kept.

Kernels address entries by *keys*. A key is `(*strides, count)`: it gives entry `e` the id `strides · coords[:, e]`,
which is less than `count`. Batches, transposes and broadcasting are all choices of strides.
"""

from typing import Any

from torch import Tensor

from sparsa.kernels.backends import backend
from sparsa.kernels.compressed import Matrix, Rows
from sparsa.kernels.keeping import Keeper
from sparsa.kernels.memory import empty, index_dtype, packed
from sparsa.kernels.records import INCREASING, UNSORTED

Key = tuple[int, ...]


class Plans(Keeper):
    """The plans of one tensor of coordinates, which must never change."""

    def __init__(self, coords: Tensor, distinct: bool = False, trusted: bool = True) -> None:
        super().__init__()
        self.coords = packed(coords.detach())  # an alias, as `coords` refers to this object
        self.distinct = distinct  # known to hold no column twice
        self.trusted = trusted

    def __reduce__(self) -> Any:
        return type(None), ()  # plans are never pickled or copied

    def ids(self, key: Key) -> Tensor:
        """The id of each entry."""
        return self.kept(_ids, key)

    def ordering(self, key: Key) -> int:
        """How the ids are ordered."""
        return self.kept(_ordering, key)

    def is_injective(self, key: Key) -> bool:
        """Whether the ids are known to be distinct."""
        return (self.distinct and all(key[:-1])) or self.ordering(key) == INCREASING

    def groups(self, key: Key) -> Rows:
        """The entries grouped by id. Each slot reads the row with its entry's number."""
        return self.kept(_groups, key)

    def rows(self, row_key: Key, col_key: Key) -> Rows:
        """The entries as compressed rows."""
        return self._kept.get((_rows, row_key, col_key)) or self.kept(_rows, row_key, col_key)

    def matrix(self, row_key: Key, col_key: Key) -> Matrix:
        """The entries as compressed rows and columns."""
        return Matrix(lambda: self.rows(row_key, col_key), lambda: self.rows(col_key, row_key))

    def know_ids(self, key: Key, ids: Tensor, ordering: int | None) -> None:
        """Keep the ids of `key`, and their ordering if it is known."""
        self._kept[_ids, key] = ids
        if ordering is not None:
            self._kept[_ordering, key] = ordering

    def know_row_pointers(self, key: Key, indptr: Tensor) -> None:
        """Keep the row pointers of entries that are sorted by `key`."""
        self._kept[_groups, key] = rows = Rows(indptr, None, None, self.coords.shape[1], self.coords.shape[1])
        rows.owners = self.ids(key)


def _ids(plans: Plans, key: Key) -> Tensor:
    coords, dtype = plans.coords, index_dtype(key[-1])
    strides = [stride if stride < key[-1] else 0 for stride in key[:-1]]  # only a dimension of size 1 has so long a one
    ids = coords[strides.index(1)] if sum(strides) == 1 else backend(coords).linear(coords, strides, dtype)
    if not plans.trusted and not backend(ids).copy_checked(ids[None], key[-1:], empty((1, len(ids)), ids)):
        raise IndexError(f"a coordinate is outside its dimension of size {key[-1]}")
    return ids


def _ordering(plans: Plans, key: Key) -> int:
    return backend(plans.coords).ordering(plans.ids(key).unsqueeze(0))


def _groups(plans: Plans, key: Key) -> Rows:
    ids, is_sorted = plans.ids(key), plans.ordering(key) != UNSORTED
    rows = backend(ids).group(ids, key[-1], is_sorted)
    rows.cols, rows.owners = rows.order, ids if is_sorted else None
    return rows


def _rows(plans: Plans, row_key: Key, col_key: Key) -> Rows:
    groups, cols = plans.groups(row_key), plans.ids(col_key)
    return groups.with_cols(cols if groups.order is None else take(cols, groups.order), col_key[-1])


def take(source: Tensor, positions: Tensor) -> Tensor:
    """`source[..., positions]` for a vector or matrix of indices."""
    out = empty((*source.shape[:-1], len(positions)), source)
    if out.numel():
        for line, target in zip(source, out) if source.ndim == 2 else ((source, out),):
            backend(source).move(packed(line), positions, target, None, 1)
    return out


def attach(coords: Tensor, distinct: bool = False) -> Tensor:
    """Make `coords` keep its plans. Only for a tensor that sparsa owns: a compiler reuses its buffers."""
    coords.sparsa_plans = Plans(coords, distinct)  # type: ignore[attr-defined]
    return coords


def plans_of(coords: Tensor) -> Plans:
    """The kept plans of `coords`. Those from elsewhere, such as an exported program, are checked and planned anew."""
    return getattr(coords, "sparsa_plans", None) or Plans(coords, trusted=False)

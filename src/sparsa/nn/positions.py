"""Coordinates packed into few bits, in their own order: an Elias-Fano code. `docs/files.md` gives the layout.

An entry's coordinates, side by side in binary, make one number. Its leading bits never decrease from entry to entry
in a sorted pattern, so their steps are written in unary, at about two bits an entry. The other bits are written as
they are. A less orderly pattern just has fewer leading bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_PREFIX = 2  # bytes: `is_transposed` and `leading`


class _Layout(NamedTuple):
    grid: Sequence[int]
    nnz: int
    is_transposed: bool  # the last two dimensions trade places, for a pattern that is sorted by columns
    leading: int

    def fields(self) -> list[tuple[int, int, int]]:
        """Each dimension, the most significant first, with its numbers of leading bits and of other bits."""
        dims, left, fields = list(range(len(self.grid))), self.leading, []
        for dim in dims[:-2] + dims[-2:][::-1] if self.is_transposed else dims:
            width = _width(self.grid[dim])
            fields.append((dim, high := min(left, width), width - high))
            left -= high
        return fields

    @property
    def unary_bits(self) -> int:
        return self.nnz + (1 << self.leading) - 1

    @property
    def size(self) -> int:
        return _PREFIX + _bytes(self.unary_bits) + sum(low for _, _, low in self.fields()) * _bytes(self.nnz)


def _width(size: int) -> int:
    return max(size - 1, 0).bit_length()


def _bytes(bits: int) -> int:
    return (bits + 7) // 8


def _most_leading(grid: Sequence[int], nnz: int) -> int:
    """One more would double the unary part's zeros, which then cost more than the bit saves."""
    return min(sum(map(_width, grid)), max(nnz.bit_length() - 1, 0))


def _sorted_part(coords: np.ndarray, grid: Sequence[int], is_transposed: bool) -> tuple[_Layout, np.ndarray]:
    """As many leading bits as never decrease, and their value in each entry."""
    nnz = coords.shape[1]
    layout, heads = _Layout(grid, nnz, is_transposed, _most_leading(grid, nnz)), np.zeros(nnz, np.int64)
    for dim, high, low in layout.fields():
        heads = heads << high | coords[dim] >> low
    unsorted = int((heads[1:] ^ heads[:-1]).max(initial=0, where=heads[1:] < heads[:-1])).bit_length()
    return layout._replace(leading=layout.leading - unsorted), heads >> unsorted


def pack(coords: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    """The bytes for `coords (len(grid), nnz)`. For sorted entries, their number depends only on `grid` and `nnz`."""
    choices = (_sorted_part(coords, grid, is_transposed) for is_transposed in (False, True))
    layout, heads = max(choices, key=lambda choice: choice[0].leading)
    unary = np.zeros(layout.unary_bits, bool)
    unary[heads + np.arange(layout.nnz)] = True
    planes = [np.packbits((coords[dim] & 1 << bit) != 0) for dim, _, low in layout.fields() for bit in range(low)]
    return np.concatenate([np.array([layout.is_transposed, layout.leading], np.uint8), np.packbits(unary), *planes])


def unpack(data: np.ndarray, grid: Sequence[int], nnz: int) -> tuple[np.ndarray, bool]:
    """The coordinates in int64, not yet checked against `grid`, and whether they were packed by columns."""
    damaged = ValueError(f"the saved 'positions' are damaged, or do not belong to these {nnz} values")
    if data.ndim != 1 or len(data) < _PREFIX or data[1] > _most_leading(grid, nnz):
        raise damaged
    layout = _Layout(grid, nnz, bool(data[0]), int(data[1]))
    unary, planes = np.split(data[_PREFIX:], [_bytes(layout.unary_bits)])
    ones = np.flatnonzero(np.unpackbits(unary))
    if len(data) != layout.size or len(ones) != nnz:
        raise damaged
    heads, coords, left = ones - np.arange(nnz), np.empty((len(grid), nnz), np.int64), layout.leading
    for dim, high, low in layout.fields():
        left -= high
        coords[dim] = (heads >> left & (1 << high) - 1) << low
        for bit in range(low):
            plane, planes = np.split(planes, [_bytes(nnz)])
            coords[dim] |= np.unpackbits(plane, count=nnz).astype(np.int64) << bit
    return coords, layout.is_transposed and len(grid) > 1

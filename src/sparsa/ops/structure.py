"""Index work that many operations share. It yields patterns and index maps; values follow through the primitives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.backends import backend
from sparsa.kernels.memory import as_dtype, empty, index_dtype, packed
from sparsa.kernels.plans import Key, attach, plans_of, take
from sparsa.pattern import Pattern, key_of, trusted_pattern


class IndexMap(NamedTuple):
    """A row of some array for each entry, as `gather` and `segment_sum` take it."""

    coords: Tensor
    key: Key


def index_map(ids: Tensor, count: int, distinct: bool = False, ordering: int | None = None) -> IndexMap:
    """The map that sends entry `e` to row `ids[e]` of `count`. `ordering` is that of the ids, if it is known."""
    ids = as_dtype(ids, index_dtype(count)).contiguous()
    coords = attach(ids.unsqueeze(0), distinct)
    plans_of(coords).know_ids((1, count), ids, ordering)
    return IndexMap(coords, (1, count))


def arange(count: int, like: Tensor) -> Tensor:
    """`0, 1, ...` as indices beside `like`."""
    return torch.arange(count, dtype=index_dtype(count), device=like.device)


def is_modest(count: int, nnz: int) -> bool:
    """Whether an array of `count` is small enough to keep memory following `nnz`."""
    return count <= 4 * nnz + 4096


def linear_ids(columns: Tensor, sizes: Sequence[int]) -> Tensor:
    """The row-major position of each column in a grid of `sizes`, which must hold fewer than 2**63."""
    *strides, count = key_of(range(len(sizes)), sizes, range(len(sizes)))
    return backend(columns).linear(columns.contiguous(), strides, index_dtype(count))


def unravel(ids: Tensor, sizes: Sequence[int], out: Tensor | None = None) -> Tensor:
    """The inverse of `linear_ids`."""
    out = empty((len(sizes), ids.shape[0]), ids, index_dtype(max(sizes, default=0))) if out is None else out
    if out.numel():
        backend(ids).unravel(ids.contiguous(), sizes, out)
    return out


def ranked(columns: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The distinct columns in order, and the place of each column among them."""
    distinct, order, ranks = backend(columns).sort(columns.contiguous(), sizes)
    ranks = arange(columns.shape[1], columns) if ranks is None else ranks
    if order is not None:
        backend(ranks).move(ranks, None, ranks := torch.empty_like(ranks), order, 1)
    return distinct, ranks


def numbered(parts: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
    """`ranked` for several sets of columns together."""
    distinct, ranks = ranked(torch.cat(list(parts), 1), sizes)
    return distinct, list(ranks.split([part.shape[1] for part in parts]))


def _occupied(pattern: Pattern, dims: tuple[int, ...]) -> tuple[Pattern, IndexMap]:
    grid = [pattern.grid[dim] for dim in dims]
    distinct, ranks = ranked(pattern.columns(dims), grid)
    return trusted_pattern(distinct, grid, increasing=True), index_map(ranks, distinct.shape[1])


def occupied(pattern: Pattern, dims: Sequence[int]) -> tuple[Pattern, IndexMap]:
    """The positions in `dims` that hold an entry, and the one that each entry is at."""
    return pattern.derive(_occupied, tuple(dims))


def by_position(pattern: Pattern, dims: Sequence[int]) -> IndexMap:
    """Each entry's row-major position in `dims`."""
    return IndexMap(pattern.raw_coords, pattern.key(dims))


def groups(pattern: Pattern, dims: Sequence[int]) -> IndexMap:
    """Some numbering of the entries by their coordinates in `dims`, with no more numbers than `nnz` can bear."""
    if is_modest(math.prod([pattern.grid[dim] for dim in dims]), pattern.nnz):
        return by_position(pattern, dims)
    return occupied(pattern, dims)[1]


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each of some ranges starts when they are laid end to end, and where the last ends."""
    offsets = lengths.new_zeros(len(lengths) + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, out=offsets[1:])
    return offsets


def expand_ranges(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For each member of each range: the number of its range, and the member."""
    return backend(starts).expand_ranges(starts.contiguous(), offsets_of(lengths))


def true_positions(mask: Tensor) -> Tensor:
    """Where a vector of bools is true."""
    return backend(mask).nonzero(packed(mask), mask.shape, 1, 1)[0] if mask.numel() else arange(0, mask)


def selected(pattern: Pattern, positions: Tensor, distinct: bool = True) -> tuple[Pattern, IndexMap]:
    """The pattern of the entries at `positions`, and the map that fetches their values."""
    coords = take(pattern.columns(), positions)
    return trusted_pattern(coords, pattern.grid, pattern.block), index_map(positions, pattern.nnz, distinct)

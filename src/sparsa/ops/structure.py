"""Index work that many operations share. It yields patterns and index maps; values follow through the primitives."""

from collections.abc import Sequence

from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.plans import plans_of, take
from sparsa.kernels.records import INCREASING
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives.indices import IndexMap, index_map, ranked


def is_modest(count: int, nnz: int) -> bool:
    """Whether an array of `count` is small enough to keep memory following `nnz`."""
    return count <= 4 * nnz + 4096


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


def selected(pattern: Pattern, positions: Tensor, in_order: bool = True) -> tuple[Pattern, IndexMap]:
    """The pattern of the entries at `positions`, which increase if `in_order`, and the map to their values."""
    coords, is_sorted = take(pattern.columns(), positions), in_order and pattern.is_coalesced
    chosen = trusted_pattern(coords, pattern.grid, pattern.block, is_sorted or None)
    return chosen, index_map(positions, pattern.nnz, INCREASING if in_order else None)


def lines(pattern: Pattern, dim: int) -> Rows:
    """The entries grouped by their line along `dim`. Where most lines are empty, those are left out."""
    others = [other for other in range(pattern.sparse_dim) if other != dim]
    ids = by_position(pattern, others)
    coords, key = ids if is_modest(ids.key[-1], pattern.nnz) else occupied(pattern, others)[1]
    return plans_of(coords).groups(key)

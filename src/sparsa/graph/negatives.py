"""Negative samples: positions that a matrix does not store.

Both kinds draw a rank among the free positions and look it up, so a nearly full matrix costs no more than an empty one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.arguments import as_count, as_indices
from sparsa.entries import pattern_of
from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import require_room
from sparsa.kernels.plans import Plans, take
from sparsa.kernels.randomness import draw_seed
from sparsa.kernels.records import INCREASING
from sparsa.ops.convert.storage import unblocked_pattern
from sparsa.ops.structure import is_modest
from sparsa.pattern import Pattern
from sparsa.primitives.graphs import checked_ids, grouped, integers, permutation, places_among, unstored_columns
from sparsa.primitives.indices import linear_ids, ranked, rows_of, sorted_columns, true_positions, unravel
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import require_data, structural, unwrapped

_BYTES_EACH = 48  # at the peak, for each position asked for


def _stored(plans: Plans, axes: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    """The stored positions, sorted and distinct."""
    if plans.order == INCREASING and axes == (0, 1):
        return plans.coords
    return sorted_columns(rows_of(plans.coords, axes), shape).coords


def _free_before(plans: Plans, axes: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    """How many free positions come before each stored one, in row-major order."""
    positions = linear_ids(_stored(plans, axes, shape), shape)
    return positions - torch.arange(len(positions), device=positions.device)


class _ByRow(NamedTuple):
    """The stored positions by row. If few rows have any, only the `occupied` are held, and then one empty row."""

    rows: Rows
    occupied: Tensor | None

    def places(self, rows: Tensor) -> Tensor:
        return rows if self.occupied is None else places_among(self.occupied, rows)


def _by_row(plans: Plans, axes: tuple[int, ...], shape: tuple[int, ...]) -> _ByRow:
    (rows, cols), count, occupied = _stored(plans, axes, shape), shape[0], None
    if not is_modest(count, len(rows)):
        distinct, rows = ranked(rows[None], shape[:1])
        count, occupied = distinct.shape[1] + 1, distinct[0].long()
    return _ByRow(grouped(rows, count, True).with_cols(cols, shape[1]), occupied)


def _seeds(generator: torch.Generator | None) -> Iterator[int]:
    while True:
        yield draw_seed(generator)


def _distinct(draw: Callable[[int], Tensor], sizes: Sequence[int], count: int) -> Tensor:
    """At least `count` distinct columns, sorted, of those that `draw(n)` gives. They must be under half of all."""
    found, total = draw(0), math.prod(sizes)
    while (missing := count - found.shape[1]) > 0:
        expected = -total * math.log1p(-missing / (total - found.shape[1]))
        found = sorted_columns(torch.cat([found, draw(int(expected + 3 * expected**0.5))], 1), sizes).coords
    return found


def _by_rank(pattern: Pattern, count: int, seeds: Iterator[int]) -> Tensor:
    """At least `count` free positions, of a matrix that has fewer than 2**63 in all."""
    like, free_before = pattern.raw_coords, pattern.plans.kept(_free_before, pattern.axes, pattern.grid)
    if count > (free := math.prod(pattern.grid) - len(free_before)):
        raise ValueError(f"cannot draw {count:,} distinct negatives: only {free:,} positions are not stored")
    require_room(f"a list of {count:,} positions", count * _BYTES_EACH, like.device)
    if 3 * count > free:
        ranks = torch.arange(free, device=like.device)
    else:
        ranks = _distinct(lambda n: integers(free, n, next(seeds), like)[None], [free], count)[0]
    return unravel(torch.searchsorted(free_before, ranks, right=True).add_(ranks), pattern.grid)


def _by_thinning(pattern: Pattern, count: int, seeds: Iterator[int]) -> Tensor:
    """The same for a larger one: a row is kept in proportion to its free columns, and then gets one of them."""
    (height, width), like = pattern.grid, pattern.raw_coords
    require_room(f"a list of {count:,} positions", count * _BYTES_EACH, like.device)
    by_row = pattern.plans.kept(_by_row, pattern.axes, pattern.grid)

    def draw(n: int) -> Tensor:
        rows = integers(height, n, next(seeds), like)
        lengths = by_row.rows.lengths[by_row.places(rows)]
        rows = take(rows, true_positions(integers(width, n, next(seeds), like) >= lengths))
        return torch.stack([rows, unstored_columns(by_row.rows, by_row.places(rows), next(seeds))])

    return _distinct(draw, pattern.grid, count)


def _positions(pattern: Pattern, count: int, seeds: Iterator[int]) -> Tensor:
    found = (_by_rank if math.prod(pattern.grid) < 2**63 else _by_thinning)(pattern, count, seeds)
    return take(found, permutation(found.shape[1], next(seeds), found)[:count]).long()


def _columns(pattern: Pattern, rows: Tensor, seed: int) -> Tensor:
    given = checked_ids(rows.flatten(), pattern.grid[0], "row", "rows")
    by_row = pattern.plans.kept(_by_row, pattern.axes, pattern.grid)
    cols = unstored_columns(by_row.rows, by_row.places(given), seed)
    if len(cols) and cols.min() < 0:
        raise ValueError(f"row {int(given[cols < 0][0])} has no negative: it stores all {pattern.grid[1]} columns")
    return cols.view(rows.shape)


@structural
def negative_samples(
    A: SparseTensor | Pattern,
    count: int | None = None,
    *,
    rows: Tensor | Sequence[int] | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Positions that `A` does not store, the diagonal included, each as likely as any other. They come as int64.

    Args:
        A: The positions of one matrix, of any shape. A stored zero is stored.
        count: Gives `(2, count)` distinct rows and columns, in random order. It is refused if there are too few.
        rows: Instead of `count`: gives a column for each of these, in their shape. The draws are independent.
        generator: The source of randomness; by default, torch's.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1, 0], [1, 1]]))
        >>> sparsa.graph.negative_samples(A, 1).tolist(), sparsa.graph.negative_samples(A, rows=[0, 0]).tolist()
        ([[0], [1]], [1, 1])
    """
    pattern = unblocked_pattern(pattern_of(A))
    if pattern.sparse_dim != 2:
        raise ValueError(
            f"negative_samples needs one matrix, not the sparse shape {pattern.grid}: "
            "for a batch, A.flatten(0, 1) lays the rows of its items end to end"
        )
    if (count is None) == (rows is None):
        raise TypeError("negative_samples takes either a count or rows=, and not both")
    require_data(pattern.raw_coords)
    if rows is None:
        return _positions(pattern, as_count(count, "count"), _seeds(generator))
    return _columns(pattern, unwrapped(as_indices(rows, "rows")).to(pattern.device), draw_seed(generator))

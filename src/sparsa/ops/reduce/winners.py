"""Which element of each group is the first that is greatest, or least, an unstored zero included."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.kernels.plans import plans_of, take
from sparsa.ops.operands import check_ordered
from sparsa.ops.reduce.groups import Groups, Reducer
from sparsa.primitives import bound, spmm_extreme
from sparsa.primitives.indices import IndexMap, expand_ranges, true_positions
from sparsa.torch_internals import require_data, structural

_CHUNK = 1024


@structural
def _places(places: IndexMap) -> Tensor:
    require_data(places.coords)
    if places.key[-1] >= 2**63:
        raise ValueError("a position among 2**63 elements or more does not fit int64: reduce over one dimension")
    return plans_of(places.coords).ids(places.key)


@structural
def _first_gaps(ids: IndexMap, places: Tensor) -> Tensor:
    """The first place in each group that holds no entry; its size, if all do."""
    rows = plans_of(ids.coords).groups(ids.key)
    starts, gaps = rows.indptr[:-1], places.new_zeros(rows.count, dtype=torch.int64)

    def place_of(slots: Tensor) -> Tensor:
        return take(places, slots if rows.order is None else take(rows.order, slots))

    # Most groups have a gap at once. In the others, the entries before it are those whose place is their rank.
    begun = true_positions((place_of(starts.clamp(max=rows.nnz - 1)) == 0) & (rows.lengths > 0))
    if len(begun):
        starts = take(starts, begun)
        owners, slots = expand_ranges(starts, take(rows.lengths, begun))
        gaps.index_add_(0, take(begun, owners), (place_of(slots) == slots - take(starts, owners)).long())
    return gaps


def _first_best(values: Tensor, is_max: bool) -> Tensor:
    """`values.argmax(0, keepdim=True)`, or `argmin`. Torch's `amax` is far quicker, so it picks a chunk first."""
    values = values.to(torch.uint8) if values.dtype == torch.bool else values
    best, first = (torch.amax, torch.argmax) if is_max else (torch.amin, torch.argmin)
    whole = len(values) // _CHUNK * _CHUNK
    if whole < 4 * _CHUNK:
        return first(values, 0, True)
    start = _CHUNK * first(best(values[:whole].unflatten(0, (-1, _CHUNK)), 1))
    steps = torch.arange(_CHUNK, device=values.device)
    finalists = torch.cat([start + steps, whole + steps[: len(values) - whole]])
    return finalists.index_select(0, first(values.index_select(0, finalists), 0, True))


def _finding(ids: IndexMap, is_max: bool) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """From single numbers: the best of each group and the first entry that holds it, or 0 and -1."""
    coords, key = ids
    if key[-1] == 1:
        return lambda values: (values.index_select(0, entry := _first_best(values, is_max)), entry)
    find = bound(spmm_extreme, coords, key, (*[0] * (len(key) - 1), 1), (key[-1], 1), is_max, True)

    def run(values: Tensor) -> tuple[Tensor, Tensor]:
        best, entries = find(values, torch.ones(1, 1, dtype=values.dtype, device=values.device))
        return best.view(-1), entries.view(-1)

    return run


def _contest(groups: Groups, places: IndexMap, is_max: bool) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
    """From single numbers, for each group: its best entry, whether that loses, and the place of the winner.

    The entries of a group must come in the order of their `places`, with no repeats.
    """
    groups.require_elements()
    find, size, place_of = _finding(groups.ids, is_max), groups.size, _places(places)
    gaps = None if size is None else _first_gaps(groups.ids, place_of)
    has_gap = None if gaps is None else gaps < size  # type: ignore[operator]

    def run(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        check_ordered(values.dtype)
        best, found = find(values.detach())
        entries, loses = found.clamp(min=0), found < 0
        place = place_of.index_select(0, entries)
        if gaps is None or has_gap is None:
            return entries, loses, place.long().masked_fill(loses, -1)
        is_worse = best < 0 if is_max else best > 0
        loses = loses | (has_gap & is_worse) | ((best == 0) & (gaps < place))
        return entries, loses, torch.where(loses, gaps, place)

    return run


def placing(groups: Groups, places: IndexMap, is_max: bool) -> Reducer:
    """The place of the winner of each group. If only stored elements count, an empty group gives -1."""
    if not places.coords.shape[1]:
        groups.require_elements()
        count, place = groups.ids.key[-1], -1 if groups.size is None else 0
        return lambda values: torch.full((count,), place, device=values.device)
    contest = _contest(groups, places, is_max)
    return lambda values: contest(values)[2]


def taking(groups: Groups, places: IndexMap, is_max: bool) -> Reducer:
    """The winner of each group, which alone takes the gradient."""
    if not places.coords.shape[1]:
        return groups.total
    contest = _contest(groups, places, is_max)

    def winner(values: Tensor) -> Tensor:
        entries, loses, _ = contest(values)
        return values.index_select(0, entries).masked_fill(loses, 0)

    return winner

"""Work on indices, in plain torch. A function that must learn something from the device reads it all at once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows, Union
from sparsa.kernels.keeping import cache
from sparsa.kernels.memory import index_dtype, packed
from sparsa.kernels.records import INCREASING, OUTSIDE, SORTED, UNSORTED, Launch, Pick, Sorted

CHUNK_ELEMENTS = 1 << 22  # the size of temporaries that would otherwise grow with the work
_MOST_CHUNKS = 4096  # their bounds are read before their number is known

contiguous = packed


def _least_step(coords: Tensor) -> Tensor:
    """The sign of the least step from one column to the next, in lexicographic order."""
    steps = coords.new_zeros(coords.shape[1] - 1)
    for row in coords:
        steps = torch.where(steps != 0, steps, row.diff())
    return steps.min().sign()


def _checked_ordering(indices: Tensor, shape: Sequence[int], coords: Tensor) -> int:
    if not indices.numel():
        return ordering(coords)
    step = _least_step(coords) if coords.shape[1] > 1 else coords.new_ones(())
    step, *bounds = torch.cat([step[None].long(), *torch.aminmax(indices.long(), dim=1)]).tolist()
    is_inside = min(bounds) >= 0 and all(high < size for high, size in zip(bounds[len(shape) :], shape))
    return SORTED + step if is_inside else OUTSIDE


def copy_checked(indices: Tensor, shape: Sequence[int], out: Tensor) -> int:
    """Copy `indices` to `out`. Gives their `ordering`, or `OUTSIDE` unless all are inside `shape`."""
    return _checked_ordering(indices, shape, out.copy_(indices))


def append_checked(indices: Tensor, size: int, coords: Tensor) -> int:
    """Copy a row of `indices` to the last row of `coords`. Gives the `ordering` of `coords`, or `OUTSIDE`."""
    coords[-1:] = indices
    return _checked_ordering(indices, [size], coords)


def copy_pointers(indptr: Tensor, count: int, out: Tensor) -> bool:
    """Copy rows of pointers to `out`, and say whether each runs from 0 to `count` and never decreases."""
    out.copy_(wide := indptr.long())
    return not ((wide[:, 0] != 0) | (wide[:, -1] != count) | (wide[:, 1:] < wide[:, :-1]).any(1)).any()


def ordering(coords: Tensor) -> int:
    """Whether the columns of `coords` are `UNSORTED`, `SORTED` or `INCREASING`."""
    return INCREASING if coords.shape[1] < 2 else SORTED + int(_least_step(coords))


def known_ordering(coords: Tensor) -> int:
    """`ordering`, or `UNSORTED` if finding out would mean waiting for a device."""
    return ordering(coords) if coords.is_cpu or coords.shape[1] < 2 else UNSORTED


def linear(coords: Tensor, strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`strides · coords[:, e]` for each entry."""
    total = coords.new_zeros(coords.shape[1], dtype=dtype)
    for row, stride in zip(coords, strides):
        if stride:
            total.add_(row.to(dtype), alpha=stride)
    return total


def unravel(ids: Tensor, sizes: Sequence[int], out: Tensor) -> None:
    """The coordinates in a grid of `sizes` of the row-major positions `ids`."""
    for dim in range(len(sizes) - 1, 0, -1):
        out[dim], ids = ids % sizes[dim], ids // sizes[dim]
    out[0] = ids


def group(ids: Tensor, count: int, is_sorted: bool) -> Rows:
    """Group entries by `ids`, keeping their order within a group."""
    nnz, order = len(ids), None
    if not is_sorted:
        ids, order = ids.sort(stable=True)
        order = order.to(index_dtype(nnz))
    indptr = torch.searchsorted(ids, torch.arange(count + 1, device=ids.device, dtype=ids.dtype))
    return Rows(indptr.to(index_dtype(nnz)), order, None, nnz, nnz)


def count_by_id(ids: Tensor, count: int) -> Tensor:
    """How often each of `count` ids occurs. `bincount` would wait for the device."""
    counts = ids.new_zeros(count, dtype=index_dtype(len(ids)))
    return counts.index_add_(0, ids, counts.new_ones(()).expand(len(ids)))


def _sort_keys(coords: Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
    """Runs of dimensions that fit one integer, least significant first."""
    strides, span = [0] * len(shape), 1
    for dim in reversed(range(len(shape))):
        if span * shape[dim] >= 2**63:
            yield linear(coords, strides, torch.int64)
            strides, span = [0] * len(shape), 1
        strides[dim], span = span, span * shape[dim]
    yield linear(coords, strides, index_dtype(span))


def _run_numbers(is_new: Tensor) -> Tensor:
    """The run that each item is in, given which of those after the first start one."""
    return torch.nn.functional.pad(is_new.cumsum(0, dtype=index_dtype(len(is_new))), (1, 0))


def _run_starts(runs: Tensor, count: int) -> Tensor:
    return torch.searchsorted(runs, torch.arange(count, dtype=runs.dtype, device=runs.device))


def sort(coords: Tensor, shape: Sequence[int]) -> Sorted:
    """Sort the columns of `coords` stably and merge repeats."""
    if (nnz := coords.shape[1]) < 2:
        return Sorted(coords.clone(), None, None)
    first, *others = _sort_keys(coords, shape)
    order = first.argsort(stable=True)
    for key in others:
        order = order[key[order].argsort(stable=True)]
    coords = coords[:, order]
    ranks = _run_numbers((coords[:, 1:] != coords[:, :-1]).any(0))
    last, least_step = torch.stack([ranks[-1], order.diff().min()]).tolist()
    has_repeats = last + 1 < nnz
    distinct = coords[:, _run_starts(ranks, last + 1)] if has_repeats else coords
    return Sorted(
        distinct.contiguous(), order.to(ranks.dtype) if least_step < 0 else None, ranks if has_repeats else None
    )


class _Slots(Union):
    def __init__(self, a_slots: Tensor, b_slots: Tensor) -> None:
        super().__init__()
        self._slots = a_slots, b_slots

    def slots(self) -> tuple[Tensor, Tensor]:
        return self._slots

    def add(self, a: Tensor, b: Tensor, sign: int, out: Tensor) -> None:
        out.zero_()[self._slots[0]] = a
        out[self._slots[1]] = out[self._slots[1]].add_(b, alpha=sign)


def merge(a: Tensor, b: Tensor, shape: Sequence[int]) -> tuple[Tensor, Union]:
    """The union of two sets of increasing coordinates, neither of them empty, and how they lie in it."""
    coords, order, ranks = sort(torch.cat([a, b], 1), shape)
    count = a.shape[1] + b.shape[1]
    ranks = torch.arange(count, dtype=index_dtype(count), device=a.device) if ranks is None else ranks
    slots = ranks if order is None else torch.empty_like(ranks).index_put_((order,), ranks)
    return coords, _Slots(*slots.split([a.shape[1], b.shape[1]]))


def narrow(
    coords: Tensor, entries: slice | Tensor, tests: dict[int, range], kept: dict[int, range]
) -> tuple[Tensor, slice | Tensor]:
    """Those of `entries` that lie in the ranges `tests`: their ranks in the ranges `kept`, and which they are."""
    columns = coords[:, entries]
    if tests:
        fits = columns.new_ones(columns.shape[1], dtype=torch.bool)
        for axis, steps in tests.items():
            offsets = columns[axis].long() - steps.start
            fits &= (offsets % steps.step == 0) & (offsets // steps.step >= 0) & (offsets // steps.step < len(steps))
        found = fits.nonzero().flatten()
        columns, entries = columns[:, found], found + entries.start if isinstance(entries, slice) else entries[found]
    ranks = [(columns[axis] - steps.start) // steps.step for axis, steps in kept.items()]
    return torch.stack(ranks) if ranks else columns[:0], entries


def pick(rows: Rows, others: Tensor, wanted: Tensor, dtype: torch.dtype | None) -> Pick:
    """From rows like `wanted`, and single values of `dtype` if there is one: their entries, or `None` if out of range.

    Gives each entry's place in `wanted` above its coordinates `others`, which are in slot order; and its value, or
    else which entry it is. Negative rows count from the end.
    """
    return partial(_pick, rows, others)


def _pick(rows: Rows, others: Tensor, wanted: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
    if len(wanted) and not rows.count:
        return None
    wanted = wanted.long()
    inside = wanted.clamp(-rows.count, rows.count - 1)
    offsets = torch.nn.functional.pad(rows.lengths[inside].cumsum(0), (1, 0))
    total, outside = torch.stack([offsets[-1], (inside != wanted).sum()]).tolist()
    if outside:
        return None
    owners, slots = _expanded(rows.indptr[:-1][inside], offsets, total)
    entries = slots if rows.order is None else rows.order[slots]
    return torch.cat([owners[None], others[:, slots]]), entries if values is None else values[entries]


def move(origins: Tensor | None, targets: Tensor | None, width: int, dtype: torch.dtype) -> Launch:
    """`out[targets[n]] = source[origins[n]]` on rows of `width`. Targets are distinct; one side may be `None`."""

    def launch(source: Tensor, out: Tensor) -> None:
        rows = source.view(-1, width)
        out.view(-1, width)[slice(None) if targets is None else targets] = rows if origins is None else rows[origins]

    return launch


def place(slots: Tensor, count: int, width: int, dtype: torch.dtype) -> Launch:
    """`count` rows of zeros, with the rows of `values` at the increasing `slots`."""
    scatter = move(None, slots, width, dtype)
    return lambda values, out: scatter(values, out.zero_())


def fill_ranges(offsets: Tensor, owners: Tensor) -> None:
    """`owners[offsets[n]:offsets[n + 1]] = n`."""
    owners.copy_(torch.repeat_interleave(offsets.diff(), output_size=len(owners)))


def _expanded(starts: Tensor, offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    fill_ranges(offsets, owners := offsets.new_empty(total, dtype=index_dtype(len(offsets) - 1)))
    return owners, (torch.arange(total, device=owners.device) + (starts - offsets[:-1])[owners]).to(starts.dtype)


def expand_ranges(starts: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Lay ranges end to end, range `n` at `offsets[n]`: each slot's range, and its position counted from `starts`."""
    return _expanded(starts, offsets, int(offsets[-1]))


def shift_ranges(numbers: Tensor, bounds: list[int], amounts: list[int]) -> None:
    """Add `amounts[n]` to `numbers[bounds[n]:bounds[n + 1]]`."""
    table = torch.tensor([bounds[:-1], bounds[1:], amounts[: len(bounds) - 1]], dtype=torch.int64, device="cpu")
    starts, stops, shifts = table.to(numbers.device, non_blocking=True)
    numbers += shifts.to(numbers.dtype).repeat_interleave(stops - starts, output_size=bounds[-1])


def count_nonzero(x: Tensor) -> Tensor:
    """The number of elements in each row that are not zero."""
    return torch.count_nonzero(x, 1)


def nonzero(x: Tensor, grid: Sequence[int], height: int, run: int) -> Tensor:
    """The coordinates in `grid` of the entries that are not all zero. An entry is `height` runs of `run` elements."""
    if height * run > 1:
        x = x.view(-1, height, grid[-1], run).any((1, 3))
    return x.view(*grid).nonzero().T.to(index_dtype(max(grid)), memory_format=torch.contiguous_format).contiguous()


class ProductTerms:
    """The slots of `a` and `b` that meet in `a @ b`, with `row * columns + column` of the result, in chunks of rows."""

    def __init__(self, a: Rows, b: Rows, width: int = 1) -> None:
        assert a.cols is not None and b.cols is not None
        self.a, self.b, self.middle, self.cols = a, b, a.cols, b.cols
        self.before = torch.nn.functional.pad(b.lengths[a.cols].cumsum(0), (1, 0))
        self.bounds = cache.get((a, b), (ProductTerms, width), self._bounds, width)

    def _bounds(self, width: int) -> list[tuple[int, ...]]:
        """The slot and the term at which each chunk starts, and at which the last ends."""
        indptr, before = self.a.indptr, self.before
        size = (before[-1:] // _MOST_CHUNKS + 1).clamp(min=max(CHUNK_ELEMENTS // width, 1))
        marks = size * torch.arange(_MOST_CHUNKS + 1, device=size.device)
        slots = indptr[torch.searchsorted(before[indptr], marks).clamp_(max=self.a.count)]
        return list(dict.fromkeys(zip(*torch.stack([slots, before[slots]]).tolist())))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for (start, first), (stop, last) in itertools.pairwise(self.bounds):
            if first < last:
                offsets = self.before[start : stop + 1] - first
                a_slots, b_slots = _expanded(self.b.indptr[self.middle[start:stop]], offsets, last - first)
                a_slots = a_slots.long() + start
                yield a_slots, b_slots, self.a.row_of_slot()[a_slots].long() * self.b.col_count + self.cols[b_slots]


def product_pattern(a: Rows, b: Rows, allocate: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    """The sorted coordinates of `a @ b`, in `allocate(nnz)`, and its row pointers."""
    terms = ProductTerms(a, b)

    def sorted_chunks() -> Iterator[tuple[Tensor, Tensor]]:  # made twice, as keeping them all takes too much memory
        for _, _, keys in terms:
            keys = keys.sort().values
            yield keys, _run_numbers(keys[1:] != keys[:-1])

    ends = torch.stack([a.indptr.new_zeros(()), *[runs[-1] + 1 for _, runs in sorted_chunks()]]).cumsum(0).tolist()
    coords = allocate(ends[-1])
    for (keys, runs), (start, stop) in zip(sorted_chunks(), itertools.pairwise(ends)):
        unravel(keys[_run_starts(runs, stop - start)], (a.count, b.col_count), coords[:, start:stop])
    return coords, group(coords[0], a.count, True).indptr

"""Work on indices, in plain torch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows, Union
from sparsa.kernels.memory import index_dtype, packed
from sparsa.kernels.records import INCREASING, OUTSIDE, SORTED, UNSORTED, Launch, Pick, Sorted

CHUNK_ELEMENTS = 1 << 22  # the size of temporaries that would otherwise grow with the work

contiguous = packed


def _least_step(coords: Tensor) -> Tensor:
    """The sign of the least step from one column to the next, in lexicographic order."""
    steps = coords.new_zeros(coords.shape[1] - 1)
    for row in coords:
        steps = torch.where(steps != 0, steps, row.diff())
    return steps.min().sign()


def copy_checked(indices: Tensor, shape: Sequence[int], out: Tensor) -> int:
    """Copy `indices` to `out`. Gives their `ordering`, or `OUTSIDE` unless all are inside `shape`."""
    out.copy_(indices)
    if not indices.numel():
        return ordering(out)
    step = _least_step(out) if out.shape[1] > 1 else out.new_ones(())
    step, *bounds = torch.cat([step[None].long(), *torch.aminmax(indices.long(), dim=1)]).tolist()
    is_inside = min(bounds) >= 0 and all(high < size for high, size in zip(bounds[len(shape) :], shape))
    return SORTED + step if is_inside else OUTSIDE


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


def _sort_keys(coords: Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
    """Runs of dimensions that fit one integer, least significant first."""
    strides, span = [0] * len(shape), 1
    for dim in reversed(range(len(shape))):
        if span * shape[dim] >= 2**63:
            yield linear(coords, strides, torch.int64)
            strides, span = [0] * len(shape), 1
        strides[dim], span = span, span * shape[dim]
    yield linear(coords, strides, index_dtype(span))


def sort(coords: Tensor, shape: Sequence[int]) -> Sorted:
    """Sort the columns of `coords` stably and merge repeats."""
    nnz, order = coords.shape[1], None
    if ordering(coords) == UNSORTED:
        for key in _sort_keys(coords, shape):
            order = key.argsort(stable=True) if order is None else order[key[order].argsort(stable=True)]
        coords = coords[:, order]
    is_first = coords.new_ones(nnz, dtype=torch.bool)
    is_first[1:] = (coords[:, 1:] != coords[:, :-1]).any(0)
    distinct = coords[:, is_first].contiguous()
    ranks = None if distinct.shape[1] == nnz else is_first.cumsum(0, dtype=index_dtype(nnz)) - 1
    return Sorted(distinct, None if order is None else order.to(index_dtype(nnz)), ranks)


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
    wanted = wanted.long()
    if ((wanted < -rows.count) | (wanted >= rows.count)).any():
        return None
    offsets = torch.cat([wanted.new_zeros(1), rows.lengths[wanted].cumsum(0)])
    owners, slots = expand_ranges(rows.indptr[:-1][wanted], offsets)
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


def expand_ranges(starts: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Lay ranges end to end, range `n` at `offsets[n]`: each slot's range, and its position counted from `starts`."""
    owners = torch.repeat_interleave(offsets.diff()).to(index_dtype(len(offsets) - 1))
    return owners, (torch.arange(len(owners), device=owners.device) + (starts - offsets[:-1])[owners]).to(starts.dtype)


def shift_ranges(numbers: Tensor, bounds: list[int], amounts: list[int]) -> None:
    """Add `amounts[n]` to `numbers[bounds[n]:bounds[n + 1]]`."""
    lengths = torch.tensor(bounds, device=numbers.device).diff()
    numbers += numbers.new_tensor(amounts[: len(lengths)]).repeat_interleave(lengths, output_size=bounds[-1])


def count_nonzero(x: Tensor) -> Tensor:
    """The number of elements in each row that are not zero."""
    return torch.count_nonzero(x, 1)


def nonzero(x: Tensor, grid: Sequence[int], height: int, run: int) -> Tensor:
    """The coordinates in `grid` of the entries that are not all zero. An entry is `height` runs of `run` elements."""
    if height * run > 1:
        x = x.view(-1, height, grid[-1], run).any((1, 3))
    return x.view(*grid).nonzero().T.to(index_dtype(max(grid)), memory_format=torch.contiguous_format).contiguous()


def product_terms(a: Rows, b: Rows, width: int = 1) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The slots of `a` and `b` that meet in `a @ b`, with `row * columns + column` of the result, in chunks of rows."""
    middle: Any = a.cols
    before = torch.cat([middle.new_zeros(1, dtype=torch.int64), b.lengths[middle].cumsum(0)])
    chunk_of_row = before[a.indptr[:-1]] // max(CHUNK_ELEMENTS // width, 1)
    row_bounds = chunk_of_row.unique_consecutive(return_counts=True)[1].cumsum(0)
    start = 0
    for stop in a.indptr[row_bounds].tolist():
        a_slots, b_slots = expand_ranges(b.indptr[middle[start:stop]], before[start : stop + 1] - before[start])
        a_slots = a_slots.long() + start
        yield a_slots, b_slots, a.row_of_slot()[a_slots].long() * b.col_count + b.cols[b_slots]  # type: ignore[index]
        start = stop


def product_pattern(a: Rows, b: Rows, allocate: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    """The sorted coordinates of `a @ b`, in `allocate(nnz)`, and its row pointers."""
    coords, start = allocate(sum(len(keys.unique()) for _, _, keys in product_terms(a, b))), 0
    for _, _, keys in product_terms(a, b):
        keys = keys.unique()
        coords[:, start : start + len(keys)] = torch.stack([keys // b.col_count, keys % b.col_count])
        start += len(keys)
    return coords, group(coords[0], a.count, True).indptr

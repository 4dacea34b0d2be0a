"""Choosing entries by their coordinates."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.coordinates import Columns, columns
from sparsa.kernels.cpu.pointers import count_bits, through, trailing_zeros
from sparsa.kernels.cpu.runtime import Compressed, Kernel, Static, compressed, share, share_rows, task_count, words
from sparsa.kernels.cpu.simd import bits_within
from sparsa.kernels.memory import empty, index_dtype


class _Candidates(NamedTuple):
    """`count` entries: those from `first` on, or those that `entries` lists."""

    count: int  # type: ignore[assignment]
    first: int
    entries: Any
    coords: Any
    nnz: int


class _Ranges(NamedTuple):
    """`count` ranges of four words each: the axis, the start, the step and the length."""

    count: int  # type: ignore[assignment]
    words: Any
    is_strided: Any


class _Marks(NamedTuple):
    """A bit for each candidate that is chosen, and where each task's chosen ones start."""

    bits: Any
    starts: Any


@helper
def _rank(index: int, steps: Any, is_strided: int) -> int:
    return (index - steps[1]) // steps[2] if is_strided else index - steps[1]


def _mark(task: int, tasks: int, candidates: _Candidates, wanted: _Ranges, bits: Any, counts: Any) -> None:
    (count, first, entries, coords, nnz), (tests, ranges, is_strided) = candidates, wanted
    start, stop = share(task, tasks, (count + 63) // 64)
    total = 0
    for index in range(start, stop):
        length, found = min(64, count - index * 64), -1
        for test in range(tests):
            steps, fits = ranges + 4 * test, 0
            line = coords + steps[0] * nnz
            if entries is None and not is_strided and length == 64:
                fits = bits_within(line + (first + index * 64), steps[1], steps[3])
            else:
                for bit in range(length):
                    coordinate = line[through(entries, first + index * 64 + bit)]
                    rank = _rank(coordinate, steps, is_strided)
                    fits |= ((rank >= 0) & (rank < steps[3]) & (steps[1] + rank * steps[2] == coordinate)) << bit
            found &= fits
        bits[index] = found
        total += count_bits(found)
    counts[task] = total


@helper
def _list_marked(task: int, tasks: int, candidates: _Candidates, marks: Any, positions: Any) -> tuple[int, int, int]:
    """The task's part of the result, and the length of the whole."""
    start, stop = share(task, tasks, (candidates.count + 63) // 64)
    if marks is None:
        return min(start * 64, candidates.count), min(stop * 64, candidates.count), candidates.count
    slot = marks.starts[task]
    for index in range(start, stop):
        found = marks.bits[index]
        while found:
            positions[slot] = through(candidates.entries, candidates.first + index * 64 + trailing_zeros(found))
            found, slot = found & (found - 1), slot + 1
    return marks.starts[task], slot, marks.starts[tasks]


def _copy_marked(
    task: int, tasks: int, candidates: _Candidates, kept: _Ranges, marks: Any, out: Any, positions: Any
) -> None:
    (_, first, _, coords, nnz), (dims, ranges, is_strided) = candidates, kept
    low, high, total = _list_marked(task, tasks, candidates, marks, positions)
    for dim in range(dims):
        steps = ranges[4 * dim], ranges[4 * dim + 1], ranges[4 * dim + 2]
        line, target = coords + (steps[0] * nnz + (first if positions is None else 0)), out + dim * total
        for slot in range(low, high):
            target[slot] = _rank(line[through(positions, slot)], steps, is_strided)


_mark_kernel, _copy_kernel = Kernel(_mark), Kernel(_copy_marked)


def _encoded(ranges: dict[int, range]) -> _Ranges:
    numbers = [word for axis, steps in ranges.items() for word in (axis, steps.start, steps.step, len(steps))]
    return _Ranges(len(ranges), words(numbers), Static(numbers[2::4].count(1) < len(ranges)))


def narrow(
    coords: Tensor, entries: slice | Tensor, tests: dict[int, range], kept: dict[int, range]
) -> tuple[Tensor, slice | Tensor]:
    """Those of `entries` that lie in the ranges `tests`: their ranks in the ranges `kept`, and which they are."""
    if isinstance(entries, slice):
        candidates = _Candidates(entries.stop - entries.start, entries.start, None, coords, coords.shape[1])
    else:
        candidates = _Candidates(entries.shape[0], 0, entries, coords, coords.shape[1])
    total, marks, positions, tasks = candidates.count, None, candidates.entries, task_count(candidates.count)
    if tests:
        bits, counts = empty(((total + 63) // 64,), coords, torch.int64), words(tasks)
        _mark_kernel(tasks, tasks, candidates, _encoded(tests), bits, counts)
        marks = _Marks(bits, words(itertools.accumulate(counts, initial=0)))
        positions = empty((total := marks.starts[-1],), coords, index_dtype(candidates.nnz))
    out = empty((len(kept), total), coords)
    _copy_kernel(tasks, tasks, candidates, _encoded(kept), marks, out, positions)
    return out, entries if positions is None else positions


class _Wanted(NamedTuple):
    """The rows that are picked, and where each starts in the result."""

    count: int  # type: ignore[assignment]
    rows: Any
    offsets: Any


class _Picked(NamedTuple):
    """The result's coordinates; and `values` at the picked entries, or with no values their numbers."""

    coords: Any
    values: Any
    moved: Any


def _measure(_: int, rows: Compressed, wanted: _Wanted, total: Any) -> None:
    wanted.offsets[0] = end = 0
    for item in range(wanted.count):
        row = wanted.rows[item] + rows.count * (wanted.rows[item] < 0)
        if row < 0 or row >= rows.count:
            total[0] = -1
            return
        wanted.offsets[item + 1] = end = end + rows.indptr[row + 1] - rows.indptr[row]
    total[0] = end


@helper
def _entry_or_value(values: Any, entry: int) -> Any:
    if values is None:
        return entry
    return values[entry]


@helper
def _copy_slots(length: int, item: int, at: tuple[int, int, int], order: Any, others: Columns, out: _Picked) -> None:
    source, slot, total = at
    for step in range(length):
        out.coords[slot + step] = item
    for step in range(length):
        out.moved[slot + step] = _entry_or_value(out.values, through(order, source + step))
    for dim in range(others.dims):
        for step in range(length):
            out.coords[(dim + 1) * total + slot + step] = others.data[dim * others.nnz + source + step]


def _copy_rows(task: int, tasks: int, rows: Compressed, wanted: _Wanted, others: Columns, out: _Picked) -> None:
    offsets = wanted.offsets
    first, last = share_rows(task, tasks, offsets, wanted.count)
    total, limit = offsets[wanted.count], offsets[last]
    for item in range(first, last):
        slot, stop = offsets[item], offsets[item + 1]
        source = rows.indptr[wanted.rows[item] + rows.count * (wanted.rows[item] < 0)]
        while slot < stop:
            # A fixed length overshoots into the next row, and spares short rows a mispredicted loop.
            if slot + 16 <= limit and source + 16 <= others.nnz:
                _copy_slots(16, item, (source, slot, total), rows.order, others, out)
            else:
                _copy_slots(min(stop - slot, 16), item, (source, slot, total), rows.order, others, out)
            slot, source = slot + 16, source + 16


_measure_kernel, _rows_kernel = Kernel(_measure), Kernel(_copy_rows)


def pick(rows: Rows, wanted: Tensor, others: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """The entries of the rows `wanted`, or `None` if one is out of range. Negative rows count from the end.

    Gives each entry's place in `wanted` above its coordinates `others`, which are in slot order; and its number in
    `values`, or with no values which entry it is.
    """
    count, arrays = wanted.shape[0], compressed(rows)
    chosen = _Wanted(count, wanted, empty((count + 1,), wanted, torch.int64))
    _measure_kernel(1, arrays, chosen, total := words(1))
    if total[0] < 0:
        return None
    coords = empty((others.shape[0] + 1, total[0]), others, others.dtype if count < 2**31 else torch.int64)
    out = _Picked(coords, values, empty((total[0],), rows.indptr if values is None else values))
    _rows_kernel(tasks := task_count(total[0] + 8 * count), tasks, arrays, chosen, columns(others), out)
    return coords, out.moved

"""Choosing entries by their coordinates."""

import ctypes
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels import reference
from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.bits import bits_within, count_bits, trailing_zeros
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.coordinates import Columns, columns
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import Compressed, Kernel, Static, compressed, share, share_rows, task_count, words
from sparsa.kernels.cpu.simd import Tile, load, splat, store
from sparsa.kernels.cpu.tiles import element_of
from sparsa.kernels.memory import allocator, empty, index_dtype
from sparsa.kernels.records import Pick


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


class _Source(NamedTuple):
    """The rows to pick from, the other coordinates of their slots, and a vector each to copy those and values by."""

    rows: Compressed
    others: Columns
    indices: Any
    numbers: Any


class _Picked(NamedTuple):
    """The rows wanted and where each starts in the result; the values, if they move; and the result."""

    wanted: Any
    offsets: Any
    values: Any
    coords: Any
    moved: Any


_RUN = 16


def _measure(_: int, rows: Compressed, count: int, wanted: Any, offsets: Any) -> None:
    offsets[0] = end = 0
    for item in range(count):
        row = wanted[item] + rows.count * (wanted[item] < 0)
        if row < 0 or row >= rows.count:
            offsets[count] = -1
            return
        offsets[item + 1] = end = end + rows.indptr[row + 1] - rows.indptr[row]


@helper
def _move(length: int, first: int, order: Any, values: Any, numbers: Any, out: Any) -> None:
    """The values of the slots from `first` on, or with no values their entries."""
    if values is None:
        for step in range(length):
            out[step] = through(order, first + step)
    elif order is None and length == _RUN:
        store(out, 0, load(values, first, numbers, _RUN), _RUN)
    else:
        for step in range(length):
            out[step] = values[through(order, first + step)]


def _copy_rows(task: int, tasks: int, source: _Source, count: int, out: _Picked) -> None:
    (rows, others, indices, numbers), offsets = source, out.offsets
    first, last = share_rows(task, tasks, offsets, count)
    total, limit = offsets[count], offsets[last]
    for item in range(first, last):
        start = rows.indptr[out.wanted[item] + rows.count * (out.wanted[item] < 0)] - offsets[item]
        for slot in range(offsets[item], offsets[item + 1], _RUN):
            length = min(offsets[item + 1] - slot, _RUN)
            # A whole vector overshoots into the next row, and spares short rows a mispredicted loop.
            if slot + _RUN <= limit and start + slot + _RUN <= others.nnz:
                store(out.coords, slot, splat(item, indices), _RUN)
                for dim in range(others.dims):
                    line = load(others.data, dim * others.nnz + start + slot, indices, _RUN)
                    store(out.coords, (dim + 1) * total + slot, line, _RUN)
                length = _RUN if rows.order is None or length > 3 else length
            else:
                for step in range(slot, slot + length):
                    out.coords[step] = item
                    for dim in range(others.dims):
                        out.coords[(dim + 1) * total + step] = others.data[dim * others.nnz + start + step]
            _move(length, start + slot, rows.order, out.values, numbers, out.moved + slot)


_measure_kernel, _rows_kernel = Kernel(_measure), Kernel(_copy_rows)


def pick(rows: Rows, others: Tensor, wanted: Tensor, dtype: torch.dtype | None) -> Pick:
    """The entries of the rows `wanted`: one pass finds where each row starts, and one copies them."""
    count, dims, moved = wanted.shape[0], others.shape[0] + 1, dtype or rows.indptr.dtype
    if not count:
        return reference.pick(rows, others, wanted, dtype)
    wide, arrays = torch.promote_types(others.dtype, index_dtype(count)), compressed(rows)
    source = _Source(arrays, columns(others), Tile("int64", _RUN), Tile(element_of(moved), _RUN))
    tasks, for_offsets = (
        task_count(count * (rows.nnz // max(rows.count, 1) + 8)),
        allocator((count + 1,), wanted, torch.int64),
    )
    measure = _measure_kernel.bind(1, arrays, count, wanted.dtype, torch.int64)
    copy = _rows_kernel.bind(tasks, tasks, source, count, _Picked(wanted.dtype, torch.int64, dtype, wide, moved))

    def run(wanted: Tensor, *values: Tensor) -> tuple[Tensor, Tensor] | None:
        measure(wanted, offsets := for_offsets())
        if (total := ctypes.c_int64.from_address(offsets.data_ptr() + 8 * count).value) < 0:
            return None
        results = empty((dims, total), others, wide), empty((total,), others, moved)
        if total:
            copy(wanted, offsets, *values, *results)
        return results

    return run

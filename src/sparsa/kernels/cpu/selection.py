"""Choosing entries by their coordinates."""

import itertools
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.pointers import count_bits, through, trailing_zeros
from sparsa.kernels.cpu.runtime import Kernel, Static, helper, share, share_rows, task_count, words
from sparsa.kernels.cpu.simd import bits_within
from sparsa.kernels.memory import empty, index_dtype

# A range is passed as four words: its axis, its start, its step and its length.


@helper
def _rank(index: int, steps: Any, is_strided: int) -> int:
    return (index - steps[1]) // steps[2] if is_strided else index - steps[1]


def _mark(
    task: int, tasks: int, count: int, first: int, entries: Any, coords: Any, nnz: int, tests: int, ranges: Any,
    is_strided: int, bits: Any, counts: Any,
) -> None:  # fmt: skip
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


def _copy_marked(
    task: int, tasks: int, count: int, first: int, entries: Any, coords: Any, nnz: int, dims: int, ranges: Any,
    is_strided: int, bits: Any, starts: Any, out: Any, positions: Any,
) -> None:  # fmt: skip
    start, stop = share(task, tasks, (count + 63) // 64)
    low, high, total = min(start * 64, count), min(stop * 64, count), count
    if bits is not None:
        low, high, total = starts[task], starts[task], starts[tasks]
        for index in range(start, stop):
            found = bits[index]
            while found:
                positions[high] = through(entries, first + index * 64 + trailing_zeros(found))
                found, high = found & (found - 1), high + 1
    for dim in range(dims):
        steps = ranges[4 * dim], ranges[4 * dim + 1], ranges[4 * dim + 2]
        line, target = coords + (steps[0] * nnz + (first if positions is None else 0)), out + dim * total
        for slot in range(low, high):
            target[slot] = _rank(line[through(positions, slot)], steps, is_strided)


_mark_kernel, _copy_kernel = Kernel(_mark), Kernel(_copy_marked)


def _encoded(ranges: dict[int, range]) -> Any:
    return words([word for axis, steps in ranges.items() for word in (axis, steps.start, steps.step, len(steps))])


def narrow(
    coords: Tensor, entries: slice | Tensor, tests: dict[int, range], kept: dict[int, range]
) -> tuple[Tensor, slice | Tensor]:
    """Those of `entries` that lie in the ranges `tests`: their ranks in the ranges `kept`, and which they are."""
    first, count = (
        (entries.start, entries.stop - entries.start) if isinstance(entries, slice) else (0, entries.shape[0])
    )
    listed = None if isinstance(entries, slice) else entries
    nnz, tasks, bits, starts, total, positions = coords.shape[1], task_count(count), None, None, count, listed
    where = tasks, tasks, count, first, listed, coords, nnz
    is_strided = Static(any([steps.step != 1 for steps in (*tests.values(), *kept.values())]))
    if tests:
        bits, counts = empty(((count + 63) // 64,), coords, torch.int64), words(tasks)
        _mark_kernel(*where, len(tests), _encoded(tests), is_strided, bits, counts)
        starts = words(itertools.accumulate(counts, initial=0))
        total, positions = starts[-1], empty((starts[-1],), coords, index_dtype(nnz))
    out = empty((len(kept), total), coords)
    _copy_kernel(*where, len(kept), _encoded(kept), is_strided, bits, starts, out, positions)
    return out, entries if positions is None else positions


def _measure(_: int, count: int, wanted: Any, size: int, indptr: Any, offsets: Any, total: Any) -> None:
    offsets[0] = end = 0
    for item in range(count):
        row = wanted[item] + size * (wanted[item] < 0)
        if row < 0 or row >= size:
            total[0] = -1
            return
        offsets[item + 1] = end = end + indptr[row + 1] - indptr[row]
    total[0] = end


def _copy_rows(
    task: int, tasks: int, count: int, wanted: Any, size: int, indptr: Any, offsets: Any, order: Any,
    dims: int, others: Any, nnz: int, out: Any, positions: Any,
) -> None:  # fmt: skip
    first, last = share_rows(task, tasks, offsets, count)
    total, limit = offsets[count], offsets[last]
    for item in range(first, last):
        slot, stop, source = offsets[item], offsets[item + 1], indptr[wanted[item] + size * (wanted[item] < 0)]
        while slot < stop:
            # A fixed length overshoots into the next row, and spares short rows a mispredicted loop.
            if slot + 16 <= limit and source + 16 <= nnz:
                _copy_slots(16, item, slot, source, order, dims, others, nnz, out, total, positions)
            else:
                _copy_slots(min(stop - slot, 16), item, slot, source, order, dims, others, nnz, out, total, positions)
            slot, source = slot + 16, source + 16


@helper
def _copy_slots(
    length: int, item: int, slot: int, source: int, order: Any, dims: int, others: Any, nnz: int, out: Any,
    total: int, positions: Any,
) -> None:  # fmt: skip
    for step in range(length):
        out[slot + step] = item
    for step in range(length):
        positions[slot + step] = through(order, source + step)
    for dim in range(dims):
        for step in range(length):
            out[(dim + 1) * total + slot + step] = others[dim * nnz + source + step]


_measure_kernel, _rows_kernel = Kernel(_measure), Kernel(_copy_rows)


def pick(rows: Rows, wanted: Tensor, others: Tensor) -> tuple[Tensor, Tensor] | None:
    """The entries of the rows `wanted`, or `None` if one is out of range. Negative rows count from the end.

    Gives each entry's place in `wanted` above its coordinates `others`, which are in slot order; and which it is.
    """
    count, (dims, nnz), total = wanted.shape[0], others.shape, words(1)
    where = count, wanted, rows.count, rows.indptr, empty((count + 1,), wanted, torch.int64)
    _measure_kernel(1, *where, total)
    if total[0] < 0:
        return None
    out = empty((dims + 1, total[0]), others, torch.promote_types(others.dtype, index_dtype(count)))
    positions, tasks = empty((total[0],), rows.indptr), task_count(total[0] + 8 * count)
    _rows_kernel(tasks, tasks, *where, rows.order, Static(dims), others, nnz, out, positions)
    return out, positions

"""Drawing entries from some rows: one pass counts them, and one draws them on all threads."""

import math
from typing import Any, NamedTuple

import torch

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import prefetch, through
from sparsa.kernels.cpu.randomness import stream_of
from sparsa.kernels.cpu.runtime import Compressed, Kernel, compressed, share_rows, task_count, words
from sparsa.kernels.cpu.sampling.rows import (
    Row,
    Weights,
    uniform,
    uniform_with_replacement,
    weight_of,
    weighted,
    weighted_with_replacement,
)
from sparsa.kernels.memory import empty, index_dtype
from sparsa.kernels.sampling import ALL, Draw, Drawn, Lines, refuse_weight

AHEAD = 24  # how many scattered reads to keep in flight
_RUN = 16


class _Rule(NamedTuple):
    count: int  # type: ignore[assignment]
    replace: int
    seed: int


class _Scratch(NamedTuple):
    """`size` cells for each task: a set of offsets, or a heap of keys."""

    cells: Any
    size: int


class _Out(NamedTuple):
    offsets: Any
    coords: Any
    entries: Any


@helper
def row_of(lines: Lines, line: int, count: int) -> int:
    """The row that a line reads, in a graph of `count`."""
    node = through(lines.nodes, line)
    return node % count if lines.copies > 1 else node


@helper
def _drawable(weights: Weights, start: int, stop: int) -> int:
    """How many of the slots have a weight above 0, or `~slot` for one whose weight is no weight."""
    if weights is None:
        return stop - start
    positive = valid = 0
    for slot in range(start, stop):
        weight = weight_of(weights, slot)
        positive, valid = positive + (weight > 0), valid + ((weight >= 0) & (weight < math.inf))
    for slot in range(start, stop if valid < stop - start else start):
        if not 0 <= weight_of(weights, slot) < math.inf:
            return ~slot
    return positive


def _measure(_: int, rows: Compressed, lines: Lines, rule: _Rule, weights: Weights, offsets: Any, sums: Any) -> None:
    """`sums` gets the number of draws, or `~entry` for a bad weight; and the number of slots in the rows."""
    offsets[0] = total = slots = 0
    for line in range(lines.first, lines.stop):
        prefetch(rows.indptr, through(lines.nodes, min(line + AHEAD, lines.stop - 1)))
        row = row_of(lines, line, rows.count)
        start, stop = rows.indptr[row], rows.indptr[row + 1]
        drawable = _drawable(weights, start, stop)
        if drawable < 0:
            sums[0] = ~through(rows.order, ~drawable)
            return
        limited = rule.count * (drawable > 0) if rule.replace else min(rule.count, drawable)
        total, slots = total + (stop - start if rule.count == ALL else limited), slots + stop - start
        offsets[line - lines.first + 1] = total
    sums[0], sums[1] = total, slots


@helper
def _draw_row(row: Row, replace: int, weights: Weights, scratch: _Scratch, base: int, out: Any) -> None:
    if weights is None:
        if replace:
            uniform_with_replacement(row, out)
        else:
            uniform(row, scratch.cells, scratch.size - 1, base, out)
    elif replace:
        weighted_with_replacement(row, weights, out)
    else:
        weighted(row, weights, scratch.cells, out)


@helper
def _fill(out: Any, start: int, stop: int, limit: int, first: int, step: int) -> None:
    """`out[start:stop] = first, first + step, ...`. Whole runs may go on to `limit`: it spares a mispredicted loop."""
    while start + _RUN <= limit:
        for lane in range(_RUN):
            out[start + lane] = first + lane * step
        start, first = start + _RUN, first + _RUN * step
        if start >= stop:
            return
    for lane in range(stop - start):
        out[start + lane] = first + lane * step


def _draw(
    task: int, tasks: int, rows: Compressed, lines: Lines, rule: _Rule, weights: Weights, scratch: _Scratch, out: _Out
) -> None:
    (offsets, owners, entries), count = out, lines.stop - lines.first
    first, last = share_rows(task, tasks, offsets, count)
    own, cols, limit = (
        _Scratch(scratch.cells + task * scratch.size, scratch.size),
        owners + offsets[count],
        offsets[last],
    )
    for cell in range(own.size):
        own.cells[cell] = 0
    base = 1
    for item in range(first, last):
        line, at, wanted = lines.first + item, offsets[item], offsets[item + 1] - offsets[item]
        row = row_of(lines, line, rows.count)
        start, length = rows.indptr[row], rows.indptr[row + 1] - rows.indptr[row]
        _fill(owners, at, at + wanted, limit, line, 0)
        if wanted == 0 or (wanted == length and not rule.replace):
            _fill(entries, at, at + wanted, limit, start, 1)
        else:
            chosen = Row(start, length, wanted, stream_of(rule.seed, line))
            _draw_row(chosen, rule.replace, weights, own, base, entries + at)
            base += length
    # The graph is read in a pass of its own, in which no read waits for another.
    for at in range(offsets[first], limit):
        ahead, slot = entries[min(at + AHEAD, limit - 1)], entries[at]
        prefetch(rows.cols, ahead)
        prefetch(rows.order, ahead)
        cols[at], entries[at] = through(rows.cols, slot), through(rows.order, slot)
    for at in range(offsets[first], limit if lines.copies > 1 else 0):
        cols[at] += through(lines.nodes, owners[at]) // rows.count * rows.count


_measure_kernel, _draw_kernel = Kernel(_measure), Kernel(_draw)


def measured(rows: Rows, lines: Lines, rule: _Rule, weights: Weights | None) -> tuple[torch.Tensor, int, int]:
    """Where each line's draws start, how many there are in all, and how many slots the lines have."""
    offsets = empty((lines.stop - lines.first + 1,), rows.indptr, torch.int64)
    _measure_kernel(1, compressed(rows), lines, rule, weights, offsets, sums := words(2))
    return offsets, sums[0], sums[1]


EVERY_ENTRY = _Rule(ALL, 0, 0)


def draw(rows: Rows, lines: Lines, count: int, how: Draw) -> Drawn:
    """`count` entries of each line, in time that follows the result, or with weights the lines."""
    rule, like = _Rule(count, int(how.replace and count != ALL), how.seed), rows.indptr
    weights = None if how.weights is None else Weights(how.weights, how.weights.stride(0), rows.order)
    offsets, total, slots = measured(rows, lines, rule, weights)
    if total < 0:
        refuse_weight(how.weights, ~total)  # type: ignore[arg-type]
    dtype = index_dtype(max(lines.stop + total, rows.col_count * lines.copies))
    drawn = Drawn(empty((2, total), like, dtype), empty((total,), like, torch.int64))
    if total:
        most = 1 if rule.replace or total == slots else min(count, total)
        tasks = min(task_count(4 * (slots + total if weights else total)), total // most + 1)
        # A set with 8 cells for each member seldom probes twice.
        size, cell = (most, torch.float64) if weights else (8 << most.bit_length(), torch.int64)
        scratch = _Scratch(empty((tasks * size,), like, cell), size)
        _draw_kernel(tasks, tasks, compressed(rows), lines, rule, weights, scratch, _Out(offsets, *drawn))
    return drawn

"""Extremes and softmax over groups of entries."""

from typing import Any, NamedTuple

import torch

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu import runs
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.exponential import exp
from sparsa.kernels.cpu.pointers import advance, through
from sparsa.kernels.cpu.runtime import Compressed, Kernel, Static, compressed, share_rows, task_count
from sparsa.kernels.cpu.schedule import CHUNK, Dense, Schedule, read_by, schedule
from sparsa.kernels.cpu.simd import Tile, channel_zeros, load, size, splat, spread, store, where_better
from sparsa.kernels.cpu.spmm import Terms
from sparsa.kernels.cpu.tiles import Tiling, locate, tiling
from sparsa.kernels.memory import accumulator
from sparsa.kernels.records import Launch, Types


@helper
def _scaled(row: Any, values: Any, at: int) -> Any:
    if values is None:
        return row
    return spread(load(values, at, channel_zeros(row), 0), row) * row


@helper
def _term(slot: int, terms: Terms, zero: Any) -> Any:
    return _scaled(read_by(slot, terms.dense, zero), terms.values, through(terms.entries, slot))


class _Operands(NamedTuple):
    values: Any
    x: Any
    out: Any
    winners: Any


def _extreme(
    task: int, order: Schedule, rows: Compressed, shape: Tiling, is_max: int, no_entry: Any, given: _Operands
) -> None:
    zero, _, width, tiles, last = shape
    window, (_, offset, count) = task % order.windows, locate(task // order.windows, tiles, last, width, size(zero))
    terms = Terms(rows.order, given.values, 1, Dense(order, rows.cols, given.x + offset, width, count))
    for visit in range(order.bounds[window], order.bounds[window + 1]):
        row = through(order.visits, visit)
        start, end, best, winner = rows.indptr[row], rows.indptr[row + 1], zero, splat(-1, no_entry)
        if start < end:
            best, winner = _term(start, terms, zero), splat(through(rows.order, start), no_entry)
        for slot in range(start + 1, end):
            term, entry = _term(slot, terms, zero), splat(through(rows.order, slot), no_entry)
            winner = where_better(term, best, is_max, entry, winner)
            best = where_better(term, best, is_max, term, best)
        store(given.out, row * width + offset, best, count)
        store(advance(given.winners, offset), row * width, winner, count)


_extreme_kernel = Kernel(_extreme)


def extreme(rows: Rows, width: int, is_max: bool, types: Types) -> Launch:
    """The greatest or least `values[e] * x[col(e)]` of each row, and the first entry that gives it, or -1."""
    if types.values is None and types.winners is None and runs.suits(rows, width, types.x):
        return runs.extreme(rows, is_max, types)
    shape, order = tiling(types.x, width, most=4), schedule(rows, width, types.x.itemsize)
    entries = Tile("int32" if rows.indptr.dtype == torch.int32 else "int64", *shape.tile[1:])
    return _extreme_kernel.bind(
        order.windows * shape.tiles, order, compressed(rows), shape, Static(is_max), entries, _Operands(*types)
    )


@helper
def _normalise(scores: Any, stride: int, order: Any, start: int, end: int, top: Any, count: int) -> None:
    """Replace the scores of the slots `start:end`, whose greatest is `top`, by their softmax."""
    total = zero = splat(0, top)
    for chunk in range(start, end, CHUNK):
        part = zero
        for slot in range(chunk, min(chunk + CHUNK, end)):
            weight = exp(load(scores, through(order, slot) * stride, zero, count) - top)
            store(scores, through(order, slot) * stride, weight, count)
            part = part + weight
        total = total + part
    one = splat(1, zero)
    scale = one / where_better(total, one, True, total, one)  # under one only if every score is -inf
    for slot in range(start, end):
        at = through(order, slot) * stride
        store(scores, at, load(scores, at, zero, count) * scale, count)


def _softmax(task: int, tasks: int, rows: Compressed, shape: Tiling, lowest: float, scores: Any, out: Any) -> None:
    zero, width = shape.tile, shape.width
    first, stop = share_rows(task, tasks, rows.indptr, rows.count)
    for offset in range(0, width, size(zero)):
        count = min(size(zero), width - offset)
        for row in range(first, stop):
            start, end, top = rows.indptr[row], rows.indptr[row + 1], splat(lowest, zero)
            for slot in range(start, end):
                at = through(rows.order, slot) * width + offset
                score = load(scores, at, zero, count)
                store(out, at, score, count)
                top = where_better(score, top, True, score, top)
            _normalise(out + offset, width, rows.order, start, end, top, count)


_softmax_kernel = Kernel(_softmax)


def softmax(rows: Rows, width: int, dtype: torch.dtype) -> Launch:
    """The softmax of each row's scores, for each channel. `out` has the accumulator type."""
    if runs.suits(rows, width, dtype, shortest=2):
        return runs.softmax(rows, dtype)
    shape, tasks, wide = tiling(dtype, width, most=1), task_count(8 * rows.nnz * width), accumulator(dtype)
    return _softmax_kernel.bind(tasks, tasks, compressed(rows), shape, torch.finfo(wide).min, dtype, wide)

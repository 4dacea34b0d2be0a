"""Reductions over rows of single numbers that lie side by side, a register of them at a time."""

from typing import Any, NamedTuple

import torch

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.exponential import exp
from sparsa.kernels.cpu.folding import fold
from sparsa.kernels.cpu.runtime import Compressed, Kernel, Static, compressed, share_rows, task_count
from sparsa.kernels.cpu.schedule import CHUNK
from sparsa.kernels.cpu.simd import best_lane, channel_zeros, load, padded, size, splat, spread, store, where_better
from sparsa.kernels.cpu.tiles import one_register
from sparsa.kernels.memory import accumulator
from sparsa.kernels.records import Launch, Types


class Goal(NamedTuple):
    """Which extreme is sought, and the number that loses to every other."""

    is_max: Any
    worst: float


def suits(rows: Rows, width: int, dtype: torch.dtype, shortest: int = 5) -> bool:
    """Whether there is one real number for each slot, in order, and rows are long enough to gain."""
    return rows.cols is None and width == 1 and rows.nnz > shortest * rows.count and dtype.is_floating_point


@helper
def sum_run(slot: int, end: int, x: Any, run: Any) -> Any:
    """The sum of `x[slot:end]`."""
    total = run
    while end - slot > size(run):
        total, slot = total + load(x, slot, run, size(run)), slot + size(run)
    return fold(total + load(x, slot, run, end - slot))


@helper
def _best(slot: int, end: int, x: Any, run: Any, is_max: int, worst: Any) -> Any:
    best = worst
    while slot < end:
        count = min(end - slot, size(run))
        terms = padded(load(x, slot, run, count), count, worst)
        best, slot = where_better(terms, best, is_max, terms, best), slot + count
    return best_lane(best, is_max)


def _extreme(task: int, tasks: int, rows: Compressed, run: Any, goal: Goal, x: Any, out: Any) -> None:
    indptr, (is_max, worst) = rows.indptr, goal
    first, stop = share_rows(task, tasks, indptr, rows.count)
    for row in range(first, stop):
        start, end = indptr[row], indptr[row + 1]
        store(out, row, _best(start, end, x, run, is_max, splat(worst, run)) if start < end else channel_zeros(run), 0)


def _softmax(task: int, tasks: int, rows: Compressed, run: Any, lowest: float, scores: Any, out: Any) -> None:
    indptr = rows.indptr
    first, stop = share_rows(task, tasks, indptr, rows.count)
    one = splat(1, channel_zeros(run))
    for row in range(first, stop):
        start, end = indptr[row], indptr[row + 1]
        top, total = spread(_best(start, end, scores, run, True, splat(lowest, run)), run), run
        # The last register stays where it is: reading back a masked store would stall.
        last = max(end - 1 - start, 0) // size(run) * size(run) + start
        for chunk in range(start, last, CHUNK * size(run)):
            part = run
            for slot in range(chunk, min(chunk + CHUNK * size(run), last), size(run)):
                weights = exp(load(scores, slot, run, size(run)) - top)
                store(out, slot, weights, size(run))
                part = part + weights
            total = total + part
        weights = padded(exp(load(scores, last, run, end - last) - top), end - last, run)
        whole = fold(total + weights)
        scale = spread(one / where_better(whole, one, True, whole, one), run)  # under one only if every score is -inf
        for slot in range(start, last, size(run)):
            store(out, slot, load(out, slot, run, size(run)) * scale, size(run))
        store(out, last, weights * scale, end - last)


_extreme_kernel, _softmax_kernel = Kernel(_extreme), Kernel(_softmax)


def extreme(rows: Rows, is_max: bool, types: Types) -> Launch:
    """The greatest or least number of each row, or 0."""
    tasks, goal = task_count(rows.nnz + 16 * rows.count), Goal(Static(is_max), -torch.inf if is_max else torch.inf)
    return _extreme_kernel.bind(tasks, tasks, compressed(rows), one_register(types.x), goal, types.x, types.out)


def softmax(rows: Rows, dtype: torch.dtype) -> Launch:
    """The softmax of each row."""
    tasks, wide = task_count(2 * rows.nnz + 32 * rows.count), accumulator(dtype)
    return _softmax_kernel.bind(tasks, tasks, compressed(rows), one_register(dtype), torch.finfo(wide).min, dtype, wide)

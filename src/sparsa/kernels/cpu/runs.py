"""Reductions over rows of single numbers that lie side by side, a register of them at a time."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.folding import fold
from sparsa.kernels.cpu.runtime import Kernel, Static, helper, share_rows, task_count
from sparsa.kernels.cpu.schedule import CHUNK
from sparsa.kernels.cpu.simd import (
    best_lane,
    channel_zeros,
    exp,
    load,
    padded,
    size,
    splat,
    spread,
    store,
    where_better,
)
from sparsa.kernels.cpu.tiles import one_register


def suits(rows: Rows, x: Tensor, shortest: int = 5) -> bool:
    """Whether `x` holds a real number for each slot, in order, and rows are long enough to gain."""
    return rows.cols is None and x.numel() == rows.nnz > shortest * rows.count and x.is_floating_point()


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


def _extreme(
    task: int, tasks: int, count: int, indptr: Any, x: Any, out: Any, run: Any, is_max: int, worst: float
) -> None:
    first, stop = share_rows(task, tasks, indptr, count)
    for row in range(first, stop):
        start, end = indptr[row], indptr[row + 1]
        store(out, row, _best(start, end, x, run, is_max, splat(worst, run)) if start < end else channel_zeros(run), 0)


def _softmax(task: int, tasks: int, count: int, indptr: Any, scores: Any, out: Any, run: Any, lowest: float) -> None:
    first, stop = share_rows(task, tasks, indptr, count)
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


def extreme(rows: Rows, x: Tensor, out: Tensor, is_max: bool) -> None:
    """The greatest or least number of each row, or 0."""
    tasks, worst = task_count(rows.nnz + 16 * rows.count), -torch.inf if is_max else torch.inf
    _extreme_kernel(tasks, tasks, rows.count, rows.indptr, x, out, one_register(x.dtype), Static(is_max), worst)


def softmax(rows: Rows, scores: Tensor, out: Tensor) -> None:
    """The softmax of each row."""
    tasks, lowest = task_count(2 * rows.nnz + 32 * rows.count), torch.finfo(out.dtype).min
    _softmax_kernel(tasks, tasks, rows.count, rows.indptr, scores, out, one_register(scores.dtype), lowest)

"""The inner loops of graph matching: listing pairs of edges, and Sinkhorn's iteration in logarithms."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.folding import fold
from sparsa.kernels.cpu.runtime import Kernel, share, share_rows, task_count
from sparsa.kernels.cpu.simd import best_lane, exp, fma, load, padded, size, splat, store, where_better
from sparsa.kernels.cpu.tiles import one_register
from sparsa.kernels.records import EdgePairs, Launch


def _pair_edges(task: int, tasks: int, count: int, pairs: Any, cols: Any, origins: Any) -> None:
    first, second, indptr, node_scores = pairs
    start, stop = share_rows(task, tasks, indptr, count)
    for row in range(start, stop):
        slot, i = indptr[row], row // second.nodes
        item = i // first.nodes
        a = row - (i - item) * second.nodes
        if node_scores:
            cols[slot], origins[slot] = row - item * first.nodes * second.nodes, row
            slot += 1
        low, high = second.indptr[a], second.indptr[a + 1]
        for p in range(first.indptr[i], first.indptr[i + 1]):
            col = first.targets[p] * second.nodes
            origin = node_scores + (item * first.width + first.numbers[p]) * second.width
            for q in range(low, high):
                cols[slot], origins[slot] = col + second.targets[q], origin + second.numbers[q]
                slot += 1


_pairs_kernel = Kernel(_pair_edges)


def pair_edges(pairs: EdgePairs, cols: Tensor, origins: Tensor) -> None:
    """List the column of each entry of an affinity matrix, and where its value lies among the scores."""
    _pairs_kernel(tasks := task_count(len(cols)), tasks, len(pairs.indptr) - 1, pairs, cols, origins)


class _Shape(NamedTuple):
    items: int
    rows: int
    cols: int
    steps: int


class _Operands(NamedTuple):
    logits: Any
    weights: Any
    out: Any
    shifts: Any
    totals: Any  # scratch, with a number for each column of each item


@helper
def _greater(a: Any, b: Any) -> Any:
    return where_better(a, b, True, a, b)


@helper
def _column_shifts(logits: Any, weights: Any, shape: _Shape, lowest: Any, totals: Any, shifts: Any) -> None:
    """The logarithm of each column's sum. A register of columns at a time keeps its top and its total at hand."""
    for col in range(0, shape.cols, size(lowest)):
        count, top, total = min(size(lowest), shape.cols - col), lowest, splat(0, lowest)
        for row in range(shape.rows):
            top = _greater(load(logits, row * shape.cols + col, top, count), top)
        for row in range(shape.rows):
            total = fma(exp(load(logits, row * shape.cols + col, top, count) - top), splat(weights[row], top), total)
        store(shifts, col, top, count)
        store(totals, col, total, count)
    for col in range(shape.cols):
        shifts[col] = 0 if totals[col] == 0 else shifts[col] + math.log(totals[col])


@helper
def _row_shift(row: Any, of_cols: Any, cols: int, lowest: Any, totals: Any, shift: Any) -> None:
    """The greatest of `row - of_cols` and the sum of the exponentials beside it, as `shift[0]` and `totals[0]`."""
    top, total = lowest, splat(0, lowest)
    for col in range(0, cols, size(lowest)):
        count = min(size(lowest), cols - col)
        top = _greater(padded(load(row, col, top, count) - load(of_cols, col, top, count), count, lowest), top)
    store(shift, 0, best_lane(top, True), 0)
    top, zero = splat(shift[0], top), total
    for col in range(0, cols, size(lowest)):
        count = min(size(lowest), cols - col)
        total = total + padded(exp(load(row, col, top, count) - load(of_cols, col, top, count) - top), count, zero)
    store(totals, 0, fold(total), 0)


def _balance(task: int, tasks: int, shape: _Shape, run: Any, least: float, given: _Operands) -> None:
    items, rows, cols, steps = shape
    first, last = share(task, tasks, items)
    lowest = splat(least, run)  # finite, so that a line of -inf sums to 0 and not to NaN
    for item in range(first, last):
        logits, out = given.logits + item * rows * cols, given.out + item * rows * cols
        totals = given.totals + item * max(rows, cols)
        for step in range(steps):
            of_cols = given.shifts + (item * steps + step) * (cols + rows)
            of_rows = of_cols + cols
            _column_shifts(logits, given.weights + item * rows, shape, lowest, totals, of_cols)
            for row in range(rows):
                _row_shift(logits + row * cols, of_cols, cols, lowest, totals + row, of_rows + row)
            for row in range(rows):
                of_rows[row] = 0 if totals[row] == 0 else of_rows[row] + math.log(totals[row])
                for col in range(0, cols, size(run)):
                    at, count = row * cols + col, min(size(run), cols - col)
                    shifted = load(logits, at, run, count) - load(of_cols, col, run, count)
                    store(out, at, shifted - splat(of_rows[row], run), count)
            logits = out


_balance_kernel = Kernel(_balance)


def balance(shape: torch.Size, steps: int, dtype: torch.dtype) -> Launch:
    """Make the exponentials of each column sum to 1 and then those of each row, `steps` times over."""
    items, rows, cols = shape
    tasks, operands = min(items, task_count(4 * steps * shape.numel())), _Operands(*[dtype] * 5)
    sizes = _Shape(items, rows, cols, steps)
    launch = _balance_kernel.bind(tasks, tasks, sizes, one_register(dtype), torch.finfo(dtype).min, operands)
    return lambda logits, *rest: launch(logits, *rest, logits.new_empty(items, max(rows, cols)))

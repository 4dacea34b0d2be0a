"""Sinkhorn's iteration in logarithms, and its gradient. A step takes one exponential of each element."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.exponential import exp
from sparsa.kernels.cpu.folding import fold
from sparsa.kernels.cpu.runtime import Kernel, share, task_count
from sparsa.kernels.cpu.simd import best_lane, fma, load, padded, size, splat, spread, store, where_better
from sparsa.kernels.cpu.tiles import one_register
from sparsa.kernels.memory import empty
from sparsa.kernels.records import Launch

# Once one side is scaled no logit exceeds 0, so a line needs its greatest subtracted only if its sum is so small
# that terms which underflowed may matter.
_SMALL = 1e-20
_MOST_TASKS = 64  # each has scratch memory of its own


class _Shape(NamedTuple):
    items: int
    rows: int
    cols: int
    steps: int
    stride: int  # of a row of scratch memory: whole registers, as reading back a masked store would stall


@helper
def _whole(scratch: Any, at: int, like: Any) -> Any:
    return load(scratch, at, like, size(like))


@helper
def _greater(a: Any, b: Any) -> Any:
    return where_better(a, b, True, a, b)


@helper
def _copy_in(source: Any, shape: _Shape, filling: Any, matrix: Any) -> None:
    for row in range(shape.rows):
        for col in range(0, shape.cols, size(filling)):
            count = min(size(filling), shape.cols - col)
            numbers = padded(load(source, row * shape.cols + col, filling, count), count, filling)
            store(matrix, row * shape.stride + col, numbers, size(filling))


@helper
def _copy_out(matrix: Any, shape: _Shape, run: Any, target: Any) -> None:
    for row in range(shape.rows):
        for col in range(0, shape.cols, size(run)):
            numbers = _whole(matrix, row * shape.stride + col, run)
            store(target, row * shape.cols + col, numbers, min(size(run), shape.cols - col))


class _Work(NamedTuple):
    """One item in scratch memory."""

    logits: Any
    of_cols: Any  # what the step takes from each column
    totals: Any  # of each column, as they add up for the next step
    terms: Any  # the exponentials of one row


@helper
def _shift_columns(work: _Work, weights: Any, shape: _Shape, lowest: Any, shifts: Any) -> None:
    """Find the logarithm of each column's sum. The totals are zeros if they are not known, and are left so."""
    logits, of_cols, totals, _ = work
    for start in range(0, shape.cols, size(lowest)):
        top = total = splat(0, lowest)
        is_known = True
        for col in range(start, min(start + size(top), shape.cols)):
            is_known &= totals[col] > _SMALL
        if not is_known:
            top = lowest
            for row in range(shape.rows):
                top = _greater(_whole(logits, row * shape.stride + start, top), top)
            for row in range(shape.rows):
                total = fma(exp(_whole(logits, row * shape.stride + start, top) - top), splat(weights[row], top), total)
            store(totals, start, total, size(top))
        store(of_cols, start, padded(top, min(size(top), shape.cols - start), splat(0, top)), size(top))
    for col in range(shape.cols):
        shifts[col] = of_cols[col] = 0 if totals[col] == 0 else of_cols[col] + math.log(totals[col])
        totals[col] = 0


@helper
def _row_terms(row: Any, work: _Work, cols: int, top: Any) -> Any:
    """Fill the terms with `exp(row - of_cols - top)`, and give their sum."""
    total = splat(0, top)
    for col in range(0, cols, size(top)):
        terms = exp(_whole(row, col, top) - _whole(work.of_cols, col, top) - top)
        store(work.terms, col, terms, size(top))
        total = total + terms
    return fold(total)


@helper
def _shift_row(row: Any, work: _Work, weight: Any, cols: int, lowest: Any, shift: Any) -> None:
    """Take the columns' shifts from a row and then its own, which goes to `shift[0]`; and add it to the totals."""
    top = splat(0, lowest)
    store(shift, 0, _row_terms(row, work, cols, top), 0)
    total = shift[0]
    if total > _SMALL:
        shift[0] = math.log(total)
    else:
        top = lowest
        for col in range(0, cols, size(top)):
            top = _greater(_whole(row, col, top) - _whole(work.of_cols, col, top), top)
        greatest = best_lane(top, True)
        store(shift, 0, _row_terms(row, work, cols, spread(greatest, top)), 0)
        total = shift[0]
        store(shift, 0, greatest, 0)
        shift[0] = 0 if total == 0 else shift[0] + math.log(total)
    scale, own = splat(0 if total == 0 else weight / total, top), splat(shift[0], top)
    for col in range(0, cols, size(top)):
        store(row, col, _whole(row, col, top) - _whole(work.of_cols, col, top) - own, size(top))
        store(work.totals, col, fma(_whole(work.terms, col, top), scale, _whole(work.totals, col, top)), size(top))


class _Operands(NamedTuple):
    logits: Any
    weights: Any
    out: Any
    shifts: Any
    scratch: Any  # for each task, a matrix and three rows


def _balance(task: int, tasks: int, shape: _Shape, run: Any, least: float, given: _Operands) -> None:
    items, rows, cols, steps, stride = shape
    first, last = share(task, tasks, items)
    lowest = splat(least, run)  # finite, so that a line of -inf sums to 0 and not to NaN
    mine = given.scratch + task * (rows + 3) * stride
    work = _Work(mine + 3 * stride, mine, mine + stride, mine + 2 * stride)
    for item in range(first, last):
        _copy_in(given.logits + item * rows * cols, shape, splat(-math.inf, run), work.logits)
        weights = given.weights + item * rows
        for col in range(stride):
            work.totals[col] = 0
        for step in range(steps):
            shifts = given.shifts + (item * steps + step) * (cols + rows)
            _shift_columns(work, weights, shape, lowest, shifts)
            for row in range(rows):
                _shift_row(work.logits + row * stride, work, weights[row], cols, lowest, shifts + cols + row)
        _copy_out(work.logits, shape, run, given.out + item * rows * cols)


class _Gradients(NamedTuple):
    grad: Any
    logits: Any  # as the last step left them
    shifts: Any
    weights: Any
    out: Any
    scratch: Any  # for each task, three matrices and two rows


class _Undoing(NamedTuple):
    """One row's part of the scratch memory."""

    grad: Any
    logits: Any
    shares: Any  # of each column's sum, in the step undone last
    owed: Any  # the gradient's sum over each column, in that step
    sums: Any  # the same, as it adds up for this step


@helper
def _undo_row(row: _Undoing, of_cols: Any, cols: int, shift: Any, weight: Any, run: Any) -> None:
    """Finish the later step's scaling of columns, and undo this step's of the row."""
    total = run
    for col in range(0, cols, size(run)):
        grad = _whole(row.grad, col, run) - _whole(row.shares, col, run) * _whole(row.owed, col, run)
        store(row.grad, col, grad, size(run))
        total = total + grad
    total, growth = spread(fold(total), run), splat(weight * math.exp(shift), run)
    for col in range(0, cols, size(run)):
        count, logits = min(size(run), cols - col), _whole(row.logits, col, run)
        chances = exp(logits)
        grad = _whole(row.grad, col, run) - chances * total
        store(row.grad, col, grad, size(run))
        store(row.sums, col, _whole(row.sums, col, run) + grad, size(run))
        store(row.shares, col, chances * growth, size(run))
        store(row.logits, col, logits + splat(shift, run) + load(of_cols, col, run, count), size(run))


def _gradient(task: int, tasks: int, shape: _Shape, run: Any, given: _Gradients) -> None:
    items, rows, cols, steps, stride = shape
    first, last = share(task, tasks, items)
    owed = given.scratch + task * (3 * rows + 2) * stride
    sums, grad = owed + stride, owed + 2 * stride
    logits, shares = grad + rows * stride, grad + 2 * rows * stride
    for item in range(first, last):
        _copy_in(given.grad + item * rows * cols, shape, run, grad)
        _copy_in(given.logits + item * rows * cols, shape, splat(-math.inf, run), logits)
        for at in range(rows * stride):
            shares[at] = 0
        for col in range(stride):
            owed[col] = sums[col] = 0
        for step in range(steps - 1, -1, -1):
            of_cols = given.shifts + (item * steps + step) * (cols + rows)
            for row in range(rows):
                line = _Undoing(grad + row * stride, logits + row * stride, shares + row * stride, owed, sums)
                _undo_row(line, of_cols, cols, of_cols[cols + row], given.weights[item * rows + row], run)
            for col in range(stride):
                owed[col], sums[col] = sums[col], 0
        for row in range(rows):
            for col in range(cols):
                given.out[(item * rows + row) * cols + col] = (
                    grad[row * stride + col] - shares[row * stride + col] * owed[col]
                )


_balance_kernel, _gradient_kernel = Kernel(_balance), Kernel(_gradient)


def _plan(shape: torch.Size, steps: int, dtype: torch.dtype) -> tuple[int, _Shape]:
    (items, rows, cols), lanes = shape, one_register(dtype).lanes
    tasks = min(items, task_count(2 * steps * shape.numel()), _MOST_TASKS)
    return tasks, _Shape(items, rows, cols, steps, -(-cols // lanes) * lanes)


def _with_scratch(launch: Launch, *shape: int) -> Launch:
    def launch_with_scratch(*tensors: Tensor) -> None:
        launch(*tensors, empty(shape, tensors[0]))

    return launch_with_scratch


def balance(shape: torch.Size, steps: int, dtype: torch.dtype) -> Launch:
    """Make the exponentials of each column sum to 1 and then those of each row, `steps` times over."""
    (tasks, sizes), operands = _plan(shape, steps, dtype), _Operands(*[dtype] * 5)
    launch = _balance_kernel.bind(tasks, tasks, sizes, one_register(dtype), torch.finfo(dtype).min, operands)
    return _with_scratch(launch, tasks, sizes.rows + 3, sizes.stride)


def balance_gradient(shape: torch.Size, steps: int, dtype: torch.dtype) -> Launch:
    """Undo the steps of `balance` one by one."""
    tasks, sizes = _plan(shape, steps, dtype)
    launch = _gradient_kernel.bind(tasks, tasks, sizes, one_register(dtype), _Gradients(*[dtype] * 6))
    return _with_scratch(launch, tasks, 3 * sizes.rows + 2, sizes.stride)

"""Passes over the rows of the matrix itself: residuals, and substitution in a triangular one."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.arguments import Memory
from sparsa.kernels.cpu.direct.structure import Entries, Structure
from sparsa.kernels.cpu.runtime import Kernel, share, task_count
from sparsa.kernels.memory import empty


class _Columns(NamedTuple):
    """An array of `(total // columns, size, columns)`, whose columns are numbered through all items."""

    total: int
    size: int
    columns: int


@helper
def _start_of(shape: _Columns, column: int) -> int:
    return column // shape.columns * shape.size * shape.columns + column % shape.columns


@helper
def _square(number: complex) -> float:
    return number.real * number.real + number.imag * number.imag


@Kernel
def _compare(task: int, tasks: int, shape: _Columns, b: Memory, product: Memory, ratios: Memory) -> None:
    first, stop = share(task, tasks, shape.total)
    for column in range(first, stop):
        start, largest, is_finite = _start_of(shape, column), 1e-300, True
        for row in range(shape.size):
            part = abs(b[start + row * shape.columns].real) + abs(b[start + row * shape.columns].imag)
            largest, is_finite = part if part > largest else largest, is_finite & (part < 1.79e308)
        scale, given, left = 1 / largest, 0.0, 0.0  # so that no square overflows or vanishes
        for row in range(shape.size):
            at = start + row * shape.columns
            given, left = given + _square(b[at] * scale), left + _square((b[at] - product[at]) * scale)
        ratios[column] = (left / given) ** 0.5 if is_finite and left != 0 else 0.0


def relative_residuals(b: Tensor, product: Tensor) -> Tensor:
    """`‖b - product‖ / ‖b‖` for each column, as `(items, 1, columns)`. It is 0 where `b` is not finite."""
    (items, size, columns), tasks = b.shape, task_count(b.numel())
    ratios = empty((items, 1, columns), b, torch.float64)
    _compare(tasks, tasks, _Columns(items * columns, size, columns), b, product, ratios)
    return ratios


class _Direction(NamedTuple):
    is_upper: int
    is_adjoint: int


@Kernel
def _substitute(task: int, tasks: int, A: Entries, values: Memory, shape: _Columns, x: Memory, how: _Direction) -> None:
    first, stop = share(task, tasks, shape.total)
    for column in range(first, stop):
        own, y, stride = values + column // shape.columns * A.nnz, x + _start_of(shape, column), shape.columns
        for step in range(A.size):
            row = step if how.is_upper == how.is_adjoint else A.size - 1 - step
            low, high = A.indptr[row] + how.is_upper, A.indptr[row + 1] + how.is_upper - 1
            value = y[row * stride]
            if how.is_adjoint:
                value /= own[A.diagonal[row]].conjugate()
                for entry in range(low, high):
                    y[A.cols[entry] * stride] -= own[entry].conjugate() * value
            else:
                for entry in range(low, high):
                    value -= own[entry] * y[A.cols[entry] * stride]
                value /= own[A.diagonal[row]]
            y[row * stride] = value


def substitute_triangular(structure: Structure, values: Tensor, b: Tensor, upper: bool, adjoint: bool) -> Tensor:
    """`A⁻¹ b` or `A⁻ᴴ b`, where `A` stores one triangle and a whole diagonal that holds no zero."""
    x, columns = b.clone(), b.shape[-1]
    shape = _Columns(structure.copies * columns, structure.size, columns)
    tasks = min(task_count(values.shape[0] * columns), -(-shape.total // min(columns, 8)))  # a cache line to a task
    _substitute(tasks, tasks, structure.entries, values, shape, x, _Direction(int(upper), int(adjoint)))
    return x

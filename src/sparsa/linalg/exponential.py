"""`expm_multiply`: `exp(A) @ b` by equal steps of a Taylor series, after Al-Mohy and Higham."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.memory import as_dtype, packed
from sparsa.linalg.implicit import one_by_one
from sparsa.linalg.krylov.operators import diagonal_of, product_of
from sparsa.linalg.shapes import Columns, as_systems, check_square, dense_operand, map_solve, working_dtype
from sparsa.linalg.systems import Systems
from sparsa.ops.operation import operation
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import untraced
from sparsa.torch_internals.tangents import outer_tangents

_POWER = 4  # ‖Bᵖ‖^(1/p) and the next bound every term from number p (p - 1) on, and may be far below ‖B‖
_LONGEST = {torch.float64: 8.0, torch.float32: 3.0}  # the norm of a step, whose terms are up to e to it times the sum
_MOST_STEPS = 100_000


def _reach(systems: Systems, shifts: Tensor) -> float:
    """A bound on `‖Bᵖ‖^(1/p)` in high powers of `B = A - shifts`, from the largest row sums of powers of `|B|`."""
    diagonal = diagonal_of(systems)
    product = product_of(systems._replace(values=systems.values.abs()), is_repeated=False)
    correction = (diagonal - shifts).abs() - diagonal.abs()
    sums, logarithms = torch.ones_like(correction), list[Tensor]()
    for _ in range(_POWER + 1):
        sums = torch.addcmul(product(sums), correction, sums)
        largest = sums.amax(1, keepdim=True).clamp(min=torch.finfo(sums.dtype).tiny)
        sums, logarithms = sums / largest, [*logarithms, largest.log()]
    means = torch.cat(logarithms, 1).cumsum(1)[:, -2:, 0] / sums.new_tensor([_POWER, _POWER + 1])
    return float(means.max().exp())


@dataclass(frozen=True)
class _Series:
    """`exp(A) = (exp(shifts / steps) T((A - shifts) / steps))^steps`, where `T` is the series up to `degree`."""

    pattern: Pattern
    steps: int
    degree: int

    def parts(self, values: Tensor) -> tuple[Systems, Tensor]:
        """`A / steps`, and the shifts for that: the mean of each diagonal, on which the result does not depend."""
        systems = Systems(self.pattern, values / self.steps)
        return systems, diagonal_of(systems._replace(values=systems.values.detach())).mean(1, keepdim=True)


def _series_for(systems: Systems) -> _Series:
    dtype = systems.values.dtype.to_real()
    reach = _reach(systems, diagonal_of(systems).mean(1, keepdim=True))
    if not reach <= _MOST_STEPS * _LONGEST[dtype]:
        raise ValueError(
            f"expm_multiply takes time in proportion to the norm of A, and {reach:.2g} is past its limit of "
            f"{_MOST_STEPS * _LONGEST[dtype]:.0e} in {dtype}: for so stiff a system, take implicit steps with solve"
        )
    steps, degree = max(math.ceil(reach / _LONGEST[dtype]), 1), _POWER * (_POWER - 1)
    while (reach / steps) ** degree / math.factorial(degree) > torch.finfo(dtype).eps:
        degree += 1
    return _Series(systems.pattern, steps, degree)


class _Stepper:
    """One step of a series. It is differentiable, which serves only derivatives past the first."""

    def __init__(self, series: _Series, values: Tensor, adjoint: bool = False) -> None:
        self.degree, (self.systems, shifts) = series.degree, series.parts(values)
        self.adjoint, self.shifts = adjoint, shifts.conj() if adjoint else shifts
        self.growth = self.shifts.exp()

    def _times(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.systems.times(x, self.adjoint), self.shifts, x, value=-1)

    def terms(self, x: Tensor) -> Iterator[Tensor]:
        """`Bʲ x / j!` for each `j` up to the degree."""
        yield x
        for power in range(1, self.degree + 1):
            yield (x := self._times(x) / power)

    def __call__(self, x: Tensor) -> Tensor:
        return functools.reduce(torch.add, self.terms(x)) * self.growth

    def with_tangent(self, x: Tensor, d_x: Tensor, change: Systems) -> tuple[Tensor, Tensor]:
        """The step, and its derivative as `B` moves by `change`."""
        total, d_total = x, d_x
        for power in range(1, self.degree + 1):
            x, d_x = self._times(x) / power, (self._times(d_x) + change.times(x)) / power
            total, d_total = total + x, d_total + d_x
        return total * self.growth, d_total * self.growth


def _backwards(step: _Stepper, x: Tensor, count: int) -> Iterator[Tensor]:
    """The first `count` states from `x` on, the last first. Bisection keeps few at a time, and computes them again."""
    if count == 1:
        yield x
        return
    middle = x
    for _ in range(count // 2):
        middle = step(middle)
    yield from _backwards(step, middle, count - count // 2)
    yield from _backwards(step, x, count // 2)


def _pairings(degree: int, like: Tensor) -> Tensor:
    """`i! j! / (i + j + 1)!`: the weight of the terms `i` of the gradient and `j` of the state in the derivative."""
    powers = range(degree + 1)
    return like.new_tensor([[1 / ((i + j + 1) * math.comb(i + j, i)) for j in powers] for i in powers])


class _Exponential(torch.autograd.Function):
    """It also gives the steps and the degree that it chose, which its derivatives cannot read from mapped values."""

    @staticmethod
    def forward(values: Tensor, b: Tensor, pattern: Pattern) -> tuple[Tensor, _Series]:
        (systems := Systems(pattern, packed(values.detach()))).require_finite()
        series = _series_for(systems)
        return _evolved(series, systems.values, packed(b.detach())), series

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.series = output[1]
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple:
        (values, b), series = ctx.saved_tensors, ctx.series
        if not ctx.needs_input_grad[0]:
            return None, _evolved(series, values, grad, adjoint=True), None
        step, back, total = _Stepper(series, values), _Stepper(series, values, adjoint=True), torch.zeros_like(values)
        weights, wide = _pairings(series.degree, b), (*b.shape[:2], b.shape[2] * (series.degree + 1))
        for x in _backwards(step, b, series.steps):
            of_grad, of_x = torch.stack([*back.terms(grad * back.growth)], 3), torch.stack([*step.terms(x)], 3)
            total, grad = (
                total + step.systems.outer((of_grad @ weights).reshape(wide), of_x.reshape(wide)),
                of_grad.sum(3),
            )
        return total / series.steps, grad, None

    @staticmethod
    def jvp(ctx: Any, d_values: Tensor, d_x: Tensor, _: None) -> tuple:
        with outer_tangents(ctx.saved_tensors) as (values, x):
            step, change = _Stepper(ctx.series, values), Systems(ctx.series.pattern, d_values / ctx.series.steps)
            for _step in range(ctx.series.steps):
                x, d_x = step.with_tangent(x, d_x, change)
            return d_x, None

    @staticmethod
    def vmap(info: Any, dims: tuple, *inputs: Any) -> tuple:
        chosen: list[_Series] = []

        def apply(*item: Any) -> Tensor:
            x, series = _Exponential.apply(*item)
            chosen.append(series)
            return x

        x, dim = one_by_one(apply, info.batch_size, dims, inputs)
        longest = _Series(inputs[2], max(each.steps for each in chosen), max(each.degree for each in chosen))
        return (x, longest), (dim, None)


def _evolved(series: _Series, values: Tensor, x: Tensor, adjoint: bool = False) -> Tensor:
    step = _Stepper(series, values, adjoint)
    for _ in range(series.steps):
        x = step(x)
    return x


@operation(map_solve)
@untraced
def expm_multiply(A: SparseTensor, b: Tensor) -> Tensor:
    """`torch.linalg.matrix_exp(A) @ b`, without the matrix. For a time `t`, pass `t * A`.

    Args:
        A: `(..., N, N)`. The time taken grows with its norm.
        b: `(..., N, K)`, whose batch broadcasts with that of `A`; or vectors, `(N,)` or of shape `A.shape[:-1]`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[0.0, 2], [0, 0]]))
        >>> sparsa.linalg.expm_multiply(A, torch.tensor([1.0, 1])).tolist()
        [3.0, 1.0]
    """
    check_square(A, "expm_multiply")
    b = dense_operand(b, "b", A.device)
    dtype = torch.promote_types(A.dtype, b.dtype)
    working, columns = working_dtype(dtype, "expm_multiply"), Columns(A.shape, b)
    (pattern, values), x = as_systems(A, working), columns.fold(as_dtype(b, working))
    x = _Exponential.apply(values, x, pattern)[0] if x.numel() else x + values[:0].sum()
    return as_dtype(columns.unfold(x), dtype)

"""The derivatives of a solve, for every method. Each is another solve by the same `Solver`, so every order follows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.memory import packed
from sparsa.linalg.systems import Solver, Systems
from sparsa.ops.convert.values import batch_of
from sparsa.pattern import Pattern
from sparsa.primitives import is_untracked
from sparsa.primitives.wiring import mapped_at
from sparsa.torch_internals import keeps_graph, nothing_intercepts, quick_apply
from sparsa.torch_internals.batched_gradients import is_batched_gradient, over_batch
from sparsa.torch_internals.tangents import outer_tangents


class Inverse:
    """The inverse of some matrices, for one set of values.

    The solver is set up by the first call that reaches plain tensors: under a transform, only a custom function does.
    """

    def __init__(self, pattern: Pattern, set_up: Callable[[Systems], Solver]) -> None:
        self.pattern, self._set_up = pattern, set_up
        self._solver: Solver | None = None
        self._mapped: Inverse | None = None

    def solver(self, values: Tensor) -> Solver:
        """The solver, given the values as plain memory."""
        if self._solver is None:
            self._solver = self._set_up(Systems(self.pattern, packed(values.detach())))
        return self._solver

    def mapped(self, size: int) -> Inverse:
        """The inverse of the larger batch that the values stand for under `torch.vmap`."""
        if self._mapped is None:
            self._mapped = Inverse(batch_of(self.pattern, (size,)), self._set_up)
        return self._mapped

    def times(self, values: Tensor, b: Tensor, adjoint: bool = False, x0: Tensor | None = None) -> Tensor:
        """`A⁻¹ b` or `A⁻ᴴ b` for `b` of `(items, size, columns)`, differentiable in `values` and `b`."""
        if is_untracked(values, b):
            return _Solve.forward(values, b, x0, self, adjoint)
        if is_batched_gradient(b):
            return over_batch(lambda b: self.times(values, b.flatten(2), adjoint).reshape(b.shape), b, 2)
        return (_apply_eagerly if nothing_intercepts() else _Solve.apply)(values, b, x0, self, adjoint)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, b: Tensor, x0: Tensor | None, inverse: Inverse, adjoint: bool) -> Tensor:
        if not b.shape[0] * b.shape[1]:
            return torch.empty_like(b)
        solver = inverse.solver(values)
        if not b.shape[2]:
            return torch.empty_like(b)
        return solver.solve(packed(b.detach()), adjoint, None if x0 is None else packed(x0.detach()))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, x: Tensor) -> None:
        values, _, _, ctx.inverse, ctx.adjoint = inputs
        ctx.save_for_backward(values, x)
        ctx.save_for_forward(values, x)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple:
        """`b̄ = A⁻ᴴ x̄`, and `Ā = -b̄ xᴴ` at the stored entries."""
        (values, x), inverse = ctx.saved_tensors, ctx.inverse
        if not keeps_graph():
            ctx.inverse = None  # a loss that is kept must not hold the factor
        if grad is None:
            return (None,) * 5
        y, for_values = inverse.times(values, grad, not ctx.adjoint), None
        if ctx.needs_input_grad[0]:
            for_values = Systems(inverse.pattern, values).outer(*((x, -y) if ctx.adjoint else (-y, x)))
        return for_values, y, None, None, None

    @staticmethod
    def jvp(ctx: Any, d_values: Tensor | None, d_b: Tensor | None, *_: object) -> Tensor:
        """`ẋ = A⁻¹ (ḃ - Ȧ x)`."""
        with outer_tangents(ctx.saved_tensors) as (values, x):
            terms = [] if d_b is None else [d_b]
            if d_values is not None:
                terms.append(Systems(ctx.inverse.pattern, d_values).times(-x, ctx.adjoint))
            return ctx.inverse.times(values, functools.reduce(torch.add, terms), ctx.adjoint)

    @staticmethod
    def vmap(
        info: Any, dims: tuple, values: Tensor, b: Tensor, x0: Tensor | None, inverse: Inverse, adjoint: bool
    ) -> tuple[Tensor, int]:
        size, at = info.batch_size, 2 if dims[0] is None else 0  # more columns, or more items
        b, guess = mapped_at(at, size, b, dims[1]), None if x0 is None else mapped_at(at, size, x0, dims[2])
        if dims[0] is not None:
            inverse, values = inverse.mapped(size), values.movedim(dims[0], 0).flatten()
        guess = None if guess is None else guess.flatten(at, at + 1)
        return inverse.times(values, b.flatten(at, at + 1), adjoint, guess).reshape(b.shape), at


_apply_eagerly = quick_apply(_Solve)

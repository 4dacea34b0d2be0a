"""The derivatives of eigenpairs, to every order. They follow from `A V = M V diag(w)` and `Vᴴ M V = I`.

Among the vectors that were asked for, they are those of a dense `eigh`. Towards the others they take a linear solve,
whose own derivatives are more such solves.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.memory import packed
from sparsa.linalg.eigen.pencils import Pencil, tie_width
from sparsa.linalg.implicit import each_gradient, one_by_one, pulled, pushed
from sparsa.torch_internals.tangents import outer_tangents


def _plain(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    return [packed(tensor.detach()) for tensor in tensors]


def _gaps(w: Tensor) -> Tensor:
    """`w[j] - w[i]` at `(i, j)`."""
    return w[:, None, :] - w[:, :, None]


def _bordered(pencil: Pencil, solution: Tensor, w: Tensor, V: Tensor, *values: Tensor) -> Tensor:
    """Column `i` times the Hermitian matrix `[[A - w[i] M, M V], [Vᴴ M, 0]]`, which is not singular."""
    y, multipliers = solution.split([pencil.size, pencil.count], 1)
    (of_A, of_M), weighted = pencil.products(y, *values), pencil.products(V, *values)[1]
    return torch.cat([of_A - of_M * w[:, None] + weighted @ multipliers, weighted.mH @ y], 1)


class _Unbordered(torch.autograd.Function):
    """The inverse of `_bordered`."""

    @staticmethod
    def forward(pencil: Pencil, *tensors: Tensor) -> Tensor:
        b, w, V, *values = _plain(tensors)
        g, parts = b.split([pencil.size, pencil.count], 1)
        return torch.cat([pencil.beside(g, w, V, *values) + V @ parts, V.mH @ g + _gaps(w) * parts], 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, solution: Tensor) -> None:
        ctx.pencil = inputs[0]
        ctx.save_for_backward(solution, *inputs[2:])
        ctx.save_for_forward(solution, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        solution, *parameters = ctx.saved_tensors
        for_b = _unbordered(ctx.pencil, grad, *parameters)
        return None, for_b, *pulled(partial(_bordered, ctx.pencil, solution), parameters, -for_b)

    @staticmethod
    def jvp(ctx: Any, _: None, d_b: Tensor, *tangents: Tensor) -> Tensor:
        with outer_tangents(ctx.saved_tensors) as (solution, *parameters):
            change = pushed(partial(_bordered, ctx.pencil, solution), parameters, tangents)
            return _unbordered(ctx.pencil, d_b - change, *parameters)

    @staticmethod
    def vmap(info: Any, dims: tuple, *inputs: Any) -> tuple:
        return one_by_one(_Unbordered.apply, info.batch_size, dims, inputs)


def _unbordered(pencil: Pencil, b: Tensor, *parameters: Tensor) -> Tensor:
    return each_gradient(lambda b: _Unbordered.apply(pencil, b, *parameters), b)


def _turn(pencil: Pencil, g: Tensor, w: Tensor, V: Tensor, *values: Tensor) -> Tensor:
    """`Σ u uᴴ g[i] / (w[i] - λ)` over all eigenpairs `λ, u` that do not tie with `w[i]`, for each column `i`.

    A tie adds nothing to a function of the space that the tied vectors span, and no other function has a derivative.
    """
    parts, is_apart = V.mH @ g, _gaps(w).abs() > tie_width(w)
    beside = _unbordered(pencil, torch.cat([g, torch.zeros_like(parts)], 1), w, V, *values)[:, : pencil.size]
    return V @ (parts * is_apart / _gaps(w).where(is_apart, 1)) - beside


def _among_ties(g: Tensor, w: Tensor, V: Tensor) -> Tensor:
    """The rest of that sum, with weights of ½: it keeps the vectors orthonormal as `M` changes."""
    return V @ ((V.mH @ g) * (_gaps(w).abs() <= tie_width(w))) / 2


class Lowest(torch.autograd.Function):
    """`pencil.lowest(*values)`."""

    @staticmethod
    def forward(pencil: Pencil, *values: Tensor) -> tuple[Tensor, Tensor]:
        return pencil.lowest(*_plain(values))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
        ctx.pencil = inputs[0]
        ctx.save_for_backward(*output, *inputs[1:])
        ctx.save_for_forward(*output, *inputs[1:])
        ctx.set_materialize_grads(False)  # the values alone need no solve

    @staticmethod
    def backward(ctx: Any, of_w: Tensor | None, of_V: Tensor | None) -> tuple:
        w, V, *values = ctx.saved_tensors
        for_A = torch.zeros_like(V) if of_w is None else V * of_w[:, None]
        for_A = for_A if of_V is None else for_A + _turn(ctx.pencil, of_V, w, V, *values)
        for_M = for_A * w[:, None] if of_V is None else for_A * w[:, None] + _among_ties(of_V, w, V)
        return None, *pulled(partial(ctx.pencil.products, V), values, (for_A, -for_M))

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Tensor | None) -> tuple[Tensor, Tensor]:
        with outer_tangents(ctx.saved_tensors) as (w, V, *values):
            tangents = [torch.zeros_like(x) if tangent is None else tangent for x, tangent in zip(values, given)]
            of_A, of_M = pushed(partial(ctx.pencil.products, V), values, tangents)
            change = of_A - of_M * w[:, None]
            return (V.conj() * change).real.sum(1), _turn(ctx.pencil, change, w, V, *values) - _among_ties(of_M, w, V)

    @staticmethod
    def vmap(info: Any, dims: tuple, *inputs: Any) -> tuple:
        return one_by_one(Lowest.apply, info.batch_size, dims, inputs)

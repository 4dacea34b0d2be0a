"""The derivatives of `log det A`. The first is `A⁻ᴴ` at the stored entries, and the later ones are made of solves."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from sparsa.linalg.direct import SquareFactors
from sparsa.linalg.gradient import Inverse
from sparsa.linalg.systems import Systems
from sparsa.ops.structure import by_position
from sparsa.primitives import gather, segment_sum
from sparsa.primitives.indices import IndexMap
from sparsa.torch_internals import keeps_graph
from sparsa.torch_internals.tangents import outer_tangents

_SLAB = 1 << 21  # numbers in the columns of an inverse that are held at once


def _at_entries(systems: Systems, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """The stored entries of the matrices that `apply` multiplies by, from a few of their columns at a time."""
    size, like, total = systems.size, systems.values, torch.zeros_like(systems.values)
    step, rows = max(_SLAB // max(systems.items * size, 1), 1), torch.arange(size, device=like.device)
    for start in range(0, size, step):
        unit = (rows[:, None] == rows[start : start + step]).to(like.dtype).expand(systems.items, -1, -1)
        total = total + systems.outer(apply(unit), unit)
    return total


def _factors(inverse: Inverse, values: Tensor) -> SquareFactors:
    return cast(SquareFactors, inverse.solver(values))


def _items(inverse: Inverse) -> IndexMap:
    return by_position(inverse.pattern, range(inverse.pattern.sparse_dim - 2))


class _OfValues(torch.autograd.Function):
    """A function `(values, inverse)` whose result is a vector that runs through the items in order."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        values, ctx.inverse = inputs
        ctx.save_for_backward(values)
        ctx.save_for_forward(values)


def _mapped(function: Callable, size: int, dim: int, values: Tensor, inverse: Inverse) -> tuple[Tensor, int]:
    out = function(values.movedim(dim, 0).flatten(), inverse.mapped(size))
    return out.view(size, len(out) // max(size, 1)), 0


class _InverseEntries(_OfValues):
    @staticmethod
    def forward(values: Tensor, inverse: Inverse) -> Tensor:
        if not len(values):
            return torch.empty_like(values)
        factors = _factors(inverse, values)
        entries = factors.inverse_entries()
        if entries is None:
            entries = _at_entries(factors.systems, lambda unit: factors.substitute(unit.contiguous(), adjoint=True))
        return entries.to(values)

    @staticmethod
    def _along(direction: Tensor, values: Tensor, inverse: Inverse) -> Tensor:
        """`-A⁻ᴴ Gᴴ A⁻ᴴ` at the stored entries. This map of `G` is its own adjoint, so it serves both modes."""
        G = Systems(inverse.pattern, direction)
        return -_at_entries(
            G, lambda unit: inverse.times(values, G.times(inverse.times(values, unit, True), True), True)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _InverseEntries._along(grad, ctx.saved_tensors[0], ctx.inverse), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with outer_tangents(ctx.saved_tensors) as (values,):
            return _InverseEntries._along(tangent, values, ctx.inverse)

    @staticmethod
    def vmap(info: Any, dims: tuple, values: Tensor, inverse: Inverse) -> tuple[Tensor, int]:
        return _mapped(_InverseEntries.apply, info.batch_size, dims[0], values, inverse)


class LogDeterminant(_OfValues):
    """`log det A` for each item, from an `Inverse` whose solver is direct."""

    @staticmethod
    def forward(values: Tensor, inverse: Inverse) -> Tensor:
        systems = Systems(inverse.pattern, values)
        if not systems.items * systems.size:
            return values.new_zeros(systems.items)
        return _factors(inverse, values).logdet().to(values, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (values,), inverse = ctx.saved_tensors, ctx.inverse
        if not keeps_graph():
            ctx.inverse = None
        return gather(grad, *_items(inverse)) * _InverseEntries.apply(values, inverse), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with outer_tangents(ctx.saved_tensors) as (values,):
            return segment_sum(_InverseEntries.apply(values, ctx.inverse).conj() * tangent, *_items(ctx.inverse))

    @staticmethod
    def vmap(info: Any, dims: tuple, values: Tensor, inverse: Inverse) -> tuple[Tensor, int]:
        return _mapped(LogDeterminant.apply, info.batch_size, dims[0], values, inverse)

"""Prepared calls: a primitive on given coordinates, checked, planned and bound once for each kind of operands."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsa.kernels.keeping import MOST_VARIANTS, remember
from sparsa.kernels.streams import is_capturing
from sparsa.torch_internals import forward_ad, guard, hide_from_dynamo, is_plain, keep_whole, nothing_intercepts


class Where:
    """The arguments that follow a primitive's operands. The coordinates keep this, so it refers to them weakly."""

    def __init__(self, coords: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        self.coords, self.numbers = [*map(weakref.ref, coords)], numbers

    def arguments(self) -> tuple:
        return (*map(operator.call, self.coords), *self.numbers)


class Routes(NamedTuple):
    """The ways to one kernel. A primitive takes `operands` tensors, then `coords` tensors of coordinates, then numbers.

    Attributes:
        prepare: From all the arguments, the kernel as a function of the operands.
        intercepted: The primitive as tracing and transforms can see it.
        eager: From the kernel and the other arguments: the primitive without a gradient, and with one.
    """

    operands: int
    coords: int
    prepare: Callable[..., Callable]
    intercepted: Callable
    eager: Callable[[Callable, Where], tuple[Callable, Callable]]


class _Variant(NamedTuple):
    fits: Callable[..., bool]
    untracked: Callable
    tracked: Callable | None
    kernel: Callable


class Call:
    """A primitive with every argument but its operands."""

    variants: tuple[_Variant, ...] = ()  # the newest first

    def __init__(self, routes: Routes, rest: Sequence[Any]) -> None:
        self.routes, self.where = routes, Where(rest[: routes.coords], rest[routes.coords :])

    @hide_from_dynamo
    def run(self, *operands: Tensor) -> Any:
        """The primitive's result."""
        if forward_ad._current_level < 0:
            for fits, untracked, tracked, _ in self.variants:
                if fits(*operands):
                    return (untracked if tracked is None or not torch.is_grad_enabled() else tracked)(*operands)
        rest = self.where.arguments()
        if not (nothing_intercepts() and all(map(is_plain, (*operands, *rest[: self.routes.coords])))):
            return self.routes.intercepted(*operands, *rest)
        _, untracked, tracked, _ = self._prepare(operands, rest)
        return (untracked if tracked is None or not torch.is_grad_enabled() else tracked)(*operands)

    def launch(self, *operands: Tensor) -> Any:
        """The kernel's results, for the library operator, which has dealt with gradients and transforms."""
        for variant in self.variants:
            if variant.fits(*operands):
                return variant.kernel(*operands)
        return self._prepare(operands, self.where.arguments()).kernel(*operands)

    def _prepare(self, operands: Sequence[Tensor], rest: tuple) -> _Variant:
        kernel = self.routes.prepare(*operands, *rest)
        for coords in rest[: self.routes.coords]:
            if streams := getattr(getattr(coords, "sparsa_plans", None), "streams", None):
                kernel = streams.reading(kernel)
        untracked, tracked = self.routes.eager(kernel, self.where)
        is_tracked = any([operand is not None and operand.requires_grad for operand in operands])
        variant = _Variant(guard(operands), untracked, tracked if is_tracked else None, kernel)
        if not is_capturing():
            self.variants = (variant, *self.variants[: MOST_VARIANTS - 1])
        return variant


def kept_call(routes: Routes, rest: tuple) -> Call:
    """The call that the coordinates keep. One on several sets of coordinates is not kept, lest it keep their plans."""
    plans = getattr(rest[0], "sparsa_plans", None) if routes.coords == 1 else None
    if plans is None:
        return Call(routes, rest)
    key = routes.prepare, rest[1:]
    return plans.calls.get(key) or remember(plans, plans.calls, key, Call(routes, rest))


_ROUTES: dict[Callable, Routes] = {}


def entry_point(name: str, routes: Routes) -> Callable[..., Any]:
    """The primitive as a function of all its arguments."""
    count = routes.operands

    def primitive(*arguments: Any) -> Any:
        if not nothing_intercepts():
            return routes.intercepted(*arguments)
        return kept_call(routes, arguments[count:]).run(*arguments[:count])

    primitive.__name__ = primitive.__qualname__ = f"sparsa_{name}"
    _ROUTES[primitive] = routes
    keep_whole(primitive)
    return primitive


def bound(primitive: Callable, *rest: Any) -> Callable[..., Any]:
    """`primitive(*operands, *rest)` as a function of the operands, for as long as the coordinates live."""
    if is_dynamo_compiling():
        return lambda *operands: primitive(*operands, *rest)
    return Call(_ROUTES[primitive], rest).run

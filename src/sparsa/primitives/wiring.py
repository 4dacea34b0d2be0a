"""How a kernel becomes a torch operation, written once for all of them.

A primitive takes its differentiable operands, then other tensors, then plain numbers and tuples. It reaches its
kernel by one of three routes: directly; through a light `autograd.Function` when only a gradient is needed; or
through a `torch.library` operator, which tracing and transforms can see.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sparsa.torch_internals import (
    in_dual_level,
    in_transform,
    is_plain,
    is_transformed,
    keep_whole,
    nothing_intercepts,
)

_library = torch.library.Library("sparsa", "DEF")


class _Static:
    """The arguments that are not tensors, boxed so that `torch.func` does not look inside."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


def _tuples(arguments: Sequence[Any]) -> list[Any]:
    return [tuple(argument) if isinstance(argument, list) else argument for argument in arguments]


def _register(schema: str, kernel: Callable, fake: Callable) -> tuple[Any, int]:
    """A library operator, and the number of tensors it takes."""
    name = _library.define(schema)
    _library.impl(name, lambda *arguments: kernel(*_tuples(arguments)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparsa::{name}", fake, lib=_library)
    return getattr(torch.ops.sparsa, name).default, schema.split("->")[0].count("Tensor")


def is_untracked(*tensors: Tensor) -> bool:
    """Whether these are plain memory that neither autograd, a transform nor a compiler follows."""
    if torch.compiler.is_compiling() or not nothing_intercepts():
        return False
    return all([is_plain(x) and not (x.requires_grad and torch.is_grad_enabled()) for x in tensors])


def _entry_point(op: Any, count: int, kernel: Callable, with_gradient: Callable | None, intercepted: Callable) -> Any:
    def call(*arguments: Any) -> Any:
        if not nothing_intercepts():
            return intercepted(*arguments)
        needs_gradient = False
        for tensor in arguments[:count]:
            if tensor is not None:
                if not is_plain(tensor):
                    return intercepted(*arguments)
                if tensor.requires_grad:
                    needs_gradient = True
        if needs_gradient and with_gradient is not None and torch.is_grad_enabled():
            return with_gradient(*arguments)
        return kernel(*arguments)

    call.__name__ = call.__qualname__ = op.name().replace("::", "_")
    keep_whole(call)
    return call


def _differentiable(op: Any, kernel: Callable, save: Callable, backward: Callable) -> Callable:
    """Give `op` its gradient, and return the light route to the same."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = kernel(*arguments)
        save(ctx, arguments, output)
        return output

    def padded_backward(ctx: Any, *grads: Any) -> tuple:
        results = backward(ctx, *grads)
        return (*results, *[None] * (len(ctx.needs_input_grad) - len(results)))

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save(ctx, _tuples(inputs), output)

    torch.library.register_autograd(op, padded_backward, setup_context=setup_context, lib=_library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward)}
    return type(op.name().split("::")[1].title().replace("_", ""), (Function,), methods).apply  # type: ignore[attr-defined]


def _mapping(rule: Callable, operands: int) -> Callable:
    """Adapt `rule(size, dims, *arguments)`, which sees where the mapped dimension of each operand is."""

    def vmap(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        if any(isinstance(dim, int) for dim in dims[operands:]):
            raise ValueError("vmap cannot map over indices: build a batched sparse tensor, and use sparsa.vmap")
        return rule(info.batch_size, dims[:operands], *arguments)

    return vmap


def mapped_at(position: int, size: int, tensor: Tensor, dim: int | None) -> Tensor:
    """`tensor` with the mapped dimension at `position`, broadcast if it has none."""
    return (tensor.expand(size, *tensor.shape) if dim is None else tensor).movedim(dim or 0, position)


class _Sum(Function):
    """`a + b`. Inside a `jvp`, an outer forward-mode transform sees only custom functions, not a plain sum."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return a + b

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad

    @staticmethod
    def jvp(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        return _Sum.apply(a, b)


def multilinear(schema: str, kernel: Callable, fake: Callable, transposes: Sequence[Callable], vmap: Callable) -> Any:
    """A primitive that is linear in each operand.

    `transposes[n](grad, shape, *arguments)` is the gradient of operand `n`, which has that shape. It is given the
    other operands conjugated.
    """
    op, count = _register(schema, kernel, fake)
    operands = len(transposes)

    def save(ctx: Any, arguments: Sequence[Any], output: Any) -> None:
        needs = ctx.needs_input_grad[:operands]
        wanted = [arguments[n] if sum(needs) > needs[n] else None for n in range(operands)]
        ctx.save_for_backward(*wanted)
        ctx.rest, ctx.shapes = arguments[operands:], [operand.shape for operand in arguments[:operands]]
        ctx.set_materialize_grads(False)  # a missing gradient is not zero: 0 * inf would be NaN

    def backward(ctx: Any, grad: Tensor | None) -> list[Tensor | None]:
        saved = [tensor if tensor is None else tensor.conj() for tensor in ctx.saved_tensors]
        return [
            transpose(grad, shape, *saved, *ctx.rest) if needed and grad is not None else None
            for transpose, shape, needed in zip(transposes, ctx.shapes, ctx.needs_input_grad)
        ]

    class Transformable(Function):
        @staticmethod
        def forward(*inputs: Any) -> Tensor:
            return op(*inputs[:-1], *inputs[-1].values)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            save(ctx, (*inputs[:-1], *inputs[-1].values), output)
            ctx.save_for_forward(*inputs[:operands])

        @staticmethod
        def backward(ctx: Any, grad: Tensor | None) -> tuple:
            return (*backward(ctx, grad), *[None] * (count - operands + 1))

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Tensor:
            saved = ctx.saved_tensors
            present = [n for n in range(operands) if tangents[n] is not None]
            return functools.reduce(
                _Sum.apply, [call(*saved[:n], tangents[n], *saved[n + 1 :], *ctx.rest) for n in present]
            )

        @staticmethod
        def vmap(info: Any, dims: Any, *inputs: Any) -> Any:
            return _mapping(vmap, operands)(info, dims, *inputs[:-1], *inputs[-1].values)

    def intercepted(*arguments: Any) -> Tensor:
        return Transformable.apply(*arguments[:count], _Static(arguments[count:]))

    call = _entry_point(op, count, kernel, _differentiable(op, kernel, save, backward), intercepted)
    return call


def constant(schema: str, kernel: Callable, fake: Callable, vmap: Callable | None = None, operands: int = 0) -> Any:
    """A primitive with no derivative. Callers detach its operands."""
    op, count = _register(schema, kernel, fake)
    if vmap is not None:
        torch.library.register_vmap(op, lambda *inputs: _mapping(vmap, operands)(*_tuples(inputs)), lib=_library)
    return _entry_point(op, count, kernel, None, op)


def fused(
    schema: str, kernel: Callable, fake: Callable, *, composite: Callable, backward: Callable, applies: Callable
) -> Any:
    """A quicker way to `composite`, which is written in other primitives and serves transforms and second derivatives.

    The kernel returns the result and what `backward(grad, result, extra, needs, *arguments)` needs besides. It is
    used where `applies(*arguments)`.
    """
    op, count = _register(schema, kernel, fake)

    def save(ctx: Any, arguments: Sequence[Any], output: Any) -> None:
        # Indices stay off the saved tensors: hooks may copy those, and a copy has no plans.
        ctx.save_for_backward(*output, *arguments[: count - 1])
        ctx.rest = arguments[count - 1 :]
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, grad: Tensor | None, _: Any) -> Sequence[Tensor | None]:
        if grad is None:
            return []
        result, extra, *tensors = ctx.saved_tensors
        needs, is_higher_order = ctx.needs_input_grad[: count - 1], torch.is_grad_enabled()
        if not (is_higher_order or is_transformed(grad)):
            return backward(grad, result, extra, needs, *tensors, *ctx.rest)
        _, pull_back, *_ = torch.func.vjp(
            lambda *wanted: composite(*_replace(tensors, needs, wanted), *ctx.rest),
            *(tensor for tensor, needed in zip(tensors, needs) if needed),
        )
        return _replace([None] * len(needs), needs, pull_back(grad))

    light = _differentiable(op, kernel, save, gradients)
    quick = _entry_point(op, count, kernel, light, op)

    def call(*arguments: Any) -> Tensor:
        if in_transform() or in_dual_level() or not applies(*arguments):
            return composite(*arguments)
        return quick(*arguments)[0]

    call.__name__ = call.__qualname__ = quick.__name__ + "_or_composite"
    keep_whole(call)
    return call


def _replace(items: Sequence[Any], where: Sequence[bool], replacements: Sequence[Any]) -> list[Any]:
    remaining = iter(replacements)
    return [next(remaining) if chosen else item for item, chosen in zip(items, where)]

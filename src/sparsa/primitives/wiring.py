"""How a kernel becomes a torch operation, written once for all of them.

A primitive reaches its prepared call by one of three routes: directly; through a light `autograd.Function` when only
a gradient is needed; or through a `torch.library` operator, which tracing and transforms can see.
"""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from sparsa.primitives.operators import Operator, tuples
from sparsa.torch_internals import (
    in_dual_level,
    in_transform,
    is_plain,
    is_transformed,
    nothing_intercepts,
)

_requires_grad = attrgetter("requires_grad")


class _Static:
    """The arguments that are not tensors, boxed so that `torch.func` does not look inside."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values


def is_untracked(*tensors: Tensor) -> bool:
    """Whether these are plain memory that neither autograd, a transform nor a compiler follows."""
    if is_dynamo_compiling() or not nothing_intercepts():
        return False
    return all(map(is_plain, tensors)) and not (torch.is_grad_enabled() and any(map(_requires_grad, tensors)))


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


def _save_factors(ctx: Any, factors: Sequence[Tensor]) -> None:
    if len(factors) == 2:  # each is needed only for the gradient of the other
        needs = ctx.needs_input_grad
        ctx.save_for_backward(factors[0] if needs[1] else None, factors[1] if needs[0] else None)
    if "shapes" not in ctx.calls:
        ctx.calls["shapes"] = [factor.shape for factor in factors]
    ctx.set_materialize_grads(False)  # a missing gradient is not zero: 0 * inf would be NaN


def _saved_factors(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    saved = ctx.saved_tensors
    return [factor if factor is None else factor.conj() for factor in saved] if grad.is_complex() else saved


def _transposed(ctx: Any, transposes: Sequence[Callable], grad: Tensor, saved: Sequence) -> list[Tensor | None]:
    """The gradient of each factor that needs one."""
    calls, needs = ctx.calls, ctx.needs_input_grad
    results: list[Tensor | None] = [None] * len(transposes)
    for n, transpose in enumerate(transposes):
        if needs[n]:
            transposed = calls.get(n) or calls.setdefault(n, transpose(calls["shapes"][n], *ctx.rest))
            results[n] = transposed(grad, *saved[:n], *saved[n + 1 :])
    return results


def multilinear(
    schema: str,
    prepare: Callable,
    fake: Callable,
    transposes: Sequence[Callable],
    vmap: Callable,
    together: Callable | None = None,
) -> Callable[..., Tensor]:
    """A primitive that is linear in each operand.

    `transposes[n](shape, *rest)` prepares the gradient of operand `n`, which has that shape, as a function of the
    result's gradient and the other operands conjugated. `together(*rest)` may prepare all the gradients as
    one function of that gradient and all the operands, which has no derivative itself.
    """
    operator = Operator(schema, prepare, fake)
    count, operands = operator.tensors, operator.operands

    def backward(ctx: Any, grad: Tensor | None) -> Sequence[Tensor | None]:
        if grad is None:
            return [None] * operands
        saved, calls, needs = _saved_factors(ctx, grad), ctx.calls, ctx.needs_input_grad
        if together and needs[0] and needs[1] and not (torch.is_grad_enabled() or is_transformed(grad)):
            if together not in calls:
                calls[together] = together(*ctx.rest)
            if calls[together] is not None:
                return calls[together](grad, *saved)
        return _transposed(ctx, transposes, grad, saved)

    class Transformable(Function):
        @staticmethod
        def forward(*inputs: Any) -> Tensor:
            return operator.op(*inputs[:-1], *inputs[-1].values)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            ctx.rest, ctx.calls = (*inputs[operands:-1], *inputs[-1].values), {}
            _save_factors(ctx, inputs[:operands])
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

    light = operator.differentiate(lambda ctx, factors, _: _save_factors(ctx, factors), backward, saves=operands == 2)
    call = operator.primitive(intercepted, lambda kernel, where: (kernel, light(kernel, where)))
    return call


def affine(
    schema: str, prepare: Callable, fake: Callable, product: Callable, transposes: Sequence[Callable]
) -> Callable[..., Tensor]:
    """`product(a, b, *rest) + bias` in one kernel, for a `multilinear` product with these `transposes`."""
    operator = Operator(schema, prepare, fake)

    def backward(ctx: Any, grad: Tensor | None) -> Sequence[Tensor | None]:
        if grad is None:
            return ()
        of_bias = grad.sum_to_size(grad.shape[-1:]) if ctx.needs_input_grad[2] else None
        return *_transposed(ctx, transposes, grad, _saved_factors(ctx, grad)), of_bias

    def intercepted(a: Tensor, b: Tensor, bias: Tensor, *rest: Any) -> Tensor:
        return product(a, b, *rest) + bias if in_transform() or in_dual_level() else operator.op(a, b, bias, *rest)

    light = operator.differentiate(lambda ctx, operands, _: _save_factors(ctx, operands[:2]), backward)
    return operator.primitive(intercepted, lambda kernel, where: (kernel, light(kernel, where)))


def constant(schema: str, prepare: Callable, fake: Callable, vmap: Callable | None = None) -> Callable[..., Any]:
    """A primitive with no derivative. Callers detach its operands."""
    operator = Operator(schema, prepare, fake)

    def stop_gradients(ctx: Any, inputs: Any, output: Any) -> None:
        """From torch 2.14 on, a graph that `make_fx` recorded has lost its `detach` calls."""
        ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else [output]))

    if operator.operands:
        operator.register(torch.library.register_autograd, lambda *_: (), setup_context=stop_gradients)
    if vmap is not None:
        rule = _mapping(vmap, operator.operands)
        operator.register(torch.library.register_vmap, lambda *inputs: rule(*tuples(inputs)))
    return operator.primitive(lambda *arguments: operator.op(*arguments), lambda kernel, *_: (kernel, kernel))


def fused(
    schema: str, prepare: Callable, fake: Callable, *, composite: Callable, backward: Callable
) -> Callable[..., Tensor]:
    """A quicker way to `composite`, which is written in other primitives and serves transforms and second derivatives.

    The kernel returns the result, or the result and one more tensor for `backward(grad, outputs, needs, *arguments)`.
    """
    operator, has_extra = Operator(schema, prepare, fake), schema.endswith("-> (Tensor, Tensor)")

    def save(ctx: Any, operands: Sequence[Tensor], output: Any) -> None:
        ctx.save_for_backward(*operands, *(output if has_extra else [output]))
        if has_extra:
            ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, grad: Tensor | None, *_: Any) -> Sequence[Tensor | None]:
        if grad is None:
            return ()
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[: operator.operands]
        tensors, outputs = saved[: operator.operands], saved[operator.operands :]
        if not (torch.is_grad_enabled() or is_transformed(grad)):
            return backward(grad, outputs, needs, *tensors, *ctx.rest)
        pull_back = torch.func.vjp(
            lambda *wanted: composite(*_replace(tensors, needs, wanted), *ctx.rest),
            *(tensor for tensor, needed in zip(tensors, needs) if needed),
        )[1]
        return _replace([None] * len(needs), needs, pull_back(grad))

    def result_of(function: Callable) -> Callable[..., Tensor]:
        return (lambda *arguments: function(*arguments)[0]) if has_extra else function

    def intercepted(*arguments: Any) -> Tensor:
        return (composite if in_transform() or in_dual_level() else result_of(operator.op))(*arguments)

    light = operator.differentiate(save, gradients)
    return operator.primitive(intercepted, lambda kernel, where: (result_of(kernel), result_of(light(kernel, where))))


def _replace(items: Sequence[Any], where: Sequence[bool], replacements: Sequence[Any]) -> list[Any]:
    remaining = iter(replacements)
    return [next(remaining) if chosen else item for item, chosen in zip(items, where)]

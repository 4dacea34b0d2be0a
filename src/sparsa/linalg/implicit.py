"""Helpers for custom functions whose derivatives are written in terms of other differentiable functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.torch_internals import pytree
from sparsa.torch_internals.batched_gradients import is_batched_gradient, over_batch


def pulled(function: Callable[..., Any], primals: Sequence[Tensor], cotangents: Any) -> tuple[Tensor, ...]:
    """The product of `cotangents` with the Jacobian of `function`."""
    return torch.func.vjp(function, *primals)[1](cotangents)


def pushed(function: Callable[..., Any], primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
    """The product of the Jacobian of `function` with `tangents`. Forward mode does not nest, so it is pulled twice."""
    out, pull = torch.func.vjp(function, *primals)[:2]
    return pulled(pull, [pytree.tree_map(torch.zeros_like, out)], tuple(tangents))[0]


def each_gradient(function: Callable[[Tensor], Tensor], grad: Tensor) -> Tensor:
    """`function(grad)`, also under `is_grads_batched`, which does not follow a custom function's rule for `vmap`."""
    if is_batched_gradient(grad):
        return over_batch(lambda grads: torch.stack([function(each) for each in grads]), grad, 0)
    return function(grad)


def one_by_one(apply: Callable[..., Any], size: int, dims: Sequence[int | None], arguments: Sequence[Any]) -> tuple:
    """The rule under `torch.vmap` that calls `apply` on each item."""
    results = [
        apply(*(x.select(dim, n) if isinstance(dim, int) else x for x, dim in zip(arguments, dims)))
        for n in range(size)
    ]
    stacked = pytree.tree_map(lambda *parts: torch.stack(parts), *results)
    return stacked, pytree.tree_map(lambda _: 0, stacked)

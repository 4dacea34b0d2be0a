"""Sharded products, on each rank's own rows. Each starts its exchange, does the local work, and then waits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.distributed.plan import Plan
from sparsa.kernels.memory import accumulator, as_dtype
from sparsa.ops.multiply.attention import attention as local_attention
from sparsa.ops.operands import for_product

# `index_add` is given distinct rows throughout, so the order of its additions cannot vary.


def _in_wide_sums(product: Callable[..., Tensor]) -> Callable[[Plan, Tensor, Tensor], Tensor]:
    """The parts of a row are added before they are rounded to a half type."""

    @functools.wraps(product)
    def call(plan: Plan, values: Tensor, x: Tensor) -> Tensor:
        values, x = for_product(values, x)
        wide = accumulator(x.dtype) if x.is_floating_point() else x.dtype
        return as_dtype(product(plan, as_dtype(values, wide), x), x.dtype)

    return call


@_in_wide_sums
def matmul(plan: Plan, values: Tensor, x: Tensor) -> Tensor:
    """`A @ x`."""
    (near, far), halo = plan.by_columns, plan.fetch(x)
    out = near.times(values, as_dtype(x, values.dtype))
    return out.index_add_(0, plan.boundary, far.times(values, as_dtype(halo(), values.dtype)))


@_in_wide_sums
def transposed_matmul(plan: Plan, values: Tensor, x: Tensor) -> Tensor:
    """`A.T @ x`."""
    (near, far), x = plan.by_columns, as_dtype(x, values.dtype)
    arrived = plan.give_back(far.transposed_times(values, plan.at_boundary(x)))
    out = near.transposed_times(values, x)
    return out.index_add_(0, plan.shared, arrived())


def sampled(plan: Plan, x: Tensor, y: Tensor) -> Tensor:
    """`x @ y.T` at each entry."""
    x, y = for_product(x, y)
    (near, far), halo = plan.by_columns, plan.fetch(y)
    out = near.spread(near.sampled(x, y))
    return out.index_add_(0, far.places, far.sampled(plan.at_boundary(x), halo()))


def attention(
    plan: Plan, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    """A softmax needs its whole row, so it is the rows with no halo that go first."""
    (inner, outer), halo_k, halo_v = plan.by_rows, plan.fetch(k), plan.fetch(v)
    inner_bias, outer_bias = (None if bias is None else part.take(bias) for part in (inner, outer))
    out = local_attention(inner.of(mask), q, k, v, bias=inner_bias, **options)
    k, v = torch.cat([k, halo_k()]), torch.cat([v, halo_v()])
    rest = local_attention(outer.of(mask), plan.at_boundary(q), k, v, bias=outer_bias, **options)
    return out.index_add(0, plan.boundary, rest)

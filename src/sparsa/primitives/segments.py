"""Gather and segment sum, which are each other's gradient; extremes and softmax over segments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels import segments as kernels
from sparsa.kernels.memory import accumulator
from sparsa.kernels.plans import Key
from sparsa.primitives.calls import bound
from sparsa.primitives.wiring import constant, fused, multilinear

gather: Callable[..., Tensor] = multilinear(
    "gather(Tensor x, Tensor coords, SymInt[] key) -> Tensor",
    kernels.gather,
    lambda x, coords, key: x.new_empty(coords.shape[1], *x.shape[1:]),
    transposes=[lambda _, *where: bound(segment_sum, *where)],
    vmap=lambda size, dims, x, *where: (gather(x.movedim(dims[0], 1), *where), 1),
)


def _fake_reduction(values: Tensor, coords: Tensor, key: Key, *_: Any) -> Tensor:
    return values.new_empty(key[-1], *values.shape[1:])


segment_sum: Callable[..., Tensor] = multilinear(
    "segment_sum(Tensor values, Tensor coords, SymInt[] key) -> Tensor",
    kernels.segment_sum,
    _fake_reduction,
    transposes=[lambda _, *where: bound(gather, *where)],
    vmap=lambda size, dims, values, *where: (segment_sum(values.movedim(dims[0], 1), *where), 1),
)

segment_count: Callable[..., Tensor] = constant(
    "segment_count(Tensor coords, SymInt[] key) -> Tensor",
    kernels.segment_count,
    lambda coords, key: coords.new_empty(key[-1], dtype=torch.int64),
)


segment_extreme: Callable[..., Tensor] = constant(
    "segment_extreme(Tensor values, Tensor coords, SymInt[] key, bool is_max, SymInt full) -> Tensor",
    kernels.segment_extreme,
    _fake_reduction,
    lambda size, dims, values, *rest: (segment_extreme(values.movedim(dims[0], 1), *rest), 1),
)


def composite_softmax(scores: Tensor, coords: Tensor, key: Key, block_dim: int | None = None) -> Tensor:
    """The softmax within each segment, and along `block_dim` of each entry."""
    wide = scores.to(accumulator(scores.dtype))
    tops = wide.detach() if block_dim is None else wide.detach().amax(block_dim, keepdim=True)
    tops = segment_extreme(tops, coords, key, True, 0).clamp(min=torch.finfo(wide.dtype).min)
    weights = (wide - gather(tops, coords, key)).exp()
    totals = segment_sum(weights if block_dim is None else weights.sum(block_dim, keepdim=True), coords, key)
    return (weights / gather(totals.masked_fill(totals == 0, 1), coords, key)).to(scores.dtype)


def _softmax_gradient(grad: Tensor, outputs: list[Tensor], needs: Any, scores: Tensor, *where: Any) -> list[Tensor]:
    weighted = grad * outputs[0]
    return [torch.addcmul(weighted, outputs[0], gather(segment_sum(weighted, *where), *where), value=-1)]


softmax: Callable[..., Tensor] = fused(
    "softmax(Tensor scores, Tensor coords, SymInt[] key) -> Tensor",
    kernels.softmax,
    lambda scores, *where: scores.new_empty(scores.shape),
    composite=composite_softmax,
    backward=_softmax_gradient,
)

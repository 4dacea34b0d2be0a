"""Gather and segment sum, which are each other's gradient; extremes and softmax over segments."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels import segments as kernels
from sparsa.kernels.backends import backend
from sparsa.kernels.memory import accumulator
from sparsa.kernels.plans import Key
from sparsa.primitives.wiring import constant, fused, is_untracked, multilinear

gather: Any = multilinear(
    "gather(Tensor x, Tensor coords, SymInt[] key) -> Tensor",
    kernels.gather,
    lambda x, coords, key: x.new_empty(coords.shape[1], *x.shape[1:]),
    transposes=[lambda grad, shape, _, *where: segment_sum(grad, *where)],
    vmap=lambda size, dims, x, *where: (gather(x.movedim(dims[0], 1), *where), 1),
)


def _fake_reduction(values: Tensor, coords: Tensor, key: Key, *_: Any) -> Tensor:
    return values.new_empty(key[-1], *values.shape[1:])


segment_sum: Any = multilinear(
    "segment_sum(Tensor values, Tensor coords, SymInt[] key) -> Tensor",
    kernels.segment_sum,
    _fake_reduction,
    transposes=[lambda grad, shape, _, *where: gather(grad, *where)],
    vmap=lambda size, dims, values, *where: (segment_sum(values.movedim(dims[0], 1), *where), 1),
)

segment_count: Any = constant(
    "segment_count(Tensor coords, SymInt[] key) -> Tensor",
    kernels.segment_count,
    lambda coords, key: coords.new_empty(key[-1], dtype=torch.int64),
)


def merged_sum(a: Tensor, b: Tensor, a_coords: Tensor, b_coords: Tensor, key: Key, sign: int) -> Tensor:
    """`segment_sum(a) + sign * segment_sum(b)`, where both have increasing ids: in one pass, if nothing is tracked."""
    if hasattr(backend(a), "place") and is_untracked(a, b):
        return kernels.merged_sum(a, b, a_coords, b_coords, key, sign)
    return (torch.add if sign > 0 else torch.sub)(segment_sum(a, a_coords, key), segment_sum(b, b_coords, key))


segment_extreme: Any = constant(
    "segment_extreme(Tensor values, Tensor coords, SymInt[] key, bool is_max, SymInt full) -> Tensor",
    kernels.segment_extreme,
    _fake_reduction,
    lambda size, dims, values, *rest: (segment_extreme(values.movedim(dims[0], 1), *rest), 1),
    operands=1,
)


def composite_softmax(scores: Tensor, coords: Tensor, key: Key, block_dim: int | None = None) -> Tensor:
    """The softmax within each segment, and along `block_dim` of each entry."""
    wide = scores.to(accumulator(scores.dtype))
    tops = wide.detach() if block_dim is None else wide.detach().amax(block_dim, keepdim=True)
    tops = segment_extreme(tops, coords, key, True, 0).clamp(min=torch.finfo(wide.dtype).min)
    weights = (wide - gather(tops, coords, key)).exp()
    totals = segment_sum(weights if block_dim is None else weights.sum(block_dim, keepdim=True), coords, key)
    return (weights / gather(totals.masked_fill(totals == 0, 1), coords, key)).to(scores.dtype)


def _softmax_gradient(grad: Tensor, weights: Tensor, _: Any, needs: Any, scores: Tensor, *where: Any) -> list[Tensor]:
    weighted = grad * weights
    return [torch.addcmul(weighted, weights, gather(segment_sum(weighted, *where), *where), value=-1)]


softmax: Any = fused(
    "softmax(Tensor scores, Tensor coords, SymInt[] key) -> (Tensor, Tensor)",
    lambda scores, *where: (kernels.softmax(scores, *where), scores.new_empty(0)),
    lambda scores, *where: (scores.new_empty(scores.shape), scores.new_empty(0)),
    composite=composite_softmax,
    backward=_softmax_gradient,
    applies=lambda scores, *_: hasattr(backend(scores), "softmax"),
)

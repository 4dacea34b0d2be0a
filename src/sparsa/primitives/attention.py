"""Attention, fused where a kernel serves it and made of the other primitives elsewhere."""

from typing import Any

from torch import Tensor

from sparsa.kernels import attention as kernels
from sparsa.kernels.backends import attention_kernels
from sparsa.kernels.memory import accumulator
from sparsa.primitives.products import sampled, spmm
from sparsa.primitives.segments import composite_softmax, softmax
from sparsa.primitives.wiring import constant, fused
from sparsa.torch_internals import keep_whole

_WHERE = "Tensor coords, SymInt[] rows, SymInt[] cols, float scale"
_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? keep"
_WIDEST_HEAD = 256  # a head must fit the registers
_WIDEST_ROW = 2048  # and all heads one generated kernel, even padded to powers of two


def _composite(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, *where: Any) -> Tensor:
    coords, rows, cols, scale = where
    is_blocked, heads, wide = q.ndim == 4, q.shape[-2], accumulator(q.dtype)
    block = (q.shape[1], k.shape[1]) if is_blocked else (1, 1)
    shape = (coords.shape[1], *(block if is_blocked else ()), heads)
    scores = sampled(q.to(wide) * scale, k.to(wide), coords, rows, cols, (q.shape[-1], heads, 0, *block), shape)
    scores = scores if bias is None else scores + bias
    weights = composite_softmax(scores, coords, rows, 2) if is_blocked else softmax(scores, coords, rows)
    weights = weights if keep is None else weights * keep
    out = spmm(weights, v.to(wide), coords, rows, cols, (v.shape[-1], heads, 0, *block), (*q.shape[:-1], v.shape[-1]))
    return out.to(q.dtype)


def _is_fused(q: Tensor, k: Tensor, v: Tensor, coords: Tensor) -> bool:
    widest = max(q.shape[-1], v.shape[-1])
    if not (coords.shape[1] > 0 and q.numel() > 0 and v.numel() > 0 and widest <= _WIDEST_HEAD):
        return False
    kernels = attention_kernels(q)
    if kernels is None or q.ndim == 3:
        return kernels is not None and q.shape[1] * widest <= _WIDEST_ROW
    return kernels.fuses_blocks(q.dtype, max(q.shape[1], k.shape[1], widest))


def _like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def _fake_out(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


_entry_gradients = constant(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? keep, Tensor out, Tensor statistics,"
    f" {_WHERE}) -> (Tensor, Tensor, Tensor, Tensor)",
    kernels.attention_backward,
    lambda grad, q, k, v, keep, out, statistics, coords, *_: _like(q, k, v, statistics[: coords.shape[1]]),
)

_entry_attention = fused(
    f"attention({_OPERANDS}, {_WHERE}) -> (Tensor, Tensor)",
    kernels.attention,
    lambda q, k, v, bias, keep, coords, *_: (
        _fake_out(q, v),
        q.new_empty(coords.shape[1] + q.shape[0], q.shape[1], dtype=accumulator(q.dtype)),
    ),
    composite=_composite,
    backward=lambda grad, outputs, needs, q, k, v, bias, keep, *where: _wanted(
        _entry_gradients(grad, q, k, v, keep, *outputs, *where), needs
    ),
)

_block_gradients = constant(
    f"block_attention_backward(Tensor grad, {_OPERANDS}, Tensor out, Tensor statistics, {_WHERE}, bool wants_bias)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    kernels.block_attention_backward,
    lambda grad, q, k, v, bias, keep, out, statistics, coords, *rest: (
        *_like(q, k, v),
        statistics.new_empty(coords.shape[1] * rest[-1], q.shape[1], *k.shape[1:3]),
    ),
)

_block_attention = fused(
    f"block_attention({_OPERANDS}, {_WHERE}) -> (Tensor, Tensor)",
    kernels.block_attention,
    lambda q, k, v, *_: (_fake_out(q, v), q.new_empty(*q.shape[:-1], 2, dtype=accumulator(q.dtype))),
    composite=_composite,
    backward=lambda grad, outputs, needs, *arguments: _wanted(
        _block_gradients(grad, *arguments[:5], *outputs, *arguments[5:], needs[3]), needs
    ),
)


def _wanted(grads: tuple[Tensor, ...], needs: tuple[bool, ...]) -> list[Tensor | None]:
    return [grad if needed else None for grad, needed in zip(grads, needs)]


def attention(q: Tensor, *arguments: Any) -> Tensor:
    """`softmax(scale * q · k + bias) * keep @ v` over the entries of each row. See `kernels.attention` for shapes."""
    if not _is_fused(q, arguments[0], arguments[1], arguments[4]):
        return _composite(q, *arguments)
    return (_block_attention if q.ndim == 4 else _entry_attention)(q, *arguments)


keep_whole(attention)

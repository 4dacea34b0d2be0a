"""Fused attention on any device.

`q` is `(rows, heads, D)`, `k` is `(cols, heads, D)` and `v` is `(cols, heads, Dv)`. `bias` is added to the scores and
`keep` multiplies the weights, for dropout; both are `(nnz, heads)` or `None`.
"""

import math

from torch import Tensor

from sparsa.kernels.backends import backend
from sparsa.kernels.memory import accumulator, empty, packed, require_fit
from sparsa.kernels.plans import Key, plans_of
from sparsa.kernels.records import Heads, Sizes


def _packed(*tensors: Tensor | None) -> tuple:
    return tuple(None if tensor is None else packed(tensor) for tensor in tensors)


def _require_fit(
    coords: Tensor, q: Tensor, k: Tensor, v: Tensor, rows: Key, cols: Key, *per_entry: Tensor | None
) -> None:
    counts = rows[-1] * q[0].numel(), cols[-1] * k[0].numel(), cols[-1] * v[0].numel()
    each = coords.shape[1] * math.prod(q.shape[1:-2]) * math.prod(k.shape[1:-1])
    require_fit(coords, *zip((q, k, v), counts), *((tensor, each) for tensor in per_entry if tensor is not None))


def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None,
    coords: Tensor, rows: Key, cols: Key, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The weighted sums, and the weight of each entry and head."""
    _require_fit(coords, q, k, v, rows, cols, bias, keep)
    heads = Heads(q.shape[1], q.shape[2], v.shape[2])
    out = empty((len(q), heads.count, heads.value_width), q)
    weights = empty((coords.shape[1], heads.count), q, accumulator(q.dtype))
    backend(q).attention(plans_of(coords).rows(rows, cols), _packed(q, k, v, bias, keep), out, weights, heads, scale)
    return out, weights


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None, out: Tensor, weights: Tensor,
    coords: Tensor, rows: Key, cols: Key, scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of `q`, `k`, `v` and the scores."""
    heads, kernels, plans = Heads(q.shape[1], q.shape[2], v.shape[2]), backend(q), plans_of(coords)
    q_grad, k_grad, v_grad, score_grad = (empty(like.shape, like) for like in (q, k, v, weights))
    operands = _packed(grad, k, v, keep, out, weights)
    kernels.attention_backward(plans.rows(rows, cols), operands, q_grad, score_grad, heads, scale)
    transposed, kept = plans.rows(cols, rows), operands[-1] if keep is None else operands[-1] * keep
    kernels.spmm(transposed, kept, operands[0], v_grad, Sizes(heads.value_width, heads.count))
    kernels.spmm(transposed, score_grad, packed(q), k_grad, Sizes(heads.key_width, heads.count))
    return q_grad, k_grad.mul_(scale), v_grad, score_grad


def block_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None,
    coords: Tensor, rows: Key, cols: Key, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`attention` with a block axis after the first of each operand; gives each row's maximum and sum, not weights."""
    _require_fit(coords, q, k, v, rows, cols, bias, keep)
    out, statistics = empty((*q.shape[:-1], v.shape[-1]), q), empty((*q.shape[:-1], 2), q, accumulator(q.dtype))
    backend(q).block_attention(plans_of(coords).rows(rows, cols), _packed(q, k, v, bias, keep), out, statistics, scale)
    return out, statistics


def block_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, out: Tensor,
    statistics: Tensor, coords: Tensor, rows: Key, cols: Key, scale: float, wants_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of `q`, `k`, `v` and, if wanted, the scores."""
    q_grad, k_grad, v_grad = (empty(like.shape, like) for like in (q, k, v))
    score_grad = empty((coords.shape[1] * wants_bias, q.shape[1], *k.shape[1:3]), statistics)
    operands, matrix = _packed(q, k, v, bias, keep, grad, out, statistics), plans_of(coords).matrix(rows, cols)
    backend(q).block_attention_backward(
        matrix, operands, (q_grad, k_grad, v_grad, score_grad if wants_bias else None), scale
    )
    return q_grad, k_grad, v_grad, score_grad

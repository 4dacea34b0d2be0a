"""Fused attention on any device.

`q` is `(rows, heads, D)`, `k` is `(cols, heads, D)` and `v` is `(cols, heads, Dv)`. `bias` is added to the scores and
`keep` multiplies the weights, for dropout; both are `(nnz, heads)` or `None`. The operands are followed by the
coordinates, the keys of the rows and the columns, and the scale.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor

from sparsa.kernels.backends import attention_kernels
from sparsa.kernels.compressed import Matrix
from sparsa.kernels.memory import accumulator, allocator, packed, require_fit
from sparsa.kernels.messages import attention as entry_attention
from sparsa.kernels.messages.passes import Where
from sparsa.kernels.plans import Key, plans_of
from sparsa.kernels.protocols import AttentionKernels

Results = Callable[..., tuple[Tensor, ...]]


def _kernels(q: Tensor) -> AttentionKernels:
    kernels = attention_kernels(q)
    if kernels is None:
        raise ValueError(f"attention is not fused for {q.dtype} on {q.device}: trace the program on that device")
    return kernels


def _packed(*tensors: Tensor | None) -> tuple:
    return tuple(None if tensor is None else packed(tensor) for tensor in tensors)


def _require_fit(where: tuple, q: Tensor, k: Tensor, v: Tensor, *per_entry: Tensor | None) -> None:
    coords, rows, cols = where[:3]
    counts = rows[-1] * q[0].numel(), cols[-1] * k[0].numel(), cols[-1] * v[0].numel()
    each = coords.shape[1] * math.prod(q.shape[1:-2]) * math.prod(k.shape[1:-1])
    require_fit(coords, *zip((q, k, v), counts), *((tensor, each) for tensor in per_entry if tensor is not None))


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, *where: Any) -> Results:
    """Prepares the weighted sums, and the statistics that their gradients need."""
    _kernels(q)  # only to refuse a device that has none
    return _on_entries(entry_attention.forward, *where)


def attention_backward(*arguments: Any) -> Results:
    """Prepares the gradients of `q`, `k`, `v` and the scores, from `grad, q, k, v, keep, out, statistics`."""
    return _on_entries(entry_attention.backward, *arguments[7:])


def _on_entries(passes: Results, coords: Tensor, rows: Key, cols: Key, scale: float) -> Results:
    # The plans keep this call, so it must not keep them or their coordinates alive.
    reference = weakref.ref(coords)
    return lambda *operands: passes(Where(cast(Tensor, reference()), rows, cols), operands, scale)


def block_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, keep: Tensor | None, *where: Any) -> Results:
    """`attention` with a block axis after the first of each operand; gives each row's maximum and sum, not weights."""
    coords, rows, cols, scale = where
    _require_fit(where, q, k, v, bias, keep)
    for_out = allocator((*q.shape[:-1], v.shape[-1]), q)
    for_statistics = allocator((*q.shape[:-1], 2), q, accumulator(q.dtype))
    kernels, plan = _kernels(q), plans_of(coords).rows(rows, cols)

    def run(*operands: Tensor) -> tuple[Tensor, ...]:
        kernels.block_attention(plan, _packed(*operands), out := for_out(), statistics := for_statistics(), scale)
        return out, statistics

    return run


def block_attention_backward(*arguments: Any) -> Results:
    """Prepares the gradients of `q, k, v` and perhaps the scores, from `grad, q, k, v, bias, keep, out, statistics`."""
    _, q, k, v, bias, keep, _, statistics, coords, rows, cols, scale, wants_bias = arguments
    _require_fit(arguments[8:], q, k, v, bias, keep)
    allocators = [allocator(like.shape, like) for like in (q, k, v)]
    allocators.append(allocator((coords.shape[1] * wants_bias, q.shape[1], *k.shape[1:3]), statistics))
    by_rows, by_columns = plans_of(coords).rows(rows, cols), plans_of(coords).rows(cols, rows)
    kernels, matrix = _kernels(q), Matrix(lambda: by_rows, lambda: by_columns)

    def run(grad: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        grads = tuple(allocate() for allocate in allocators)
        wanted = grads if wants_bias else (*grads[:3], None)
        kernels.block_attention_backward(matrix, _packed(*operands[:5], grad, *operands[5:]), wanted, scale)
        return grads

    return run

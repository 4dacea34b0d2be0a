"""Attention over the entries of a sparse mask."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from sparsa import primitives
from sparsa.arguments import broadcast
from sparsa.entries import Entries, Sharded, check_dense, check_matrix, checked_values, pattern_of, wrap
from sparsa.kernels.memory import accumulator
from sparsa.ops.arithmetic.dense_at_entries import broadcast_pattern
from sparsa.ops.mapping import broadcasting
from sparsa.ops.operands import for_product, needs_cast, product_dtype
from sparsa.ops.operation import operation, prepared
from sparsa.ops.shape.dimensions import expand
from sparsa.pattern import Pattern

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _check_shapes(pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> None:
    rows, cols = pattern.shape[-2:]
    fits = min(q.ndim, k.ndim, v.ndim) >= 3 and q.shape[-1] == k.shape[-1]
    if not (fits and (q.shape[-3], k.shape[-3], v.shape[-3]) == (rows, cols, cols)):
        raise ValueError(
            f"attention on shape {tuple(pattern.shape)} needs q (..., {rows}, H, D), k (..., {cols}, H, D) and "
            f"v (..., {cols}, H, Dv), not {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )


def _bias(A: SparseTensor, heads: int, dtype: torch.dtype) -> Tensor:
    if not (A.dtype == torch.bool or A.dtype.is_floating_point):
        raise TypeError(
            f"a mask must be a Pattern, or hold bools or floats, not {A.dtype}: pass A.pattern for its positions"
        )
    if tuple(A.dense_shape) not in ((), (1,), (heads,)):
        raise ValueError(
            f"a mask may hold a value for each of the {heads} heads, not dense shape {tuple(A.dense_shape)}"
        )
    values = A.values if A.dense_dim else A.values[..., None]
    if values.dtype == torch.bool:
        values = torch.zeros_like(values, dtype=dtype).masked_fill(~values, -math.inf)
    return values.to(dtype).expand(*values.shape[:-1], heads)


class _Recipe(NamedTuple):
    """The shape of the scores; and for `q`, `k` and `v` the shape to expand to and the kernel's, if they differ."""

    shape: tuple[int, ...]
    heads: int
    is_broadcast: bool
    is_cast: bool
    views: list[tuple[tuple[int, ...], tuple[int, ...]] | None]


def _prepare(pattern: Pattern, q: Tensor, k: Tensor, v: Tensor) -> _Recipe:
    check_matrix(pattern, "attention")
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_dense(x, name, pattern.device)
    _check_shapes(pattern, q, k, v)
    if not (dtype := product_dtype(q, k, v)).is_floating_point:
        raise TypeError(f"attention needs real floating-point q, k and v, not {dtype}")
    batch = broadcast(pattern.shape[:-2], q.shape[:-3], k.shape[:-3], v.shape[:-3])
    (heads,), shape = broadcast(q.shape[-2:-1], k.shape[-2:-1], v.shape[-2:-1]), (*batch, *pattern.shape[-2:])
    views: list = []
    for x, dim in ((q, -2), (k, -1), (v, -1)):
        inner = (*([pattern.block[dim]] if pattern.block else []), heads, x.shape[-1])
        flat = (math.prod(batch) * pattern.grid[dim], *inner)
        is_flat = not batch and tuple(x.shape) == flat
        views.append(None if is_flat else ((*batch, x.shape[-3], heads, x.shape[-1]), flat))
    return _Recipe(shape, heads, shape != tuple(pattern.shape), needs_cast(q, k, v), views)


@operation(broadcasting(2, 3, 3, 3))
def attention(
    A: SparseTensor | Pattern, q: Tensor, k: Tensor, v: Tensor, *,
    scale: float | None = None, bias: Tensor | None = None, dropout_p: float = 0.0,
) -> Tensor:  # fmt: skip
    """`softmax(scale * q · k + bias) @ v` over the stored entries of each row; 0 for a row with none.

    Args:
        A: Read like torch's `attn_mask`: a `Pattern`; a bool tensor, whose `False` entries are left out; or a float
            tensor, whose values are added to the scores. It may hold one for each head. A repeat is a parallel edge.
        q: Queries, `(..., N, H, D)`.
        k: Keys, `(..., M, H, D)`.
        v: Values, `(..., M, H, Dv)`.
        scale: By default `D ** -0.5`.
        bias: Added to the scores; shaped like the values of a float `A`.
        dropout_p: The chance of dropping each weight, drawn from torch's generator.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> q, v = torch.zeros(2, 1, 4), torch.tensor([[[1.0]], [[3.0]]])
        >>> sparsa.attention(A.pattern, q, q, v).flatten().tolist()
        [1.0, 2.0]
    """
    if isinstance(A, Sharded):
        return A.attention(q, k, v, scale=scale, bias=bias, dropout_p=dropout_p)
    pattern = pattern_of(A)
    shape, heads, is_broadcast, is_cast, views = prepared(_prepare, (), pattern, q, k, v)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {dropout_p}")
    q, k, v = (
        x if view is None else x.expand(view[0]).reshape(view[1])
        for x, view in zip(for_product(q, k, v) if is_cast else (q, k, v), views)
    )
    masks = [A] if isinstance(A, Entries) else []
    if bias is not None:
        masks.append(wrap(pattern, checked_values(pattern, bias)))
    biases = [_bias(expand(mask, *shape, *mask.dense_shape), heads, accumulator(q.dtype)) for mask in masks]
    pattern, block = broadcast_pattern(pattern, shape) if is_broadcast else pattern, pattern.block or ()
    rows, cols = pattern.line_keys()
    keep = None
    if dropout_p:
        keep = torch.nn.functional.dropout(
            q.new_ones(pattern.nnz, *block, heads, dtype=accumulator(q.dtype)), dropout_p
        )
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    out = primitives.attention(
        q, k, v, sum(biases[1:], biases[0]) if biases else None, keep, pattern.raw_coords, rows, cols, scale
    )
    return out.reshape(*shape[:-1], heads, v.shape[-1]) if block or len(shape) > 2 else out

"""Matrix products: `@` and its named forms. Batch dimensions broadcast, and one launch serves them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import Entries, Sharded, check_dense, check_sparse, operation, pattern_of, wrap
from sparsa.ops.arithmetic.binary import mul
from sparsa.ops.arithmetic.dense_at_entries import broadcast_pattern
from sparsa.ops.convert.storage import coalesce
from sparsa.ops.convert.values import resize
from sparsa.ops.multiply.contraction import contract_any, mask_pattern, product_operands
from sparsa.ops.multiply.dense_contraction import Labels, Product, contract, product_recipe, run_product, sample
from sparsa.ops.multiply.sparse_contraction import contract_sparse
from sparsa.ops.operands import cached_on_shapes, for_product
from sparsa.ops.shape.dimensions import check_matrix, expand
from sparsa.ops.shape.indexing import indexed
from sparsa.ops.shape.triangles import is_full_diagonal
from sparsa.pattern import Pattern, shape_of
from sparsa.primitives import is_untracked
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def batch_labels(shape: Sequence[int], batch: Sequence[int], owner: str) -> Labels:
    """Labels that match `shape` with the `batch` it broadcasts to. A broadcast dimension matches nothing."""
    return tuple([dim if shape[dim] == batch[dim] else (owner, dim) for dim in range(-len(shape), 0)])


def matmul_labels(a_shape: Sequence[int], b_shape: Sequence[int]) -> tuple[Labels, Labels, Labels]:
    """The labels of the operands and the result of `torch.matmul`."""
    shapes = f"shapes {tuple(a_shape)} and {tuple(b_shape)}" if not torch.compiler.is_compiling() else "these shapes"
    if not (len(a_shape) and len(b_shape)):
        raise ValueError(f"cannot multiply {shapes} as matrices: to scale by a number, use *")
    if a_shape[-1] != b_shape[-2 if len(b_shape) > 1 else -1]:
        raise ValueError(f"cannot multiply {shapes}: the first must have as many columns as the second has rows")
    batch = broadcast(a_shape[:-2], b_shape[:-2])
    rows, cols = ("row",) * (len(a_shape) > 1), ("col",) * (len(b_shape) > 1)
    a_batch, b_batch = batch_labels(a_shape[:-2], batch, "a"), batch_labels(b_shape[:-2], batch, "b")
    return (*a_batch, *rows, "inner"), (*b_batch, "inner", *cols), (*range(-len(batch), 0), *rows, *cols)


cached_labels = cached_on_shapes(matmul_labels)


@cached_on_shapes
def _matmul_recipe(axes: Labels, grid: Sequence[int], block: Any, x_shape: Sequence[int]) -> Product:
    return product_recipe(axes, grid, block, (), x_shape, *matmul_labels(shape_of(grid, block), x_shape))


def refuse_hybrid(name: str, instead: str, *operands: Any) -> None:
    """Libraries disagree on what a matrix product of a hybrid tensor is, so the caller must say."""
    for operand in operands:
        if isinstance(operand, Entries) and operand.dense_dim:
            raise ValueError(
                f"{name} is ambiguous for a hybrid tensor of shape {tuple(operand.shape)}: "
                f"use {instead} for a product in each channel, or einsum"
            )


@untraced
def _scaled(A: SparseTensor, D: SparseTensor, dim: int) -> SparseTensor:
    """`D @ A` for `dim=-2` and `A @ D` for `dim=-1`, where `D` holds a whole diagonal."""
    length, size = min(D.shape[-2:]), D.shape[dim]
    factors = D.values.reshape(*D.shape[:-2], length).unsqueeze(-3 - dim)
    A = mul(A if A.shape[dim] == length else indexed(A, (..., slice(length), *[slice(None)] * (-1 - dim))), factors)
    if size != length:
        A = resize(A, (*A.shape[:-2], size, A.shape[-1]) if dim == -2 else (*A.shape[:-1], size))
    return coalesce(A)


@operation
def matmul(a: Any, b: Any, *, sparse: bool = False) -> Any:
    """`a @ b`, as `torch.matmul`. Two sparse operands give a coalesced sparse result.

    With one dense operand the result is dense. `sparse=True` makes it a sparse matrix that holds only the rows that
    `a` occupies, or the columns that `b` does.
    """
    if isinstance(a, Entries) and isinstance(b, Tensor) and not sparse:
        pattern = a.pattern
        if a._values.ndim == (1 if pattern.block is None else 3):  # the common case, by the shortest way
            check_dense(b, "the second operand", a._values.device)
            a, b = for_product(a, b)
            pattern = a._pattern
            return run_product(_matmul_recipe(pattern.axes, pattern.grid, pattern.block, b.shape), a, b)
    if isinstance(a, Sharded) and not sparse:
        return a.matmul(b)
    a, b = product_operands(a, b)
    refuse_hybrid("@", "bspmm", a, b)
    a_labels, b_labels, out_labels = cached_labels(a.shape, b.shape)
    if isinstance(a, Entries) and isinstance(b, Entries) and min(a.ndim, b.ndim) > 1:
        if is_full_diagonal(a.pattern):
            return _scaled(b, a, -2)  # type: ignore[arg-type]
        if is_full_diagonal(b.pattern):
            return _scaled(a, b, -1)  # type: ignore[arg-type]
    return contract_any(a, a_labels, b, b_labels, out_labels, sparse)


@operation
def spspmm(A: SparseTensor, B: SparseTensor, mask: SparseTensor | Pattern | None = None) -> SparseTensor:
    """`A @ B` for two sparse operands. With `mask`, just its positions are computed and stored.

    The pattern of the result is kept for as long as the patterns of both operands live.
    """
    check_sparse(A, B)
    refuse_hybrid("spspmm", "bspspmm", A, B)
    return matmul(A, B) if mask is None else _channel_product(A, B, mask)


@untraced
def _channel_product(A: SparseTensor, B: SparseTensor, mask: Any) -> SparseTensor:
    A, B = for_product(A, B)
    a_labels, b_labels, out_labels = cached_labels(A.pattern.shape, B.pattern.shape)
    if mask is not None:
        sizes = dict(zip(a_labels + b_labels, (*A.pattern.shape, *B.pattern.shape)))
        mask = mask_pattern(mask, [sizes[label] for label in out_labels], A.device)
    return contract_sparse(A, a_labels, B, b_labels, out_labels, mask)


@operation
def bspspmm(A: SparseTensor, B: SparseTensor, mask: SparseTensor | Pattern | None = None) -> SparseTensor:
    """A sparse product for each trailing channel: `(..., N, K, H)` with `(..., K, M, H)` gives `(..., N, M, H)`."""
    check_sparse(A, B)
    check_matrix(A, "bspspmm")
    check_matrix(B, "bspspmm")
    return _channel_product(A, B, mask)


def _channel_labels(shape: Sequence[int], channels: Sequence[int], owner: str) -> Labels:
    return tuple([("channel", label) for label in batch_labels(shape, channels, owner)])


@operation
def bspmm(A: SparseTensor, X: Tensor) -> Tensor:
    """A product for each trailing channel: `A (..., N, M, H)` with `X (..., M, F, H)` gives `(..., N, F, H)`.

    A 2-D `X (M, H)` is the vector form, and gives `(..., N, H)`. A plain `A` serves every channel.
    """
    check_sparse(A)
    check_matrix(A, "bspmm")
    A, X = product_operands(A, X)
    check_dense(X, "X", A.device)
    split = X.ndim - max(A.dense_dim, 1)
    if split < 1:
        raise ValueError(
            f"bspmm needs X of shape (..., M, F, H) or (M, H) for A of {tuple(A.shape)}, not {tuple(X.shape)}"
        )
    a_labels, x_labels, out_labels = cached_labels(A.pattern.shape, X.shape[:split])
    channels = broadcast(A.dense_shape, X.shape[split:])
    a_channels, x_channels = (
        _channel_labels(A.dense_shape, channels, "a"),
        _channel_labels(X.shape[split:], channels, "b"),
    )
    return contract(
        A, a_labels + a_channels, X, x_labels + x_channels, out_labels + _channel_labels(channels, channels, "")
    )


def _sampled_product(A: SparseTensor | Pattern, X: Tensor, Y: Tensor, channel_dims: int, name: str) -> SparseTensor:
    pattern = pattern_of(A)
    check_matrix(pattern, name)
    check_dense(X, "X", pattern.device)
    check_dense(Y, "Y", pattern.device)
    *scale, X, Y = for_product(A, X, Y) if isinstance(A, Entries) else for_product(X, Y)
    own_shape = shape_of(pattern.grid, pattern.block)
    shape, labels, x_labels, y_labels = _sample_labels(own_shape, X.shape, Y.shape, channel_dims, name)
    if not scale:
        pattern = broadcast_pattern(pattern, shape)
        return wrap(pattern, sample(pattern, labels, X, x_labels, Y, y_labels))
    S = scale[0] if own_shape == shape else expand(scale[0], *shape, *scale[0].dense_shape)
    values, factors = sample(S._pattern, labels, X, x_labels, Y, y_labels), S._values
    if values.shape == factors.shape and is_untracked(values, factors):
        return wrap(S._pattern, values.mul_(factors))
    if S.dense_dim:
        broadcast(S.dense_shape, values.shape[values.ndim - channel_dims :])
    return wrap(S._pattern, values * (factors[..., None] if S.dense_dim < channel_dims else factors))


@cached_on_shapes
def _sample_labels(
    shape: Sequence[int], x_shape: Sequence[int], y_shape: Sequence[int], channel_dims: int, name: str
) -> tuple:
    x, y = (sizes[: len(sizes) - channel_dims] for sizes in (x_shape, y_shape))
    if min(len(x), len(y)) < 2 or (x[-2], x[-1], y[-1]) != (shape[-2], y[-2], shape[-1]):
        channel = ", H" * channel_dims
        raise ValueError(
            f"{name} on shape {tuple(shape)} needs X (..., {shape[-2]}, K{channel}) "
            f"and Y (..., K, {shape[-1]}{channel}), "
            f"not {tuple(x_shape)} and {tuple(y_shape)}"
        )
    batch, channels = broadcast(shape[:-2], x[:-2], y[:-2]), broadcast(x_shape[len(x) :], y_shape[len(y) :])
    return (
        (*batch, *shape[-2:]),
        (*range(-len(batch), 0), "row", "col", *_channel_labels(channels, channels, "")),
        (*batch_labels(x[:-2], batch, "a"), "row", "inner", *_channel_labels(x_shape[len(x) :], channels, "a")),
        (*batch_labels(y[:-2], batch, "b"), "inner", "col", *_channel_labels(y_shape[len(y) :], channels, "b")),
    )


@operation
def sddmm(A: SparseTensor | Pattern, X: Tensor, Y: Tensor) -> SparseTensor:
    """`A * (X @ Y)`, computed only at the entries of `A`, for `X (..., N, K)` and `Y (..., K, M)`.

    A `Pattern` counts as all ones. `Y` is read by columns, so the transpose of a contiguous matrix needs no copy.
    """
    if isinstance(A, Sharded):
        return A.sddmm(X, Y)
    refuse_hybrid("sddmm", "bsddmm", A)
    return _sampled_product(A, X, Y, 0, "sddmm")


@operation
def bsddmm(A: SparseTensor | Pattern, X: Tensor, Y: Tensor) -> SparseTensor:
    """`sddmm` for each trailing channel: `X (..., N, K, H)` with `Y (..., K, M, H)` gives `(..., N, M, H)`."""
    if isinstance(A, Entries) and A.dense_dim > 1:
        raise ValueError(
            f"bsddmm takes one channel dimension, but A has {tuple(A.dense_shape)}: flatten them, or use einsum"
        )
    return _sampled_product(A, X, Y, 1, "bsddmm")

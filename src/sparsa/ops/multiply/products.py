"""Matrix products: `@` and its named forms. Batch dimensions broadcast, and one launch serves them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from numpy import ndarray
from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import Entries, Sharded, check_matrix, check_sparse
from sparsa.ops.arithmetic.binary import mul
from sparsa.ops.convert.storage import coalesce
from sparsa.ops.mapping import Axis, broadcasting, with_columns
from sparsa.ops.multiply.contraction import contract_any, map_product, mask_pattern, product_operands
from sparsa.ops.multiply.dense_contraction import Labelling, Labels, prepare_product
from sparsa.ops.multiply.sparse_contraction import contract_sparse
from sparsa.ops.operands import cached_on_shapes, for_product
from sparsa.ops.operation import operation, prepared
from sparsa.ops.shape.bounds import resize
from sparsa.ops.shape.slicing import part_of
from sparsa.ops.shape.triangles import is_full_diagonal
from sparsa.pattern import Pattern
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
    A = mul(A if A.shape[dim] == length else part_of(A, dim, slice(length)), factors)
    if size != length:
        A = resize(A, (*A.shape[:-2], size, A.shape[-1]) if dim == -2 else (*A.shape[:-1], size))
    return coalesce(A)


def _label_matmul(A: SparseTensor, x: Tensor, is_sparse_first: bool) -> Labelling:
    refuse_hybrid("@", "bspmm", A)
    if is_sparse_first:
        return cached_labels(A.shape, x.shape)
    x_labels, a_labels, out_labels = cached_labels(x.shape, A.shape)
    return a_labels, x_labels, out_labels


def _map_matmul(axis: Axis, call: Callable, a: Any, b: Any, *, sparse: bool = False) -> Any:
    refuse_hybrid("@", "bspmm", a, b)
    return map_product(axis, a, b, matmul_labels(a.shape, b.shape), sparse)


_TORCH_PRODUCTS = torch.matmul, torch.mm, torch.bmm, torch.mv, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__


@overload
def matmul(a: SparseTensor, b: SparseTensor, *, sparse: bool = False) -> SparseTensor: ...
@overload
def matmul(a: SparseTensor, b: Tensor | ndarray, *, sparse: Literal[False] = False) -> Tensor: ...
@overload
def matmul(a: SparseTensor, b: Tensor, *, sparse: Literal[True]) -> SparseTensor: ...
@overload
def matmul(a: Tensor, b: SparseTensor | Tensor, *, sparse: Literal[False] = False) -> Tensor: ...
@overload
def matmul(a: Any, b: Any, *, sparse: bool = False) -> Any: ...
@operation(_map_matmul, _TORCH_PRODUCTS)
def matmul(a: Any, b: Any, *, sparse: bool = False) -> Any:
    """`out[..., i, j] = Σ a[..., i, k] * b[..., k, j]`, as `torch.matmul`; also `a @ b`.

    Two sparse operands give a coalesced sparse result. With a dense one the result is dense.

    Args:
        a: `(..., N, K)` or `(K,)`, sparse or dense.
        b: `(..., K, M)` or `(K,)`, sparse or dense.
        sparse: Beside a dense operand, give a sparse matrix of only the rows that `a` occupies, or the columns of
            `b`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> (A @ torch.tensor([1.0, 10])).tolist()
        [1.0, 32.0]
    """
    if not sparse:
        if isinstance(a, Entries) and isinstance(b, Tensor):
            return prepared(prepare_product, (_label_matmul, True), a, b)(a, b)
        if isinstance(a, Tensor) and isinstance(b, Entries):
            return prepared(prepare_product, (_label_matmul, False), b, a)(b, a)
        if isinstance(a, Sharded):
            return a.matmul(b)
    a, b = product_operands(a, b)
    refuse_hybrid("@", "bspmm", a, b)
    labels = cached_labels(a.shape, b.shape)
    if isinstance(a, Entries) and isinstance(b, Entries) and min(a.ndim, b.ndim) > 1:
        if is_full_diagonal(a.pattern):
            return _scaled(b, a, -2)  # type: ignore[arg-type]
        if is_full_diagonal(b.pattern):
            return _scaled(a, b, -1)  # type: ignore[arg-type]
    return contract_any(a, b, labels, sparse)


@operation(broadcasting(2, 2, masked=True))
def spspmm(A: SparseTensor, B: SparseTensor, mask: SparseTensor | Pattern | None = None) -> SparseTensor:
    """`A @ B` for two sparse operands: `(..., N, M)`, coalesced unless it is masked.

    Args:
        A: `(..., N, K)`.
        B: `(..., K, M)`.
        mask: Compute the product at its entries alone. The result has its pattern, so the values line up with the
            mask's.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.spspmm(A, A, mask=sparsa.Pattern([[1, 0], [1, 0]])).values.tolist()
        [9.0, 1.0]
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


@operation(broadcasting(2, 2, masked=True))
def bspspmm(A: SparseTensor, B: SparseTensor, mask: SparseTensor | Pattern | None = None) -> SparseTensor:
    """A sparse product for each trailing channel: `out[..., h] = A[..., h] @ B[..., h]`, of shape `(..., N, M, H)`.

    Args:
        A: `(..., N, K, H)`, with dense channels.
        B: `(..., K, M, H)`. Channels broadcast.
        mask: As in `spspmm`.

    Examples:
        >>> H = sparsa.eye(2).with_values(torch.tensor([[1.0, 2], [3, 4]]))
        >>> sparsa.bspspmm(H, H).values.tolist()
        [[1.0, 4.0], [9.0, 16.0]]
    """
    check_sparse(A, B)
    check_matrix(A, "bspspmm")
    check_matrix(B, "bspspmm")
    return _channel_product(A, B, mask)


def channel_labels(shape: Sequence[int], channels: Sequence[int], owner: str) -> Labels:
    return tuple([("channel", label) for label in batch_labels(shape, channels, owner)])


def _label_bspmm(A: SparseTensor, X: Tensor) -> Labelling:
    check_matrix(A, "bspmm")
    split = X.ndim - max(A.dense_dim, 1)
    if split < 1:
        raise ValueError(
            f"bspmm needs X of shape (..., M, F, H) or (M, H) for A of {tuple(A.shape)}, not {tuple(X.shape)}"
        )
    a_labels, x_labels, out_labels = cached_labels(A.pattern.shape, X.shape[:split])
    channels = broadcast(A.dense_shape, X.shape[split:])
    a_channels, x_channels = (
        channel_labels(A.dense_shape, channels, "a"),
        channel_labels(X.shape[split:], channels, "b"),
    )
    return a_labels + a_channels, x_labels + x_channels, out_labels + channel_labels(channels, channels, "")


@operation(with_columns(has_channels=True))
def bspmm(A: SparseTensor, X: Tensor) -> Tensor:
    """A product for each trailing channel: `out[..., h] = A[..., h] @ X[..., h]`, of shape `(..., N, F, H)`.

    Args:
        A: `(..., N, M, H)`, with dense channels. A plain matrix serves every channel.
        X: `(..., M, F, H)`; or the vector form `(M, H)`, which gives `(..., N, H)`.

    Examples:
        >>> H = sparsa.eye(2).with_values(torch.tensor([[1.0, 2], [3, 4]]))
        >>> sparsa.bspmm(H, torch.ones(2, 2)).tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """
    check_sparse(A)
    return prepared(prepare_product, (_label_bspmm,), A, X)(A, X)

"""Products of dense matrices, computed only at the entries of a sparse one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import Entries, Sharded, check_dense, check_matrix, pattern_of, wrap
from sparsa.ops.arithmetic.dense_at_entries import broadcast_pattern
from sparsa.ops.mapping import Axis, broadcasting
from sparsa.ops.multiply.dense_contraction import prepare_sample
from sparsa.ops.multiply.products import batch_labels, channel_labels, refuse_hybrid
from sparsa.ops.operands import cached_on_shapes, for_product, needs_cast
from sparsa.ops.operation import operation, prepared
from sparsa.ops.shape.dimensions import expand
from sparsa.pattern import Pattern, shape_of
from sparsa.primitives import is_untracked

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _prepare(A: SparseTensor | Pattern, X: Tensor, Y: Tensor, name: str) -> Callable[..., SparseTensor]:
    pattern, has_values, channel_dims = pattern_of(A), isinstance(A, Entries), int(name == "bsddmm")
    if not channel_dims:
        refuse_hybrid("sddmm", "bsddmm", A)
    elif isinstance(A, Entries) and A.dense_dim > 1:
        raise ValueError(
            f"bsddmm takes one channel dimension, but A has {tuple(A.dense_shape)}: flatten them, or use einsum"
        )
    check_matrix(pattern, name)
    check_dense(X, "X", pattern.device)
    check_dense(Y, "Y", pattern.device)
    if X.ndim == Y.ndim == 1 and not channel_dims:
        return lambda A, X, Y: sddmm(A, X[:, None], Y[None])
    own_shape = shape_of(pattern.grid, pattern.block)
    shape, labels, x_labels, y_labels = _sample_labels(own_shape, X.shape, Y.shape, channel_dims, name)

    def broadcasting_and_promoting(A: Any, X: Tensor, Y: Tensor) -> SparseTensor:
        if has_values:
            A, X, Y = for_product(expand(A, *shape, *A.dense_shape), X, Y)
        else:
            A, (X, Y) = broadcast_pattern(A, shape), for_product(X, Y)
        return prepared(_prepare, (name,), A, X, Y)(A, X, Y)

    if shape != own_shape or needs_cast(*([A, X, Y] if has_values else [X, Y])):  # type: ignore[arg-type]
        return broadcasting_and_promoting
    products = prepare_sample(pattern, X, Y, x_labels, y_labels, labels)
    if not isinstance(A, Entries):
        return lambda pattern, X, Y: wrap(pattern, products(X, Y))
    broadcast(A.dense_shape, X.shape[X.ndim - channel_dims :], Y.shape[Y.ndim - channel_dims :])
    needs_channel = A.dense_dim < channel_dims

    def run(A: SparseTensor, X: Tensor, Y: Tensor) -> SparseTensor:
        values, factors = products(X, Y), A._values[..., None] if needs_channel else A._values
        has_room = values.shape == factors.shape and is_untracked(values, factors)
        return wrap(A._pattern, values.mul_(factors) if has_room else values * factors)

    return run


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
        (*range(-len(batch), 0), "row", "col", *channel_labels(channels, channels, "")),
        (*batch_labels(x[:-2], batch, "a"), "row", "inner", *channel_labels(x_shape[len(x) :], channels, "a")),
        (*batch_labels(y[:-2], batch, "b"), "inner", "col", *channel_labels(y_shape[len(y) :], channels, "b")),
    )


def _map_sddmm(axis: Axis, call: Callable, A: Any, X: Tensor, Y: Tensor) -> Any:
    return broadcasting(2, 2, 2)(axis, call, A, *((X[:, None], Y[None]) if X.ndim == Y.ndim == 1 else (X, Y)))


@operation(_map_sddmm)
def sddmm(A: SparseTensor | Pattern, X: Tensor, Y: Tensor) -> SparseTensor:
    """`A * (X @ Y)`, computed only at the entries of `A`, and on its pattern.

    Args:
        A: `(..., N, M)`. A `Pattern` counts as all ones.
        X: `(..., N, K)`. Two vectors, `(N,)` and `(M,)`, give their outer product.
        Y: `(..., K, M)`. It is read by columns, so the transpose of a contiguous matrix needs no copy.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> x = torch.tensor([[1.0], [10]])
        >>> sparsa.sddmm(A, x, x.T).values.tolist()
        [1.0, 20.0, 300.0]
    """
    if isinstance(A, Sharded):
        return A.sddmm(X, Y)
    return prepared(_prepare, ("sddmm",), A, X, Y)(A, X, Y)


@operation(broadcasting(2, 3, 3))
def bsddmm(A: SparseTensor | Pattern, X: Tensor, Y: Tensor) -> SparseTensor:
    """`sddmm` for each trailing channel: `out[..., h] = A[..., h] * (X[..., h] @ Y[..., h])`.

    Args:
        A: `(..., N, M)`, perhaps with `H` dense channels; or a `Pattern`.
        X: `(..., N, K, H)`.
        Y: `(..., K, M, H)`.

    Examples:
        >>> sparsa.bsddmm(sparsa.eye(2), torch.ones(2, 3, 4), torch.ones(3, 2, 4)).values.shape
        torch.Size([2, 4])
    """
    return prepared(_prepare, ("bsddmm",), A, X, Y)(A, X, Y)

"""The softmax of the stored entries."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sparsa import primitives
from sparsa.arguments import as_dim
from sparsa.entries import wrap
from sparsa.ops.convert.storage import in_blocks_of, unblocked
from sparsa.ops.mapping import Axis, shifted_dim
from sparsa.ops.operands import cast
from sparsa.ops.operation import operation, prepared, serving
from sparsa.ops.shape.dimensions import value_dim
from sparsa.ops.structure import by_position, is_modest, occupied
from sparsa.primitives import bound

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _prepare(A: SparseTensor, dim: int | None) -> Callable[[SparseTensor], SparseTensor]:
    if not A.dtype.is_floating_point:
        raise TypeError(f"softmax needs floating-point values, not {A.dtype}: convert them with .to()")
    pattern, along = A.pattern, as_dim(A.sparse_dim - 1 if dim is None else dim, A.ndim)
    if along >= A.sparse_dim:
        return lambda A: wrap(A.pattern, A.values.softmax(value_dim(A, along)))
    if pattern.block is not None and along >= A.sparse_dim - 2:
        return lambda A: in_blocks_of(A.pattern, softmax(unblocked(A), along).values)
    others = [other for other in range(A.sparse_dim) if other != along]
    ids = by_position(pattern, others)
    if not is_modest(ids.key[-1], pattern.nnz):
        return lambda A: wrap(A.pattern, primitives.softmax(A.values, *occupied(A.pattern, others)[1]))
    weights = bound(primitives.softmax, *ids)
    return lambda A: wrap(A._pattern, weights(A._values))


def _map_softmax(axis: Axis, call: Callable, A: Any, dim: int | None = None, dtype: torch.dtype | None = None) -> Any:
    return call(A.whole, None if dim is None else shifted_dim(dim, A.ndim), dtype)


@operation(_map_softmax, [torch.softmax, torch.sparse.softmax])
def softmax(A: SparseTensor, dim: int | None = None, dtype: torch.dtype | None = None) -> SparseTensor:
    """`exp(A[i]) / Σ exp(A[j])` over the stored entries along `dim`, for each channel, on the pattern of `A`.

    A repeat counts on its own. Along a sparse dimension, `-inf` gets weight 0 even if its row has no other score.

    Args:
        dim: By default, the last sparse dimension.
        dtype: The type to compute in.

    Examples:
        >>> sparsa.from_coo([[0, 1, 1], [0, 0, 1]]).softmax(1).values.tolist()
        [1.0, 0.5, 0.5]
    """
    A = A if dtype is None else wrap(A.pattern, cast(A.values, dtype))
    return prepared(_prepare, (dim,), A)(A)


serving(torch.nn.functional.softmax)(lambda A, dim=None, _stacklevel=3, dtype=None: softmax(A, dim, dtype))

"""The softmax of the stored entries, and its logarithm."""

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
from sparsa.ops.reduce.groups import Groups, Reducer
from sparsa.ops.reduce.statistics import normalising_exponentials
from sparsa.ops.shape.dimensions import value_dim
from sparsa.ops.structure import by_position, is_modest, occupied
from sparsa.primitives import bound
from sparsa.primitives.indices import IndexMap

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _within(ids: IndexMap, A: SparseTensor, is_log: bool) -> Reducer:
    if is_log:
        return normalising_exponentials(Groups(ids, [], A.values.shape[1:], None))
    return bound(primitives.softmax, *ids)


def _prepare(A: SparseTensor, dim: int | None, is_log: bool) -> Callable[[SparseTensor], SparseTensor]:
    if not A.dtype.is_floating_point:
        raise TypeError(f"{'log_' * is_log}softmax needs floating-point values, not {A.dtype}: convert them with .to()")
    pattern, along = A.pattern, as_dim(A.sparse_dim - 1 if dim is None else dim, A.ndim)
    if along >= A.sparse_dim:
        dense = torch.log_softmax if is_log else torch.softmax
        return lambda A: wrap(A.pattern, dense(A.values, value_dim(A, along)))
    if pattern.block is not None and along >= A.sparse_dim - 2:
        return lambda A: in_blocks_of(A.pattern, (log_softmax if is_log else softmax)(unblocked(A), along).values)
    others = [other for other in range(A.sparse_dim) if other != along]
    ids = by_position(pattern, others)
    if not is_modest(ids.key[-1], pattern.nnz):
        return lambda A: wrap(A.pattern, _within(occupied(A.pattern, others)[1], A, is_log)(A.values))
    weights = _within(ids, A, is_log)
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
    return prepared(_prepare, (dim, False), A)(A)


@operation(_map_softmax, [torch.log_softmax, torch.sparse.log_softmax])
def log_softmax(A: SparseTensor, dim: int | None = None, dtype: torch.dtype | None = None) -> SparseTensor:
    """`A[i] - log Σ exp(A[j])` over the stored entries along `dim`: the logarithm of the values of `softmax`.

    Args:
        dim: By default, the last sparse dimension.
        dtype: The type to compute in.

    Examples:
        >>> sparsa.from_coo([[0, 1, 1], [0, 0, 1]], [5.0, 0, 1000]).log_softmax(1).values.tolist()
        [0.0, -1000.0, 0.0]
    """
    A = A if dtype is None else wrap(A.pattern, cast(A.values, dtype))
    return prepared(_prepare, (dim, True), A)(A)


serving(torch.nn.functional.log_softmax)(lambda A, dim=None, _stacklevel=3, dtype=None: log_softmax(A, dim, dtype))
serving(torch.nn.functional.softmax)(lambda A, dim=None, _stacklevel=3, dtype=None: softmax(A, dim, dtype))

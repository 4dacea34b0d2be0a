"""Keeping the largest entries of each line."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import as_count
from sparsa.entries import as_sparse_dim, wrap
from sparsa.kernels.memory import accumulator
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.mapping import Axis, shifted_dim
from sparsa.ops.operands import check_ordered
from sparsa.ops.operation import operation
from sparsa.ops.shape.choosing import select_entries
from sparsa.ops.structure import lines
from sparsa.pattern import Pattern
from sparsa.primitives.graphs import is_among_least
from sparsa.torch_internals import structural, untraced, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _falling_keys(values: Tensor) -> Tensor:
    """Integers in the opposite order to the values. As in `torch.topk`, NaN is the largest."""
    values = values.to(accumulator(values.dtype))
    if not values.is_floating_point():
        return ~values
    bits = values.abs().view(torch.int32 if values.dtype == torch.float32 else torch.int64)
    return torch.where(values < 0, bits, -bits).masked_fill_(values.isnan(), torch.iinfo(bits.dtype).min)


@structural
def _is_kept(pattern: Pattern, values: Tensor, k: int, dim: int) -> Tensor:
    """For each channel, a mask of the entries."""
    rows, keys = lines(pattern, dim), _falling_keys(unwrapped(values)[..., None].flatten(1))
    masks = [is_among_least(rows, channel, k) for channel in keys.T]
    return torch.stack(masks) if masks else keys.T.bool()


def _map_keep_largest(axis: Axis, call: Callable, A: Any, k: int, dim: int) -> SparseTensor:
    return call(A.whole, k, shifted_dim(dim, A.ndim))


@operation(_map_keep_largest)
@untraced
def keep_largest(A: SparseTensor, k: int, dim: int) -> SparseTensor:
    """The `k` largest stored entries of each line along `dim`, or all of a shorter line. They keep their order.

    Largest is by signed value, NaN beats any number, and the first in `A.values` wins a tie. A repeat counts on its
    own, and so does each element of a block. Each channel chooses for itself, and is 0 where only others chose.

    Args:
        k: How many to keep.
        dim: A sparse dimension. In a matrix, 1 keeps `k` of each row.

    Examples:
        >>> sparsa.from_dense(torch.tensor([[1.0, 3, 2], [-5, 0, -4]])).keep_largest(1, dim=1).to_dense().tolist()
        [[0.0, 3.0, 0.0], [0.0, 0.0, -4.0]]
    """
    k, dim = as_count(k, "k"), as_sparse_dim(A, dim, "keep_largest")
    check_ordered(A.dtype)
    A = unblocked(A)
    is_kept = _is_kept(A.pattern, A.values, k, dim)
    if len(is_kept) == 1:
        return select_entries(A, is_kept[0])
    return select_entries(wrap(A.pattern, A.values.masked_fill(~is_kept.T.view_as(A.values), 0)), is_kept.any(0))

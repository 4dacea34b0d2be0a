"""The same entries with other values, of another type or on another device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import as_tensor
from sparsa.entries import checked_values, wrap
from sparsa.kernels.memory import empty, index_dtype
from sparsa.ops.mapping import Axis, on_whole
from sparsa.ops.operands import cast
from sparsa.ops.operation import operation
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives.indices import arange, unravel
from sparsa.torch_internals import parse_to

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _map_values(axis: Axis, call: Callable, A: Any, values: Any, *, batch_dim: int = 0) -> Any:
    if batch_dim:
        raise ValueError("under vmap, with_values takes no batch_dim: map over the values instead")
    values = as_tensor(values, "values")
    if values.shape[:1] != (A.nnz,):
        raise ValueError(f"values of shape {tuple(values.shape)} do not fit the {A.nnz} entries of each item")
    return call(A.whole, axis.whole_of(values).flatten(0, 1))


def _copies(pattern: Pattern, batch: tuple[int, ...]) -> Pattern:
    count, grid = math.prod(batch), (*batch, *pattern.grid)
    coords = empty((len(grid), count, pattern.nnz), pattern.raw_coords, index_dtype(max(grid)))
    if coords.numel():
        coords[: len(batch)] = unravel(arange(count, coords), batch)[:, :, None]
        coords[len(batch) :] = pattern.columns()[:, None]
    return trusted_pattern(coords.flatten(1), grid, pattern.block, pattern.is_coalesced)


def batch_of(pattern: Pattern, batch: tuple[int, ...]) -> Pattern:
    """`pattern` again for each item of a new leading `batch`."""
    return pattern.derive(_copies, batch)


@operation(_map_values)
def with_values(A: SparseTensor, values: Tensor, *, batch_dim: int = 0) -> SparseTensor:
    """The same pattern with other values, in the order of `A.values`. Their dense shape and type are free.

    Args:
        values: `(*batch, nnz, *blocksize, *dense_shape)`. It is not copied, unless a batch is not contiguous.
        batch_dim: How many dimensions `batch` has. With one, the result is `stack([A.with_values(v) for v in values])`,
            on a pattern that is found again in each call; a solve then orders and analyses one item for all.

    Examples:
        >>> sparsa.eye(2).with_values(torch.ones(2, 5)).shape
        torch.Size([2, 2, 5])
        >>> sparsa.eye(2).with_values(torch.ones(5, 2), batch_dim=1).shape
        torch.Size([5, 2, 2])
    """
    pattern = A.pattern
    if batch_dim != 0:
        values = values if isinstance(values, Tensor) else as_tensor(values, "values").to(pattern.device)
        if not isinstance(batch_dim, int) or batch_dim < 0:
            raise ValueError(f"batch_dim counts the leading dimensions of the values, so it cannot be {batch_dim!r}")
        if values.shape[batch_dim : batch_dim + 1] != (pattern.nnz,):
            raise ValueError(
                f"values of shape {tuple(values.shape)} do not fit {pattern}: "
                f"with batch_dim={batch_dim}, dimension {batch_dim} must have size {pattern.nnz}"
            )
        pattern, values = batch_of(pattern, tuple(values.shape[:batch_dim])), values.flatten(0, batch_dim)
    return wrap(pattern, checked_values(pattern, values))


@operation(on_whole)
def to(A: SparseTensor, *args: Any, copy: bool = False, **kwargs: Any) -> SparseTensor:
    """`A` on another device or with another dtype; the arguments are those of `torch.Tensor.to`.

    Args:
        *args: A device, a dtype, both, or a tensor that has them.
        copy: Copy the values even if nothing changes.
        **kwargs: `device`, `dtype` and `non_blocking`.

    Examples:
        >>> sparsa.eye(2).to(torch.float64).dtype
        torch.float64
    """
    if args and hasattr(args[0], "dtype") and hasattr(args[0], "device"):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking = parse_to(*args, **kwargs)
    if dtype is not None and dtype != A.dtype:
        A = cast(A, dtype)
        checked_values(A.pattern, A.values)
    if device is not None:
        values = A.values.to(device, non_blocking=non_blocking)
        A = (
            A
            if values is A.values
            else wrap(A.pattern.moved(lambda coords: coords.to(values.device, non_blocking=non_blocking)), values)
        )
    return clone(A) if copy else A


@operation(on_whole, [torch.detach])
def detach(A: SparseTensor) -> SparseTensor:
    """`A` outside the autograd graph. It shares the pattern and the values' storage.

    Examples:
        >>> sparsa.eye(2).requires_grad_().detach().requires_grad
        False
    """
    return wrap(A.pattern, A.values.detach())


@operation(on_whole, [torch.clone])
def clone(A: SparseTensor) -> SparseTensor:
    """`A` with a copy of its values.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.clone().pattern is A.pattern
        True
    """
    return wrap(A.pattern, A.values.clone())

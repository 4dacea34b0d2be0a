"""Tensors made from another by changing its values, its choice of entries or its bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import as_indices, as_shape, as_tensor, simplest
from sparsa.entries import checked_values, operation, wrap
from sparsa.kernels.memory import index_dtype
from sparsa.ops.convert.storage import unblocked, without_repeats
from sparsa.ops.operands import cast
from sparsa.ops.structure import IndexMap, selected, true_positions
from sparsa.pattern import Pattern, grid_of, trusted_pattern
from sparsa.primitives import gather
from sparsa.torch_internals import parse_to, structural, untraced, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


@operation
def with_values(A: SparseTensor, values: Tensor) -> SparseTensor:
    """The same pattern with other values, in the order of `A.values`. Their dense shape and type are free."""
    return wrap(A.pattern, checked_values(A.pattern, values))


@operation
def to(A: SparseTensor, *args: Any, copy: bool = False, **kwargs: Any) -> SparseTensor:
    """`A` on another device or with another dtype; the arguments are those of `torch.Tensor.to`."""
    if args and hasattr(args[0], "dtype") and hasattr(args[0], "device"):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking = parse_to(*args, **kwargs)
    if dtype is not None and dtype != A.dtype:
        A = cast(A, dtype)
        checked_values(A.pattern, A.values)
    if device is not None:
        values = A.values.to(device, non_blocking=non_blocking)
        A = A if values is A.values else wrap(A.pattern.to(values.device), values)
    return clone(A) if copy else A


@operation
def detach(A: SparseTensor) -> SparseTensor:
    """`A` outside the autograd graph. It shares the pattern and the values' storage."""
    return wrap(A.pattern, A.values.detach())


@operation
def clone(A: SparseTensor) -> SparseTensor:
    """`A` with a copy of its values."""
    return wrap(A.pattern, A.values.clone())


def checked_positions(index: Any, size: int, what: str, device: torch.device) -> Tensor:
    """Positions in `range(size)`, counted from the front, in a tensor of their own."""
    index = unwrapped(as_indices(index, "indices")).to(device, torch.int64, copy=True)
    if index.numel():
        low, high = map(int, torch.aminmax(index))
        if low < -size or high >= size:
            raise IndexError(f"index {low if low < -size else high} is out of range for {what}")
        if low < 0:
            index += (index < 0) * size
    return index.contiguous()


@structural
def _choose(pattern: Pattern, which: Any) -> tuple[Pattern, IndexMap]:
    if isinstance(which, slice):
        steps = simplest(range(pattern.nnz)[which])
        return selected(pattern, steps.start + steps.step * torch.arange(len(steps), device=pattern.device))
    which = unwrapped(as_tensor(which, "the selection")).to(pattern.device)
    which = which.bool() if which.dtype == torch.uint8 else which  # as torch reads it
    if which.ndim > 1 or (which.dtype == torch.bool and which.shape != (pattern.nnz,)):
        raise IndexError(
            f"expected a mask of shape ({pattern.nnz},) or a list of positions, not shape {tuple(which.shape)}"
        )
    if which.dtype == torch.bool:
        return selected(pattern, true_positions(which))
    return selected(
        pattern, checked_positions(which, pattern.nnz, f"{pattern.nnz} entries", pattern.device).flatten(), False
    )


@operation
@untraced
def select_entries(A: SparseTensor, which: Tensor | Sequence[int] | slice) -> SparseTensor:
    """The entries that a mask, a list of positions or a slice picks out of `A.values`."""
    pattern, positions = _choose(A.pattern, which)
    return wrap(pattern, gather(A.values, *positions))


@operation
@untraced
def drop_zeros(A: SparseTensor) -> SparseTensor:
    """`A` without the entries that are zero throughout, once repeats are merged."""
    A = without_repeats(A)
    is_nonzero = A.values != 0
    return select_entries(A, is_nonzero.flatten(1).any(1) if is_nonzero.ndim > 1 else is_nonzero)


@structural
def _empty_pattern(like: Pattern, shape: tuple[int, ...]) -> Pattern:
    block = like.block
    if block is not None and (len(shape) < 2 or shape[-2] % block[0] or shape[-1] % block[1]):
        block = None
    return trusted_pattern(like.raw_coords.new_empty(len(shape), 0), grid_of(shape, block), block, increasing=True)


def _new_split(A: SparseTensor, shape: tuple[int, ...], sparse_dim: int | None) -> int:
    if sparse_dim is None:
        return max(len(shape) - A.dense_dim, 0)
    if not 0 <= sparse_dim <= len(shape):
        raise ValueError(f"sparse_dim must be from 0 to {len(shape)} for shape {shape}, not {sparse_dim}")
    return sparse_dim


@operation
@untraced
def cleared(A: SparseTensor, shape: Sequence[int] | None = None, sparse_dim: int | None = None) -> SparseTensor:
    """A tensor like `A` with no entries. By default it keeps the shape and the number of dense dimensions."""
    shape = as_shape(A.shape if shape is None else shape)
    split = _new_split(A, shape, sparse_dim)
    pattern = _empty_pattern(A.pattern, shape[:split])
    return wrap(pattern, A.values[:0].clone().reshape(0, *(pattern.blocksize or ()), *shape[split:]))


@structural
def _widened(pattern: Pattern, grid: tuple[int, ...]) -> Pattern:
    if index_dtype(max(grid, default=0)) != pattern.raw_coords.dtype:
        return trusted_pattern(pattern.columns(), grid, pattern.block)
    return object.__new__(Pattern)._set(pattern.raw_coords, pattern.axes, grid, pattern.block, pattern.is_increasing)


@operation
@untraced
def resize(A: SparseTensor, shape: Sequence[int], sparse_dim: int | None = None) -> SparseTensor:
    """`A` within larger bounds. Grown dense dimensions are filled with zeros. With no entries, any shape goes."""
    shape = as_shape(shape)
    if A.nnz == 0:
        return cleared(A, shape, sparse_dim)
    split = A.sparse_dim
    if len(shape) != A.ndim or sparse_dim not in (None, split):
        raise ValueError(
            f"resize cannot change the {split} sparse and {A.dense_dim} dense dimensions of a tensor with entries: "
            "use reshape or with_dense_dim to keep them, or cleared(shape, sparse_dim) to drop them"
        )
    for dim in range(A.ndim):
        if shape[dim] < A.shape[dim]:
            raise ValueError(
                f"resize cannot shrink dimension {dim} from {A.shape[dim]} to {shape[dim]} while there are entries: "
                f"slice it with A[{':, ' * dim}:{shape[dim]}], or drop them with cleared(shape)"
            )
    block = A.blocksize
    if block is not None and (shape[split - 2] % block[0] or shape[split - 1] % block[1]):
        A = unblocked(A)
    padding = [amount for dim in reversed(range(split, A.ndim)) for amount in (0, shape[dim] - A.shape[dim])]
    values = torch.nn.functional.pad(A.values, padding) if any(padding) else A.values
    return wrap(_widened(A.pattern, grid_of(shape[:split], A.blocksize)), values)

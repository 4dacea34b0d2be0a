"""Choosing among the stored entries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from sparsa.arguments import as_indices, as_tensor, simplest
from sparsa.entries import wrap
from sparsa.kernels.memory import empty
from sparsa.kernels.plans import take
from sparsa.ops.convert.storage import coalesce, unblocked, with_dense_dim, without_repeats
from sparsa.ops.mapping import on_whole
from sparsa.ops.operation import operation
from sparsa.ops.shape.dimensions import unsqueeze
from sparsa.ops.structure import selected
from sparsa.pattern import Pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import IndexMap, true_positions
from sparsa.torch_internals import structural, untraced, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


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
        positions = steps.start + steps.step * torch.arange(len(steps), device=pattern.device)
        return selected(pattern, positions, steps.step > 0)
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


@operation()
@untraced
def select_entries(A: SparseTensor, which: Tensor | Sequence[int] | slice) -> SparseTensor:
    """The entries that a mask, a list of positions or a slice picks out of `A.values`.

    Args:
        which: `(nnz,)` bools, positions from `-nnz` to `nnz - 1`, or a slice. The shape stays.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.select_entries(A.values > 1).to_dense().tolist()
        [[0.0, 0.0], [2.0, 3.0]]
    """
    pattern, positions = _choose(A.pattern, which)
    return wrap(pattern, gather(A.values, *positions))


@operation(on_whole)
@untraced
def drop_zeros(A: SparseTensor) -> SparseTensor:
    """`A` without the entries that are zero throughout, once repeats are merged.

    Examples:
        >>> sparsa.diag([1.0, 0]).drop_zeros().nnz
        1
    """
    A = without_repeats(A)
    is_nonzero = A.values != 0
    return select_entries(A, is_nonzero.flatten(1).any(1) if is_nonzero.ndim > 1 else is_nonzero)


@structural
def _nonzero_columns(pattern: Pattern, values: Tensor) -> Tensor:
    positions = true_positions(unwrapped(values))
    return pattern.columns() if len(positions) == pattern.nnz else take(pattern.columns(), positions)


def nonzero_columns(A: SparseTensor) -> Tensor:
    """The sorted coordinates of the elements that are not zero, `(ndim, count)`. They must not be written to."""
    A = coalesce(with_dense_dim(unblocked(A), 0))
    return _nonzero_columns(A.pattern, A.values)


@overload
def nonzero(A: SparseTensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(A: SparseTensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@operation(serves=[torch.nonzero, torch.argwhere])
@untraced
def nonzero(A: SparseTensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The coordinates of the elements that are not zero, `(count, ndim)` in row-major order, as torch's.

    Args:
        as_tuple: Give a vector for each dimension instead, as SciPy does.

    Examples:
        >>> sparsa.diag([1.0, 0, 3]).nonzero().tolist()
        [[0, 0], [2, 2]]
    """
    columns = nonzero_columns(unsqueeze(A, 0) if as_tuple and not A.ndim else A)
    columns = empty(columns.shape, columns, torch.int64).copy_(columns)
    return columns.unbind() if as_tuple else columns.T

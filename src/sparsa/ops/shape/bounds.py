"""Other bounds around the same entries, or around none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsa.arguments import as_shape
from sparsa.entries import as_sparse_dim, wrap
from sparsa.kernels.memory import empty
from sparsa.kernels.plans import take
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.operation import operation
from sparsa.ops.structure import is_modest
from sparsa.pattern import Pattern, grid_of, trusted_pattern
from sparsa.primitives.indices import arange, ranked, scattered, true_positions
from sparsa.torch_internals import structural, untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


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


@operation()
@untraced
def cleared(A: SparseTensor, shape: Sequence[int] | None = None, sparse_dim: int | None = None) -> SparseTensor:
    """A tensor like `A` with no entries. By default it keeps the shape and the number of dense dimensions.

    Args:
        shape: Any shape.
        sparse_dim: How many of its dimensions are sparse.

    Examples:
        >>> sparsa.eye(2).cleared((3, 4)).nnz
        0
    """
    shape = as_shape(A.shape if shape is None else shape)
    split = _new_split(A, shape, sparse_dim)
    pattern = _empty_pattern(A.pattern, shape[:split])
    return wrap(pattern, A.values[:0].clone().reshape(0, *(pattern.blocksize or ()), *shape[split:]))


def _viewed_like(pattern: Pattern, coords: Tensor, grid: tuple[int, ...]) -> Pattern:
    """The pattern of coordinates that are laid out and ordered as those of `pattern`."""
    stored = sorted(range(len(grid)), key=pattern.axes.__getitem__)
    new = trusted_pattern(coords, [grid[dim] for dim in stored], None, pattern.is_increasing)
    return new.hold(new.raw_coords, pattern.axes, grid, pattern.block, pattern.is_increasing)


def _widened(pattern: Pattern, grid: tuple[int, ...]) -> Pattern:
    """It shares the memory of the coordinates but has plans of its own, which would else pile up for each size."""
    return _viewed_like(pattern, pattern.raw_coords, grid)


@operation(lambda axis, call, A, shape: call(A.whole, (axis.size, *shape)))
@untraced
def resize(A: SparseTensor, shape: Sequence[int], sparse_dim: int | None = None) -> SparseTensor:
    """`A` within larger bounds. Grown dense dimensions are filled with zeros. With no entries, any shape goes.

    Args:
        shape: No size may shrink while there are entries.
        sparse_dim: With no entries, how many dimensions are sparse.

    Examples:
        >>> sparsa.eye(1).resize((2, 2)).to_dense().tolist()
        [[1.0, 0.0], [0.0, 0.0]]
    """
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
    grid = grid_of(shape[:split], A.blocksize)
    return wrap(A.pattern if grid == A.pattern.grid else A.pattern.derive(_widened, grid), values)


def _compacted(pattern: Pattern, dim: int) -> tuple[Pattern, Tensor]:
    line, size = pattern.columns([dim])[0], pattern.grid[dim]
    if is_modest(size, pattern.nnz):
        kept = true_positions(torch.bincount(line, minlength=size))
        ranks = take(scattered(arange(len(kept), line).to(line.dtype), kept, empty((size,), line)), line)
    else:
        (kept,), ranks = ranked(line[None], [size])
    grid = (*pattern.grid[:dim], len(kept), *pattern.grid[dim + 1 :])
    rows = [ranks.to(line.dtype) if axis == pattern.axes[dim] else row for axis, row in enumerate(pattern.raw_coords)]
    return _viewed_like(pattern, torch.stack(rows), grid), kept


@operation()
@untraced
def compact(A: SparseTensor, dim: int) -> tuple[SparseTensor, Tensor]:
    """`A.index_select(dim, kept)` and `kept`, the increasing positions along `dim` that hold an entry.

    Entries keep their order and their repeats, and `values` is not copied.

    Args:
        dim: A sparse dimension. For a matrix, 0 drops the empty rows.

    Examples:
        >>> B, kept = sparsa.from_coo([[5, 2], [0, 1]]).compact(0)
        >>> B.indices.tolist(), kept.tolist()
        ([[1, 0], [0, 1]], [2, 5])
    """
    dim = as_sparse_dim(A, dim, "compact")
    A = unblocked(A) if dim >= A.sparse_dim - 2 else A
    pattern, kept = A.pattern.derive(_compacted, dim)
    return wrap(pattern, A.values), kept.to(torch.int64, copy=True)

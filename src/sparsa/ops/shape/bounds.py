"""Other bounds around the same entries, or around none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from sparsa.arguments import as_shape
from sparsa.entries import wrap
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.operation import operation
from sparsa.pattern import Pattern, grid_of, trusted_pattern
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


def _widened(pattern: Pattern, grid: tuple[int, ...]) -> Pattern:
    """It shares the memory of the coordinates but has plans of its own, which would else pile up for each size."""
    stored = sorted(range(len(grid)), key=pattern.axes.__getitem__)
    widened = trusted_pattern(pattern.raw_coords, [grid[dim] for dim in stored], None, pattern.is_increasing)
    return widened.hold(widened.raw_coords, pattern.axes, grid, pattern.block, pattern.is_increasing)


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

"""Sparse tensors from arrays of indices. Values keep the caller's order, and are not copied."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsa.arguments import Blocksize, as_blocksize, as_indices, as_shape, as_tensor
from sparsa.entries import check_device
from sparsa.kernels.memory import empty, index_dtype
from sparsa.kernels.records import INCREASING, OUTSIDE
from sparsa.ops.operation import operation
from sparsa.pattern import Pattern, grid_of, shape_of, smallest_shape, trusted_pattern
from sparsa.primitives.indices import (
    append_checked,
    arange,
    copy_pointers,
    fill_ranges,
    offsets_of,
    unravel,
    validated,
)
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import structural, untraced, unwrapped


def _beside(indices: Any, values: Any, name: str) -> tuple[Tensor, Any]:
    """Indices and values as tensors. Lists and arrays go to the device of whichever already is one."""
    result = as_indices(indices, name)
    if values is None:
        return result, None
    if not isinstance(values, Tensor):
        return result, as_tensor(values, "values").to(result.device)
    if isinstance(indices, Tensor):
        check_device(result.device, values.device)
    return result.to(values.device) if result.device != values.device else result, values


def _per_entry(values: Tensor | None, leading: Sequence[int], inside: Sequence[int], like: Tensor) -> Tensor:
    """Values with their batch dimensions merged into the entries; ones if there are none."""
    if values is None:
        return torch.ones(math.prod(leading), *inside, device=like.device)
    if tuple(values.shape[: len(leading) + len(inside)]) != (*leading, *inside):
        raise ValueError(
            f"values of shape {tuple(values.shape)} do not fit the indices: it must start with {(*leading, *inside)}"
        )
    return values if len(leading) == 1 else values.flatten(0, len(leading) - 1)


def _sparse_part(shape: Any, sparse_dim: int, dense_shape: Sequence[int]) -> tuple[int, ...]:
    """The sparse sizes of a shape, which may leave out the dense ones."""
    sizes = as_shape(shape)
    if len(sizes) < sparse_dim or sizes[sparse_dim:] not in ((), tuple(dense_shape)):
        raise ValueError(
            f"shape {sizes} does not fit: the indices have {sparse_dim} sparse dimensions, "
            f"and the values have dense shape {tuple(dense_shape)}"
        )
    return sizes[:sparse_dim]


@operation()
def from_coo(
    indices: Any, values: Any = None, shape: Sequence[int] | None = None, *, blocksize: Sequence[int] | None = None
) -> SparseTensor:
    """A sparse tensor from coordinates, which may be unsorted and may repeat; repeats add up.

    Args:
        indices: `(sparse_dim, nnz)`; or `(*batch, sparse_dim, n)` for a batch with `n` entries in each item.
        values: `(nnz, *dense_shape)`, or `(*batch, n, *dense_shape)`. By default, ones.
        shape: The whole shape, or just its sparse part. By default, the smallest that holds the indices.
        blocksize: `(r, c)` if the indices address blocks; each value is then `(r, c, *dense_shape)`.

    Examples:
        >>> sparsa.from_coo([[0, 1, 1], [0, 0, 0]], [1.0, 2, 3], shape=(2, 2)).to_dense().tolist()
        [[1.0, 0.0], [5.0, 0.0]]
    """
    (indices, values), block = _beside(indices, values, "indices"), as_blocksize(blocksize)
    if indices.ndim < 2:
        raise ValueError(f"indices must have shape (sparse_dim, nnz), not {tuple(indices.shape)}")
    *batch, dims, count = indices.shape
    if not batch and values is not None and values.shape[:1] == (dims,) and count < dims > 2:
        raise ValueError(f"indices must be (sparse_dim, nnz), but {(dims, count)} has a row a value: transpose it")
    values = _per_entry(values, (*batch, count), block or (), indices)
    if batch:
        indices = indices.movedim(-2, 0).flatten(1)
        grids = torch.meshgrid(*[arange(size, indices) for size in (*batch, count)], indexing="ij")
        items = torch.stack(grids[:-1]).flatten(1)
        shape = shape_of((*batch, *smallest_shape(indices)), block) if shape is None else shape
        shape = (*batch, *shape) if len(shape) == dims else shape
        indices = torch.cat([items, indices])
    if shape is not None:
        shape = _sparse_part(shape, len(indices), values.shape[3 if block else 1 :])
        if batch and list(shape[: len(batch)]) != batch:
            raise ValueError(f"shape {tuple(shape)} must start with the batch shape {tuple(batch)} of the indices")
    return SparseTensor(Pattern(indices, shape, block), values)


def _refuse_pointers(indptr: Tensor, count: int) -> NoReturn:
    if (indptr[..., 0] != 0).any() or (indptr[..., -1] != count).any():
        first, last = indptr[..., 0].tolist(), indptr[..., -1].tolist()
        raise ValueError(f"indptr must run from 0 to the number of indices, {count}, but runs from {first} to {last}")
    position = tuple((indptr[..., 1:] < indptr[..., :-1]).nonzero()[0].tolist())
    raise ValueError(
        f"indptr must never decrease, but does after position {position[0] if indptr.ndim == 1 else position}"
    )


def _flat_pointers(indptr: Tensor, count: int) -> Tensor:
    """A checked copy of the pointers, as one array over the whole batch."""
    items = indptr.view(-1, indptr.shape[-1])
    if not copy_pointers(items, count, copy := empty(items.shape, indptr, index_dtype(count))):
        _refuse_pointers(indptr.long(), count)
    return copy[0] if indptr.ndim == 1 else offsets_of(copy.diff().flatten()).to(index_dtype(count * len(items)))


@structural
def _expanded(indptr: Tensor, indices: Tensor, grid: tuple[int, ...], block: Blocksize, axis: int) -> Pattern:
    """The pattern of compressed arrays. It keeps their order, with the compressed dimension before the other."""
    pointers = _flat_pointers(unwrapped(indptr).contiguous(), indices.shape[-1])
    dims = [*range(len(grid) - 2), len(grid) + axis, len(grid) - 3 - axis]  # a swap, and so its own inverse
    stored, indices = [grid[dim] for dim in dims], unwrapped(indices).reshape(1, -1)
    coords = empty((len(grid), indices.shape[1]), indices, index_dtype(max(grid)))
    if len(grid) == 2:
        fill_ranges(pointers, coords[0])
    else:
        lines = empty(coords.shape[1:], coords, index_dtype(len(pointers)))
        unravel(fill_ranges(pointers, lines), stored[:-1], coords[:-1])
    if (order := append_checked(indices, stored[-1], coords)) == OUTSIDE:
        validated(torch.cat([coords[:-1].long(), indices])[dims], grid)  # raises, naming the entry
    pattern = trusted_pattern(coords, stored, block and (block[axis], block[-3 - axis]), order == INCREASING)
    pattern.plans.know_row_pointers(pattern.key(range(len(grid) - 1)), pointers)
    return pattern if axis == -2 else pattern.permuted(dims)


def _flat_sparse_dim(
    sizes: tuple[int, ...], dense_shape: tuple[int, ...], lines: int, block: Blocksize, axis: int
) -> int:
    """How many of `sizes` are sparse, for one `indptr` over a whole batch."""
    whole = len(sizes) - len(dense_shape)
    if whole < 2 or sizes[whole:] != dense_shape:
        return max(len(sizes), 2)
    fits = math.prod(sizes[: whole - 2]) * sizes[whole + axis] == lines * (block[axis] if block else 1)
    return whole if fits else len(sizes)


@untraced
def _from_compressed(indptr: Any, indices: Any, values: Any, shape: Any, block: Blocksize, axis: int) -> SparseTensor:
    indices, values = _beside(indices, values, "indices")
    indptr, _ = _beside(indptr, indices, "indptr")
    if min(indptr.ndim, indices.ndim) < 1 or indptr.shape[:-1] != indices.shape[:-1] or not indptr.shape[-1]:
        raise ValueError(
            f"indptr and indices must be (*batch, lines + 1) and (*batch, n), "
            f"not {tuple(indptr.shape)} and {tuple(indices.shape)}"
        )
    values = _per_entry(values, indices.shape, block or (), indices)
    batch, lines, dense_shape = tuple(indptr.shape[:-1]), indptr.shape[-1] - 1, tuple(values.shape[3 if block else 1 :])
    if shape is None:
        matrix = (lines, *smallest_shape(indices.reshape(1, -1)))
        shape = shape_of((*batch, *(matrix if axis == -2 else matrix[::-1])), block)
    sparse_dim = len(batch) + 2 if batch else _flat_sparse_dim(as_shape(shape), dense_shape, lines, block, axis)
    shape = _sparse_part(shape, sparse_dim, dense_shape)
    grid = grid_of(shape, block)
    outer = (*grid[:-2], grid[axis])
    if (outer != (*batch, lines)) if batch else (math.prod(outer) != lines):
        raise ValueError(
            f"indptr of shape {tuple(indptr.shape)} does not fit shape {shape}: it needs one more than {outer} lines"
        )
    return SparseTensor(_expanded(indptr, indices, grid, block, axis), values)


@operation()
def from_csr(
    indptr: Any,
    indices: Any,
    values: Any = None,
    shape: Sequence[int] | None = None,
    *,
    blocksize: Sequence[int] | None = None,
) -> SparseTensor:
    """A sparse tensor from compressed rows: row `i` holds `values[indptr[i]:indptr[i + 1]]`.

    Columns may be unsorted and may repeat.

    Args:
        indptr: `(rows + 1,)`. For a batch, torch's `(*batch, rows + 1)`, or one flat array over `batch × rows`.
        indices: The column of each entry, `(nnz,)` or `(*batch, n)`.
        values: `(nnz, *dense_shape)` or `(*batch, n, *dense_shape)`. By default, ones.
        shape: By default, the smallest that holds the indices. A flat batch needs it.
        blocksize: `(r, c)` if the arrays are BSR.

    Examples:
        >>> sparsa.from_csr([0, 1, 3], [0, 0, 1], [1.0, 2, 3]).to_dense().tolist()
        [[1.0, 0.0], [2.0, 3.0]]
    """
    return _from_compressed(indptr, indices, values, shape, as_blocksize(blocksize), -2)


@operation()
def from_csc(
    indptr: Any,
    indices: Any,
    values: Any = None,
    shape: Sequence[int] | None = None,
    *,
    blocksize: Sequence[int] | None = None,
) -> SparseTensor:
    """A sparse tensor from compressed columns: column `j` holds `values[indptr[j]:indptr[j + 1]]`.

    Args:
        indptr: `(columns + 1,)`, or a batch of them as in `from_csr`.
        indices: The row of each entry, `(nnz,)` or `(*batch, n)`.
        values: `(nnz, *dense_shape)` or `(*batch, n, *dense_shape)`. By default, ones.
        shape: By default, the smallest that holds the indices.
        blocksize: `(r, c)` if the arrays are BSC.

    Examples:
        >>> sparsa.from_csc([0, 1, 3], [0, 0, 1], [1.0, 2, 3]).to_dense().tolist()
        [[1.0, 2.0], [0.0, 3.0]]
    """
    return _from_compressed(indptr, indices, values, shape, as_blocksize(blocksize), -1)

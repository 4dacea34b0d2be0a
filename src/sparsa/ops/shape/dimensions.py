"""Rearranging dimensions. Entries keep their order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sparsa.arguments import as_dim, as_dims, as_integers, as_shape, unpacked
from sparsa.entries import check_matrix, wrap
from sparsa.kernels.memory import empty, index_dtype
from sparsa.ops.convert.storage import unblocked, with_dense_dim
from sparsa.ops.mapping import Axis, of_rank, on_matrix, shifted, shifted_dim
from sparsa.ops.operation import operation
from sparsa.pattern import Pattern, grid_of, trusted_pattern
from sparsa.primitives.indices import arange, linear_ids, unravel
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def value_dim(A: SparseTensor, dim: int) -> int:
    """Where a dense dimension of `A` is in its values."""
    return dim - A.ndim + A.values.ndim


def _map_permute(axis: Axis, call: Callable, A: Any, dims: Any = (), *more: int) -> Any:
    return call(A.whole, (0, *shifted(unpacked((dims, *more)), A.ndim)))


@operation(_map_permute, [torch.permute])
def permute(A: SparseTensor, dims: int | Sequence[int] = (), *more: int) -> SparseTensor:
    """`A` with its dimensions in the given order. Dense ones that move among the sparse become sparse.

    Args:
        dims: Dimension `d` of the result is dimension `dims[d]` of `A`.
        *more: The rest of them, if they are given one by one.

    Examples:
        >>> sparsa.random((2, 3, 4)).permute(1, 2, 0).shape
        torch.Size([3, 4, 2])
    """
    order = as_dims(unpacked((dims, *more)), A.ndim)
    if len(order) != A.ndim:
        raise ValueError(f"permute needs all {A.ndim} dimensions of shape {tuple(A.shape)}, not {order}")
    split = A.sparse_dim
    while split and max(order[:split]) >= split:
        split += 1
    A = with_dense_dim(A, A.ndim - split)
    if A.blocksize is not None and min(order[split - 2 : split]) < split - 2:
        A = unblocked(A)
    leading = [0] if A.blocksize is None else [0, 1, 2] if order[split - 2] < order[split - 1] else [0, 2, 1]
    axes = leading + [value_dim(A, dim) for dim in order[split:]]
    return wrap(A.pattern.permuted(order[:split]), A.values if axes == sorted(axes) else A.values.permute(axes))


def _map_transpose(axis: Axis, call: Callable, A: Any, dim0: int, dim1: int) -> Any:
    return call(A.whole, shifted_dim(dim0, A.ndim), shifted_dim(dim1, A.ndim))


@operation(_map_transpose, [torch.transpose])
def transpose(A: SparseTensor, dim0: int, dim1: int) -> SparseTensor:
    """`A` with two dimensions swapped.

    Args:
        dim0: Sparse or dense.
        dim1: Likewise.

    Examples:
        >>> sparsa.random((2, 3, 4)).transpose(0, 2).shape
        torch.Size([4, 3, 2])
    """
    order, first, second = list(range(A.ndim)), as_dim(dim0, A.ndim), as_dim(dim1, A.ndim)
    order[first], order[second] = second, first
    return permute(A, order)


@operation(on_matrix, [torch.t])
def matrix_transpose(A: SparseTensor) -> SparseTensor:
    """`A` with the matrix dimensions swapped. It shares the indices, the values and every plan.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.T.to_dense().tolist()
        [[1.0, 2.0], [0.0, 3.0]]
    """
    check_matrix(A, "a matrix transpose")
    last = A.sparse_dim - 1
    pattern = A.pattern.permuted([*range(last - 1), last, last - 1])
    return wrap(pattern, A.values if A.blocksize is None else A.values.transpose(1, 2))


def _reshaped(pattern: Pattern, grid: tuple[int, ...]) -> Pattern:
    """Converts each run of dimensions on its own, so that only one run's size need fit 64 bits."""
    old, coords = pattern.grid, empty((len(grid), pattern.nnz), pattern.raw_coords, index_dtype(max(grid, default=0)))
    for line, size in zip(coords, grid):
        if size == 1:
            line.zero_()
    sources, targets = ([dim for dim, size in enumerate(sizes) if size != 1] for sizes in (old, grid))
    while sources and pattern.nnz:
        source, target = [sources.pop(0)], [targets.pop(0)]
        while (have := math.prod(old[d] for d in source)) != (want := math.prod(grid[d] for d in target)):
            source.append(sources.pop(0)) if have < want else target.append(targets.pop(0))
        if have >= 2**63:
            raise ValueError(f"cannot reshape {old} to {grid}: the dimensions it mixes hold 2**63 positions or more")
        columns, run = pattern.columns(source), slice(target[0], target[-1] + 1)
        unravel(linear_ids(columns, [old[d] for d in source]) if source[1:] else columns[0], grid[run], coords[run])
    return trusted_pattern(coords, grid, pattern.block, pattern.is_coalesced)


def with_shapes(A: SparseTensor, sparse: Sequence[int], dense: Sequence[int]) -> SparseTensor:
    """Reshape the sparse and the dense dimensions, each on their own."""
    pattern = A.pattern
    if tuple(sparse) != tuple(pattern.shape):
        if A.blocksize is not None and tuple(sparse[-2:]) != tuple(pattern.shape[-2:]):
            A = unblocked(A)
        pattern = A.pattern.derive(_reshaped, grid_of(sparse, A.blocksize))
    if tuple(dense) == tuple(A.dense_shape):
        return wrap(pattern, A.values)
    return wrap(pattern, A.values.reshape(A.nnz, *(A.blocksize or ()), *dense))


def _map_reshape(axis: Axis, call: Callable, A: Any, shape: Any = (), *more: int) -> Any:
    return call(A.whole, (axis.size, *as_integers(unpacked((shape, *more)), "shape")))


@operation(_map_reshape, [torch.reshape])
def reshape(A: SparseTensor, shape: int | Sequence[int] = (), *more: int) -> SparseTensor:
    """`A` in another shape; one size may be -1. Dense dimensions that merge with sparse ones become sparse.

    Args:
        shape: With as many elements as `A`, which keep their row-major order.
        *more: The rest of the sizes, if they are given one by one.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.reshape(-1).to_dense().tolist()
        [1.0, 0.0, 2.0, 3.0]
    """
    asked, count = as_integers(unpacked((shape, *more)), "shape"), math.prod(A.shape)
    known = math.prod([size for size in asked if size != -1])
    sizes = as_shape(
        [count // known if size == -1 and known else size for size in asked] if asked.count(-1) == 1 else asked
    )
    if math.prod(sizes) != count:
        raise ValueError(f"cannot reshape {tuple(A.shape)}, of {count} elements, to {asked}")
    for dense_dim in range(A.dense_dim, -1, -1):
        dense = tuple(A.shape[A.ndim - dense_dim :])
        for split in sorted(range(len(sizes) + 1), key=lambda split: abs(len(sizes) - split - dense_dim)):
            if math.prod(sizes[split:]) == math.prod(dense) and math.prod(sizes[:split]) == math.prod(
                A.shape[: A.ndim - dense_dim]
            ):
                return with_shapes(with_dense_dim(A, dense_dim), sizes[:split], sizes[split:])
    raise ValueError(f"cannot reshape {tuple(A.shape)} to {asked}")


def _map_flatten(axis: Axis, call: Callable, A: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    return call(A.whole, shifted_dim(start_dim, A.ndim), shifted_dim(end_dim, A.ndim))


@operation(_map_flatten, [torch.flatten])
def flatten(A: SparseTensor, start_dim: int = 0, end_dim: int = -1) -> SparseTensor:
    """`A` with a run of dimensions merged into one.

    Args:
        start_dim: The first of the run.
        end_dim: The last.

    Examples:
        >>> sparsa.random((2, 3, 4)).flatten(1).shape
        torch.Size([2, 12])
    """
    start, end = (as_dim(dim, max(A.ndim, 1)) for dim in (start_dim, end_dim))
    if start > end:
        raise ValueError(f"start_dim {start_dim} must not come after end_dim {end_dim}")
    return reshape(A, (*A.shape[:start], math.prod(A.shape[start : end + 1]), *A.shape[end + 1 :]))


@operation(lambda axis, call, A, dim: call(A.whole, shifted_dim(dim, A.ndim + 1)), [torch.unsqueeze])
def unsqueeze(A: SparseTensor, dim: int) -> SparseTensor:
    """`A` with a new dimension of size 1, which is sparse unless a dense one precedes it.

    Args:
        dim: Its place in the result.

    Examples:
        >>> sparsa.eye(2).unsqueeze(0).shape
        torch.Size([1, 2, 2])
    """
    dim = as_dim(dim, A.ndim + 1)
    sizes, split = (*A.shape[:dim], 1, *A.shape[dim:]), A.sparse_dim + (dim <= A.sparse_dim)
    return with_shapes(A, sizes[:split], sizes[split:])


@operation(lambda axis, call, A, dim=None: call(A.whole, shifted(dim, A.ndim, range(A.ndim))), [torch.squeeze])
def squeeze(A: SparseTensor, dim: int | Sequence[int] | None = None) -> SparseTensor:
    """`A` without those of the given dimensions, by default all, whose size is 1.

    Args:
        dim: A dimension or several.

    Examples:
        >>> sparsa.eye(1, 3).squeeze().shape
        torch.Size([3])
    """
    dims = range(A.ndim) if dim is None else as_dims(dim, max(A.ndim, 1))
    kept = [d for d in range(A.ndim) if A.shape[d] != 1 or d not in dims]
    return with_shapes(
        A, [A.shape[d] for d in kept if d < A.sparse_dim], [A.shape[d] for d in kept if d >= A.sparse_dim]
    )


def _repeated(pattern: Pattern, grid: tuple[int, ...]) -> Pattern:
    grown = [dim for dim, size in enumerate(grid) if size != pattern.grid[dim]]
    copies = math.prod(grid[dim] for dim in grown) if pattern.nnz else 0
    coords = empty((len(grid), copies, pattern.nnz), pattern.raw_coords, index_dtype(max(grid)))
    coords[:] = pattern.columns()[:, None]
    coords[grown] = unravel(arange(copies, coords), [grid[dim] for dim in grown])[:, :, None].to(coords.dtype)
    return trusted_pattern(coords.flatten(1), grid, pattern.block)


def _map_expand(axis: Axis, call: Callable, A: Any, *sizes: Any) -> Any:
    sizes = as_integers(unpacked(sizes), "sizes")
    return call(of_rank(A.whole, 1 + len(sizes)), (axis.size, *sizes))


@operation(_map_expand)
def expand(A: SparseTensor, *sizes: int | Sequence[int]) -> SparseTensor:
    """`A` broadcast to a shape. Entries are stored again for each position of an expanded sparse dimension.

    Args:
        *sizes: Only sizes of 1 grow, and new dimensions come first; -1 keeps a size.

    Examples:
        >>> sparsa.eye(2).expand(3, -1, -1).nnz
        6
    """
    asked = as_integers(unpacked(sizes), "sizes")
    old = (*[1] * (len(asked) - A.ndim), *A.shape)
    shape = as_shape(
        [have if want == -1 and d >= len(old) - A.ndim else want for d, (have, want) in enumerate(zip(old, asked))]
    )
    if len(shape) != len(old) or any(have not in (1, want) for have, want in zip(old, shape)):
        raise ValueError(f"cannot expand {tuple(A.shape)} to {asked}: only dimensions of size 1 can grow")
    split = len(shape) - A.dense_dim
    if A.blocksize is not None and shape[split - 2 : split] != old[split - 2 : split]:
        A = unblocked(A)
    A = with_shapes(A, old[:split], old[split:])
    pattern, values = A.pattern, A.values
    if shape[:split] != old[:split]:
        pattern = pattern.derive(_repeated, grid_of(shape[:split], A.blocksize))
        values = values.expand(pattern.nnz // max(A.nnz, 1), *values.shape).flatten(0, 1)
    if shape[split:] != old[split:]:
        values = values.expand(*values.shape[: values.ndim - A.dense_dim], *shape[split:])
    return wrap(pattern, values)


def _flipped(pattern: Pattern, dims: tuple[int, ...]) -> Pattern:
    coords = pattern.columns().clone()
    for dim in dims:
        coords[dim] = pattern.grid[dim] - 1 - coords[dim]
    return trusted_pattern(coords, pattern.grid, pattern.block)


@operation(lambda axis, call, A, dims=(), *more: call(A.whole, shifted(unpacked((dims, *more)), A.ndim)), [torch.flip])
@untraced
def flip(A: SparseTensor, dims: int | Sequence[int] = (), *more: int) -> SparseTensor:
    """`A` reversed along the given dimensions.

    Args:
        dims: In each, position `i` of `n` moves to `n - 1 - i`.
        *more: The rest of them, if they are given one by one.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.flip(0).to_dense().tolist()
        [[2.0, 3.0], [1.0, 0.0]]
    """
    chosen, split = as_dims(unpacked((dims, *more)), A.ndim), A.sparse_dim
    in_values = [value_dim(A, dim) for dim in chosen if dim >= split - (2 if A.blocksize else 0)]
    pattern = A.pattern.derive(_flipped, tuple([dim for dim in chosen if dim < split]))
    return wrap(pattern, torch.flip(A.values, in_values))

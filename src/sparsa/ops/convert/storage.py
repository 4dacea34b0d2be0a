"""Other ways to hold the same tensor: sorted, in blocks, or with more or fewer dense dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import Blocksize, as_blocksize
from sparsa.entries import wrap
from sparsa.kernels.memory import empty, index_dtype, require_room
from sparsa.kernels.plans import take
from sparsa.kernels.records import SORTED, Sorted
from sparsa.ops.mapping import Axis, on_matrix, on_whole
from sparsa.ops.operation import operation, prepared
from sparsa.ops.structure import by_position, is_modest, occupied
from sparsa.pattern import Pattern, grid_of, trusted_pattern
from sparsa.primitives import bound, gather, segment_sum
from sparsa.primitives.indices import (
    IndexMap,
    arange,
    fill_ranges,
    index_map,
    linear_ids,
    ranked,
    sorted_columns,
    unravel,
)
from sparsa.torch_internals import structural, untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _sorted(pattern: Pattern) -> Sorted:
    """A transpose of sorted entries needs only grouping by its first dimensions, as a product by it does."""
    lead = next(n for n in range(pattern.sparse_dim + 1) if list(pattern.axes[n:]) == sorted(pattern.axes[n:]))
    if not (pattern.is_increasing and lead and is_modest(math.prod(pattern.grid[:lead]), pattern.nnz)):
        return sorted_columns(pattern.columns(), pattern.grid)
    rest = range(lead, pattern.sparse_dim)
    groups, coords = pattern.plans.groups(pattern.key(range(lead))), empty(pattern.raw_coords.shape, pattern.raw_coords)
    lines = fill_ranges(groups.indptr, empty((pattern.nnz,), coords, index_dtype(groups.count)))
    unravel(lines, pattern.grid[:lead], coords[:lead])
    coords[lead:] = pattern.columns(rest) if groups.order is None else take(pattern.columns(rest), groups.order)
    return Sorted(coords, groups.order, None)


def _sorting(pattern: Pattern) -> tuple[Pattern, IndexMap | None, IndexMap | None]:
    coords, order, ranks = _sorted(pattern)
    return (
        trusted_pattern(coords, pattern.grid, pattern.block, increasing=True),
        None if order is None else index_map(order, pattern.nnz, distinct=True),
        None if ranks is None else index_map(ranks, coords.shape[1], SORTED),
    )


def coalesced_pattern(pattern: Pattern) -> Pattern:
    """`pattern` sorted, with no repeats."""
    return pattern if pattern.is_coalesced else pattern.derive(_sorting)[0]


def has_repeats(pattern: Pattern) -> bool:
    """Whether some coordinate is stored twice."""
    return not pattern.is_increasing and _has_repeats(pattern)


@structural
def _has_repeats(pattern: Pattern) -> bool:
    """The pattern keeps the answer itself, as the sorted pattern may be too large for the cache."""
    return pattern.plans.fact("repeats", lambda: pattern.derive(_sorting)[2] is not None)


def from_coalesced(pattern: Pattern, values: Tensor) -> Tensor:
    """Values on `coalesced_pattern(pattern)`, at each entry of `pattern`."""
    if pattern.is_coalesced:
        return values
    _, order, ranks = pattern.derive(_sorting)
    values = values if ranks is None else gather(values, *ranks)
    return values if order is None else segment_sum(values, *order)


def in_order(A: SparseTensor) -> tuple[Pattern, Tensor, IndexMap | None]:
    """The coalesced pattern, the values sorted stably, and the entry that each belongs to if some share one."""
    pattern, order, ranks = A.pattern.derive(_sorting)
    return pattern, A.values if order is None else gather(A.values, *order), ranks


def coalesce(A: SparseTensor) -> SparseTensor:
    """`A` sorted, with its repeats added up; `A` itself if it is known to be so."""
    if A.is_coalesced:
        return A
    pattern, values, ranks = in_order(A)
    return wrap(pattern, values if ranks is None else segment_sum(values, *ranks))


def without_repeats(A: SparseTensor) -> SparseTensor:
    """`A` as it is, unless it has repeats to merge."""
    return coalesce(A) if has_repeats(A.pattern) else A


def _refined(pattern: Pattern, sizes: tuple[int, ...], into_blocks: bool) -> Pattern:
    """An entry for each element of each entry: of its block, or of dense dimensions of `sizes`."""
    dims, each = pattern.sparse_dim, math.prod(sizes)
    grid = tuple(pattern.shape) if into_blocks else (*pattern.grid, *sizes)
    coords = empty((len(grid), pattern.nnz, each), pattern.raw_coords, index_dtype(max(grid)))
    coords[:dims] = pattern.columns()[:, :, None]
    inner = unravel(arange(each, coords), sizes)[:, None]
    if into_blocks:
        coords[-2:].mul_(coords.new_tensor(sizes)[:, None, None]).add_(inner)
    else:
        coords[dims:] = inner
    return trusted_pattern(coords.flatten(1), grid)


def unblocked_pattern(pattern: Pattern) -> Pattern:
    """`pattern` with an entry for each element of each block."""
    return pattern if pattern.block is None else pattern.derive(_refined, pattern.block, True)


def unblocked(A: SparseTensor) -> SparseTensor:
    """`A` with an entry for each element of each block, in the order of its values."""
    return A if A.blocksize is None else wrap(unblocked_pattern(A.pattern), A.values.flatten(0, 2))


def in_blocks_of(pattern: Pattern, values: Tensor) -> SparseTensor:
    """The tensor on `pattern` with the values of its unblocked form."""
    block = pattern.block
    return wrap(pattern, values if block is None else values.reshape(pattern.nnz, *block, *values.shape[1:]))


def _blocking(pattern: Pattern, block: tuple[int, int]) -> tuple[Pattern, IndexMap]:
    grid, coords = grid_of(pattern.grid, block), pattern.columns().clone()
    (rows, in_row), (cols, in_col) = (unravel(coords[dim], (grid[dim], block[dim])) for dim in (-2, -1))
    coords[-2], coords[-1] = rows, cols
    blocks, ranks = ranked(coords, grid)
    count = blocks.shape[1] * block[0] * block[1]
    places = linear_ids(torch.stack([ranks, in_row, in_col]), (blocks.shape[1], *block))
    blocked = trusted_pattern(blocks, grid, block, increasing=True)
    return blocked, index_map(places, count, distinct=pattern.is_increasing)


def _map_blocksize(axis: Axis, call: Callable, A: Any, blocksize: Any) -> Any:
    return A.whole if blocksize == A.blocksize else on_matrix(axis, call, A, blocksize)


@operation(_map_blocksize)
@untraced
def with_blocksize(A: SparseTensor, blocksize: int | Sequence[int] | None) -> SparseTensor:
    """The same tensor in blocks of `(r, c)`, filled out with stored zeros, or with `None` in single entries.

    Args:
        blocksize: It must divide the matrix dimensions. One number means a square.

    Examples:
        >>> sparsa.eye(4).with_blocksize(2).values.shape
        torch.Size([2, 2, 2])
    """
    block: Blocksize = as_blocksize(blocksize)
    if block == A.blocksize:
        return A
    A = unblocked(A)
    if block is None:
        return A
    pattern, places = A.pattern.derive(_blocking, block)
    return in_blocks_of(pattern, segment_sum(A.values, *places))


def _leading(pattern: Pattern, kept: int) -> Pattern:
    """The first dimensions, where the others have size 1."""
    return trusted_pattern(pattern.columns(range(kept)), pattern.grid[:kept], increasing=pattern.is_coalesced)


def _with_rest(pattern: Pattern, kept: int) -> tuple[Pattern, Pattern]:
    """The occupied positions of the first dimensions; and each entry's place there, then its other coordinates."""
    outer, ranks = occupied(pattern, range(kept))
    coords = torch.cat([ranks.coords, pattern.columns(range(kept, pattern.sparse_dim))])
    return outer, trusted_pattern(coords, (outer.nnz, *pattern.grid[kept:]))


@operation(on_whole)
def with_dense_dim(A: SparseTensor, dense_dim: int) -> SparseTensor:
    """The same tensor with its last `dense_dim` dimensions dense.

    Args:
        dense_dim: From 0 to `ndim`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.with_dense_dim(1).values.tolist()
        [[1.0, 0.0], [2.0, 3.0]]
    """
    if not isinstance(dense_dim, int) or not 0 <= dense_dim <= A.ndim:
        raise ValueError(f"dense_dim must be from 0 to {A.ndim} for shape {tuple(A.shape)}, not {dense_dim!r}")
    moved = A.dense_dim - dense_dim
    if moved == 0:
        return A
    A = unblocked(A)
    if moved > 0:
        return wrap(A.pattern.derive(_refined, tuple(A.dense_shape[:moved]), False), A.values.flatten(0, moved))
    if all([size == 1 for size in A.pattern.grid[moved:]]):
        values = A.values.reshape(A.nnz, *A.shape[A.ndim - dense_dim :])
        return wrap(A.pattern.derive(_leading, A.ndim - dense_dim), values)
    outer, rest = A.pattern.derive(_with_rest, A.ndim - dense_dim)
    return wrap(outer, to_dense(wrap(rest, A.values)))


@operation(on_whole)
def to_dense(A: SparseTensor) -> Tensor:
    """The dense tensor that `A` means: zeros of its shape, with each entry added at its position.

    Examples:
        >>> A = sparsa.from_coo([[1, 0, 1], [0, 0, 0]], [1.0, 2, 4])
        >>> A.to_dense().tolist()
        [[2.0], [5.0]]
    """
    return prepared(_prepare_dense, (), A)(A)


def _prepare_dense(A: SparseTensor) -> Callable[[SparseTensor], Tensor]:
    pattern, shape = A.pattern, A.shape
    if pattern.block is not None:
        return lambda A: segment_sum(A.values.flatten(0, 1), *block_lines(A.pattern)).reshape(shape)
    scatter = bound(segment_sum, *by_position(pattern, range(pattern.sparse_dim)))
    return lambda A: scatter(A.values).reshape(shape=shape)


def block_lines(pattern: Pattern) -> IndexMap:
    """Where each row of each block lies in the dense tensor, counted in block widths."""
    return pattern.derive(_block_lines)


def _block_lines(pattern: Pattern) -> IndexMap:
    height, across, count = pattern.block[0], pattern.grid[-1], math.prod(pattern.grid)  # type: ignore[index]
    require_room(f"a dense tensor of shape {tuple(pattern.shape)}", count * height, pattern.device)
    rows = pattern.plans.ids(pattern.key(range(pattern.sparse_dim - 1))).long()[:, None]
    lines = (rows * height + arange(height, rows)) * across + pattern.columns([-1]).T
    return index_map(lines.flatten(), count * height, distinct=pattern.is_increasing)


def _most_dense_dims(A: SparseTensor) -> int:
    return A.ndim - max([dim + 1 for dim, size in enumerate(A.pattern.shape) if size != 1], default=0)


def alike(items: Sequence[SparseTensor]) -> list[SparseTensor]:
    """Tensors of one rank, held with the same dense dimensions and blocks."""
    first = items[0]
    if all(item.values.ndim == first.values.ndim and item.blocksize == first.blocksize for item in items):
        return list(items)
    # A sparse dimension of size 1 becomes dense at no cost, so that it does not spread a hybrid tensor out.
    dense_dim = min(max([item.dense_dim for item in items]), *map(_most_dense_dims, items))
    return [with_dense_dim(unblocked(item), dense_dim) for item in items]

"""Tensors made of several others. Entries keep their order and their repeats."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import as_dim, as_shape, as_tensor
from sparsa.entries import Entries, check_matrix, check_sparse, wrap
from sparsa.kernels.memory import empty, index_dtype
from sparsa.ops.convert.dense import from_dense
from sparsa.ops.convert.storage import alike, unblocked
from sparsa.ops.mapping import Axis, shifted_dim
from sparsa.ops.operands import promoted
from sparsa.ops.operation import operation, serving
from sparsa.ops.shape.bounds import resize
from sparsa.ops.shape.dimensions import unsqueeze, value_dim
from sparsa.ops.shape.splitting import unbind
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives.indices import rows_of, shift_ranges
from sparsa.torch_internals import structural, untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _kind(A: SparseTensor) -> tuple:
    return A._values.dtype, A._values.device, A._values.ndim, len(A.pattern.axes), A._pattern.block


def _joinable(items: Iterable[SparseTensor], name: str) -> list[SparseTensor]:
    """The items, checked, with one dtype and one way of holding their values."""
    items = list(unbind(items) if isinstance(items, Entries) and items.ndim else items)  # type: ignore[arg-type]
    if not items:
        raise ValueError(f"{name} needs at least one tensor")
    check_sparse(items[0])
    if all(isinstance(item, Entries) for item in items) and len({_kind(item) for item in items}) == 1:
        return items
    check_sparse(*items)
    for item in items:
        if item.ndim != items[0].ndim:
            raise ValueError(f"{name} needs tensors of one rank, not {tuple(items[0].shape)} and {tuple(item.shape)}")
    return alike(promoted(*items))


def _check_shapes(items: Sequence[SparseTensor], free: Sequence[int], problem: str) -> None:
    """Refuse items whose sizes differ outside the dimensions `free`."""
    for grid, inner in {(item._pattern.grid, item._values.shape[1:]) for item in items}:
        sizes = (*grid, *inner[len(inner) - items[0].dense_dim :])
        first = (*items[0]._pattern.grid, *items[0].dense_shape)
        if any(size != first[dim] and dim not in free for dim, size in enumerate(sizes)):
            other = next(item for item in items if (item._pattern.grid, item._values.shape[1:]) == (grid, inner))
            raise ValueError(f"shapes {tuple(items[0].shape)} and {tuple(other.shape)} differ: {problem}")


@structural
def _shifted(
    patterns: Sequence[Pattern], grid: Sequence[int], shifts: dict[int, list[int]], is_new: bool, is_sorted: bool
) -> Pattern:
    """The entries of all patterns, each moved by `shifts[dim]`. If `is_new`, `grid` has a first dimension more."""
    parts = [pattern.columns() for pattern in patterns]
    bounds = list(itertools.accumulate([part.shape[1] for part in parts], initial=0))
    coords = empty((len(grid), bounds[-1]), parts[0], index_dtype(max(grid, default=0)))
    torch.cat(parts, 1, out=coords[1:] if is_new else coords)
    if is_new:
        coords[0].zero_()
    for row, amounts in shifts.items():
        shift_ranges(coords[row], bounds, amounts)
    return trusted_pattern(coords, grid, patterns[0].block, is_sorted or None)


@structural
def _joined(patterns: Sequence[Pattern], summed: Sequence[int], new_dim: int | None = None) -> Pattern:
    """The entries of all patterns, laid end to end along the `summed` dimensions or along a new one."""
    sizes = list(zip(*(pattern.grid for pattern in patterns)))
    grid = as_shape([sum(along) if dim in summed else max(along) for dim, along in enumerate(sizes)])
    is_sorted = (new_dim is not None or 0 in summed) and all([pattern.is_coalesced for pattern in patterns])
    if new_dim is None:
        shifts = {dim: list(itertools.accumulate(sizes[dim], initial=0)) for dim in summed}
        return _shifted(patterns, grid, shifts, False, is_sorted)
    stacked = _shifted(patterns, (len(patterns), *grid), {0: [*range(len(patterns))]}, True, is_sorted)
    if not new_dim:
        return stacked
    order = [*range(1, new_dim + 1), 0, *range(new_dim + 1, len(grid) + 1)]
    return trusted_pattern(rows_of(stacked.raw_coords, order), [stacked.grid[dim] for dim in order], stacked.block)


def _join(items: Sequence[SparseTensor], summed: Sequence[int], new_dim: int | None = None) -> SparseTensor:
    return wrap(
        _joined([item._pattern for item in items], summed, new_dim), torch.cat([item._values for item in items])
    )


def _end_to_end(a: Pattern, b: Pattern) -> Pattern:
    return _joined([a, b], [])


def appended(A: SparseTensor, B: SparseTensor) -> SparseTensor:
    """The entries of `A`, and then those of `B`, which is alike."""
    return wrap(A.pattern.derive(_end_to_end, others=[B.pattern]), torch.cat([A.values, B.values]))


def _map_cat(axis: Axis, call: Callable, items: Sequence[Any], dim: int = 0) -> Any:
    return call([axis.whole_of(item) for item in items], shifted_dim(dim, items[0].ndim))


@operation(_map_cat, [torch.cat, torch.concat])
@untraced
def cat(items: Iterable[SparseTensor], dim: int = 0) -> SparseTensor:
    """The tensors end to end along an existing dimension.

    Args:
        items: Of one shape outside `dim`.
        dim: Sparse or dense. The sizes in it add up.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.cat([A, A], 1).shape
        torch.Size([2, 4])
    """
    items = _joinable(items, "cat")
    dim = as_dim(dim, items[0].ndim)
    _check_shapes(items, [dim], f"cat needs them equal outside dimension {dim}")
    if dim < items[0].sparse_dim:
        return _join(items, [dim])
    axis = value_dim(items[0], dim)
    if all(item.pattern.is_same(items[0].pattern) for item in items):
        return wrap(items[0].pattern, torch.cat([item.values for item in items], axis))
    ends, later = list(itertools.accumulate([item.shape[dim] for item in items])), (0, 0) * (items[0].ndim - dim - 1)
    paddings = [(*later, end - item.shape[dim], ends[-1] - end) for item, end in zip(items, ends)]
    return _join([wrap(item.pattern, torch.nn.functional.pad(item.values, p)) for item, p in zip(items, paddings)], [])


def _map_stack(axis: Axis, call: Callable, items: Sequence[Any], dim: int = 0, **options: bool) -> Any:
    return call([axis.whole_of(item) for item in items], shifted_dim(dim, items[0].ndim + 1), **options)


@operation(_map_stack, [torch.stack])
@untraced
def stack(items: Iterable[SparseTensor], dim: int = 0, *, pad: bool = False) -> SparseTensor:
    """The tensors along a new dimension: `out[n] = items[n]`. They may hold any number of entries.

    Args:
        items: Of one shape.
        dim: Where the new dimension goes.
        pad: Let the shapes differ, and grow each to the largest.

    Examples:
        >>> sparsa.stack([sparsa.eye(2), sparsa.eye(3)], pad=True).shape
        torch.Size([2, 3, 3])
    """
    items = _joinable(items, "stack")
    dim, split = as_dim(dim, items[0].ndim + 1), items[0].sparse_dim
    if not pad:
        _check_shapes(items, [], "pad them to the largest with stack(items, pad=True), or join graphs with block_diag")
    elif dim > split or len({item._values.shape[1:] for item in items}) > 1:
        largest = [max(sizes) for sizes in zip(*[item.shape for item in items])]
        items = [resize(item, largest) for item in items]
    if dim > split:
        return cat([unsqueeze(item, dim) for item in items], dim)
    return _join([unblocked(item) for item in items] if items[0].blocksize and dim > split - 2 else items, [], dim)


def _map_block_diag(axis: Axis, call: Callable, items: Sequence[Any]) -> Any:
    check_matrix(items[0], "block_diag")
    return call([axis.whole_of(item) for item in items])


@operation(_map_block_diag)
@untraced
def block_diag(items: Iterable[SparseTensor]) -> SparseTensor:
    """The matrices along the diagonal of one large matrix. This batches graphs of different sizes.

    Args:
        items: `(..., N_i, M_i)` each. The result is `(..., Σ N_i, Σ M_i)`.

    Examples:
        >>> sparsa.block_diag([sparsa.eye(1), 2 * sparsa.eye(1, 2)]).to_dense().tolist()
        [[1.0, 0.0, 0.0], [0.0, 2.0, 0.0]]
    """
    items = _joinable(items, "block_diag")
    check_matrix(items[0], "block_diag")
    matrix = [items[0].sparse_dim - 2, items[0].sparse_dim - 1]
    if items[0].ndim > 2:
        _check_shapes(items, matrix, "block_diag needs equal batch and dense dimensions")
    return _join(items, matrix)


serving(torch.block_diag)(lambda *items: block_diag(items))


def _starts(items: Sequence[SparseTensor], places: Sequence[int], count: int, dim: int) -> list[int]:
    """Where each row of blocks starts, for `dim=-2`, or each column; and where the last ends."""
    sizes: dict[int, int] = {}
    for item, place in zip(items, places):
        if sizes.setdefault(place, item._pattern.grid[dim]) != item._pattern.grid[dim]:
            line, first = "row" if dim == -2 else "column", items[places.index(place)]
            raise ValueError(
                f"the blocks of shapes {tuple(first.shape)} and {tuple(item.shape)} in {line} {place} "
                f"differ in their number of {line}s"
            )
    return list(itertools.accumulate([sizes.get(place, 0) for place in range(count)], initial=0))


def _as_block(block: object, like: SparseTensor | None) -> SparseTensor:
    if isinstance(block, Entries):
        return block  # type: ignore[return-value]
    x = as_tensor(block, "a block")
    x = x if like is None or isinstance(block, Tensor) else x.to(like.device)
    return from_dense(x, dense_dim=0 if like is None else min(like.dense_dim, x.ndim))


def _map_bmat(axis: Axis, call: Callable, blocks: Sequence[Sequence[Any]]) -> Any:
    for block in itertools.chain(*blocks):
        if isinstance(block, Entries):
            check_matrix(block, "bmat")
    return call([[axis.whole_of(block) for block in row] for row in blocks])


@operation(_map_bmat)
@untraced
def bmat(blocks: Sequence[Sequence[SparseTensor | Tensor | None]]) -> SparseTensor:
    """One matrix from a grid of matrices, as SciPy's. Entries keep their order, a block after another.

    Args:
        blocks: A list of rows, each a list of `(..., N_i, M_j)`. `None` is a block of zeros, and a dense one gives its
            non-zeros. The result is `(..., Σ N_i, Σ M_j)`.

    Examples:
        >>> sparsa.bmat([[sparsa.eye(1), None], [2 * sparsa.eye(1), sparsa.eye(1, 2)]]).to_dense().tolist()
        [[1.0, 0.0, 0.0], [2.0, 1.0, 0.0]]
    """
    is_grid = isinstance(blocks, (list, tuple)) and all([isinstance(row, (list, tuple)) for row in blocks])
    if not is_grid or len({len(row) for row in blocks}) > 1:
        raise ValueError("bmat takes a list of rows, each a list of equally many blocks, as in [[A, B], [None, C]]")
    given = {(i, j): block for i, row in enumerate(blocks) for j, block in enumerate(row) if block is not None}
    like: Any = next((block for block in given.values() if isinstance(block, Entries)), None)
    items = _joinable([_as_block(block, like) for block in given.values()], "bmat")
    check_matrix(items[0], "bmat")
    last, (rows, cols) = items[0].sparse_dim - 1, zip(*given)
    if items[0].ndim > 2:
        _check_shapes(items, [last - 1, last], "bmat needs equal batch and dense dimensions")
    tops, lefts = _starts(items, rows, len(blocks), -2), _starts(items, cols, len(blocks[0]), -1)
    grid = as_shape((*items[0]._pattern.grid[:-2], tops[-1], lefts[-1]))
    shifts = {last - 1: [tops[i] for i in rows], last: [lefts[j] for j in cols]}
    pattern = _shifted([item._pattern for item in items], grid, shifts, False, False)
    return wrap(pattern, torch.cat([item._values for item in items]))

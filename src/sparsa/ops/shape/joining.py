"""Tensors made of several others. Entries keep their order and their repeats."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sparsa.arguments import as_dim, as_shape
from sparsa.entries import Entries, check_matrix, check_sparse, wrap
from sparsa.kernels.memory import empty, index_dtype
from sparsa.ops.convert.storage import alike, unblocked
from sparsa.ops.mapping import Axis, shifted_dim
from sparsa.ops.operands import promoted, require_items
from sparsa.ops.operation import operation, serving
from sparsa.ops.shape.bounds import resize
from sparsa.ops.shape.dimensions import unsqueeze, value_dim
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives.indices import rows_of, shift_ranges
from sparsa.torch_internals import structural, untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _kind(A: SparseTensor) -> tuple:
    return A._values.dtype, A._values.device, A._values.ndim, len(A.pattern.axes), A._pattern.block


def _joinable(items: Iterable[SparseTensor], name: str) -> list[SparseTensor]:
    """The items, checked, with one dtype and one way of holding their values."""
    if isinstance(items, Entries) and items.ndim:
        require_items(items.shape[0])
    items = list(items)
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
def _joined(patterns: Sequence[Pattern], summed: Sequence[int], new_dim: int | None = None) -> Pattern:
    """The entries of all patterns, laid end to end along the `summed` dimensions or along a new one."""
    first, sizes = patterns[0], list(zip(*(pattern.grid for pattern in patterns)))
    grid = list(as_shape([sum(along) if dim in summed else max(along) for dim, along in enumerate(sizes)]))
    parts, is_new = [pattern.columns() for pattern in patterns], new_dim is not None
    bounds = list(itertools.accumulate([part.shape[1] for part in parts], initial=0))
    coords = empty((is_new + len(grid), bounds[-1]), parts[0], index_dtype(max([len(parts), *grid])))
    torch.cat(parts, 1, out=coords[1:] if is_new else coords)
    shifts = {is_new + dim: list(itertools.accumulate(sizes[dim], initial=0)) for dim in summed}
    if is_new:
        coords[0].zero_()
        shifts[0] = list(range(len(parts)))
    for row, amounts in shifts.items():
        shift_ranges(coords[row], bounds, amounts)
    if new_dim is not None:
        coords = rows_of(coords, [*range(1, new_dim + 1), 0, *range(new_dim + 1, len(coords))]) if new_dim else coords
        grid.insert(new_dim, len(patterns))
    is_sorted = (new_dim == 0 or 0 in summed) and all([pattern.is_coalesced for pattern in patterns])
    return trusted_pattern(coords, grid, first.block, is_sorted or None)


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

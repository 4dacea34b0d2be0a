"""`A[...]`, with torch's meaning. Entries are looked up in kept plans, so a selection costs what it returns."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sparsa.arguments import as_dim, as_indices, as_tensor, broadcast, simplest
from sparsa.entries import operation, wrap
from sparsa.kernels.backends import backend
from sparsa.kernels.memory import empty, index_dtype
from sparsa.kernels.plans import Key, Plans, take
from sparsa.kernels.records import UNSORTED
from sparsa.ops.convert.storage import to_dense, unblocked, with_dense_dim
from sparsa.ops.convert.values import checked_positions
from sparsa.ops.shape.dimensions import unsqueeze
from sparsa.ops.structure import IndexMap, expand_ranges, index_map, is_modest, linear_ids, numbered, unravel
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather
from sparsa.torch_internals import structural, untraced, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

_WHOLE, _POSITIONS = slice(None), (torch.int64, torch.int32)


def _as_item(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    if not isinstance(item, (Tensor, np.ndarray, np.integer, list, tuple, range)):
        raise IndexError(f"only integers, slices, None, ... and integer or bool tensors can index, not {item!r}")
    tensor = unwrapped(as_tensor(item, "an index"))
    if tensor.dtype == torch.bool and tensor.ndim == 0:
        raise IndexError("a single bool cannot index a sparse tensor: use None to add a dimension")
    if tensor.dtype in (torch.bool, torch.uint8) and tensor.ndim:
        return tensor.bool()
    return operator.index(as_indices(tensor, "an index")) if tensor.ndim == 0 else as_indices(tensor, "an index")


@structural
def normalised(index: Any, shape: torch.Size, device: torch.device) -> list[Any]:
    """For each dimension an int, a range or a tensor of positions, all in bounds; and `None` for new dimensions."""
    items = [_as_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    is_mask = [isinstance(item, Tensor) and item.dtype == torch.bool for item in items]
    used = sum(item.ndim if mask else item is not None and item is not Ellipsis for item, mask in zip(items, is_mask))
    ellipses = sum(item is Ellipsis for item in items)
    if used > len(shape) or ellipses > 1:
        raise IndexError(
            f"too many indices for shape {tuple(shape)}" if ellipses < 2 else "an index can hold ... only once"
        )
    result: list[Any] = []
    dim = 0
    for item, mask in zip([*items, *[Ellipsis] * (1 - ellipses)], [*is_mask, False]):
        if item is None:
            result.append(None)
            continue
        if item is Ellipsis:
            found: list[Any] = [range(size) for size in shape[dim : dim + len(shape) - used]]
        elif mask:
            if item.shape != shape[dim : dim + item.ndim]:
                raise IndexError(
                    f"a mask of shape {tuple(item.shape)} does not fit shape {tuple(shape)} at dimension {dim}"
                )
            found = list(item.to(device).nonzero().T.contiguous())
        elif isinstance(item, slice):
            found = [range(shape[dim])[item]]
        elif isinstance(item, int):
            if not -shape[dim] <= item < shape[dim]:
                raise IndexError(f"index {item} is out of range for dimension {dim} of size {shape[dim]}")
            found = [item % shape[dim]]
        else:
            found = [checked_positions(item, shape[dim], f"dimension {dim} of size {shape[dim]}", device)]
        result += found
        dim += len(found)
    return result


def _sorted_ids(plans: Plans, key: Key) -> tuple[Tensor, Tensor | None]:
    return (plans.ids(key), None) if plans.ordering(key) != UNSORTED else plans.ids(key).sort(stable=True)


def _slots(plans: Plans, key: Key, low: Any, high: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Where the entries with ids in `[low, high)` start and end when sorted by id, and that order."""
    if is_modest(key[-1], plans.coords.shape[1]):
        rows = plans.groups(key)
        return rows.indptr[low], rows.indptr[high], rows.order
    ids, order = plans.kept(_sorted_ids, key)
    start, stop = (torch.searchsorted(ids, x.to(ids.dtype) if isinstance(x, Tensor) else x) for x in (low, high))
    return start, stop, order


def _candidates(pattern: Pattern, dim: int, steps: range) -> slice | Tensor | None:
    """The entries, in their own order, whose coordinate in `dim` is within the bounds of `steps`; or `None` to scan."""
    if not steps:
        return slice(0, 0)
    plans, key = pattern.plans, pattern.key([dim])
    low, high = min(steps[0], steps[-1]), max(steps[0], steps[-1]) + 1
    if 64 * (high - low) > key[-1] and plans.ordering(key) == UNSORTED:  # a scan costs less than sorting what it finds
        return None
    start, stop, order = _slots(plans, key, low, high)
    slots = slice(int(start), int(stop))
    return slots if order is None else order[slots] if high - low == 1 else order[slots].sort().values


def _in_stored_order(coords: Tensor, grid: list[int], dims: list[int], block: Any, is_increasing: bool) -> Pattern:
    """The pattern whose dimensions are `dims`, sorted, from coordinates and sizes in the order of `dims`."""
    order = sorted(range(len(dims)), key=dims.__getitem__)
    pattern = trusted_pattern(coords, grid, None, is_increasing or None)
    return pattern._set(pattern.raw_coords, tuple(order), [grid[axis] for axis in order], block, pattern.is_increasing)


@structural
def _narrowed(pattern: Pattern, items: list[int | range]) -> tuple[Pattern, slice | IndexMap]:
    cut: dict[int, range] = {}
    kept, dims, entries = {}, list[int](), None
    for axis, dim in enumerate(sorted(range(len(items)), key=pattern.axes.__getitem__)):
        item = items[dim]
        steps = range(item, item + 1) if isinstance(item, int) else simplest(item)
        if steps != range(pattern.grid[dim]):
            entries, cut[axis] = entries if cut else _candidates(pattern, dim, steps), steps
        if isinstance(item, range):
            kept[axis], dims = steps, [*dims, dim]
    if entries is not None and abs(cut[first := min(cut)].step) == 1:
        del cut[first]
    coords, entries = backend(pattern.raw_coords).narrow(
        pattern.raw_coords, slice(0, pattern.nnz) if entries is None else entries, cut, kept
    )
    is_increasing = pattern.is_increasing and all([steps.step > 0 for steps in kept.values()])
    narrowed = _in_stored_order(coords, [*map(len, kept.values())], dims, pattern.block, is_increasing)
    return narrowed, entries if isinstance(entries, slice) else index_map(entries, pattern.nnz, distinct=True)


def _other_coordinates(plans: Plans, key: Key, axis: int) -> Tensor:
    coords, order = plans.coords, plans.groups(key).order
    others = coords[1:] if axis == 0 else torch.cat([coords[:axis], coords[axis + 1 :]])
    return others if order is None else take(others, order)


@structural
def _picked_along(pattern: Pattern, dim: int, index: Tensor) -> tuple[Pattern, IndexMap]:
    """`_picked` for one vector of positions, straight from the row pointers."""
    plans, key, axes = pattern.plans, pattern.key([dim]), pattern.axes
    index, others = unwrapped(index).to(pattern.device).contiguous(), plans.kept(_other_coordinates, key, axes[dim])
    found = backend(index).pick(plans.groups(key), index, others)
    if found is None:
        checked_positions(index, key[-1], f"dimension {dim} of size {key[-1]}", pattern.device)
    dims = [dim, *sorted([other for other in range(len(axes)) if other != dim], key=axes.__getitem__)]
    grid = [index.shape[0], *[pattern.grid[other] for other in dims[1:]]]
    return _in_stored_order(found[0], grid, dims, None, pattern.is_increasing), index_map(found[1], pattern.nnz)


def _matches(pattern: Pattern, dims: list[int], wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair of a column of `wanted` and an entry with those coordinates in `dims`."""
    sizes = [pattern.grid[dim] for dim in dims]
    if math.prod(sizes) < 2**63:
        plans, key, ids = pattern.plans, pattern.key(dims), linear_ids(wanted, sizes)
    else:
        distinct, (own, ids) = numbered([pattern.columns(dims), wanted], sizes)
        plans, key = Plans(own[None]), (1, distinct.shape[1])
    starts, stops, order = _slots(plans, key, ids, ids + 1)
    owners, slots = expand_ranges(starts, stops - starts)
    return owners, slots if order is None else take(order, slots)


@structural
def _picked(pattern: Pattern, dims: list[int], arrays: list[Tensor], place: int) -> tuple[Pattern, IndexMap]:
    try:
        shape = broadcast(*(array.shape for array in arrays))
    except ValueError as error:
        raise IndexError(f"the index tensors do not match: {error}") from None
    owners, positions = _matches(pattern, dims, torch.stack([array.expand(shape).flatten() for array in arrays]))
    others = [dim for dim in range(pattern.sparse_dim) if dim not in dims]
    grid = [*(pattern.grid[dim] for dim in others[:place]), *shape, *(pattern.grid[dim] for dim in others[place:])]
    coords = empty((len(grid), len(owners)), owners, index_dtype(max(grid)))
    coords[place : place + len(shape)] = owners if len(shape) == 1 else unravel(owners, shape)
    for row, dim in zip((*coords[:place], *coords[place + len(shape) :]), others if len(owners) else ()):
        backend(row).move(pattern.columns([dim]).to(row.dtype), positions, row, None, 1)
    return trusted_pattern(coords, grid, pattern.block), index_map(positions, pattern.nnz)


def _basic(A: SparseTensor, items: list[int | range]) -> SparseTensor:
    """Integers and slices."""
    split, pattern, values = A.sparse_dim, A.pattern, A.values
    ranges = [*items[: split - 2], *map(range, pattern.grid[-2:])] if A.blocksize else items[:split]
    if ranges != [*map(range, pattern.grid)]:
        pattern, chosen = _narrowed(pattern, ranges)
        values = values[chosen] if isinstance(chosen, slice) else gather(values, *chosen)
    for dim, item in reversed(list(enumerate(items[split:], values.ndim - A.dense_dim))):
        if isinstance(item, int):
            values = values.select(dim, item)
        elif item != range(values.shape[dim]):
            forward = simplest(item if item.step > 0 else item[::-1])
            values = values[
                (slice(None),) * dim + (slice(forward.start, max(forward.stop, forward.start), forward.step),)
            ]
            values = values if item.step > 0 else values.flip(dim)
    return wrap(pattern, values)


def _advanced(A: SparseTensor, items: list[Tensor | None]) -> SparseTensor:
    """Index tensors, whose shape takes their place if they are adjacent, and else comes first."""
    dims = [dim for dim, item in enumerate(items) if item is not None]
    arrays = [item for item in items if item is not None]
    is_adjacent = dims[-1] - dims[0] < len(dims)
    if dims[0] >= A.sparse_dim and is_adjacent:
        leading: tuple = (slice(None),) * (A.values.ndim - A.ndim + dims[0])
        return wrap(A.pattern, A.values[(*leading, *arrays)])
    A = with_dense_dim(A, min(A.dense_dim, A.ndim - dims[-1] - 1))
    A = unblocked(A) if dims[-1] >= A.sparse_dim - 2 else A
    pattern, positions = _picked(A.pattern, dims, arrays, dims[0] if is_adjacent else 0)
    return wrap(pattern, gather(A.values, *positions))


def _along_one_dimension(A: SparseTensor, index: Any) -> SparseTensor | None:
    """`A[:, ..., item]` for the commonest items, by a short way; or `None`."""
    pattern, (*before, item) = A.pattern, index if type(index) is tuple and index else (index,)
    dim, grid = len(before), pattern.grid
    if dim >= len(grid) or pattern.block or not all([type(whole) is slice and whole == _WHOLE for whole in before]):
        return None
    if type(item) is slice or (type(item) is int and -grid[dim] <= item < grid[dim]):
        return _basic(A, [range(size)[item] if axis == dim else range(size) for axis, size in enumerate(grid)])
    if type(item) is Tensor and item.ndim == 1 and item.dtype in _POSITIONS and is_modest(grid[dim], pattern.nnz):
        pattern, positions = _picked_along(pattern, dim, item)
        return wrap(pattern, gather(A._values, *positions))
    return None


@untraced
def indexed(A: SparseTensor, index: Any) -> SparseTensor:
    """`A[index]`, always as a sparse tensor."""
    if (result := _along_one_dimension(A, index)) is not None:
        return result
    items = normalised(index, A.shape, A.device)
    basic = [
        range(size) if isinstance(item, Tensor) else item
        for item, size in zip([i for i in items if i is not None], A.shape)
    ]
    split = A.sparse_dim
    if A.blocksize and basic[split - 2 : split] != [range(size) for size in A.shape[split - 2 : split]]:
        A = unblocked(_basic(A, [*basic[: split - 2], *map(range, A.shape[split - 2 :])]))
        basic = [*map(range, A.shape[: A.sparse_dim - 2]), *basic[split - 2 :]]
    A, items = _basic(A, basic), [item for item in items if not isinstance(item, int)]
    for dim, item in enumerate(items):
        A = unsqueeze(A, dim) if item is None else A
    arrays = [item if isinstance(item, Tensor) else None for item in items]
    return _advanced(A, arrays) if any(array is not None for array in arrays) else A


@operation
def getitem(A: SparseTensor, index: Any) -> Any:
    """Integers, slices, `None`, `...`, index tensors and masks. With no sparse dimension left, the result is dense."""
    result = indexed(A, index)
    return to_dense(result) if result.sparse_dim == 0 and A.sparse_dim else result


@operation
def index_select(A: SparseTensor, dim: int, index: Tensor) -> SparseTensor:
    """The slices of `A` along `dim` at the positions `index`."""
    index = as_indices(index, "index")
    if index.ndim > 1:
        raise IndexError(f"index must be a vector, not of shape {tuple(index.shape)}")
    return indexed(A, (slice(None),) * as_dim(dim, A.ndim) + (index.reshape(-1).long(),))


@operation
def unbind(A: SparseTensor, dim: int = 0) -> tuple[SparseTensor, ...]:
    """The slices of `A` along `dim`."""
    dim = as_dim(dim, A.ndim)
    return tuple([indexed(A, (slice(None),) * dim + (position,)) for position in range(A.shape[dim])])

"""Index tensors. Entries are looked up in kept plans, so a selection costs what it returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcast, unexpanded
from sparsa.entries import wrap
from sparsa.kernels.memory import empty, index_dtype, is_packed
from sparsa.kernels.plans import Plans, take
from sparsa.ops.convert.storage import unblocked, with_dense_dim
from sparsa.ops.operation import prepared
from sparsa.ops.shape.choosing import checked_positions
from sparsa.ops.shape.dimensions import expand, permute, unsqueeze, with_shapes
from sparsa.ops.shape.slicing import first_slots, in_stored_order
from sparsa.ops.structure import is_modest
from sparsa.pattern import Pattern
from sparsa.primitives import gather, is_untracked
from sparsa.primitives.indices import (
    IndexMap,
    arange,
    expand_ranges,
    index_map,
    linear_ids,
    numbered,
    pick,
    rows_of,
    unravel,
)
from sparsa.torch_internals import structural

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

Picks = tuple[Tensor, int]  # unchecked positions, and the dimension that an error names for them


def in_range(picks: Picks, size: int) -> Tensor:
    """The positions, checked and counted from the front."""
    return checked_positions(picks[0], size, f"dimension {picks[1]} of size {size}", picks[0].device)


def _matches(pattern: Pattern, dims: Sequence[int], wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair of a column of `wanted` and an entry with those coordinates in `dims`, found by searching."""
    sizes = [pattern.grid[dim] for dim in dims]
    if math.prod(sizes) < 2**63:
        plans, key, ids = pattern.plans, pattern.key(dims), linear_ids(wanted, sizes)
    else:
        distinct, (own, ids) = numbered([pattern.columns(dims), wanted], sizes)
        plans, key = Plans(own[None]), (1, distinct.shape[1])
    (starts, stops), order = first_slots(plans, key, torch.stack([ids, ids + 1]))
    owners, slots = expand_ranges(starts, stops - starts)
    return owners, slots if order is None else take(order, slots)


@structural
def _prepare(A: SparseTensor, *arguments: Any) -> Callable[..., tuple[Pattern, Tensor | IndexMap]]:
    """Prepare to pick at some vectors of positions, whose dimensions `dims` give way to one in the place of the first.

    Single numbers move in the same pass as the coordinates, unless a gradient may need the index map.
    """
    (*vectors, dims, names, is_tracked), pattern = arguments, A.pattern
    others = sorted(set(range(A.sparse_dim)) - set(dims), key=pattern.axes.__getitem__)
    axes, sizes = tuple(pattern.axes[dim] for dim in others), [pattern.grid[dim] for dim in dims]
    grid, key = [len(vectors[0]), *(pattern.grid[dim] for dim in others)], pattern.key(dims)
    finish, nnz = in_stored_order(grid, [dims[0], *others], pattern.block, pattern.is_increasing), pattern.nnz

    def checked(vectors: Sequence[Tensor]) -> Tensor:
        return torch.stack([*map(in_range, zip(vectors, names), sizes)])

    @structural
    def by_searching(A: SparseTensor, *vectors: Tensor) -> tuple[Pattern, IndexMap]:
        owners, positions = _matches(A.pattern, dims, checked(vectors))
        coords = torch.cat([owners[None], take(rows_of(A.pattern.raw_coords, axes), positions)])
        return finish(coords), index_map(positions, nnz)

    if not is_modest(key[-1], nnz):
        return by_searching
    moves = not is_tracked and A.values.shape == (nnz,) and is_packed(A.values)
    like = vectors[0] if len(dims) == 1 else empty(vectors[0].shape, vectors[0], index_dtype(key[-1]))
    find = pick(pattern.plans, key, axes, like, A.dtype if moves else None)

    @structural
    def by_row_pointers(A: SparseTensor, *vectors: Tensor) -> tuple[Pattern, Tensor | IndexMap]:
        ids = vectors[0].contiguous() if len(vectors) == 1 else linear_ids(checked(vectors), sizes)
        if (found := find(ids, A._values) if moves else find(ids)) is None:
            checked(vectors)  # raises, naming the index
        return finish(found[0]), found[1] if moves else index_map(found[1], nnz)  # type: ignore[index]

    return by_row_pointers


def _at_vectors(A: SparseTensor, wanted: dict[int, Picks]) -> SparseTensor:
    vectors, names = zip(*wanted.values())
    options = tuple(wanted), names, not is_untracked(A._values)
    pattern, found = prepared(_prepare, options, A, *vectors)(A, *vectors)
    return wrap(pattern, gather(A._values, *found) if isinstance(found, IndexMap) else found)


@structural
def without_copies(arrays: dict[int, Picks]) -> tuple[dict[int, Picks], tuple[int, ...]]:
    """Index tensors of one rank, each of size 1 where it was expanded; and the shape that they broadcast to."""
    try:
        shape = broadcast(*(array.shape for array, _ in arrays.values()))
    except ValueError as error:
        raise IndexError(f"the index tensors do not match: {error}") from None
    compact = {}
    for dim, (array, name) in arrays.items():
        compact[dim] = unexpanded(array[(None,) * (len(shape) - array.ndim)]), name
    return compact, shape


@structural
def _flat(arrays: dict[int, Picks], known: dict[int, int]) -> dict[int, Picks]:
    """Arrays of one shape as vectors, with the position along each axis that is already the dimension `known[axis]`."""
    flat = {dim: (array.flatten(), name) for dim, (array, name) in arrays.items()}
    array = next(iter(arrays.values()))[0]
    positions = unravel(arange(array.numel(), array), array.shape) if known else ()
    return flat | {dim: (positions[axis], dim) for axis, dim in known.items()}


def _at_broadcast(A: SparseTensor, arrays: dict[int, Picks], place: int) -> SparseTensor:
    """Index tensors of one shape go together, a shape at a time, so that their broadcast is never spelled out."""
    (arrays, shape), count = without_copies(arrays), A.ndim
    names: list[Hashable] = [*range(count)]  # of the dimensions; those of the result are ("axis", n)
    for sizes in sorted({array.shape for array, _ in arrays.values()}):
        axes = [axis for axis, size in enumerate(sizes) if size != 1]
        group = {names.index(dim): picks for dim, picks in arrays.items() if picks[0].shape == sizes}
        wanted = _flat(group, {axis: names.index(("axis", axis)) for axis in axes if ("axis", axis) in names})
        first = min(wanted)
        A = _at_vectors(A, dict(sorted(wanted.items())))
        sparse = A.pattern.shape
        A = with_shapes(A, (*sparse[:first], *(sizes[axis] for axis in axes), *sparse[first + 1 :]), A.dense_shape)
        later = [name for dim, name in enumerate(names) if dim > first and dim not in wanted]
        names = [*names[:first], *(("axis", axis) for axis in axes), *later]
    others, axes_named = [dim for dim in range(count) if dim not in arrays], [("axis", n) for n in range(len(shape))]
    for name in axes_named:
        if name not in names:
            A, names = unsqueeze(A, 0), [name, *names]
    A = permute(A, [names.index(name) for name in (*others[:place], *axes_named, *others[place:])])
    return expand(A, *A.shape[:place], *shape, *A.shape[place + len(shape) :])


def picked(A: SparseTensor, arrays: dict[int, Picks]) -> SparseTensor:
    """`A` at index tensors, whose shape replaces their dimensions if those are adjacent, and else comes first."""
    (first, *rest), last, split = arrays, max(arrays), len(A._pattern.axes)
    is_adjacent = last - first < len(arrays)
    if first >= split and is_adjacent:
        leading: tuple = (slice(None),) * (A.values.ndim - A.ndim + first)
        return wrap(A.pattern, A.values[(*leading, *(_in_bounds(arrays[dim], A.shape[dim]) for dim in arrays))])
    if last >= split:
        A = with_dense_dim(A, A.ndim - last - 1)
    if A._pattern.block is not None and last >= A.sparse_dim - 2:
        A = unblocked(A)
    if rest or arrays[first][0].ndim > 1:
        return _at_broadcast(A, arrays, first if is_adjacent else 0)
    return _at_vectors(A, arrays)


_in_bounds = structural(in_range)

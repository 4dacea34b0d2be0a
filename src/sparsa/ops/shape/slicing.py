"""Integers and slices. Entries keep their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsa.arguments import Blocksize, simplest
from sparsa.entries import wrap
from sparsa.kernels.memory import as_dtype, index_dtype
from sparsa.kernels.plans import Key, Plans, attach
from sparsa.kernels.records import INCREASING, UNSORTED
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.structure import is_modest
from sparsa.pattern import Pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import IndexMap, index_map, known_ordering, narrow
from sparsa.torch_internals import structural

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _sorted_ids(plans: Plans, key: Key) -> tuple[Tensor, Tensor | None]:
    return (plans.ids(key), None) if plans.ordering(key) != UNSORTED else plans.ids(key).sort(stable=True)


def first_slots(plans: Plans, key: Key, wanted: slice | Tensor) -> tuple[Tensor, Tensor | None]:
    """Where the entries with each `wanted` id start when sorted by id, or would; and that order."""
    if is_modest(key[-1], plans.coords.shape[1]):
        rows = plans.groups(key)
        return rows.indptr[wanted], rows.order
    ids, order = plans.kept(_sorted_ids, key)
    if isinstance(wanted, slice):
        return torch.stack([torch.searchsorted(ids, one) for one in range(key[-1] + 1)[wanted]]), order
    return torch.searchsorted(ids, wanted.to(ids.dtype)), order


def _candidates(pattern: Pattern, dim: int, steps: range) -> slice | Tensor | None:
    """The entries, in their own order, whose coordinate in `dim` is within the bounds of `steps`; or `None` to scan."""
    if not steps:
        return slice(0, 0)
    plans, key = pattern.plans, pattern.key([dim])
    low, high = min(steps[0], steps[-1]), max(steps[0], steps[-1]) + 1
    if 64 * (high - low) > key[-1] and plans.ordering(key) == UNSORTED:  # a scan costs less than sorting what it finds
        return None
    ends, order = first_slots(plans, key, slice(low, high + 1, high - low))
    slots = slice(*ends.tolist())  # one wait for both
    return slots if order is None else order[slots] if high - low == 1 else order[slots].sort().values


def in_stored_order(
    grid: list[int], dims: list[int], block: Blocksize, is_increasing: bool
) -> Callable[[Tensor], Pattern]:
    """From coordinates with the sizes `grid` in the order of `dims`, the pattern with those dimensions sorted."""
    axes = tuple(sorted(range(len(dims)), key=dims.__getitem__))
    sizes, dtype = tuple(map(grid.__getitem__, axes)), index_dtype(max(grid, default=0))

    def holding(coords: Tensor) -> Pattern:
        coords = as_dtype(coords, dtype).contiguous()
        order = INCREASING if is_increasing else known_ordering(coords)
        return object.__new__(Pattern).hold(attach(coords, order), axes, sizes, block, order == INCREASING)

    return holding


def _narrowed(pattern: Pattern, items: Sequence[int | range]) -> tuple[Pattern, slice | IndexMap]:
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
    coords, entries = narrow(pattern.raw_coords, slice(0, pattern.nnz) if entries is None else entries, cut, kept)
    is_increasing = pattern.is_increasing and all([steps.step > 0 for steps in kept.values()])
    narrowed = in_stored_order([*map(len, kept.values())], dims, pattern.block, is_increasing)(coords)
    return narrowed, entries if isinstance(entries, slice) else index_map(entries, pattern.nnz, distinct=True)


_narrowed_once = structural(_narrowed)


def _basic(A: SparseTensor, items: list[int | range], is_kept: bool) -> SparseTensor:
    split, pattern, values = A.sparse_dim, A.pattern, A.values
    ranges = [*items[: split - 2], *map(range, pattern.grid[-2:])] if A.blocksize else items[:split]
    if ranges != [*map(range, pattern.grid)]:
        pattern, chosen = pattern.derive(_narrowed, tuple(ranges)) if is_kept else _narrowed_once(pattern, ranges)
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


def sliced(A: SparseTensor, items: list[int | range], is_kept: bool = False) -> SparseTensor:
    """`A` at an integer or a range in each dimension. The pattern is kept only for a caller that will need it again."""
    split = A.sparse_dim
    if A.blocksize and items[split - 2 : split] != [*map(range, A.shape[split - 2 : split])]:
        A = unblocked(_basic(A, [*items[: split - 2], *map(range, A.shape[split - 2 :])], is_kept))
        items = [*map(range, A.shape[: A.sparse_dim - 2]), *items[split - 2 :]]
    return _basic(A, items, is_kept)


def part_of(A: SparseTensor, dim: int, part: slice) -> SparseTensor:
    """A slice of one dimension, for an operation that takes the same one on every call."""
    items: list[int | range] = [*map(range, A.shape)]
    items[dim] = range(A.shape[dim])[part]
    return sliced(A, items, is_kept=True)

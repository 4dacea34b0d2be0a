"""Work on indices, on any device. It has no derivative, and but for `checked_indices` it needs real tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.backends import index_kernels
from sparsa.kernels.compressed import Rows, Union
from sparsa.kernels.memory import as_dtype, empty, index_dtype, packed
from sparsa.kernels.plans import Key, Plans, attach, take
from sparsa.kernels.records import INCREASING, OUTSIDE, Pick, Sorted
from sparsa.primitives.segments import segment_sum
from sparsa.primitives.wiring import constant, is_untracked
from sparsa.torch_internals import structural


class IndexMap(NamedTuple):
    """A row of some array for each entry, as `gather` and `segment_sum` take it."""

    coords: Tensor
    key: Key


def index_map(ids: Tensor, count: int, order: int | None = None, distinct: bool = False) -> IndexMap:
    """The map that sends entry `e` to row `ids[e]` of `count`. `order` is that of the ids, if it is known."""
    return IndexMap(attach(as_dtype(ids, index_dtype(count)).contiguous().unsqueeze(0), order, distinct), (1, count))


def arange(count: int, like: Tensor) -> Tensor:
    """`0, 1, ...` as indices beside `like`."""
    return torch.arange(count, dtype=index_dtype(count), device=like.device)


def copy_checked(indices: Tensor, shape: Sequence[int], out: Tensor) -> int:
    """Copy `indices` to `out`. Gives how they are ordered, or `OUTSIDE` unless all are inside `shape`."""
    return index_kernels(indices).copy_checked(indices, shape, out)


def validated(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """A checked copy of `indices`, which keeps its plans."""
    coords = empty(indices.shape, indices, index_dtype(max(shape, default=0)))
    if (order := index_kernels(indices).copy_checked(indices, shape, coords)) == OUTSIDE:
        wide = indices.long()
        entry, dim = ((wide < 0) | (wide >= wide.new_tensor(shape)[:, None])).T.nonzero()[0].tolist()
        raise IndexError(
            f"entry {entry} at {tuple(wide[:, entry].tolist())} is outside shape {tuple(shape)}: "
            f"index {int(wide[dim, entry])} in dimension {dim} must be at least 0 and less than {shape[dim]}"
        )
    return attach(coords, order)


checked_indices: Callable[[Tensor, Sequence[int]], Tensor] = constant(
    "checked_indices(Tensor indices, SymInt[] shape) -> Tensor",
    lambda _, shape: lambda indices: validated(indices, shape),
    lambda indices, shape: indices.new_empty(indices.shape, dtype=index_dtype(max(shape, default=0))),
)


def known_ordering(columns: Tensor) -> int:
    """Whether the columns are `SORTED` or `INCREASING`; else, or if finding out would wait for a device, `UNSORTED`."""
    return index_kernels(columns).known_ordering(columns)


def copy_pointers(indptr: Tensor, count: int, out: Tensor) -> bool:
    """Copy rows of pointers to `out`, and say whether each runs from 0 to `count` and never decreases."""
    return index_kernels(indptr).copy_pointers(indptr, count, out)


def append_checked(indices: Tensor, size: int, coords: Tensor) -> int:
    """Copy a row of `indices` to the last row of `coords`. Gives how `coords` are ordered, or `OUTSIDE`."""
    return index_kernels(indices).append_checked(indices, size, coords)


def rows_of(coords: Tensor, axes: Sequence[int]) -> Tensor:
    """`coords[axes]`, which would wait while the list is sent to the device."""
    return torch.stack([coords[axis] for axis in axes]) if axes else coords[:0]


def key_of(axes: Sequence[int], grid: Sequence[int], dims: Iterable[int]) -> Key:
    """The key that numbers entries by their coordinates in `dims`, in row-major order."""
    strides, count = [0] * len(axes), 1
    for dim in reversed(list(dims)):
        strides[axes[dim]] = count
        count = count * grid[dim]
    return (*strides, count)


def sorted_columns(columns: Tensor, sizes: Sequence[int]) -> Sorted:
    """The columns sorted stably, with repeats merged."""
    return index_kernels(columns).sort(columns.contiguous(), sizes)


def scattered(source: Tensor, targets: Tensor, out: Tensor) -> Tensor:
    """`out` with `out[targets] = source`, for vectors and distinct targets."""
    if targets.numel():
        index_kernels(out).move(None, targets, 1, out.dtype)(source, out)
    return out


def linear_ids(columns: Tensor, sizes: Sequence[int]) -> Tensor:
    """The row-major position of each column in a grid of `sizes`, which must hold fewer than 2**63."""
    *strides, count = key_of(range(len(sizes)), sizes, range(len(sizes)))
    return index_kernels(columns).linear(columns.contiguous(), strides, index_dtype(count))


def unravel(ids: Tensor, sizes: Sequence[int], out: Tensor | None = None) -> Tensor:
    """The inverse of `linear_ids`."""
    out = empty((len(sizes), ids.shape[0]), ids, index_dtype(max(sizes, default=0))) if out is None else out
    if out.numel():
        index_kernels(ids).unravel(ids.contiguous(), sizes, out)
    return out


def ranked(columns: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The distinct columns in order, and the place of each column among them."""
    distinct, order, ranks = sorted_columns(columns, sizes)
    ranks = arange(columns.shape[1], columns) if ranks is None else ranks
    return distinct, ranks if order is None else scattered(ranks, order, torch.empty_like(ranks))


def numbered(parts: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
    """`ranked` for several sets of columns together."""
    distinct, ranks = ranked(torch.cat(list(parts), 1), sizes)
    return distinct, list(ranks.split([part.shape[1] for part in parts]))


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each of some ranges starts when they are laid end to end, and where the last ends."""
    offsets = lengths.new_zeros(len(lengths) + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, out=offsets[1:])
    return offsets


def expand_ranges(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For each member of each range: the number of its range, and the member."""
    return index_kernels(starts).expand_ranges(starts.contiguous(), offsets_of(lengths))


def true_positions(mask: Tensor) -> Tensor:
    """Where a vector is true, or not zero."""
    return nonzero(mask, mask.shape, 1, 1)[0] if mask.numel() else arange(0, mask)


def fill_ranges(offsets: Tensor, owners: Tensor) -> Tensor:
    """`owners` with `owners[offsets[n]:offsets[n + 1]] = n`."""
    index_kernels(offsets).fill_ranges(offsets, owners)
    return owners


def shift_ranges(numbers: Tensor, bounds: list[int], amounts: list[int]) -> None:
    """Add `amounts[n]` to `numbers[bounds[n]:bounds[n + 1]]`."""
    index_kernels(numbers).shift_ranges(numbers, bounds, amounts)


def nonzero(x: Tensor, grid: Sequence[int], height: int, run: int) -> Tensor:
    """The coordinates in `grid` of the entries that are not all zero. An entry is `height` runs of `run` elements."""
    kernels = index_kernels(x)
    return kernels.nonzero(kernels.contiguous(x), grid, height, run)


def count_nonzero(x: Tensor) -> Tensor:
    """The number of elements in each row that are not zero."""
    return index_kernels(x).count_nonzero(x) if is_untracked(x) else torch.count_nonzero(x, 1)


def narrow(
    coords: Tensor, entries: slice | Tensor, tests: dict[int, range], kept: dict[int, range]
) -> tuple[Tensor, slice | Tensor]:
    """Those of `entries` that lie in the ranges `tests`: their ranks in the ranges `kept`, and which they are."""
    return index_kernels(coords).narrow(coords, entries, tests, kept)


def _other_coordinates(plans: Plans, key: Key, axes: tuple[int, ...]) -> Tensor:
    coords, order = plans.coords, plans.groups(key).order
    others = coords[len(coords) - len(axes) :] if axes[:1] == (len(coords) - len(axes),) else rows_of(coords, axes)
    return others if order is None else take(others, order)


def pick(plans: Plans, key: Key, axes: tuple[int, ...], wanted: Tensor, dtype: torch.dtype | None) -> Pick:
    """Prepare to find the entries whose ids are `wanted`, with their coordinates in the increasing `axes`."""
    return index_kernels(wanted).pick(plans.groups(key), plans.kept(_other_coordinates, key, axes), wanted, dtype)


def product_pattern(a: Rows, b: Rows, allocate: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
    """The sorted coordinates of `a @ b`, in `allocate(nnz)`, and its row pointers."""
    return index_kernels(a.indptr).product_pattern(a, b, allocate)


def merge(a: Tensor, b: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Union]:
    """The union of two sets of increasing coordinates, neither of them empty, and how they lie in it."""
    return index_kernels(a).merge(a.contiguous(), b.contiguous(), sizes)


def _maps(union: Union, count: int) -> tuple[IndexMap, ...]:
    return tuple(index_map(slots, count, INCREASING) for slots in union.slots())


@structural
def maps_into(union: Union, count: int) -> tuple[IndexMap, ...]:
    """Where the entries of each set lie in a union of `count`."""
    return union.kept(_maps, count)


def merged_sum(a: Tensor, b: Tensor, union: Union, counts: tuple[int, int, int], sign: int) -> Tensor:
    """`a + sign * b` on the union of their coordinates. `counts` has the entries of each and of the union.

    Index maps are made only if a gradient needs them.
    """
    if is_untracked(a, b) and (a.shape[0], b.shape[0]) == counts[:2]:
        if (out := empty((counts[2], *a.shape[1:]), a)).numel():
            union.add(packed(a), packed(b), sign, out)
        return out
    a_slots, b_slots = maps_into(union, counts[2])
    return (torch.add if sign > 0 else torch.sub)(segment_sum(a, *a_slots), segment_sum(b, *b_slots))

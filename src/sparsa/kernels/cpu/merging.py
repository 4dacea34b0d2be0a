"""The union of two sorted sets of coordinates, and values laid out on it."""

import itertools
from typing import Any

from torch import Tensor

from sparsa.kernels.cpu.coordinates import lower_bound
from sparsa.kernels.cpu.runtime import Kernel, Static, helper, share, task_count, words
from sparsa.kernels.memory import empty, index_dtype


@helper
def _share(part: int, parts: int, a: Any, a_count: int, b: Any, b_count: int) -> tuple[int, int, int, int]:
    i, a_stop = share(part, parts, a_count)
    j = 0 if part == 0 else b_count if i == a_count else lower_bound(b, b_count, a[i])
    return i, a_stop, j, b_count if a_stop == a_count else lower_bound(b, b_count, a[a_stop])


@helper
def _step(i: int, j: int, slot: int, a: Any, b: Any, a_slots: Any, b_slots: Any) -> tuple[int, int]:
    left, right = a[i], b[j]
    a_slots[i] = b_slots[j] = slot
    return i + (left <= right), j + (right <= left)


@helper
def _finish(i: int, a_stop: int, j: int, b_stop: int, slot: int, a: Any, b: Any, a_slots: Any, b_slots: Any) -> int:
    while i < a_stop and j < b_stop:
        (i, j), slot = _step(i, j, slot, a, b, a_slots, b_slots), slot + 1
    for rest in range(i, a_stop):
        a_slots[rest] = slot + rest - i
    for rest in range(j, b_stop):
        b_slots[rest] = slot + rest - j
    return slot + a_stop - i + b_stop - j


def _merge(
    task: int, parts: int, a: Any, a_count: int, b: Any, b_count: int, a_slots: Any, b_slots: Any, counts: Any
) -> None:
    # Each step waits for the one before, so a task takes two parts in turns.
    i, i_stop, j, j_stop = _share(2 * task, parts, a, a_count, b, b_count)
    k, k_stop, m, m_stop = _share(2 * task + 1, parts, a, a_count, b, b_count)
    slot = 0
    while i < i_stop and j < j_stop and k < k_stop and m < m_stop:
        i, j = _step(i, j, slot, a, b, a_slots, b_slots)
        k, m = _step(k, m, slot, a, b, a_slots, b_slots)
        slot += 1
    counts[2 * task] = _finish(i, i_stop, j, j_stop, slot, a, b, a_slots, b_slots)
    counts[2 * task + 1] = _finish(k, k_stop, m, m_stop, slot, a, b, a_slots, b_slots)


@helper
def _settle(
    first: int, last: int, start: int, slots: Any, dims: int, coords: Any, count: int, out: Any, total: int
) -> None:
    for entry in range(first, last):
        slots[entry] += start
    for dim in range(dims):
        line, target = coords + dim * count, out + dim * total
        for entry in range(first, last):
            target[slots[entry]] = line[entry]


def _unite(
    part: int, parts: int, a: Any, a_count: int, b: Any, b_count: int, a_slots: Any, b_slots: Any, starts: Any,
    dims: int, a_coords: Any, b_coords: Any, out: Any,
) -> None:  # fmt: skip
    i, a_stop, j, b_stop = _share(part, parts, a, a_count, b, b_count)
    _settle(i, a_stop, starts[part], a_slots, dims, a_coords, a_count, out, starts[parts])
    _settle(j, b_stop, starts[part], b_slots, dims, b_coords, b_count, out, starts[parts])


_merge_kernel, _unite_kernel = Kernel(_merge), Kernel(_unite)


def merge(a: Tensor, b: Tensor, a_coords: Tensor, b_coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The union of two sets of coordinates with the increasing ids `a` and `b`, and where each one's lie in it."""
    (dims, a_count), b_count = a_coords.shape, b_coords.shape[1]
    if a_count < b_count:
        coords, b_slots, a_slots = merge(b, a, b_coords, a_coords)
        return coords, a_slots, b_slots
    dtype, parts = index_dtype(a_count + b_count), 2 * task_count(4 * a_count)
    slots, counts = (empty((a_count,), a, dtype), empty((b_count,), b, dtype)), words(parts)
    _merge_kernel(parts // 2, parts, a, a_count, b, b_count, *slots, counts)
    starts = words(itertools.accumulate(counts, initial=0))
    out = empty((dims, starts[-1]), a_coords)
    _unite_kernel(parts, parts, a, a_count, b, b_count, *slots, starts, dims, a_coords, b_coords, out)
    return out, *slots


def _place(
    task: int, tasks: int, count: int, width: int, out: Any, slots: Any, nnz: int, values: Any,
    other_slots: Any, other_nnz: int, other: Any, sign: int,
) -> None:  # fmt: skip
    first, last = share(task, tasks, count)
    for element in range(first * width, last * width):
        out[element] = 0
    for entry in range(lower_bound(slots, nnz, first), lower_bound(slots, nnz, last)):
        target, source = out + slots[entry] * width, values + entry * width
        for column in range(width):
            target[column] = source[column]
    if other_slots is not None:
        for entry in range(lower_bound(other_slots, other_nnz, first), lower_bound(other_slots, other_nnz, last)):
            target, source = out + other_slots[entry] * width, other + entry * width
            for column in range(width):
                target[column] = target[column] + source[column] if sign > 0 else target[column] - source[column]


_place_kernel = Kernel(_place)


def place(out: Tensor, slots: Tensor, values: Tensor, other: tuple[Tensor, Tensor, int] | None = None) -> None:
    """Zeros, with `values` in the increasing rows `slots`; plus or minus the values of `other` in its own slots."""
    count, nnz = out.shape[0], slots.shape[0]
    width, tasks = out.numel() // count, task_count(out.numel() // 8 + values.numel())
    rest = (None, 0, None, 0) if other is None else (other[0], other[0].shape[0], other[1], Static(other[2]))
    _place_kernel(tasks, tasks, count, Static(1) if width == 1 else width, out, slots, nnz, values, *rest)

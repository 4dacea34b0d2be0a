"""Sorting, grouping and merging coordinates."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels import reference
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import Kernel, Static, helper, share, task_count, thread_count
from sparsa.kernels.memory import empty, index_dtype, packed, zeros
from sparsa.kernels.rows import INCREASING, SORTED, UNSORTED, Rows, Sorted

_DIGIT_BITS = 11  # 2,048 buckets: their write positions stay in the first cache


def _words(count: int, like: Tensor) -> Tensor:
    return empty((count,), like, torch.int64)


def _table(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _copy_checked(task: int, tasks: int, dims: int, nnz: int, source: Any, out: Any, sizes: Any, faults: Any) -> None:
    first, last = share(task, tasks, nnz)
    signs = 0
    for dim in range(dims):
        top = sizes[dim] - 1
        for entry in range(dim * nnz + first, dim * nnz + last):
            index = source[entry]
            signs |= index | (top - index)
            out[entry] = index
    faults[task] = signs < 0


_copy_checked_kernel = Kernel(_copy_checked)


def copy_checked(indices: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    """A copy of `indices` in `dtype`, or `None` if one is outside `shape`."""
    source, out, tasks = packed(indices), empty(indices.shape, indices, dtype), task_count(indices.numel() // 2)
    faults = _words(tasks, source)
    _copy_checked_kernel(tasks, tasks, *indices.shape, source, out, _table(shape), faults)
    return None if any(faults.tolist()) else out


def _ordering(task: int, tasks: int, dims: int, nnz: int, coords: Any, results: Any) -> None:
    first, last = share(task, tasks, nnz)
    least = 1
    for chunk in range(max(first, 1), last, 1024):
        for entry in range(chunk, min(chunk + 1024, last)):
            step = 0
            for dim in range(dims):
                step = step if step else coords[dim * nnz + entry] - coords[dim * nnz + entry - 1]
            least = min(least, step)
        if least < 0:
            break
    results[task] = INCREASING if least > 0 else SORTED if least == 0 else UNSORTED


_ordering_kernel = Kernel(_ordering)


def ordering(coords: Tensor) -> int:
    """Whether the columns of `coords` are `UNSORTED`, `SORTED` or `INCREASING`."""
    tasks = task_count(coords.numel() // 2)
    results = _words(tasks, coords)
    _ordering_kernel(tasks, tasks, Static(coords.shape[0]), coords.shape[1], coords, results)
    return min(results.tolist())


def _linear(task: int, tasks: int, dims: int, nnz: int, coords: Any, strides: Any, step: int, out: Any) -> None:
    first, last = share(task, tasks, nnz)
    for entry in range(first, last):
        total = entry * step
        for dim in range(dims):
            total += coords[dim * nnz + entry] * strides[dim]
        out[entry] = total


_linear_kernel = Kernel(_linear)


def linear(coords: Tensor, strides: Sequence[int], dtype: torch.dtype, step: int = 0) -> Tensor:
    """`strides · coords[:, e] + step * e` for each entry."""
    dims, nnz = coords.shape
    out, tasks = empty((nnz,), coords, dtype), task_count(coords.numel())
    _linear_kernel(tasks, tasks, Static(dims), nnz, coords, _table(strides), step, out)
    return out


@helper
def lower_bound(keys: Any, count: int, key: int) -> int:
    """The first position in sorted `keys` whose key is at least `key`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low


def _row_pointers(task: int, tasks: int, nnz: int, ids: Any, count: int, indptr: Any) -> None:
    first, last = share(task, tasks, count)
    start, stop = lower_bound(ids, nnz, first), lower_bound(ids, nnz, last)
    for row in range(first, last):
        indptr[row + 1] = 0
    for slot in range(start, stop):
        indptr[ids[slot] + 1] = slot + 1
    for row in range(first, last):
        start = max(start, indptr[row + 1])
        indptr[row + 1] = start
    if task == 0:
        indptr[0] = 0


def _count_digits(part: int, parts: int, nnz: int, keys: Any, shift: int, mask: int, buckets: int, counts: Any) -> None:
    first, last = share(part, parts, nnz)
    mine = counts + part * buckets
    for entry in range(first, last):
        mine[keys[entry] >> shift & mask] += 1


def _start_buckets(_: int, parts: int, buckets: int, counts: Any, indptr: Any) -> None:
    total = indptr[0] = 0
    for bucket in range(buckets):
        for part in range(parts):
            count = counts[part * buckets + bucket]
            counts[part * buckets + bucket] = total
            total += count
        indptr[bucket + 1] = total


def _distribute(
    part: int, parts: int, nnz: int, keys: Any, shift: int, mask: int, buckets: int, counts: Any, cargo: Any, out: Any
) -> None:
    first, last = share(part, parts, nnz)
    mine = counts + part * buckets
    for entry in range(first, last):
        bucket = keys[entry] >> shift & mask
        slot = mine[bucket]
        mine[bucket] = slot + 1
        out[slot] = through(cargo, entry)


_row_pointers_kernel, _count_kernel = Kernel(_row_pointers), Kernel(_count_digits)
_start_kernel, _distribute_kernel = Kernel(_start_buckets), Kernel(_distribute)


def _counting_sort(keys: Tensor, shift: int, mask: int, buckets: int, cargo: Tensor | None, out: Tensor) -> Tensor:
    """Stably sort `cargo`, or the positions, by `keys >> shift & mask` into `out`. Returns where each bucket starts."""
    nnz = len(keys)
    parts = thread_count(min(task_count(4 * nnz), nnz // max(buckets, 1) + 1))
    counts, indptr = zeros((parts, buckets), keys, index_dtype(nnz)), empty((buckets + 1,), keys, index_dtype(nnz))
    _count_kernel(parts, parts, nnz, keys, shift, mask, buckets, counts)
    _start_kernel(1, parts, buckets, counts, indptr)
    _distribute_kernel(parts, parts, nnz, keys, shift, mask, buckets, counts, cargo, out)
    return indptr


def group(ids: Tensor, count: int, is_sorted: bool) -> Rows:
    """Group entries by `ids`, keeping their order within a group."""
    nnz, order = len(ids), None
    if is_sorted:
        indptr, tasks = empty((count + 1,), ids, index_dtype(nnz)), task_count(nnz + count)
        _row_pointers_kernel(tasks, tasks, nnz, ids, count, indptr)
    else:
        order = empty((nnz,), ids, index_dtype(nnz))
        indptr = _counting_sort(ids, 0, -1, count, None, order)
    return Rows(indptr, order, None, nnz, nnz)


def _count_runs(task: int, tasks: int, nnz: int, keys: Any, low: int, counts: Any) -> None:
    first, last = share(task, tasks, nnz)
    total = 1 if first == 0 < last else 0
    for slot in range(max(first, 1), last):
        total += keys[slot] >> low != keys[slot - 1] >> low
    counts[task] = total


def _unpack(
    task: int, tasks: int, nnz: int, keys: Any, dims: int, shifts: Any, starts: Any, distinct: int,
    coords: Any, order: Any, ranks: Any,
) -> None:  # fmt: skip
    first, last = share(task, tasks, nnz)
    low, rank = shifts[dims], starts[task] - 1
    for slot in range(first, last):
        if ranks is None:
            rank = slot
        else:
            rank += slot == 0 or keys[slot] >> low != keys[slot - 1] >> low
            ranks[slot] = rank
        for dim in range(dims):
            coords[dim * distinct + rank] = (keys[slot] & ~(-1 << shifts[dim])) >> shifts[dim + 1]
        order[slot] = keys[slot] & ~(-1 << low)


_count_runs_kernel, _unpack_kernel = Kernel(_count_runs), Kernel(_unpack)


def sort(coords: Tensor, shape: Sequence[int]) -> Sorted:
    """Sort the columns of `coords` stably and merge repeats, by a radix sort of words that hold a column and its position."""
    dims, nnz = coords.shape
    shifts = list(itertools.accumulate(max(size - 1, 0).bit_length() for size in (nnz, *reversed(shape))))[::-1]
    if shifts[0] > 62:
        return reference.sort(coords, shape)
    keys, low = linear(coords, [1 << shift for shift in shifts[1:]], torch.int64, step=1), shifts[-1]
    is_sorted = shifts[0] == low or ordering(coords) != UNSORTED
    if not is_sorted:
        spare, rounds = _words(nnz, keys), -(-(shifts[0] - low) // _DIGIT_BITS)
        bits = -(-(shifts[0] - low) // rounds)
        for shift in range(low, shifts[0], bits):
            _counting_sort(keys, shift, (1 << bits) - 1, 1 << bits, keys, spare)
            keys, spare = spare, keys
        del spare
    tasks = task_count(nnz)
    counts = _words(tasks, keys)
    _count_runs_kernel(tasks, tasks, nnz, keys, low, counts)
    *starts, distinct = itertools.accumulate(counts.tolist(), initial=0)
    out, order = empty((dims, distinct), coords), empty((nnz,), keys, index_dtype(nnz))
    ranks = None if distinct == nnz else empty((nnz,), order)
    _unpack_kernel(tasks, tasks, nnz, keys, Static(dims), _table(shifts), _table(starts), distinct, out, order, ranks)
    return Sorted(out, None if is_sorted else order, ranks)


@helper
def _merge_share(task: int, tasks: int, a: Any, a_count: int, b: Any, b_count: int) -> tuple[int, int, int, int]:
    i, a_stop = share(task, tasks, a_count)
    j = 0 if task == 0 else b_count if i == a_count else lower_bound(b, b_count, a[i])
    return i, a_stop, j, b_count if a_stop == a_count else lower_bound(b, b_count, a[a_stop])


def _merge(task: int, tasks: int, a: Any, a_count: int, b: Any, b_count: int, a_slots: Any, b_slots: Any, counts: Any) -> None:
    i, a_stop, j, b_stop = _merge_share(task, tasks, a, a_count, b, b_count)
    slot = 0
    while i < a_stop and j < b_stop:
        a_slots[i] = b_slots[j] = slot
        left, right = a[i], b[j]
        i, j, slot = i + (left <= right), j + (right <= left), slot + 1
    for rest in range(i, a_stop):
        a_slots[rest] = slot + rest - i
    for rest in range(j, b_stop):
        b_slots[rest] = slot + rest - j
    counts[task] = slot + a_stop - i + b_stop - j


def _shift_slots(task: int, tasks: int, a: Any, a_count: int, b: Any, b_count: int, a_slots: Any, b_slots: Any, starts: Any) -> None:
    i, a_stop, j, b_stop = _merge_share(task, tasks, a, a_count, b, b_count)
    start = starts[task]
    for entry in range(i, a_stop):
        a_slots[entry] += start
    for entry in range(j, b_stop):
        b_slots[entry] += start


_merge_kernel, _shift_slots_kernel = Kernel(_merge), Kernel(_shift_slots)


def merge(a: Tensor, b: Tensor) -> tuple[int, Tensor, Tensor]:
    """The size of the union of two increasing arrays, and where in it each one's elements lie."""
    if len(a) < len(b):
        count, b_slots, a_slots = merge(b, a)
        return count, a_slots, b_slots
    dtype, tasks = index_dtype(len(a) + len(b)), task_count(4 * len(a))
    a_slots, b_slots, counts = empty(a.shape, a, dtype), empty(b.shape, b, dtype), _words(tasks, a)
    _merge_kernel(tasks, tasks, a, len(a), b, len(b), a_slots, b_slots, counts)
    *starts, count = itertools.accumulate(counts.tolist(), initial=0)
    _shift_slots_kernel(tasks, tasks, a, len(a), b, len(b), a_slots, b_slots, _table(starts))
    return count, a_slots, b_slots

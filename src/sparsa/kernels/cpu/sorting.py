"""Grouping and sorting coordinates."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels import reference
from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.coordinates import key_shifts, linear, lower_bound, ordering
from sparsa.kernels.cpu.pointers import stack_zeros
from sparsa.kernels.cpu.runtime import Kernel, Static, put, share, share_rows, task_count, words
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.memory import empty, index_dtype
from sparsa.kernels.records import UNSORTED, Sorted

_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS  # so many write positions stay in the first cache
_GAP = 32  # keeps the counts of two threads off one cache line
_BUCKET_BITS = 13  # and a bucket of about this many bits of entries, with its copy, in the second
_COUNT, _START, _DISTRIBUTE = 1, 2, 4


class _Keys(NamedTuple):
    """`nnz` keys, of which key `k` falls in bucket `k >> shift`."""

    data: Any
    nnz: int
    shift: Any
    buckets: int


class _Items(NamedTuple):
    """Words in `count` buckets. Each holds an entry's number in its `low` bits, and `shift` bits of its key above."""

    data: Any
    indptr: Any
    count: int  # type: ignore[assignment]
    low: int
    shift: int


class _Unpacked(NamedTuple):
    """The `distinct` coordinates, whose `dims` rows lie in a key at `shifts`, and the maps of `Sorted`."""

    dims: Any
    shifts: Any
    distinct: int
    coords: Any
    order: Any
    ranks: Any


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


@helper
def _count_buckets(part: int, parts: int, given: _Keys, counts: Any) -> None:
    keys, nnz, shift, buckets = given
    first, last = share(part, parts, nnz)
    mine = counts + part * (buckets + _GAP)
    for bucket in range(buckets):
        mine[bucket] = 0
    for entry in range(first, last):
        mine[keys[entry] >> shift] += 1


@helper
def _start_buckets(parts: int, buckets: int, counts: Any, indptr: Any) -> None:
    total = indptr[0] = 0
    for bucket in range(buckets):
        for part in range(parts):
            count = counts[part * (buckets + _GAP) + bucket]
            counts[part * (buckets + _GAP) + bucket] = total
            total += count
        indptr[bucket + 1] = total


@helper
def _distribute(part: int, parts: int, given: _Keys, counts: Any, entry_bits: int, out: Any) -> None:
    keys, nnz, shift, buckets = given
    first, last = share(part, parts, nnz)
    mine = counts + part * (buckets + _GAP)
    for entry in range(first, last):
        key = keys[entry]
        slot = mine[key >> shift]
        mine[key >> shift] = slot + 1
        out[slot] = (key & ~(-1 << shift)) << entry_bits | entry


def _bucket(part: int, parts: int, phases: int, given: _Keys, counts: Any, indptr: Any, bits: int, out: Any) -> None:
    if phases & _COUNT:
        _count_buckets(part, parts, given, counts)
    if phases & _START:
        _start_buckets(parts, given.buckets, counts, indptr)
    if phases & _DISTRIBUTE:
        _distribute(part, parts, given, counts, bits, out)


_row_pointers_kernel, _bucket_kernel = Kernel(_row_pointers), Kernel(_bucket)


def _counting_sort(keys: Tensor, shift: Any, buckets: int, out: Tensor) -> Tensor:
    """Group entries stably by `key >> shift`, as words of the key's other bits and the entry. Returns the bounds."""
    nnz = keys.shape[0]
    parts = thread_count(min(task_count(2 * nnz), nnz // max(buckets, 1) + 1))
    counts, indptr = (
        empty((parts, buckets + _GAP), keys, index_dtype(nnz)),
        empty((buckets + 1,), keys, index_dtype(nnz)),
    )
    given = _Keys(keys, nnz, shift, buckets)
    # Several parts must wait for each other between the phases.
    for phases in (_COUNT, _START, _DISTRIBUTE) if parts > 1 else (_COUNT | _START | _DISTRIBUTE,):
        _bucket_kernel(1 if phases == _START else parts, parts, phases, given, counts, indptr, nnz.bit_length(), out)
    return indptr


def group(ids: Tensor, count: int, is_sorted: bool) -> Rows:
    """Group entries by `ids`, keeping their order within a group."""
    nnz, order = ids.shape[0], None
    if is_sorted:
        indptr, tasks = empty((count + 1,), ids, index_dtype(nnz)), task_count(nnz + count)
        _row_pointers_kernel(tasks, tasks, nnz, ids, count, indptr)
    else:
        order = empty((nnz,), ids, index_dtype(nnz))
        indptr = _counting_sort(ids, Static(0), count, order)
    return Rows(indptr, order, None, nnz, nnz)


@helper
def _radix_sort(items: Any, spare: Any, count: int, low: int, high: int) -> None:
    """Sort stably by the bits `low:high`."""
    widest = _DIGIT_BITS if count >= _DIGITS // 2 else 7
    rounds = (high - low + widest - 1) // widest
    bits, starts = (high - low + rounds - 1) // rounds, stack_zeros(_DIGITS)
    source, target, mask = items, spare, (1 << bits) - 1
    for turn in range(rounds):
        shift, total = low + turn * bits, 0
        for digit in range(mask + 1):
            starts[digit] = 0
        for slot in range(count):
            starts[source[slot] >> shift & mask] += 1
        for digit in range(mask + 1):
            starts[digit], total = total, total + starts[digit]
        for slot in range(count):
            item = source[slot]
            place = starts[item >> shift & mask]
            target[place], starts[item >> shift & mask] = item, place + 1
        source, target = target, source
    for slot in range(count if rounds & 1 else 0):
        items[slot] = spare[slot]


def _sort_buckets(task: int, tasks: int, given: _Items, spare: Any, high: int, counts: Any) -> None:
    items, indptr, buckets, low, _ = given
    first, last = share_rows(task, tasks, indptr, buckets)
    distinct = 0
    for bucket in range(first, last):
        start, count = indptr[bucket], indptr[bucket + 1] - indptr[bucket]
        if count > 1 and high > low:
            _radix_sort(items + start, spare + indptr[first], count, low, high)
        distinct += count > 0
        for slot in range(start + 1, start + count):
            distinct += items[slot] >> low != items[slot - 1] >> low
    counts[task] = distinct


def _unpack(task: int, tasks: int, given: _Items, starts: Any, out: _Unpacked) -> None:
    (items, indptr, buckets, low, shift), (dims, shifts, distinct, coords, order, ranks) = given, out
    first, last = share_rows(task, tasks, indptr, buckets)
    rank, previous = starts[task] - 1, -1
    for bucket in range(first, last):
        for slot in range(indptr[bucket], indptr[bucket + 1]):
            key = bucket << shift | items[slot] >> low
            rank, previous = rank + (key != previous), key
            order[slot] = items[slot] & ~(-1 << low)
            put(ranks, slot, rank)
            for dim in range(dims):
                coords[dim * distinct + rank] = (key & ~(-1 << shifts[dim])) >> shifts[dim + 1]


_sort_kernel, _unpack_kernel = Kernel(_sort_buckets), Kernel(_unpack)


def sort(coords: Tensor, shape: Sequence[int]) -> Sorted:
    """Sort the columns of `coords` stably and merge repeats: into buckets that fit the cache, then each by radix."""
    dims, nnz = coords.shape
    shifts = key_shifts(shape)
    low = nnz.bit_length()
    top = min(max(min(low - _BUCKET_BITS, _DIGIT_BITS), shifts[0] + low - 63, 0), shifts[0])
    if shifts[0] > 63 or top > max(low, _DIGIT_BITS):
        return reference.sort(coords, shape)
    keys = linear(coords, [1 << min(shift, 62) for shift in shifts[1:]], torch.int64)
    items, shift, is_sorted = empty((nnz,), keys), shifts[0] - top, ordering(coords) != UNSORTED
    tasks = min(task_count(4 * nnz), 1 << top)
    given, counts = _Items(items, _counting_sort(keys, shift, 1 << top, items), 1 << top, low, shift), words(tasks)
    _sort_kernel(tasks, tasks, given, keys, low if is_sorted else low + shift, counts)
    del keys
    *starts, distinct = itertools.accumulate(counts, initial=0)
    out, order = empty((dims, distinct), coords), empty((nnz,), items, index_dtype(nnz))
    ranks = None if distinct == nnz else empty((nnz,), order)
    _unpack_kernel(
        tasks, tasks, given, words(starts), _Unpacked(Static(dims), words(shifts), distinct, out, order, ranks)
    )
    return Sorted(out, None if is_sorted else order, ranks)

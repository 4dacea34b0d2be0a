"""The union of two sorted sets of coordinates.

The merge writes one byte for each entry of the union, which says which sets hold it. Coordinates and values then
stream through on those bytes, and index maps are made only if a gradient asks for them.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels import reference
from sparsa.kernels.compressed import Union
from sparsa.kernels.cpu.bits import bits_of, count_bits, load_expanded
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.coordinates import Columns, columns, key_shifts
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.processor import REGISTER_BYTES
from sparsa.kernels.cpu.runtime import Kernel, Static, share, task_count, words
from sparsa.kernels.cpu.simd import Tile, store
from sparsa.kernels.cpu.tiles import element_of
from sparsa.kernels.memory import empty, index_dtype

_FIRST, _SECOND = 1, 2
_STREAMS = 4  # each step of a merge waits for the one before, so a task takes turns among this many


class _Sets(NamedTuple):
    """Two sets of coordinates. Laid side by side with `shifts`, those of an entry make one increasing key."""

    a: Columns
    b: Columns
    shifts: Any


class _Streams(NamedTuple):
    """Stream `s` starts at entry `firsts[s]` of one set, `seconds[s]` of the other and `slots[s]` of the union.

    Its bytes start at `sources[firsts[s] + seconds[s]]`.
    """

    firsts: Any
    seconds: Any
    slots: Any
    sources: Any


@helper
def _key(coords: Columns, entry: int, shifts: Any) -> int:
    key = coords.data[(coords.dims - 1) * coords.nnz + entry]
    for dim in range(coords.dims - 1):
        key |= coords.data[dim * coords.nnz + entry] << (32 if shifts is None else through(shifts, dim))
    return key


@helper
def _start(stream: int, streams: int, sets: _Sets) -> tuple[int, int]:
    """The longer set is cut evenly, and the other where its keys reach the cut."""
    is_first = sets.a.nnz >= sets.b.nnz
    longer, other = (sets.a, sets.b) if is_first else (sets.b, sets.a)
    cut = share(stream, streams, longer.nnz)[0]
    low, high = (other.nnz, other.nnz) if cut == longer.nnz else (0, other.nnz if cut else 0)
    while low < high:
        middle = (low + high) >> 1
        is_before = _key(other, middle, sets.shifts) < _key(longer, cut, sets.shifts)
        low, high = (middle + 1, high) if is_before else (low, middle)
    return (cut, low) if is_first else (low, cut)


@helper
def _step(i: int, j: int, sets: _Sets, sources: Any, at: int) -> tuple[int, int]:
    left, right = _key(sets.a, i, sets.shifts), _key(sets.b, j, sets.shifts)
    sources[at] = (left <= right) * _FIRST + (right <= left) * _SECOND
    return i + (left <= right), j + (right <= left)


@helper
def _finish(at: tuple[int, int], stop: tuple[int, int], sets: _Sets, sources: Any, slot: int) -> int:
    while at[0] < stop[0] and at[1] < stop[1]:
        at, slot = _step(at[0], at[1], sets, sources, slot), slot + 1
    source, rest = _FIRST if at[0] < stop[0] else _SECOND, stop[0] - at[0] + stop[1] - at[1]
    for later in range(slot, slot + rest):
        sources[later] = source
    return slot + rest


@helper
def _room(at: tuple[int, int], stop: tuple[int, int]) -> int:
    return min(stop[0] - at[0], stop[1] - at[1])


def _merge(task: int, tasks: int, sets: _Sets, streams: _Streams) -> None:
    first = _STREAMS * task
    for stream in range(first, first + _STREAMS + 1):  # the next task writes the same numbers to the last
        streams.firsts[stream], streams.seconds[stream] = _start(stream, _STREAMS * tasks, sets)
    i, j = streams.firsts + first, streams.seconds + first
    p, q, r, s, end = (i[0], j[0]), (i[1], j[1]), (i[2], j[2]), (i[3], j[3]), (i[4], j[4])
    stops, slot, sources = (q, r, s, end), 0, streams.sources
    bytes_ = sources + (p[0] + p[1]), sources + (q[0] + q[1]), sources + (r[0] + r[1]), sources + (s[0] + s[1])
    while True:
        steps = min(min(_room(p, stops[0]), _room(q, stops[1])), min(_room(r, stops[2]), _room(s, stops[3])))
        if steps == 0:
            break
        for at in range(slot, slot + steps):
            p, q = _step(p[0], p[1], sets, bytes_[0], at), _step(q[0], q[1], sets, bytes_[1], at)
            r, s = _step(r[0], r[1], sets, bytes_[2], at), _step(s[0], s[1], sets, bytes_[3], at)
        slot += steps
    for stream in range(_STREAMS):
        streams.slots[first + stream + 1] = _finish((p, q, r, s)[stream], stops[stream], sets, bytes_[stream], slot)


class _Lines(NamedTuple):
    """`count` lines of each set and of the union, `width` numbers to an entry. `sign` 0 takes a number from either."""

    count: Any  # type: ignore[assignment]
    width: Any
    sign: Any
    zero: Any  # a vector of 16, where the processor can expand one


@helper
def _combine_vectors(zero: Any, sign: int, sources: Any, count: int, a: Any, b: Any, out: Any) -> tuple[int, int, int]:
    if zero is None:
        return 0, 0, 0
    i = j = 0
    for slot in range(0, count - 15, 16):
        in_a, in_b = bits_of(sources + slot, _FIRST), bits_of(sources + slot, _SECOND)
        right = load_expanded(b, j, in_b, zero)
        left = load_expanded(a, i, in_a, zero if sign else right)
        store(out, slot, left + right if sign > 0 else left - right if sign else left, 16)
        i, j = i + count_bits(in_a), j + count_bits(in_b)
    return i, j, count & -16


def _combine(task: int, tasks: int, streams: _Streams, lines: _Lines, a: Any, b: Any, out: Any) -> None:
    (firsts, seconds, slots, _), width, sign, last = streams, lines.width, lines.sign, _STREAMS * tasks
    for stream in range(_STREAMS * task, _STREAMS * (task + 1)):
        sources, count = streams.sources + (firsts[stream] + seconds[stream]), slots[stream + 1] - slots[stream]
        for line in range(lines.count):
            left = a + (line * firsts[last] + firsts[stream]) * width
            right = b + (line * seconds[last] + seconds[stream]) * width
            target = out + (line * slots[last] + slots[stream]) * width
            i, j, done = _combine_vectors(lines.zero, sign, sources, count, left, right, target)
            for slot in range(done, count):
                in_a, in_b = sources[slot] & _FIRST, sources[slot] >> 1
                # A set that lacks the entry is read at its start, which spares a branch.
                own, other = left + i * width if in_a else a, right + j * width if in_b else b
                for column in range(width):
                    x, y = own[column], other[column]
                    x, y = x if in_a else type(x)(0), y if in_b else type(y)(0)
                    target[slot * width + column] = x + y if sign > 0 else x - y if sign else x if in_a else y
                i, j = i + in_a, j + in_b


def _number(stream: int, streams: _Streams, a_slots: Any, b_slots: Any) -> None:
    i, j, first = streams.firsts[stream], streams.seconds[stream], streams.slots[stream]
    sources, a_stop, b_stop = streams.sources + (i + j - first), streams.firsts[stream + 1], streams.seconds[stream + 1]
    for slot in range(first, streams.slots[stream + 1]):
        if i < a_stop:
            a_slots[i] = slot
        if j < b_stop:
            b_slots[j] = slot
        i, j = i + (sources[slot] & _FIRST), j + (sources[slot] >> 1)


_merge_kernel, _combine_kernel, _number_kernel = Kernel(_merge), Kernel(_combine), Kernel(_number)


def _lines(count: int, width: int, sign: int, dtype: torch.dtype) -> _Lines:
    expands = REGISTER_BYTES == 64 and width == 1 and dtype.itemsize >= 4 and not dtype.is_complex
    zero = Tile(element_of(dtype), 16) if expands else None
    return _Lines(count, Static(1) if width == 1 else width, Static(sign), zero)


class _Sources(Union):
    def __init__(self, streams: _Streams) -> None:
        super().__init__()
        self.streams, self.tasks = streams, len(streams.slots) // _STREAMS

    def slots(self) -> tuple[Tensor, Tensor]:
        firsts, seconds, slots, sources = self.streams
        a_slots, b_slots = (empty((starts[-1],), sources, index_dtype(slots[-1])) for starts in (firsts, seconds))
        _number_kernel(len(slots) - 1, self.streams, a_slots, b_slots)
        return a_slots, b_slots

    def add(self, a: Tensor, b: Tensor, sign: int, out: Tensor) -> None:
        lines = _lines(1, out.numel() // out.shape[0], sign, out.dtype)
        _combine_kernel(self.tasks, self.tasks, self.streams, lines, a, b, out)


def merge(a: Tensor, b: Tensor, shape: Sequence[int]) -> tuple[Tensor, Union]:
    """The union of two sets of increasing coordinates, neither of them empty, and how they lie in it."""
    bits, *shifts = key_shifts(shape)
    if not 0 < bits <= 63:
        return reference.merge(a, b, shape)
    sets = _Sets(columns(a), columns(b), None if len(shape) <= 2 and a.dtype == torch.int32 else words(shifts))
    total = sets.a.nnz + sets.b.nnz
    tasks = task_count(2 * total)
    starts = _STREAMS * tasks + 1
    streams = _Streams(words(starts), words(starts), words(starts), empty((total,), a, torch.uint8))
    _merge_kernel(tasks, tasks, sets, streams)
    streams.slots[:] = words(itertools.accumulate(streams.slots))
    coords = empty((len(shape), streams.slots[-1]), a)
    _combine_kernel(tasks, tasks, streams, _lines(len(shape), 1, 0, a.dtype), a, b, coords)
    return coords, _Sources(streams)

"""Matrix × vector for a matrix that is applied many times, with its values copied into strips along its diagonals.

A *slice* is as many rows as a register has lanes. A *strip* is the part of a diagonal that crosses a slice, so it
multiplies consecutive numbers of the vector and needs one index. Meshes and banded matrices fill their strips well.
A slice that would not is read as compressed rows. Strips are padded with zeros, so the vector should be finite.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import Compressed, Kernel, compressed, share, task_count
from sparsa.kernels.cpu.simd import fma, load, size, store
from sparsa.kernels.cpu.tiles import lanes_of, whole
from sparsa.kernels.memory import empty, index_dtype

_FEWEST_ENTRIES = 4096  # in a matrix: for fewer, a launch takes longer than the product
_MOST_STRIPS = 512  # in a slice
_TASK_ENTRIES = 1 << 16  # fewer are done before another core has fetched its part of the vectors


class Strips(NamedTuple):
    """Slice `s` has the strips `bounds[s]:bounds[s + 1]`. Their first columns are in `starts`, from `_room` on."""

    slices: int
    bounds: Any
    starts: Any


@helper
def _room(slot: int, lanes: int) -> int:
    """How many strips the slots before this one may have. A strip that is under 3/8 full is slower than its entries."""
    return 8 * slot // (3 * lanes)


@helper
def _find_strips(rows: Compressed, first: int, lanes: int, starts: Any, most: int, last_start: int) -> int:
    """Sort the first columns of a slice's strips into `starts`, and count them; or give 0 if they do not suit."""
    count = 0
    for lane in range(lanes):
        at = 0
        for slot in range(rows.indptr[first + lane], rows.indptr[first + lane + 1]):
            start = rows.cols[slot] - lane
            while at < count and starts[at] < start:
                at += 1
            if at == count or starts[at] != start:
                if count == most or start < 0 or start > last_start:
                    return 0
                for later in range(count, at, -1):
                    starts[later] = starts[later - 1]
                starts[at], count = start, count + 1
    return count


def _plan(task: int, tasks: int, rows: Compressed, strips: Strips, lanes: int, col_count: int, covered: Any) -> None:
    first, last = share(task, tasks, rows.count // lanes)
    for number in range(first, last):
        start, end = rows.indptr[number * lanes], rows.indptr[(number + 1) * lanes]
        most = min(_room(end, lanes) - _room(start, lanes), _MOST_STRIPS)
        count = _find_strips(rows, number * lanes, lanes, strips.starts + _room(start, lanes), most, col_count - lanes)
        strips.bounds[number + 1] = count
        covered[task] += end - start if count else 0


def _pack(task: int, tasks: int, rows: Compressed, strips: Strips, lanes: int, values: Any, packed: Any) -> None:
    first, last = share(task, tasks, strips.slices)
    for number in range(first, last):
        if strips.bounds[number] < strips.bounds[number + 1]:
            for place in range(strips.bounds[number] * lanes, strips.bounds[number + 1] * lanes):
                packed[place] = 0
            starts, own = (
                strips.starts + _room(rows.indptr[number * lanes], lanes),
                packed + strips.bounds[number] * lanes,
            )
            for lane in range(lanes):
                at = 0
                for slot in range(rows.indptr[number * lanes + lane], rows.indptr[number * lanes + lane + 1]):
                    while starts[at] != rows.cols[slot] - lane:
                        at += 1
                    own[at * lanes + lane] = values[through(rows.order, slot)]


class _Operands(NamedTuple):
    values: Any
    packed: Any
    x: Any
    out: Any


@helper
def _sum_row(row: int, rows: Compressed, given: _Operands, zero: Any) -> Any:
    slot, end, even, odd = rows.indptr[row], rows.indptr[row + 1], zero, zero
    while slot < end:
        value, x = load(given.values, through(rows.order, slot), zero, 1), load(given.x, rows.cols[slot], zero, 1)
        even, odd, slot = odd, fma(value, x, even), slot + 1
    return even + odd


def _multiply(task: int, tasks: int, rows: Compressed, strips: Strips, zero: Any, one: Any, given: _Operands) -> None:
    lanes = size(zero)
    first, last = share(task, tasks, strips.slices)
    for number in range(first, last):
        row, count = number * lanes, strips.bounds[number + 1] - strips.bounds[number]
        if count:
            starts, packed = (
                strips.starts + _room(rows.indptr[row], lanes),
                given.packed + strips.bounds[number] * lanes,
            )
            at, even, odd = 0, zero, zero
            while at < count:
                term = fma(load(packed, at * lanes, zero, lanes), load(given.x, starts[at], zero, lanes), even)
                even, odd, at = odd, term, at + 1
            store(given.out, row, even + odd, lanes)
        else:
            for each in range(row, min(row + lanes, rows.count)):
                store(given.out, each, _sum_row(each, rows, given, one), 1)


_plan_kernel, _pack_kernel, _multiply_kernel = Kernel(_plan), Kernel(_pack), Kernel(_multiply)


def _strips(rows: Rows, lanes: int) -> Strips | None:
    slices, tasks, like = -(-rows.count // lanes), task_count(rows.nnz), rows.indptr
    bounds, room = like.new_zeros(slices + 1, dtype=torch.int64), _room(rows.nnz, lanes) + 1
    strips = Strips(slices, bounds, empty((room,), like, index_dtype(rows.col_count)))
    covered = like.new_zeros(tasks, dtype=torch.int64)
    _plan_kernel(tasks, tasks, compressed(rows), strips, lanes, rows.col_count, covered)
    strips.bounds.cumsum_(0)
    return strips if 2 * int(covered.sum()) > rows.nnz else None


def strip_product(rows: Rows, values: Tensor) -> Callable[[Tensor, Tensor], None] | None:
    """`out = A @ x` as a function of `x` and `out`, if most entries lie in strips. Each row's columns must increase."""
    dtype, lanes = values.dtype, lanes_of(values.dtype)
    if rows.nnz < _FEWEST_ENTRIES or (strips := rows.kept(_strips, lanes)) is None:
        return None
    packed, tasks = empty((int(strips.bounds[-1]) * lanes,), values), task_count(rows.nnz)
    _pack_kernel(tasks, tasks, compressed(rows), strips, lanes, values, packed)
    tasks, tiles = max(rows.nnz // _TASK_ENTRIES, 1), (whole(dtype, lanes), whole(dtype, 1))
    return _multiply_kernel.bind(
        tasks, tasks, compressed(rows), strips, *tiles, _Operands(values, packed, dtype, dtype)
    )

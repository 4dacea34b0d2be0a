"""Running sums of each row's weights, made when a walk first needs them and dropped with the call.

The sums start as zeros, and a row's last one is written last, so it says whether the row is ready. Two threads may sum
one row at once: they write the same numbers.
"""

import array
import math
import mmap
from typing import Any, NamedTuple

import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.memory import zeros

_DEAD = -1.0  # in the place of a total: no weight is positive, or one is not allowed


class Totals(NamedTuple):
    """The entries' weights, `stride` apart; each slot's entry and running sum; and an entry found at fault, or -1."""

    values: Any
    stride: int
    order: Any
    sums: Any
    fault: Any


def blank_totals(rows: Rows, values: Tensor, visits: int, fault: array.array) -> Totals:
    """No row is summed yet. If the visits are few, the system supplies only the pages that they touch."""
    if visits * mmap.PAGESIZE >= 8 * rows.nnz:
        sums = zeros((rows.nnz,), values, torch.float64)
    else:
        sums = torch.frombuffer(mmap.mmap(-1, 8 * rows.nnz, access=mmap.ACCESS_COPY), dtype=torch.float64)
    return Totals(values, values.stride(0), rows.order, sums, fault)


@intrinsic
def _fence(typing: Any) -> Any:
    """Keep reads and writes on their own side of this. On x86 it costs nothing."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("acq_rel")

    return types.void(), generate


@helper
def _sum_row(weights: Totals, start: int, end: int) -> None:
    (values, stride, order, sums, fault), top, total = weights, 0.0, 0.0
    for slot in range(start, end):
        weight = values[through(order, slot) * stride]
        if not 0 <= weight < math.inf:
            fault[0], top = through(order, slot), 0.0
            break
        top = max(top, weight)
    for slot in range(start, end if top > 0 else start):
        total += values[through(order, slot) * stride] / top  # so that the sum cannot overflow
        if slot < end - 1:
            sums[slot] = total
    _fence()
    sums[end - 1] = total if top > 0 else _DEAD


@helper
def is_dead_end(weights: Any, start: int, end: int) -> bool:
    """Whether a row has no slot to draw. If it has, `mass` and `slot_at` may then be asked about it."""
    if weights is None or start == end:
        return start == end
    if weights.sums[end - 1] == 0:
        _sum_row(weights, start, end)
    is_dead = weights.sums[end - 1] == _DEAD
    _fence()
    return is_dead


@helper
def mass(weights: Any, start: int, slot: int) -> float:
    """The weight of the slots `start:slot`, where `start` begins a row."""
    if weights is None:
        return float(slot - start)
    return weights.sums[slot - 1] if slot > start else 0.0


@helper
def slot_at(sums: Any, first: int, last: int, point: float) -> int:
    """The first of the slots `first:last` whose running sum passes `point`, or reaches that of them all."""
    left, total = last - first - 1, sums[last - 1]
    while left:
        half = (left + 1) >> 1
        first += half * ((sums[first + half - 1] <= point) & (sums[first + half - 1] < total))
        left -= half
    return first

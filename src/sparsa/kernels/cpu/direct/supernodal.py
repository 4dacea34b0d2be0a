"""`P A Pᵀ = L D Lᴴ` for a positive definite `A`, a panel at a time, each gathering the updates of those before it.

`L` has a unit diagonal, in whose place the factor holds `1 / D`. What lies above it in a panel means nothing.
"""

from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.coordinates import lower_bound
from sparsa.kernels.cpu.direct.arguments import Memory, Worker
from sparsa.kernels.cpu.direct.dense import (
    PRODUCT_NUMBERS,
    Product,
    Tiles,
    combination,
    conjugate,
    product_memory,
    subtract_product,
    tiles_of,
)
from sparsa.kernels.cpu.direct.panels import WIDEST, Panels, panel_of, run_end
from sparsa.kernels.cpu.direct.schedule import ELIMINATE, JOB_WORDS, UPDATE, Schedule
from sparsa.kernels.cpu.direct.structure import Entries
from sparsa.kernels.cpu.direct.tree import Tree
from sparsa.kernels.cpu.runtime import WORKER, Kernel
from sparsa.kernels.cpu.simd import add_outer, load, size, store
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.memory import empty

Count = TypeVar("Count", float, np.ndarray)
_RUN = 240  # rows of a panel that are worked on together, and stay in the second cache


class Symbolic(NamedTuple):
    """All that a factorization knows from the pattern."""

    entries: Entries
    tree: Tree
    panels: Panels


class Numbers(NamedTuple):
    """For each copy: the matrix, the factor, and `D` as `judged` gives it."""

    values: Memory
    factor: Memory
    pivots: Memory
    eps: float  # of the type in which the values were given


class _Scratch(NamedTuple):
    worker: Worker
    numbers: Memory
    places: Memory
    positions: Memory


@helper
def negligible(unknowns: Count, eps: float) -> Count:
    """The scaled pivot that rounding could leave, if it depends on so many unknowns.

    The factorization's own errors may add up, and small pivots on the way enlarge them. Those in the values as they
    were given add at random.
    """
    return (unknowns + 1024) * 2.0**-52 + (unknowns + 16) ** 0.5 * eps


@helper
def judged(pivot: float, least: float) -> float:
    """A pivot that is above `least`; 0 for one that is no larger in size; and otherwise -1."""
    return pivot if pivot > least else 0.0 if pivot >= -least else -1.0


@helper
def _pack(rows: Memory, height: int, depth: int, count: int, pivots: Memory, packed: Memory, tiles: Tiles) -> None:
    """`D Lᴴ`, for `count` rows of a panel."""
    one = tiles.one
    for k in range(depth):
        packed[-1] = pivots[k]  # as a number of the factor's type; `spill` ends here, and is not in use
        for row in range(0, count, size(one)):
            scaled = add_outer(one, packed + -1, 0, conjugate(load(rows, k * height + row, one, count - row)))
            store(packed, row * depth + k * size(one), scaled, size(one))


@helper
def _first_from(rows: Memory, low: int, high: int, least: int) -> int:
    """Where the first row that is at least `least` is, among `rows[low:high]`."""
    if low == high or rows[low] >= least:
        return low
    if rows[high - 1] < least:
        return high
    return low + lower_bound(rows + low, high - low, least)


@helper
def _assemble(plan: Symbolic, own: Numbers, panel: int, run: tuple, positions: Memory, tiles: Tiles) -> None:
    """Put the matrix in a run of a panel's rows, and note the position of each of those."""
    (first, width, height, rows), (low, high), A = panel_of(plan.panels, panel), run, plan.entries
    for row in range(low, high):
        positions[rows[row]] = row
    top, bottom = rows[low], rows[high - 1]
    for col in range(width):
        column, unknown = own.factor + (plan.panels.offset[panel] + col * height), plan.tree.order[first + col]
        for row in range(low, high, size(tiles.one)):
            store(column, row, tiles.one, high - row)
        for entry in range(A.indptr[unknown], A.indptr[unknown + 1]):
            row = plan.tree.rank[A.cols[entry]]
            if max(top, first + col) <= row <= bottom:
                column[positions[row]] = own.values[entry].conjugate()
        if low == 0:
            own.pivots[first + col] = negligible(plan.tree.extent[first + col], own.eps) * abs(column[col].real)


@helper
def _update(
    panels: Panels, own: Numbers, panel: int, run: tuple, positions: Memory, product: Product, tiles: Tiles
) -> None:
    """Subtract what earlier panels contribute to a run of rows."""
    first, width, height, rows = panel_of(panels, panel)
    for update in range(panels.updates[panel], panels.updates[panel + 1]):
        source, start = panels.source[update], panels.source_row[update]
        source_first, depth, stride, source_rows = panel_of(panels, source)
        low = _first_from(source_rows, start, stride, rows[run[0]])
        high = _first_from(source_rows, low, stride, rows[run[1] - 1] + 1)
        if low < high:
            cols, left = run_end(source_rows, start, stride, first + width) - start, own.factor + panels.offset[source]
            for col in range(cols):
                product.col_places[col] = (source_rows[start + col] - first) * height
            for row in range(low, high):
                product.row_places[row - low] = positions[source_rows[row]]
            _pack(left + start, stride, depth, cols, own.pivots + source_first, product.packed, tiles)
            shape = high - low, depth, cols, low - start
            subtract_product(own.factor + panels.offset[panel], left + low, stride, shape, product, tiles)


@helper
def _eliminate(panels: Panels, own: Numbers, panel: int, run: tuple, product: Product, tiles: Tiles) -> None:
    """Turn a run of updated rows into those of `L`. The run that starts the panel finds its pivots."""
    (first, width, height, _), (low, high), one = panel_of(panels, panel), run, tiles.one
    factor, pivots, weights = own.factor + panels.offset[panel], own.pivots + first, product.spill
    for start in range(0, width, size(one)):
        cols, top, block = min(size(one), width - start), max(low, start), factor + start * height
        if start:
            for col in range(cols):
                product.col_places[col] = col * height
            for row in range(top, high):
                product.row_places[row - top] = row
            _pack(factor + start, height, start, cols, pivots, product.packed, tiles)
            subtract_product(block, factor + top, height, (high - top, start, cols, cols), product, tiles)
        for done in range(cols):
            col, column = start + done, block + done * height
            pivot = column[col].real
            for k in range(done):
                weights[k] = pivots[start + k] * block[k * height + col].conjugate()
                pivot -= (weights[k] * block[k * height + col]).real
            if low == 0:
                column[col], pivots[col] = 1 / pivot, judged(pivot, pivots[col])
            for row in range(max(low, col + 1), high, size(one)):
                rest = load(column, row, one, high - row) - combination(
                    block + row, height, weights, done, one, high - row
                )
                store(column, row, add_outer(one, column + col, 0, rest), high - row)


class _Stage(NamedTuple):
    jobs: Memory
    start: int
    length: int


@Kernel
def _factorize(
    task: int, stage: _Stage, is_top: Memory, plan: Symbolic, numbers: Numbers, scratch: _Scratch, tiles: Tiles
) -> None:
    panels, unknowns, copy = plan.panels, plan.entries.size, task // stage.length
    job, worker = stage.jobs + (stage.start + task % stage.length) * JOB_WORDS, scratch.worker
    own = Numbers(
        numbers.values + copy * plan.entries.nnz,
        numbers.factor + copy * panels.storage,
        numbers.pivots + copy * unknowns,
        numbers.eps,
    )
    product = product_memory(scratch.numbers + worker * PRODUCT_NUMBERS, scratch.places + worker * (WIDEST + _RUN))
    positions = scratch.positions + worker * unknowns
    for panel in range(job[0], job[1]):
        end = min(job[4], panels.height[panel]) if is_top[panel] == job[2] else 0
        for low in range(job[3], end, _RUN):
            run = low, min(low + _RUN, end)
            if job[5] & UPDATE:
                _assemble(plan, own, panel, run, positions, tiles)
                _update(panels, own, panel, run, positions, product, tiles)
            if job[5] & ELIMINATE or low == 0:
                _eliminate(panels, own, panel, run, product, tiles)


def factorize(plan: Symbolic, schedule: Schedule, values: Tensor, eps: float) -> Numbers:
    """Factor each row of `values`."""
    copies, unknowns, threads = values.shape[0], plan.entries.size, thread_count(1 << 30)
    factor, pivots = empty((copies, plan.panels.storage), values), empty((copies, unknowns), values, torch.float64)
    numbers, tiles = Numbers(values, factor, pivots, eps), tiles_of(values.dtype)
    scratch = _Scratch(
        WORKER,
        empty((threads, PRODUCT_NUMBERS), values),
        empty((threads, WIDEST + _RUN), values, torch.int64),
        empty((threads, unknowns), plan.tree.order),
    )
    for start, stop in zip(schedule.stages, schedule.stages[1:]):
        stage = _Stage(schedule.jobs, start, stop - start)
        _factorize(copies * stage.length, stage, schedule.is_top, plan, numbers, scratch, tiles)
    return numbers

"""The factorization of `supernodal.py` for many small real systems on one pattern, a system in each vector lane.

Every lane does useful work however narrow the panels are, so they are planned with no stored zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.arguments import Lanes, Memory, Worker
from sparsa.kernels.cpu.direct.panels import WIDEST, panel_of, run_end
from sparsa.kernels.cpu.direct.supernodal import Numbers, Symbolic, judged, negligible
from sparsa.kernels.cpu.runtime import WORKER, Kernel
from sparsa.kernels.cpu.simd import fma, load, size, splat, store
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.cpu.tiles import lanes_of, whole
from sparsa.kernels.memory import empty

LANES = lanes_of(torch.float64)


class _Source(NamedTuple):
    """The first `depth` columns of a panel, and their pivots."""

    factor: Memory
    height: int
    depth: int
    rows: Memory
    pivots: Memory


@helper
def _get(vectors: Memory, index: int, one: Lanes) -> Lanes:
    return load(vectors, index * size(one), one, 0)


@helper
def _put(vectors: Memory, index: int, vector: Lanes) -> None:
    store(vectors, index * size(vector), vector, 0)


@helper
def _subtract(vectors: Memory, index: int, vector: Lanes) -> None:
    _put(vectors, index, _get(vectors, index, vector) - vector)


@helper
def _update(column: Memory, source: _Source, start: int, positions: Memory, weights: Memory, one: Lanes) -> None:
    """Subtract column `start` of `L D Lᵀ` over the source's columns, from the diagonal down."""
    factor, height, depth, rows, pivots = source
    for k in range(depth):
        _put(weights, k, _get(factor, k * height + start, one) * _get(pivots, k, one))
    row = start
    while row + 4 <= height:  # four sums hide the latency of one
        a = b = c = d = one
        for k in range(depth):
            weight, at = _get(weights, k, one), k * height + row
            a, b = fma(_get(factor, at, one), weight, a), fma(_get(factor, at + 1, one), weight, b)
            c, d = fma(_get(factor, at + 2, one), weight, c), fma(_get(factor, at + 3, one), weight, d)
        _subtract(column, positions[rows[row]], a)
        _subtract(column, positions[rows[row + 1]], b)
        _subtract(column, positions[rows[row + 2]], c)
        _subtract(column, positions[rows[row + 3]], d)
        row += 4
    for last in range(row, height):
        a = one
        for k in range(depth):
            a = fma(_get(factor, k * height + last, one), _get(weights, k, one), a)
        _subtract(column, positions[rows[last]], a)


class _Scratch(NamedTuple):
    worker: Worker
    numbers: Memory
    positions: Memory


@Kernel
def _factorize(group: int, plan: Symbolic, copies: int, numbers: Numbers, scratch: _Scratch, one: Lanes) -> None:
    A, panels, lanes = plan.entries, plan.panels, size(one)
    used, values = min(lanes, copies - group * lanes), numbers.values + group * lanes * A.nnz
    factor, verdicts = numbers.factor + group * lanes * panels.storage, numbers.pivots + group * lanes * A.size
    pivots = scratch.numbers + scratch.worker * lanes * (A.size + WIDEST)
    weights, positions = pivots + lanes * A.size, scratch.positions + scratch.worker * A.size
    for panel in range(panels.total):
        first, width, height, rows = panel_of(panels, panel)
        own = factor + lanes * panels.offset[panel]
        for row in range(height):
            positions[rows[row]] = row
        for col in range(width):
            column, unknown = own + lanes * col * height, plan.tree.order[first + col]
            for row in range(col, height):
                _put(column, row, one)
            for entry in range(A.indptr[unknown], A.indptr[unknown + 1]):
                row = plan.tree.rank[A.cols[entry]]
                if row >= first + col:
                    for lane in range(lanes):  # spare lanes repeat the last system
                        column[lanes * positions[row] + lane] = values[min(lane, used - 1) * A.nnz + entry]
            _put(pivots, first + col, _get(column, col, one))
        for update in range(panels.updates[panel], panels.updates[panel + 1]):
            start, depth, stride, source_rows = panel_of(panels, panels.source[update])
            columns = factor + lanes * panels.offset[panels.source[update]]
            source = _Source(columns, stride, depth, source_rows, pivots + lanes * start)
            top = panels.source_row[update]
            for row in range(top, run_end(source_rows, top, stride, first + width)):
                _update(own + lanes * (source_rows[row] - first) * height, source, row, positions, weights, one)
        for col in range(width):
            column = own + lanes * col * height
            if col:
                _update(column, _Source(own, height, col, rows, pivots + lanes * first), col, positions, weights, one)
            threshold = negligible(plan.tree.extent[first + col], numbers.eps)
            for lane in range(used):
                least = threshold * abs(pivots[lanes * (first + col) + lane])
                verdicts[lane * A.size + first + col] = judged(column[lanes * col + lane], least)
            _put(pivots, first + col, _get(column, col, one))
            reciprocal = splat(1.0, one) / _get(column, col, one)
            _put(column, col, reciprocal)
            for row in range(col + 1, height):
                _put(column, row, _get(column, row, one) * reciprocal)


def factorize_in_lanes(plan: Symbolic, values: Tensor, eps: float) -> Numbers:
    """As `factorize`, but the factor is `(groups, storage, LANES)`."""
    copies, unknowns = values.shape[0], plan.entries.size
    groups = -(-copies // LANES)
    factor, threads = empty((groups, plan.panels.storage, LANES), values), thread_count(groups)
    numbers = Numbers(values, factor, empty((copies, unknowns), values), eps)
    memory = empty((threads, unknowns + WIDEST, LANES), values), empty((threads, unknowns), plan.tree.order)
    _factorize(groups, plan, copies, numbers, _Scratch(WORKER, *memory), whole(torch.float64, LANES))
    return numbers

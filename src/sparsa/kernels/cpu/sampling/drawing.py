"""Drawing entries from many rows, in one pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import prefetch, stack_zeros, through
from sparsa.kernels.cpu.randomness import stream_of
from sparsa.kernels.cpu.runtime import Kernel, put, words
from sparsa.kernels.cpu.sampling.rows import (
    Row,
    Weights,
    uniform,
    uniform_with_replacement,
    weight_of,
    weighted,
    weighted_with_replacement,
)
from sparsa.kernels.cpu.simd import broadcast
from sparsa.kernels.cpu.tiles import doubled
from sparsa.kernels.memory import empty, index_dtype
from sparsa.kernels.sampling import ALL, Draw, refuse_weight

AHEAD = 24  # how many scattered reads to keep in flight
RUN = 16  # lists are written so many at a time, and so need that much room beyond their ends
_GROUP = 128  # rows
_PENDING = 3 * _GROUP


class Source(NamedTuple):
    """`count` compressed rows, and how to draw from them."""

    count: int  # type: ignore[assignment]
    indptr: Any
    cols: Any
    order: Any
    replace: int
    has_copies: int


class Lines(NamedTuple):
    """`wanted` entries from each of the rows `nodes[first:stop]`, where `None` is the identity."""

    nodes: Any
    first: int
    stop: int
    wanted: int
    seed: int


class Lists(NamedTuple):
    """Where draws go, as slots and perhaps their lines and columns; and `set_cells(wanted)` cells to work in."""

    slots: Any
    owners: Any
    cols: Any
    cells: Any


@helper
def set_cells(wanted: int) -> int:
    """A power of 2 at which a set of so many members seldom probes twice."""
    return doubled(2048, 8 * wanted)


@helper
def row_of(source: Source, lines: Lines, line: int) -> int:
    """The row that a line reads, in whichever copy of the graph its node is."""
    node = through(lines.nodes, line)
    return node % source.count if source.has_copies else node


@helper
def most_draws(source: Source, lines: Lines) -> int:
    """How many entries the lines give, if no weight is 0."""
    total = 0
    for line in range(lines.first, lines.stop):
        row = row_of(source, lines, line)
        length = source.indptr[row + 1] - source.indptr[row]
        limited = lines.wanted * (length > 0) if source.replace else min(lines.wanted, length)
        total += length if lines.wanted == ALL else limited
    return total


@helper
def _drawable(weights: Weights, start: int, stop: int) -> int:
    """How many of the slots have a weight above 0, or `~slot` for one whose weight is no weight."""
    if weights is None:
        return stop - start
    positive = valid = 0
    for slot in range(start, stop):
        weight = weight_of(weights, slot)
        positive, valid = positive + (weight > 0), valid + ((weight >= 0) & (weight < math.inf))
    for slot in range(start, stop if valid < stop - start else start):
        if not 0 <= weight_of(weights, slot) < math.inf:
            return ~slot
    return positive


@intrinsic
def _store_run(typing: Any, pointer: Any, offset: Any, first: Any, step: Any) -> Any:
    """Write the `RUN` numbers `first, first + step, ...` at `pointer + offset`, unless `pointer` is `None`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if pointer != types.none:
            run = ir.VectorType(pointer.stored, RUN)
            firsts, steps = (broadcast(builder, pointer.narrow(builder, number), RUN) for number in args[2:])
            numbers = builder.add(firsts, builder.mul(steps, run(list(range(RUN)))))
            builder.store(numbers, builder.bitcast(pointer.at(builder, *args[:2]), run.as_pointer()), align=1)

    return types.void(pointer, *[types.int64] * 3), generate


@helper
def _list_row(lists: Lists, at: int, count: int, line: int, start: int) -> None:
    """List a row's first `count` slots. Overshooting spares short rows a mispredicted loop."""
    done = 0
    while True:
        _store_run(lists.slots, at + done, start + done, 1)
        _store_run(lists.owners, at + done, line, 0)
        done += RUN
        if done >= count:
            return


@helper
def _draw_row(row: Row, replace: int, weights: Weights, cells: Any, stamps: tuple[int, int], out: Any) -> None:
    if weights is None:
        if replace:
            uniform_with_replacement(row, out)
        else:
            uniform(row, cells, stamps[0], stamps[1], out)
    elif replace:
        weighted_with_replacement(row, weights, out)
    else:
        weighted(row, weights, out)


@helper
def draw_lines(source: Source, weights: Weights, lines: Lines, lists: Lists, at: int) -> int:
    """Append the lines' draws to the lists, which end at `at`. Gives their new end, or `~entry` for a bad weight."""
    indptr, replace, nnz = source.indptr, (source.replace != 0) & (lines.wanted != ALL), source.indptr[source.count]
    base, mask, pending = nnz + 1, 0, stack_zeros(_PENDING)
    for first in range(lines.first, lines.stop, _GROUP):
        # Which rows need draws cannot be predicted, so a first loop lists them without a branch.
        waiting, begun = 0, at
        for line in range(first, min(first + _GROUP, lines.stop)):
            prefetch(indptr, through(lines.nodes, min(line + AHEAD, lines.stop - 1)))
            row = row_of(source, lines, line)
            start, length = indptr[row], indptr[row + 1] - indptr[row]
            drawable = _drawable(weights, start, start + length)
            if drawable < 0:
                return ~through(source.order, ~drawable)
            wanted = lines.wanted * (drawable > 0) if replace else min(lines.wanted, drawable)
            wanted = length if lines.wanted == ALL else wanted
            prefetch(source.cols, start)
            _list_row(lists, at, wanted, line, start)
            pending[waiting], pending[waiting + 1], pending[waiting + 2] = line, at, wanted
            waiting, at = waiting + 3 * ((wanted > 0) & ((wanted < length) | replace)), at + wanted
        for item in range(0, waiting, 3):
            row = row_of(source, lines, pending[item])
            start, length = indptr[row], indptr[row + 1] - indptr[row]
            if base + length > nnz + 1 and not replace:  # the set is new, or its keys would outgrow their type
                base, mask = 1, set_cells(lines.wanted if weights is None else 0) - 1
                for cell in range(mask + 1):
                    lists.cells[cell] = 0
            chosen = Row(start, length, pending[item + 2], stream_of(lines.seed, pending[item]))
            _draw_row(chosen, replace, weights, lists.cells, (mask, base), lists.slots + pending[item + 1])
            base += length
            for place in range(pending[item + 1], pending[item + 1] + chosen.wanted):
                prefetch(source.cols, lists.slots[place])
        for place in range(begun, at):  # by now they are on their way, and no read waits for another
            put(lists.cols, place, through(source.cols, lists.slots[place]))
    return at


def _measure(_: int, source: Source, lines: Lines, total: Any) -> None:
    total[0] = most_draws(source, lines)


def _draw(_: int, source: Source, weights: Weights, lines: Lines, lists: Lists, total: Any) -> None:
    total[0] = end = draw_lines(source, weights, lines, lists, 0)
    for at in range(end):
        lists.slots[at] = through(source.order, lists.slots[at])


_measure_kernel, _draw_kernel = Kernel(_measure), Kernel(_draw)


def source_of(rows: Rows, replace: bool, copies: int = 1) -> Source:
    """The rows, for a kernel."""
    return Source(rows.count, rows.indptr, rows.cols, rows.order, int(replace), int(copies > 1))


def work_space(rows: Rows, how: Draw, fanouts: Sequence[int]) -> tuple[int, int]:
    """How many `Lists.cells` and `Weights.keys` the largest draw needs."""
    most = 0 if how.replace else min(max([0, *fanouts]), rows.longest)
    return set_cells(most if how.weights is None else 0), most + 1


def draw(rows: Rows, count: int, how: Draw) -> Tensor:
    """`count` entries of every row, row after row."""
    source, lines = source_of(rows, how.replace), Lines(None, 0, rows.count, count, how.seed)
    (size, keys), values = work_space(rows, how, [count]), how.weights
    weights = None
    if values is not None:
        weights = Weights(values.stride(0), rows.order, values, empty((keys,), values, torch.float64))
    _measure_kernel(1, source, lines, total := words(1))
    slots, cells = (empty((length,), rows.indptr, index_dtype(rows.nnz + 1)) for length in (total[0] + RUN, size))
    _draw_kernel(1, source, weights, lines, Lists(slots, None, None, cells), total)
    if values is not None and total[0] < 0:
        refuse_weight(values, ~total[0])
    return slots[: total[0]]

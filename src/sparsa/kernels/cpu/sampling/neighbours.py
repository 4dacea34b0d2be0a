"""The neighbourhood of some seeds. One launch takes every hop, as a launch costs as much as a thousand draws.

It works in one block of memory, of which it touches what it needs. If a hop will not fit, it says so before drawing,
and starts again in a larger block; the draws are the same, as they go by number.
"""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import prefetch, through
from sparsa.kernels.cpu.runtime import Kernel, words
from sparsa.kernels.cpu.sampling import drawing
from sparsa.kernels.cpu.sampling.drawing import AHEAD, RUN, Lines, Lists, Source, draw_lines, most_draws
from sparsa.kernels.cpu.sampling.numbering import Table, enter, number_of, renumber, table_size
from sparsa.kernels.cpu.sampling.rows import Weights
from sparsa.kernels.memory import allocator, empty, index_dtype
from sparsa.kernels.reference import sampling as reference
from sparsa.kernels.sampling import ALL, INDUCED, OPEN, Draw, Found, Hops, Sampler, refuse_outside, refuse_weight

_DONE, _OUTSIDE, _BAD_WEIGHT, _TOO_SMALL = range(4)
_HEAD = 4  # words of the report before its counts: the outcome, a number that goes with it, the nodes and the entries
_SLACK = max(AHEAD, RUN)
_FIRST_ROOM = 512  # entries for each seed, unless the fanouts allow fewer
_MOST_FIRST_ROOM = 1 << 20


class _Task(NamedTuple):
    """The block is four lists of `stride` (slots, owners, columns and nodes), `cells` for drawing, and the table."""

    count: int  # type: ignore[assignment]
    fanouts: Any
    hops: int
    ending: int
    universe: int
    stride: int
    cells: int


class _Memory(NamedTuple):
    """The first word of the report comes in holding the seed of the random numbers."""

    seeds: Any
    block: Any
    report: Any


@helper
def _among(source: Source, table: Table, lines: Lines, lists: Lists, at: int) -> int:
    """Append the lines' entries that lead to numbered nodes."""
    for line in range(lines.first, lines.stop):
        prefetch(source.indptr, table.nodes[line + AHEAD])
        prefetch(source.cols, source.indptr[table.nodes[min(line + 8, lines.stop - 1)]])
        row = table.nodes[line]
        for slot in range(source.indptr[row], source.indptr[row + 1]):
            number = number_of(table, source.cols[slot])
            lists.slots[at], lists.owners[at], lists.cols[at] = slot, line, number
            at += number >= 0
    return at


@helper
def _grow(source: Source, weights: Weights, task: _Task, given: _Memory) -> tuple[int, int]:
    (seeds, memory, report), stride = given, task.stride
    lists = Lists(memory, memory + stride, memory + 2 * stride, memory + 4 * stride)
    nodes, room = memory + 3 * stride, stride - _SLACK
    for number in range(task.count):
        if not 0 <= seeds[number] < task.universe:
            return _OUTSIDE, 0
        nodes[number] = seeds[number]
    table, count, visited, end, repeats = Table(lists.cells + task.cells, -1, False, nodes), task.count, 0, 0, 0
    for hop in range(task.hops + 1):
        is_hop = hop < task.hops
        if not is_hop and task.ending == INDUCED:
            visited = end = 0
        stop = count if is_hop or task.ending != OPEN else visited
        lines, start = Lines(nodes, visited, stop, task.fanouts[hop] if is_hop else ALL, report[0]), end
        most, used = (stop - visited) * lines.wanted, max(end, count)
        if lines.wanted == ALL or lines.wanted > room or used + most > room:
            most = most_draws(source, lines)
            if used + most > room:
                return _TOO_SMALL, used + most
        if is_hop:
            end = draw_lines(source, weights, lines, lists, start)
            if end < 0:
                return _BAD_WEIGHT, ~end
            for at in range(start, end if source.has_copies else start):
                lists.cols[at] += nodes[lists.owners[at]] // source.count * source.count
        size = table_size(count + (end - start if is_hop else most), task.universe)
        if size > table.size:
            table = Table(table.cells, size, size == task.universe, nodes)
            repeats = enter(table, count)
        if is_hop:
            count, visited = renumber(table, count, lists.cols + start, end - start), count
        else:
            end = _among(source, table, lines, lists, start)
        report[_HEAD + 2 * hop], report[_HEAD + 2 * hop + 1] = end - start, count - visited
    report[2], report[3] = count, end
    return _DONE, repeats


def _sample(_: int, task: _Task, source: Source, weights: Weights, memory: _Memory) -> None:
    memory.report[2] = memory.report[3] = 0
    memory.report[0], memory.report[1] = _grow(source, weights, task, memory)


class _Out(NamedTuple):
    nodes: Any
    coords: Any
    entries: Any


def _copy(_: int, stride: int, order: Any, block: Any, report: Any, out: _Out) -> None:
    count, total = report[2], report[3]
    for number in range(count):
        out.nodes[number] = block[3 * stride + number]
    for line in range(2):
        origin, target = block + (line + 1) * stride, out.coords + line * total
        for at in range(total):
            target[at] = origin[at]
    for at in range(total):
        out.entries[at] = through(order, block[at])


_sample_kernel, _copy_kernel = Kernel(_sample), Kernel(_copy)


def _first_room(rows: Rows, seeds: int, hops: Hops, replace: bool) -> int:
    most, frontier, longest = 0, seeds, rows.longest
    for fanout in (*hops.fanouts[:8], *[ALL] * (hops.ending != OPEN)):
        frontier *= longest if fanout == ALL else fanout if replace else min(fanout, longest)
        most += frontier
    return seeds + min(most, _FIRST_ROOM * seeds, _MOST_FIRST_ROOM, most if replace else rows.nnz * hops.copies)


def sampler(rows: Rows, count: int, hops: Hops, like: Draw, room: int = 0) -> Sampler:
    """Prepare to grow samples from `count` seeds, with room for so many entries and nodes."""
    if not count or not rows.nnz:
        return reference.sampler(rows, count, hops, like)
    (fanouts, ending, copies), room = hops, room or _first_room(rows, count, hops, like.replace)
    stride, universe, (cells, keys) = room + _SLACK, rows.count * copies, drawing.work_space(rows, like, fanouts)
    narrow, wide = index_dtype(max(stride, universe, rows.nnz + 1)), torch.int64
    for_block = allocator((4 * stride + cells + table_size(room, universe),), rows.indptr, narrow)
    for_report = allocator((_HEAD + 2 * len(fanouts) + 2,), rows.indptr, wide)
    for_keys, weights = allocator((keys,), rows.indptr, torch.float64), None
    if like.weights is not None:
        weights = Weights(like.weights.stride(0), rows.order, like.weights.dtype, torch.float64)
    task = _Task(count, words(fanouts), len(fanouts), ending, universe, stride, cells)
    sample = _sample_kernel.bind(
        1, task, drawing.source_of(rows, like.replace, copies), weights, _Memory(wide, narrow, wide)
    )
    copy = _copy_kernel.bind(1, stride, rows.order, narrow, wide, _Out(wide, narrow, wide))

    def run(seeds: Tensor, how: Draw) -> Found:
        block, report, values = for_block(), for_report(), how.weights
        ctypes.c_int64.from_address(report.data_ptr()).value = how.seed
        sample(*(() if values is None else (values, for_keys())), seeds, block, report)
        outcome, detail, nodes, total, *counts = report.tolist()
        if outcome == _TOO_SMALL:
            del block
            return sampler(rows, count, hops, how, max(detail, 2 * room))(seeds, how)
        if outcome == _OUTSIDE:
            refuse_outside(seeds, universe)
        if outcome == _BAD_WEIGHT and values is not None:
            refuse_weight(values, detail)
        out = empty((nodes,), seeds) if total else seeds.clone(), empty((2, total), block), empty((total,), seeds)
        if total:
            copy(block, report, *out)
        return Found(*out, [count, *counts[1:-1:2]], counts[: -2 if ending == OPEN else None : 2], not detail)

    return run

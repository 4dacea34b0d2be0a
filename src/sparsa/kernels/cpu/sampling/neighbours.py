"""The neighbourhood of some seeds. One launch takes every hop, as a launch costs as much as a thousand draws.

It works in one block of memory, of which it touches what it needs. If a hop will not fit, it says so before drawing,
and starts again in a larger block; the draws are the same, as they go by number.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import prefetch, through
from sparsa.kernels.cpu.runtime import Kernel, share, task_count, words
from sparsa.kernels.cpu.sampling.drawing import AHEAD, RUN, Lines, Lists, Source, draw_lines, most_draws, operands
from sparsa.kernels.cpu.sampling.numbering import Table, enter, number_of, renumber, table_size
from sparsa.kernels.cpu.sampling.rows import Weights
from sparsa.kernels.memory import empty, index_dtype
from sparsa.kernels.sampling import ALL, INDUCED, OPEN, Draw, Found, Hops, refuse_weight

_DONE, _OUTSIDE, _BAD_WEIGHT, _TOO_SMALL = range(4)
_HEAD = 4  # words of the report before its counts: the outcome, a number that goes with it, the nodes and the entries
_SLACK = max(AHEAD, RUN)
_FIRST_ROOM = 512  # entries for each seed, unless the fanouts allow fewer
_MOST_FIRST_ROOM = 1 << 20


class _Task(NamedTuple):
    seeds: Any
    count: int  # type: ignore[assignment]
    fanouts: Any
    hops: int
    ending: int
    universe: int


class _Block(NamedTuple):
    """Four lists of `stride` each (slots, owners, columns and nodes), `cells` for drawing, and then the table."""

    memory: Any
    stride: int
    cells: int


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
def _grow(source: Source, weights: Weights, task: _Task, block: _Block, report: Any) -> tuple[int, int]:
    memory, stride, _ = block
    lists = Lists(memory, memory + stride, memory + 2 * stride, memory + 4 * stride)
    nodes, room = memory + 3 * stride, stride - _SLACK
    for number in range(task.count):
        if not 0 <= task.seeds[number] < task.universe:
            return _OUTSIDE, 0
        nodes[number] = task.seeds[number]
    table, count, visited, end, repeats = Table(lists.cells + block.cells, -1, False, nodes), task.count, 0, 0, 0
    for hop in range(task.hops + 1):
        is_hop = hop < task.hops
        if not is_hop and task.ending == INDUCED:
            visited = end = 0
        stop = count if is_hop or task.ending != OPEN else visited
        lines, start = Lines(nodes, visited, stop, task.fanouts[hop] if is_hop else ALL), end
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


def _sample(_: int, source: Source, weights: Weights, task: _Task, block: _Block, report: Any) -> None:
    report[0], report[1] = _grow(source, weights, task, block, report)


def _copy(task: int, tasks: int, block: _Block, report: Any, order: Any, nodes: Any, coords: Any, entries: Any) -> None:
    (memory, stride, _), count, total = block, report[2], report[3]
    first, last = share(task, tasks, count)
    for number in range(first, last):
        nodes[number] = memory[3 * stride + number]
    first, last = share(task, tasks, total)
    for line in range(2):
        origin, target = memory + (line + 1) * stride, coords + line * total
        for at in range(first, last):
            target[at] = origin[at]
    for at in range(first, last):
        entries[at] = through(order, memory[at])


_sample_kernel, _copy_kernel = Kernel(_sample), Kernel(_copy)


def _first_room(rows: Rows, seeds: int, hops: Hops, replace: bool) -> int:
    most, frontier, longest = 0, seeds, rows.longest
    for fanout in (*hops.fanouts[:8], *[ALL] * (hops.ending != OPEN)):
        frontier *= longest if fanout == ALL else fanout if replace else min(fanout, longest)
        most += frontier
    return seeds + min(most, _FIRST_ROOM * seeds, _MOST_FIRST_ROOM, most if replace else rows.nnz * hops.copies)


def neighbourhood(rows: Rows, seeds: Tensor, hops: Hops, how: Draw) -> Found | None:
    """The sample that grows from the int64 `seeds`, or `None` if one of them is out of range."""
    (fanouts, ending, copies), count = hops, seeds.shape[0]
    task = _Task(seeds, count, words(fanouts), len(fanouts), ending, universe := rows.count * copies)
    (source, weights, cells), report = operands(rows, how, fanouts, copies), words(_HEAD + 2 * len(fanouts) + 2)
    room = _first_room(rows, count, hops, how.replace)
    while True:
        size = 4 * (stride := room + _SLACK) + cells + table_size(room, universe)
        block = _Block(empty((size,), seeds, index_dtype(max(stride, universe, rows.nnz + 1))), stride, cells)
        _sample_kernel(1, source, weights, task, block, report)
        outcome, detail, nodes, total = report[:_HEAD]
        if outcome != _TOO_SMALL:
            break
        room = max(detail, 2 * room)
    if outcome == _BAD_WEIGHT:
        refuse_weight(how.weights, detail)  # type: ignore[arg-type]
    if outcome == _OUTSIDE:
        return None
    arrays = empty((nodes,), seeds), empty((2, total), seeds, index_dtype(nodes)), empty((total,), seeds, torch.int64)
    _copy_kernel(tasks := task_count(total // 2), tasks, block, report, rows.order, *arrays)
    drawn, added = report[_HEAD::2].tolist(), report[_HEAD + 1 : -1 : 2]
    return Found(*arrays, [count, *added], drawn[:-1] if ending == OPEN else drawn, not detail)

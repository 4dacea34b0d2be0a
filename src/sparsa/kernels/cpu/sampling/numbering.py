"""Numbering nodes as they are met, in a hash table that grows with them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import prefetch, through
from sparsa.kernels.cpu.randomness import random_word
from sparsa.kernels.cpu.runtime import Compressed, Kernel, compressed, share_rows, task_count, words
from sparsa.kernels.cpu.sampling.drawing import AHEAD, EVERY_ENTRY, measured
from sparsa.kernels.memory import empty, index_dtype
from sparsa.kernels.sampling import Drawn, Lines, Numbering

# With up to so many nodes in the graph for each that there is room for, every node gets a cell of its own: clearing
# them costs less than hashing would.
_DIRECT = 24


class _Table(NamedTuple):
    """Each of `size` cells holds one more than a node's number, or 0. If `size == universe`, a node is its own cell."""

    cells: Any
    size: int
    universe: int
    nodes: Any


@helper
def _home(table: _Table, node: int) -> int:
    return node if table.size == table.universe else random_word(node, 0) & (table.size - 1)


@helper
def _cell(table: _Table, node: int) -> int:
    """The cell that holds `node`, or the free one where it belongs."""
    cell = _home(table, node)
    if table.size != table.universe:
        while (table.cells[cell] != 0) & (table.nodes[max(table.cells[cell] - 1, 0)] != node):
            cell = (cell + 1) & (table.size - 1)
    return cell


def _enter(_: int, table: _Table, count: int, known: Any, facts: Any) -> None:
    """Fill a new table. `facts` gets whether all the nodes are inside the graph, and whether they are distinct."""
    for cell in range(table.size):
        table.cells[cell] = 0
    repeats = 0
    for number in range(count):
        table.nodes[number] = node = known[number]
        if node < 0 or node >= table.universe:
            return
        cell = _cell(table, node)
        if table.cells[cell]:
            repeats += 1
        else:
            table.cells[cell] = number + 1
    facts[0], facts[1] = 1, repeats == 0


def _renumber(_: int, table: _Table, total: int, coords: Any, counter: Any) -> None:
    cols, count = coords + total, counter[0]
    for at in range(total):  # whether a node is new cannot be predicted, so nothing branches on it
        prefetch(table.cells, _home(table, cols[min(at + AHEAD, total - 1)]))
        node = cols[at]
        cell = _cell(table, node)
        held = table.cells[cell]
        table.nodes[count], is_new = node, held == 0
        count += is_new
        table.cells[cell] = held = held + (count & -is_new)
        cols[at] = held - 1
    counter[0] = count


class _Span(NamedTuple):
    """`count` nodes from the number `first` on, with pointers to all their entries and to those that are kept."""

    first: int
    count: int  # type: ignore[assignment]
    candidates: Any
    kept: Any


def _count_among(task: int, tasks: int, table: _Table, rows: Compressed, span: _Span) -> None:
    first, last = share_rows(task, tasks, span.candidates, span.count)
    for item in range(first, last):
        prefetch(rows.cols, rows.indptr[table.nodes[span.first + min(item + 4, last - 1)]])
        row, found = table.nodes[span.first + item], 0
        for slot in range(rows.indptr[row], rows.indptr[row + 1]):
            found += table.cells[_cell(table, rows.cols[slot])] != 0
        span.kept[item + 1] = found


def _copy_among(task: int, tasks: int, table: _Table, rows: Compressed, span: _Span, out: Any) -> None:
    first, last = share_rows(task, tasks, span.candidates, span.count)
    cols = out.coords + span.kept[span.count]
    for item in range(first, last):
        at, stop, slot = span.kept[item], span.kept[item + 1], rows.indptr[table.nodes[span.first + item]]
        while at < stop:
            held = table.cells[_cell(table, rows.cols[slot])]
            out.coords[at], cols[at], out.entries[at] = span.first + item, held - 1, through(rows.order, slot)
            at, slot = at + (held != 0), slot + 1


_enter_kernel, _renumber_kernel = Kernel(_enter), Kernel(_renumber)
_count_kernel, _copy_kernel = Kernel(_count_among), Kernel(_copy_among)


class _Hashed(Numbering):
    def __init__(self, seeds: Tensor, universe: int) -> None:
        self.nodes, self.count, self.universe = seeds, seeds.shape[0], universe
        self.most = self.count + universe  # repeated seeds take numbers too
        self._grow(max(4 * self.count, 1024))

    def _grow(self, room: int) -> None:
        self.room, known = min(room, self.most), self.nodes
        size = self.universe if self.universe <= _DIRECT * self.room else 4 << self.room.bit_length()
        self.nodes = empty((self.room + 1,), known)
        self.table = _Table(empty((size,), known, index_dtype(self.room)), size, self.universe, self.nodes)
        _enter_kernel(1, self.table, self.count, known, facts := words(2))
        self.is_inside, self.is_distinct = map(bool, facts)

    def _reserve(self, more: int) -> None:
        if self.room < min(self.count + more, self.most):
            self._grow(max(self.count + more, 2 * self.room))

    def renumber(self, coords: Tensor) -> None:
        self._reserve(total := coords.shape[1])
        _renumber_kernel(1, self.table, total, coords, counter := words([self.count]))
        self.count = counter[0]

    def among(self, rows: Rows, first: int) -> Drawn:
        candidates, total, _ = measured(rows, Lines(self.nodes, first, self.count), EVERY_ENTRY, None)
        self._reserve(total // 8)  # most lookups miss, which is quickest in an empty table
        span, tasks = _Span(first, self.count - first, candidates, torch.zeros_like(candidates)), task_count(2 * total)
        _count_kernel(tasks, tasks, self.table, compressed(rows), span)
        total = int(span.kept.cumsum_(0)[-1])
        drawn = Drawn(empty((2, total), candidates, index_dtype(self.count)), empty((total,), candidates))
        _copy_kernel(tasks, tasks, self.table, compressed(rows), span, drawn)
        return drawn


def numbering(seeds: Tensor, universe: int) -> Numbering:
    """A numbering of `range(universe)` that starts with the int64 `seeds`."""
    return _Hashed(seeds, universe)

"""The symbolic factor: columns in dense panels, and which panels update which.

A supernode is a run of columns that are stored with the same rows. A wide one is cut into several panels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.arguments import Memory
from sparsa.kernels.cpu.direct.structure import Entries
from sparsa.kernels.cpu.direct.tree import Tree
from sparsa.kernels.cpu.runtime import Kernel, words
from sparsa.kernels.memory import empty

WIDEST = 96  # columns, so that a register tile's rows of a panel stay in the first cache


class Panels(NamedTuple):
    """Panel `p` holds the columns `first[p]:first[p + 1]`, one after another from `offset[p]` on in the factor.

    Its `height[p]` rows are listed from `rows[row_start[p]]` on, and start with its own columns. For each `u` in
    `updates[p]:updates[p + 1]`, panel `source[u]` has some of those columns among its rows, from `source_row[u]` on.
    """

    total: int
    storage: int
    tallest: int
    first: Memory
    height: Memory
    offset: Memory
    row_start: Memory
    updates: Memory
    owner: Memory  # the panel of each column
    rows: Memory
    source: Memory
    source_row: Memory


@helper
def panel_of(panels: Panels, panel: int) -> tuple[int, int, int, Memory]:
    """The first column, the width, the height and the rows."""
    first = panels.first[panel]
    return first, panels.first[panel + 1] - first, panels.height[panel], panels.rows + panels.row_start[panel]


@helper
def run_end(rows: Memory, start: int, height: int, bound: int) -> int:
    """Where the rows from `start` on reach `bound`."""
    while start < height and rows[start] < bound:
        start += 1
    return start


@helper
def _allowed_zeros(width: int) -> float:
    """The share of stored zeros that is worth a supernode less."""
    return 0.6 if width <= 8 else 0.25 if width <= 16 else 0.1 if width <= 48 else 0.05


@helper
def _find_supernodes(size: int, tree: Tree, pads: int, starts: Memory, fills: Memory) -> int:
    count = col = 0
    while col < size:
        start, fill = col, tree.counts[col]
        while tree.parent[col] == col + 1 and tree.counts[col + 1] == tree.counts[col] - 1:
            col += 1
            fill += tree.counts[col]
        while pads and count and 0 <= tree.parent[start - 1] <= col:  # take in the child just before
            width = col + 1 - starts[count - 1]
            stored = width * (width - 1) // 2 + width * tree.counts[col]
            if stored - fill - fills[count - 1] > _allowed_zeros(width) * stored:
                break
            count -= 1
            start, fill = starts[count], fill + fills[count]
        starts[count], fills[count] = start, fill
        count, col = count + 1, col + 1
    starts[count] = size
    return count


@Kernel
def _lay_out(task: int, size: int, tree: Tree, pads: int, panels: Panels, scratch: Memory, facts: Memory) -> None:
    starts = scratch
    panel = storage = listed = tallest = 0
    for node in range(_find_supernodes(size, tree, pads, starts, scratch + (size + 1))):
        start, stop = starts[node], starts[node + 1]
        height = stop - start + tree.counts[stop - 1] - 1
        first = start
        while first < stop:
            width = min(WIDEST, stop - first)
            panels.first[panel], panels.offset[panel] = first, storage
            panels.height[panel], panels.row_start[panel] = height - (first - start), listed + first - start
            for col in range(first, first + width):
                panels.owner[col] = panel
            panel, first, storage = panel + 1, first + width, storage + width * panels.height[panel]
        listed, tallest = listed + height, max(tallest, height)
    panels.first[panel] = size
    facts[0], facts[1], facts[2], facts[3] = panel, storage, tallest, listed


@helper
def _count_updates(panels: Panels) -> None:
    for panel in range(panels.total):
        _, row, height, rows = panel_of(panels, panel)
        while row < height:
            after = panels.owner[rows[row]] + 1
            panels.updates[after] += 1
            row = run_end(rows, row, height, panels.first[after])
    panels.updates[0] = 0
    for panel in range(panels.total):
        panels.updates[panel + 1] += panels.updates[panel]


@Kernel
def _list_rows(task: int, A: Entries, tree: Tree, panels: Panels, scratch: Memory) -> None:
    """Add each row to the supernodes on the paths up from its entries. A supernode goes by its first panel here."""
    total = panels.total
    head, above, cursor, marked = scratch, scratch + total, scratch + 2 * total, scratch + 3 * total
    for panel in range(total):
        is_continued = panel > 0 and panels.row_start[panel] < cursor[panel - 1] + panels.height[panel - 1]
        head[panel] = head[panel - 1] if is_continued else panel
        cursor[panel], marked[panel], panels.updates[panel + 1] = panels.row_start[panel], -1, 0
    for panel in range(total):
        parent = tree.parent[panels.first[panel + 1] - 1]
        above[head[panel]] = head[panels.owner[parent]] if parent >= 0 else -1
    for row in range(A.size):
        node = head[panels.owner[row]]
        panels.rows[cursor[node]], marked[node] = row, row
        cursor[node] += 1
        for entry in range(A.indptr[tree.order[row]], A.indptr[tree.order[row] + 1]):
            col = tree.rank[A.cols[entry]]
            if col < row:
                node = head[panels.owner[col]]
                while marked[node] != row:
                    panels.rows[cursor[node]], marked[node] = row, row
                    cursor[node] += 1
                    node = above[node]
    _count_updates(panels)


@Kernel
def _list_updates(task: int, panels: Panels, cursor: Memory, work: Memory) -> None:
    """Also add up the multiplications that make each panel."""
    for panel in range(panels.total):
        cursor[panel], work[panel] = panels.updates[panel], 0
    for panel in range(panels.total):
        _, width, height, rows = panel_of(panels, panel)
        work[panel] += width * height * (width // 2 + 32)  # to clear, scale and store a number takes a few cycles
        row = width
        while row < height:
            target, start = panels.owner[rows[row]], row
            row = run_end(rows, start, height, panels.first[target + 1])
            panels.source[cursor[target]], panels.source_row[cursor[target]] = panel, start
            cursor[target] += 1
            work[target] += (width + 8) * (row - start) * (height - start) + 1000


def plan_panels(A: Entries, tree: Tree, pads: bool) -> tuple[Panels, Tensor]:
    """The panels, and the work of each. With `pads`, they store some zeros so as to be fewer and wider."""
    size, like, facts = A.size, tree.order, words(4)
    scratch, table = empty((4 * (size + 1),), like, torch.int64), empty((5, size + 1), like, torch.int64)
    owner = empty((size,), like)
    _lay_out(
        1, size, tree, int(pads), Panels._make((0, 0, 0, *table.unbind(), owner, like, like, like)), scratch, facts
    )
    total, storage, tallest, listed = facts
    columns, work = table[:, : total + 1].clone().unbind(), empty((total,), scratch)
    panels = Panels._make((total, storage, tallest, *columns, owner, empty((listed,), like), like, like))
    _list_rows(1, A, tree, panels, scratch)
    count = int(panels.updates[total])
    panels = panels._replace(source=empty((count,), like), source_row=empty((count,), like))
    _list_updates(1, panels, scratch, work)
    return panels, work

"""Numbering nodes in the order in which they are met, in a hash table whose size follows theirs."""

from typing import Any, NamedTuple

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import prefetch
from sparsa.kernels.cpu.randomness import random_word
from sparsa.kernels.cpu.sampling.drawing import AHEAD
from sparsa.kernels.cpu.tiles import doubled

# With up to so many nodes in the graph for each that may be met, every node gets a cell of its own: clearing them
# costs less than hashing would.
_DIRECT = 32


class Table(NamedTuple):
    """Each of `size` cells holds one more than a node's number, or 0. `nodes` holds the node with each number."""

    cells: Any
    size: int
    is_direct: int
    nodes: Any


@helper
def table_size(room: int, universe: int) -> int:
    """The cells that `room` nodes of `range(universe)` need. It never falls as `room` rises."""
    size = doubled(1024, 4 * room)
    return universe if universe <= size * (_DIRECT // 4) else size


@helper
def _home(table: Table, node: int) -> int:
    return node if table.is_direct else random_word(node, 0) & (table.size - 1)


@helper
def _cell(table: Table, node: int) -> int:
    """The cell that holds `node`, or the free one where it belongs."""
    cell = _home(table, node)
    if not table.is_direct:
        while (table.cells[cell] != 0) & (table.nodes[max(table.cells[cell] - 1, 0)] != node):
            cell = (cell + 1) & (table.size - 1)
    return cell


@helper
def number_of(table: Table, node: int) -> int:
    """-1 if it has none."""
    return table.cells[_cell(table, node)] - 1


@helper
def enter(table: Table, count: int) -> int:
    """Fill a new table with its first `count` nodes. Gives how many of them are repeats."""
    for cell in range(table.size):
        table.cells[cell] = 0
    repeats = 0
    for number in range(count):
        cell = _cell(table, table.nodes[number])
        if table.cells[cell]:
            repeats += 1
        else:
            table.cells[cell] = number + 1
    return repeats


@helper
def _meet(table: Table, cell: int, node: int, count: int) -> tuple[int, int]:
    """A node's number, and the new count. Whether it is new cannot be predicted, so nothing branches on it."""
    held = table.cells[cell]
    table.nodes[count], is_new = node, held == 0
    count += is_new
    table.cells[cell] = held = held + (count & -is_new)
    return held - 1, count


@helper
def renumber(table: Table, count: int, met: Any, total: int) -> int:
    """Replace `total` nodes in `met` by their numbers, giving the next ones to those that are new. Gives the count."""
    for at in range(total if table.is_direct else 0):
        prefetch(table.cells, met[at + AHEAD])
        met[at], count = _meet(table, met[at], met[at], count)
    for at in range(0 if table.is_direct else total):
        prefetch(table.cells, _home(table, met[at + AHEAD]))
        met[at], count = _meet(table, _cell(table, met[at]), met[at], count)
    return count

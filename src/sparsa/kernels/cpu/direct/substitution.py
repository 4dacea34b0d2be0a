"""`x = Pᵀ L⁻ᴴ D⁻¹ L⁻¹ P b`. The backward pass works on the conjugate of `x`, so that `L` is never conjugated."""

from typing import NamedTuple

from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.dense import combination, conjugate, everywhere, store_sum
from sparsa.kernels.cpu.direct.panels import Panels, panel_of
from sparsa.kernels.cpu.pointers import prefetch
from sparsa.kernels.cpu.runtime import WORKER, Kernel, Static
from sparsa.kernels.cpu.simd import Tile, fma, load, size, store
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.cpu.tiles import lanes_of, one_register, whole
from sparsa.kernels.memory import empty

_AHEAD = 512  # numbers
_BLOCK = 8  # columns of a panel that are read side by side


class _Sides(NamedTuple):
    """`b` and `x`, of `(copies, size, columns)`; and each worker's scratch."""

    b: Tensor
    x: Tensor
    copies: int
    size: int
    columns: int
    order: Tensor
    scratch: Tensor
    worker: int


@helper
def _fetch_ahead(factor: Tensor, start: int, count: int, direction: int) -> None:
    """Ask for as many numbers as are about to be read, further on. The processor does not foresee short columns."""
    ahead = start + direction * max(count, _AHEAD)
    for offset in range(0, count, 8):
        prefetch(factor, ahead + offset)


@helper
def _forward(own: Tensor, width: int, height: int, y: Tensor, one: Tile) -> None:
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        _fetch_ahead(own, start * height, (stop - start) * height, 1)
        for col in range(start + 1, stop):
            value = y[col]
            for k in range(start, col):
                value -= own[k * height + col] * y[k]
            y[col] = value
        for row in range(stop, height, size(one)):
            total = combination(own + (start * height + row), height, y + start, stop - start, one, height - row)
            store(y, row, load(y, row, one, size(one)) - total, size(one))


@helper
def _backward(own: Tensor, width: int, height: int, y: Tensor, sums: Tensor, one: Tile) -> None:
    for start in range((width - 1) // _BLOCK * _BLOCK, -1, -_BLOCK):
        stop = min(start + _BLOCK, width)
        _fetch_ahead(own, start * height, (stop - start) * height, -1)
        for col in range(start, stop):
            column, total = own + col * height, one
            for row in range(stop, height, size(one)):
                total = fma(load(column, row, one, height - row), load(y, row, one, height - row), total)
            store_sum(sums + (col - start), total)
        for col in range(stop - 1, start - 1, -1):
            column = own + col * height
            value = y[col].conjugate() * column[col].real - sums[col - start]
            for row in range(stop - 1, col, -1):
                value -= column[row] * y[row]
            y[col] = value


@Kernel
def _one_column(copy: int, panels: Panels, factor: Tensor, sides: _Sides, one: Tile) -> None:
    """A register holds consecutive rows of a panel."""
    b, x, factor = sides.b + copy * sides.size, sides.x + copy * sides.size, factor + copy * panels.storage
    y = sides.scratch + sides.worker * (sides.size + panels.tallest + 2 * _BLOCK)
    sums, front = y + sides.size, y + (sides.size + _BLOCK)
    for row in range(sides.size):
        y[row] = b[sides.order[row]]
    for panel in range(panels.total):
        _, width, height, rows = panel_of(panels, panel)
        for row in range(height):
            front[row] = y[rows[row]]
        _forward(factor + panels.offset[panel], width, height, front, one)
        for row in range(height):
            y[rows[row]] = front[row]
    for panel in range(panels.total - 1, -1, -1):
        first, width, height, rows = panel_of(panels, panel)
        for row in range(height):
            front[row] = y[rows[row]]
        _backward(factor + panels.offset[panel], width, height, front, sums, one)
        for col in range(width):
            y[first + col], x[sides.order[first + col]] = front[col], front[col].conjugate()


@helper
def _entry(factor: Tensor, at: int, in_lanes: int, one: Tile) -> Tile:
    return load(factor, at * size(one), one, 0) if in_lanes else everywhere(factor, at, one)


@helper
def _forward_in_lanes(panels: Panels, panel: int, factor: Tensor, y: Tensor, in_lanes: int, one: Tile) -> None:
    (first, width, height, rows), lanes = panel_of(panels, panel), size(one)
    each, own = lanes if in_lanes else 1, y + first * lanes
    for start in range(0, width, 4):  # four columns share each store to `y`. A narrower block is filled out with zeros
        stop, lowest = min(start + 4, width), panels.offset[panel] + start * height
        last = lowest + (stop - 1 - start) * height
        _fetch_ahead(factor, each * lowest, each * (stop - start) * height, 1)
        a = b = c = d = one
        for col in range(start, stop):
            a, b, c, d = load(own, col * lanes, one, 0), a, b, c
            for row in range(col + 1, stop):
                term = fma(_entry(factor, lowest + (col - start) * height + row, in_lanes, one), a, one)
                store(own, row * lanes, load(own, row * lanes, one, 0) - term, 0)
        for row in range(stop, height):
            total = fma(_entry(factor, last + row, in_lanes, one), a, one)
            if last > lowest:
                total = fma(_entry(factor, last - height + row, in_lanes, one), b, total)
                total = fma(_entry(factor, max(last - 2 * height, lowest) + row, in_lanes, one), c, total)
                total = fma(_entry(factor, lowest + row, in_lanes, one), d, total)
            store(y, rows[row] * lanes, load(y, rows[row] * lanes, one, 0) - total, 0)


@helper
def _backward_in_lanes(panels: Panels, panel: int, factor: Tensor, y: Tensor, in_lanes: int, one: Tile) -> None:
    (first, width, height, rows), lanes = panel_of(panels, panel), size(one)
    each, own = lanes if in_lanes else 1, y + first * lanes
    for stop in range(width, 0, -4):  # four columns share each load of `y`. In a narrower block, the first repeats
        start, last = max(stop - 4, 0), panels.offset[panel] + (stop - 1) * height
        lowest = last - (stop - 1 - start) * height
        _fetch_ahead(factor, each * lowest, each * (stop - start) * height, -1)
        a = b = c = d = one
        for row in range(stop, height):
            known = load(y, rows[row] * lanes, one, 0)
            a = fma(_entry(factor, last + row, in_lanes, one), known, a)
            if last > lowest:
                b = fma(_entry(factor, last - height + row, in_lanes, one), known, b)
                c = fma(_entry(factor, max(last - 2 * height, lowest) + row, in_lanes, one), known, c)
                d = fma(_entry(factor, lowest + row, in_lanes, one), known, d)
        for col in range(stop - 1, start - 1, -1):
            at = lowest + (col - start) * height
            for row in range(stop - 1, col, -1):
                a = fma(_entry(factor, at + row, in_lanes, one), load(own, row * lanes, one, 0), a)
            scaled = fma(_entry(factor, at + col, in_lanes, one), conjugate(load(own, col * lanes, one, 0)), one)
            store(own, col * lanes, scaled - a, 0)
            a, b, c = b, c, d


@Kernel
def _many_columns(task: int, panels: Panels, factor: Tensor, sides: _Sides, in_lanes: int, one: Tile) -> None:
    """A register holds one unknown: of several systems if the factor is `in_lanes`, or else of several columns."""
    lanes, each = size(one), sides.size * sides.columns
    if in_lanes:
        group, column = task // sides.columns, task % sides.columns
        start, step, used = group * lanes * each + column, each, min(lanes, sides.copies - group * lanes)
        factor = factor + group * lanes * panels.storage
    else:
        tiles = (sides.columns + lanes - 1) // lanes
        copy, column = task // tiles, task % tiles * lanes
        start, step, used = copy * each + column, 1, min(lanes, sides.columns - column)
        factor = factor + copy * panels.storage
    y = sides.scratch + sides.worker * lanes * sides.size
    for row in range(sides.size):
        at = start + sides.order[row] * sides.columns
        for lane in range(lanes):
            y[row * lanes + lane] = sides.b[at + min(lane, used - 1) * step]
    for panel in range(panels.total):
        _forward_in_lanes(panels, panel, factor, y, in_lanes, one)
    for panel in range(panels.total - 1, -1, -1):
        _backward_in_lanes(panels, panel, factor, y, in_lanes, one)
    for row in range(sides.size):
        at = start + sides.order[row] * sides.columns
        for lane in range(used):
            sides.x[at + lane * step] = y[row * lanes + lane].conjugate()


def substitute(panels: Panels, order: Tensor, factor: Tensor, b: Tensor) -> Tensor:
    """The solution for `b`, which is contiguous and holds whole copies of `(size, columns)`."""
    unknowns, columns, lanes, in_lanes = order.shape[0], b.shape[-1], lanes_of(b.dtype), factor.ndim == 3
    x, is_one = empty(b.shape, b), columns == 1 and not in_lanes
    tasks = factor.shape[0] * (columns if in_lanes else -(-columns // lanes))
    scratch = empty((thread_count(tasks), unknowns + panels.tallest + 2 * _BLOCK if is_one else lanes * unknowns), b)
    sides = _Sides(b, x, b.numel() // (unknowns * columns), unknowns, columns, order, scratch, WORKER)  # type: ignore[arg-type]
    if is_one:
        _one_column(tasks, panels, factor, sides, one_register(b.dtype))
    else:
        _many_columns(tasks, panels, factor, sides, Static(in_lanes), whole(b.dtype, lanes))
    return x

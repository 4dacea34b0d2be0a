"""`x = Pᵀ L⁻ᴴ D⁻¹ L⁻¹ P b`. The backward pass works on the conjugate of `x`, so that `L` is never conjugated."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.arguments import Lanes, Memory, Worker
from sparsa.kernels.cpu.direct.dense import combination, conjugate, everywhere, store_sum
from sparsa.kernels.cpu.direct.panels import Panels, panel_of
from sparsa.kernels.cpu.direct.parts import LEAST_STORAGE, Parts
from sparsa.kernels.cpu.direct.supernodal import Symbolic
from sparsa.kernels.cpu.pointers import prefetch
from sparsa.kernels.cpu.runtime import WORKER, Kernel, Static
from sparsa.kernels.cpu.simd import fma, load, size, store
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.cpu.tiles import lanes_of, one_register, whole
from sparsa.kernels.memory import empty

_AHEAD = 512  # numbers
_BLOCK = 8  # columns of a panel that are read side by side
_MARGIN = 3 * _BLOCK  # beside a panel's rows: their sums, a register's overrun, and a cache line
_FORWARD, _BACKWARD, _AT_TOP = 1, 2, 4  # the steps of a launch


class _Sides(NamedTuple):
    """`b` and `x`, of `(copies, size, columns)`; `y`, the unknowns in the factor's order; and a worker's own memory."""

    b: Memory
    x: Memory
    copies: int
    size: int
    columns: int
    order: Memory
    y: Memory
    fronts: Memory
    worker: Worker


class _Share(NamedTuple):
    """What falls to a task: a range of panels, for one of the systems that are solved apart."""

    system: int
    part: int
    first: int
    stop: int
    steps: int
    y: Memory


@helper
def _share(task: int, panels: Panels, parts: Parts, steps: int, sides: _Sides, lanes: int) -> _Share:
    if parts.total == 1:
        return _Share(task, 0, 0, panels.total, steps, sides.y + sides.worker * lanes * sides.size)
    if steps & _AT_TOP:
        return _Share(0, 0, 0, panels.total, steps, sides.y)
    return _Share(0, task, parts.cuts[task], parts.cuts[task + 1], steps, sides.y)


@helper
def _has(share: _Share, parts: Parts, col: int) -> bool:
    return (parts.top_rank[col] >= 0) == (share.steps >= _AT_TOP)


@helper
def _take(share: _Share, panels: Panels, parts: Parts, sides: _Sides, where: tuple, lanes: int) -> None:
    """Start `y` from `b`. `where` has the first lane's start in `b`, the step to the next, and the lanes in use."""
    (start, step, used), y, owed = where, share.y, share.y + lanes * sides.size
    for col in range(panels.first[share.first], panels.first[share.stop]):
        if _has(share, parts, col):
            at = start + sides.order[col] * sides.columns
            for lane in range(lanes):
                y[col * lanes + lane] = sides.b[at + min(lane, used - 1) * step]
            for part in range(parts.total if share.steps & _AT_TOP else 0):
                for lane in range(lanes):
                    y[col * lanes + lane] += owed[(part * parts.tops + parts.top_rank[col]) * lanes + lane]
    for number in range(0 if share.steps & _AT_TOP else parts.tops * lanes):
        owed[share.part * parts.tops * lanes + number] = 0


@helper
def _give(y: Memory, first: int, width: int, sides: _Sides, where: tuple, lanes: int) -> None:
    start, step, used = where
    for col in range(first, first + width):
        at = start + sides.order[col] * sides.columns
        for lane in range(used):
            sides.x[at + lane * step] = y[col * lanes + lane].conjugate()


@helper
def _fetch_ahead(factor: Memory, start: int, count: int, direction: int) -> None:
    """Ask for as many numbers as are about to be read, further on. The processor does not foresee short columns."""
    ahead = start + direction * max(count, _AHEAD)
    for offset in range(0, count, 8):
        prefetch(factor, ahead + offset)


@helper
def _forward(own: Memory, width: int, height: int, y: Memory, one: Lanes) -> None:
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
def _backward(own: Memory, width: int, height: int, y: Memory, sums: Memory, one: Lanes) -> None:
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
def _one_column(task: int, panels: Panels, parts: Parts, steps: int, factor: Memory, sides: _Sides, one: Lanes) -> None:
    """A register holds consecutive rows of a panel."""
    share, sums = _share(task, panels, parts, steps, sides, 1), sides.fronts + sides.worker * (panels.tallest + _MARGIN)
    factor, where, y, front = (
        factor + share.system * panels.storage,
        (share.system * sides.size, 0, 1),
        share.y,
        sums + _BLOCK,
    )
    if steps & _FORWARD:
        _take(share, panels, parts, sides, where, 1)
        for panel in range(share.first, share.stop):
            first, width, height, _ = panel_of(panels, panel)
            if _has(share, parts, first):
                rows = parts.rows + parts.row_start[panel]
                for row in range(height):
                    front[row] = y[rows[row]]
                _forward(factor + panels.offset[panel], width, height, front, one)
                for row in range(height):
                    y[rows[row]] = front[row]
    for panel in range(share.stop - 1 if steps & _BACKWARD else -1, share.first - 1, -1):
        first, width, height, rows = panel_of(panels, panel)
        if _has(share, parts, first):
            for row in range(height):
                front[row] = y[rows[row]]
            _backward(factor + panels.offset[panel], width, height, front, sums, one)
            for col in range(width):
                y[first + col] = front[col]
            _give(y, first, width, sides, where, 1)


class _Form(NamedTuple):
    in_lanes: int
    one: Lanes


@helper
def _entry(factor: Memory, at: int, in_lanes: int, one: Lanes) -> Lanes:
    return load(factor, at * size(one), one, 0) if in_lanes else everywhere(factor, at, one)


@helper
def _forward_in_lanes(
    panels: Panels, panel: int, rows: Memory, factor: Memory, y: Memory, in_lanes: int, one: Lanes
) -> None:
    (first, width, height, _), lanes = panel_of(panels, panel), size(one)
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
def _backward_in_lanes(panels: Panels, panel: int, factor: Memory, y: Memory, in_lanes: int, one: Lanes) -> None:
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
def _many_columns(
    task: int, panels: Panels, parts: Parts, steps: int, factor: Memory, sides: _Sides, form: _Form
) -> None:
    """A register holds one unknown: of several systems if the factor is `in_lanes`, or else of several columns."""
    (in_lanes, one), lanes, each = form, size(form.one), sides.size * sides.columns
    share = _share(task, panels, parts, steps, sides, lanes)
    if in_lanes:
        group, column = share.system // sides.columns, share.system % sides.columns
        where = group * lanes * each + column, each, min(lanes, sides.copies - group * lanes)
        factor = factor + group * lanes * panels.storage
    else:
        tiles = (sides.columns + lanes - 1) // lanes
        copy, column = share.system // tiles, share.system % tiles * lanes
        where = copy * each + column, 1, min(lanes, sides.columns - column)
        factor = factor + copy * panels.storage
    if steps & _FORWARD:
        _take(share, panels, parts, sides, where, lanes)
        for panel in range(share.first, share.stop):
            if _has(share, parts, panels.first[panel]):
                _forward_in_lanes(panels, panel, parts.rows + parts.row_start[panel], factor, share.y, in_lanes, one)
    for panel in range(share.stop - 1 if steps & _BACKWARD else -1, share.first - 1, -1):
        first, width, _, _ = panel_of(panels, panel)
        if _has(share, parts, first):
            _backward_in_lanes(panels, panel, factor, share.y, in_lanes, one)
            _give(share.y, first, width, sides, where, lanes)


def substitute(plan: Symbolic, parts_of: Callable[[bool], Parts], factor: Tensor, b: Tensor) -> Tensor:
    """The solution for `b`, which is contiguous and holds whole copies of `(size, columns)`.

    `parts_of(True)` gives the factor in parts, which is asked for where threads have nothing else to share.
    """
    panels, unknowns, columns, in_lanes = plan.panels, plan.entries.size, b.shape[-1], factor.ndim == 3
    lanes = lanes_of(b.dtype)
    if not in_lanes:
        lanes = 1 if columns == 1 else min(lanes, 4) if columns <= 4 else lanes
    systems = factor.shape[0] * (columns if in_lanes else -(-columns // lanes))
    parts = parts_of(systems == 1 and not in_lanes and panels.storage >= LEAST_STORAGE)
    x, threads = empty(b.shape, b), thread_count(max(systems, parts.total))
    y = empty((thread_count(systems) * unknowns + parts.total * parts.tops, lanes), b)
    memory = y, empty((threads, panels.tallest + _MARGIN), b), WORKER
    sides = _Sides(b, x, b.numel() // (unknowns * columns), unknowns, columns, plan.tree.order, *memory)
    launches = [(systems, _FORWARD | _BACKWARD)]
    if parts.total > 1:
        launches = [(parts.total, _FORWARD), (1, _FORWARD | _BACKWARD | _AT_TOP), (parts.total, _BACKWARD)]
    form = Static(in_lanes), whole(b.dtype, lanes)
    for tasks, steps in launches:
        if columns == 1 and not in_lanes:
            _one_column(tasks, panels, parts, steps, factor, sides, one_register(b.dtype))
        else:
            _many_columns(tasks, panels, parts, steps, factor, sides, _Form._make(form))
    return x

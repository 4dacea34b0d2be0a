"""`x @ A.T + bias`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.layers.pairs import are_plain, multiplies_pairs, pair_up
from sparsa.kernels.cpu.layers.panels import (
    Bound,
    Operands,
    Region,
    Tiles,
    capacity,
    pack,
    tiles_of,
    unpack,
    with_scratch,
)
from sparsa.kernels.cpu.layers.runs import Runs, runs_of
from sparsa.kernels.cpu.layers.sums import Terms, sum_in_pairs, sum_narrow, sum_wide
from sparsa.kernels.cpu.layers.windows import by_windows
from sparsa.kernels.cpu.moves import move
from sparsa.kernels.cpu.pointers import prefetch
from sparsa.kernels.cpu.runtime import WORKER, Kernel, Static
from sparsa.kernels.cpu.simd import channel_zeros, load, size, spread, store
from sparsa.kernels.cpu.tiles import doubled
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.plans import Key, Plans
from sparsa.kernels.records import Launch

_MOST_ROWS = 768  # in a task, whose sums must stay in the second cache
_AHEAD = 4  # rows; their runs lie too far apart for the processor to fetch them unasked


class _Cut(NamedTuple):
    """A task takes a tile of the `tokens` and one of `chunks` of `rows`. It has `room` for a `panel` and its sums."""

    tokens: int
    chunks: int
    rows: int
    panel: int
    room: int
    has_bias: int
    worker: Any


class _Step(NamedTuple):
    """Adds the runs of the rows `top:bottom` in the blocks `first:last` to `sums`, which block 0 starts."""

    runs: Runs
    top: int
    bottom: int
    first: int
    last: int
    has_bias: int
    given: Operands
    sums: Any


def _adding(sum_run: Callable) -> Callable:
    """The function that takes a `_Step` with one way of summing. `panel` is the place that feature 0 would have."""

    @helper
    def add(step: _Step, panel: Any, zero: Any) -> None:
        runs, given = step.runs, step.given
        for row in range(step.top, step.bottom):
            ahead = runs.starts[min(row + _AHEAD, step.bottom - 1) * runs.blocks + step.first]
            for line in (0, 16):
                prefetch(runs.cols, ahead + line)
                prefetch(given.values, ahead + line)
            starts, at = runs.starts + row * runs.blocks, (row - step.top) * size(zero)
            total = sum_run(starts[step.first], starts[step.last], zero, Terms(runs.cols, given.values, panel))
            if step.first:
                total = total + load(step.sums, at, zero, 0)
            elif step.has_bias:
                total = total + spread(load(given.bias, row, channel_zeros(zero), 0), zero)
            store(step.sums, at, total, 0)

    return add


_add_wide, _add_narrow, _add_in_pairs = map(_adding, (sum_wide, sum_narrow, sum_in_pairs))


@helper
def _suits_pairs(values: Any, start: int, stop: int, in_pairs: Any) -> bool:
    if in_pairs is None:
        return False
    return are_plain(values, start, stop)


@helper
def _added_in_pairs(step: _Step, panel: Any, features: int, tile: int, tiles: Tiles, in_pairs: Any) -> bool:
    if in_pairs is None:
        return False
    if not pair_up(panel, features * tile, panel + features * tile):
        return False
    paired = panel + (features * tile - step.first * step.runs.width * tile // 2)
    if tile == size(tiles.eight):
        _add_in_pairs(step, paired, tiles.eight)
    else:
        _add_in_pairs(step, paired, tiles.four)
    return True


@helper
def _add(step: _Step, panel: Any, tile: int, tiles: Tiles) -> None:
    if tile == size(tiles.eight):
        _add_wide(step, panel, tiles.eight)
    elif tile == size(tiles.four):
        _add_wide(step, panel, tiles.four)
    elif tile == size(tiles.two):
        _add_wide(step, panel, tiles.two)
    elif tile == size(tiles.one):
        _add_narrow(step, panel, tiles.one)
    elif tile == size(tiles.half):
        _add_narrow(step, panel, tiles.half)
    else:
        _add_narrow(step, panel, tiles.quarter)


def _linear(task: int, runs: Runs, tiles: Tiles, in_pairs: Any, cut: _Cut, given: Operands) -> None:
    token, top = task // cut.chunks * size(tiles.eight), task % cut.chunks * cut.rows
    tokens, bottom = min(cut.tokens - token, size(tiles.eight)), min(top + cut.rows, runs.height)
    tile, panel = doubled(size(tiles.quarter), tokens), given.scratch + cut.worker * cut.room
    sums, slots = panel + cut.panel, (runs.starts[top * runs.blocks], runs.starts[bottom * runs.blocks])
    may_pair = tile >= size(tiles.four) and _suits_pairs(given.values, slots[0], slots[1], in_pairs)
    together = size(tiles.eight) // tile << may_pair  # blocks in a panel, of which a narrower one holds more
    for first in range(0, runs.blocks, together):
        last, left = min(first + together, runs.blocks), first * runs.width
        features = min(last * runs.width, runs.depth) - left
        pack(Region(given.x + (token * runs.depth + left), runs.depth, tokens, features), panel, tile, tiles.one)
        step = _Step(runs, top, bottom, first, last, cut.has_bias, given, sums)
        if not (may_pair and _added_in_pairs(step, panel, features, tile, tiles, in_pairs)):
            _add(step, panel + -left * tile, tile, tiles)
    unpack(sums, tile, Region(given.out + (token * runs.height + top), runs.height, tokens, bottom - top), tiles.one)


_kernel = Kernel(_linear)


def _by_panels(runs: Runs, tokens: int, dtype: torch.dtype, has_bias: bool) -> Launch:
    tiles, in_pairs = tiles_of(dtype), Static(True) if multiplies_pairs(dtype) else None
    wide, side = capacity(tiles.eight), capacity(tiles.one)
    count, given = -(-tokens // wide), Operands(dtype, dtype, dtype, dtype, accumulator(dtype))
    panel = runs.width * wide * (3 if in_pairs else 1) + side  # two blocks with their paired copy; room to run over

    def bind(threads: int) -> Bound:
        chunks = -(-runs.height // _MOST_ROWS)
        # A few tiles may not share out evenly. Then each thread gets a part of each, and packs it for itself.
        if count * chunks < 8 * threads and -tokens % (wide * threads) * 16 > tokens:
            chunks += -chunks % -(-threads // max(count // 8, 1))
        rows = -(-runs.height // (chunks * side)) * side
        cut = _Cut(tokens, -(-runs.height // rows), rows, panel, panel + rows * wide, int(has_bias), WORKER)
        tasks = count * cut.chunks
        return Bound(_kernel.bind(tasks, runs, tiles, in_pairs, cut, given), tasks, cut.room)

    return with_scratch(bind, runs.work * -(-tokens // side), dtype)


def linear(plans: Plans, rows: Key, cols: Key, tokens: int, dtype: torch.dtype, has_bias: bool) -> Launch | None:
    """`out[t, rows(e)] = Σ values[e] * x[t, cols(e)] + bias[rows(e)]`, if the entries suit these kernels."""
    if (runs := runs_of(plans, rows, cols)) is None:
        return None
    arguments = runs._replace(order=None), tokens, dtype, has_bias
    kernel = by_windows(*arguments) or _by_panels(*arguments)
    # One kernel serves with a bias and without, to halve the compiling: `x` fills the place that is not read.
    launch = kernel if has_bias else lambda values, x, out: kernel(values, x, x, out)
    if runs.order is None:
        return launch
    gather = move(runs.order, None, 1, dtype)

    def in_order(values: Tensor, *rest: Tensor) -> None:
        gather(values, gathered := empty(values.shape, values))
        launch(gathered, *rest)

    return in_order

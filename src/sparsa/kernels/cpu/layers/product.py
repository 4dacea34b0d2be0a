"""`x @ A.T + bias`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.layers.pairs import add_terms, are_plain, multiplies_pairs, pair_up
from sparsa.kernels.cpu.layers.panels import (
    Region,
    Tiles,
    capacity,
    opaque,
    pack,
    tile_size,
    tiles_of,
    unpack,
    with_scratch,
)
from sparsa.kernels.cpu.layers.runs import Runs, runs_of
from sparsa.kernels.cpu.layers.windows import by_windows
from sparsa.kernels.cpu.moves import move
from sparsa.kernels.cpu.pointers import advance, prefetch
from sparsa.kernels.cpu.runtime import WORKER, Kernel, Static
from sparsa.kernels.cpu.simd import load, register_count, size, store
from sparsa.kernels.cpu.spmm import add_weighted
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.plans import Key, Plans
from sparsa.kernels.records import Launch

_MOST_ROWS = 1024  # in a task, whose sums must stay in the second cache
_AHEAD = 4  # rows; their runs lie too far apart for the processor to fetch them unasked


class _Cut(NamedTuple):
    """A task takes a tile of the `tokens` and one of `chunks` of `rows`. It has `room` for a panel and its sums."""

    tokens: int
    chunks: int
    rows: int
    panel: int
    room: int
    worker: Any


class _Operands(NamedTuple):
    values: Any
    x: Any
    bias: Any
    out: Any
    scratch: Any


class _Step(NamedTuple):
    """Adds the runs of some `rows` in the blocks `first:last` to `sums`. The panel starts at their first column."""

    runs: Runs
    rows: tuple[int, int]
    first: int
    last: int
    values: Any
    panel: Any
    sums: Any


@helper
def _add_term(total: Any, slot: int, step: _Step, panel: Any) -> Any:
    return add_weighted(total, load(panel, step.runs.cols[slot] * size(total), total, 0), step.values, slot)


@helper
def _sum_run(slot: int, end: int, zero: Any, step: _Step, in_pairs: Any) -> Any:
    total = second = third = fourth = zero
    if in_pairs is not None:
        cols, words = step.runs.cols, size(zero) // 2
        panel = step.panel + -step.first * step.runs.width * words
        while slot + 2 <= end:
            total = add_terms(total, step.values + slot, (panel + cols[slot] * words, panel + cols[slot + 1] * words))
            slot = opaque(slot + 2)
        return add_terms(total, step.values + slot, (panel + cols[slot] * words,)) if slot < end else total
    panel = step.panel + -step.first * step.runs.width * size(zero)
    # A narrow sum would wait for its own additions, so several are kept going.
    if register_count(zero) <= 2:
        while slot + 4 <= end:
            total = _add_term(total, slot, step, panel)
            second = _add_term(second, slot + 1, step, panel)
            third = _add_term(third, slot + 2, step, panel)
            fourth = _add_term(fourth, slot + 3, step, panel)
            slot = opaque(slot + 4)
        total, second = total + third, second + fourth
    while slot + 2 <= end:
        total = _add_term(total, slot, step, panel)
        second = _add_term(second, slot + 1, step, panel)
        slot = opaque(slot + 2)
    return (_add_term(total, slot, step, panel) if slot < end else total) + second


@helper
def _add_rows(step: _Step, zero: Any, in_pairs: Any) -> None:
    runs, (top, bottom) = step.runs, step.rows
    for row in range(top, bottom):
        ahead = runs.starts[min(row + _AHEAD, bottom - 1) * runs.blocks + step.first]
        for line in (0, 16):
            prefetch(runs.cols, ahead + line)
            prefetch(step.values, ahead + line)
        starts, at = runs.starts + row * runs.blocks, (row - top) * size(zero)
        total = _sum_run(starts[step.first], starts[step.last], zero, step, in_pairs)
        store(step.sums, at, total + load(step.sums, at, zero, 0) if step.first else total, 0)


@helper
def _added_in_pairs(step: _Step, count: int, tile: int, tiles: Tiles, in_pairs: Any) -> bool:
    if in_pairs is None:
        return False
    paired = step.panel + count
    if tile == size(tiles.narrow) or not pair_up(step.panel, count, paired):
        return False
    step = _Step(step.runs, step.rows, step.first, step.last, step.values, paired, step.sums)
    if tile == size(tiles.wide):
        _add_rows(step, tiles.wide, in_pairs)
    else:
        _add_rows(step, tiles.half, in_pairs)
    return True


@helper
def _suits_pairs(values: Any, start: int, stop: int, in_pairs: Any) -> bool:
    if in_pairs is None:
        return False
    return are_plain(values, start, stop)


def _linear(task: int, runs: Runs, tiles: Tiles, in_pairs: Any, cut: _Cut, given: _Operands) -> None:
    token, top = task // cut.chunks * size(tiles.wide), task % cut.chunks * cut.rows
    tokens, bottom = min(cut.tokens - token, size(tiles.wide)), min(top + cut.rows, runs.height)
    tile, panel = tile_size(tokens, tiles), given.scratch + cut.worker * cut.room
    sums, together = panel + cut.panel, size(tiles.wide) // tile  # a narrower panel holds several blocks
    may_pair = _suits_pairs(given.values, runs.starts[top * runs.blocks], runs.starts[bottom * runs.blocks], in_pairs)
    for first in range(0, runs.blocks, together):
        last, left = min(first + together, runs.blocks), first * runs.width
        features = min(last * runs.width, runs.depth) - left
        pack(Region(given.x + (token * runs.depth + left), runs.depth, tokens, features), panel, tile, tiles.narrow)
        step = _Step(runs, (top, bottom), first, last, given.values, panel, sums)
        if may_pair and _added_in_pairs(step, features * tile, tile, tiles, in_pairs):
            continue
        if tile == size(tiles.wide):
            _add_rows(step, tiles.wide, None)
        elif tile == size(tiles.half):
            _add_rows(step, tiles.half, None)
        else:
            _add_rows(step, tiles.narrow, None)
    out = Region(given.out + (token * runs.height + top), runs.height, tokens, bottom - top)
    unpack(sums, tile, advance(given.bias, top), out, tiles.narrow)


_kernel = Kernel(_linear)


def _by_panels(runs: Runs, tokens: int, given: _Operands) -> Launch:
    dtype, in_pairs = given.x, multiplies_pairs(given.x)
    tiles = tiles_of(dtype, 8 if in_pairs else 4)
    wide, side = capacity(tiles.wide), capacity(tiles.narrow)
    count, panel = -(-tokens // wide), runs.width * wide * (3 if in_pairs else 2) // 2

    def bind(threads: int) -> tuple[Launch, int]:
        chunks = -(-runs.height // _MOST_ROWS)
        if count * chunks < 8 * threads:  # too few to even out: give each thread a part of each tile
            chunks += -chunks % -(-threads // max(count // 8, 1))
        rows = -(-runs.height // (chunks * side)) * side
        cut = _Cut(tokens, -(-runs.height // rows), rows, panel, panel + rows * wide, WORKER)
        return _kernel.bind(count * cut.chunks, runs, tiles, Static(True) if in_pairs else None, cut, given), cut.room

    return with_scratch(bind, len(runs.cols) * -(-tokens // side), dtype)


def linear(plans: Plans, rows: Key, cols: Key, tokens: int, dtype: torch.dtype, has_bias: bool) -> Launch | None:
    """`out[t, rows(e)] = Σ values[e] * x[t, cols(e)] + bias[rows(e)]`, if the entries suit these kernels."""
    if (runs := runs_of(plans, rows, cols)) is None:
        return None
    given = _Operands(dtype, dtype, dtype if has_bias else None, dtype, accumulator(dtype))
    ordered = runs._replace(order=None)
    launch = by_windows(ordered, tokens, dtype, has_bias) or _by_panels(ordered, tokens, given)
    if runs.order is None:
        return launch
    gather = move(runs.order, None, 1, dtype)

    def in_order(values: Tensor, *rest: Tensor) -> None:
        gather(values, gathered := empty(values.shape, values))
        launch(gathered, *rest)

    return in_order

"""`a.T @ b` at the entries: the gradient of a layer's values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.folding import dots
from sparsa.kernels.cpu.layers.panels import Region, Tiles, capacity, opaque, pack, tile_size, tiles_of, with_scratch
from sparsa.kernels.cpu.layers.runs import Runs, runs_of
from sparsa.kernels.cpu.pointers import prefetch, through
from sparsa.kernels.cpu.runtime import WORKER, Kernel
from sparsa.kernels.cpu.simd import load, size, store
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.plans import Key, Plans
from sparsa.kernels.records import Launch

_MOST_ROWS = 768  # in a task, whose panel of `a` must stay in the second cache
_AHEAD = 2  # rows


class _Cut(NamedTuple):
    """A task takes so many `rows`, and one of `spans` of so many `blocks`. It has `room` for two panels."""

    tokens: int
    rows: int
    spans: int
    blocks: int
    room: int
    worker: Any


class _Operands(NamedTuple):
    a: Any
    b: Any
    out: Any
    scratch: Any


class _Step(NamedTuple):
    """Writes or `adds` the products of two panels: `left` for some `rows`, and `right` for one `block`."""

    runs: Runs
    rows: tuple[int, int]
    block: int
    adds: bool
    left: Any
    right: Any
    out: Any


@helper
def _put(result: Any, slot: int, step: _Step) -> None:
    at = through(step.runs.order, slot)
    store(step.out, at, result + load(step.out, at, result, 0) if step.adds else result, 0)


@helper
def _sample_rows(step: _Step, zero: Any) -> None:
    runs, (top, bottom), tile = step.runs, step.rows, size(zero)
    cols, right = runs.cols, step.right + -step.block * runs.width * tile
    for row in range(top, bottom):
        ahead = runs.starts[min(row + _AHEAD, bottom - 1) * runs.blocks + step.block]
        for line in (0, 16):
            prefetch(cols, ahead + line)
            prefetch(step.out, ahead + line)
        slot, end = runs.starts[row * runs.blocks + step.block], runs.starts[row * runs.blocks + step.block + 1]
        own = load(step.left, (row - top) * tile, zero, 0)
        while slot + 4 <= end:
            first, second = load(right, cols[slot] * tile, zero, 0), load(right, cols[slot + 1] * tile, zero, 0)
            third, fourth = load(right, cols[slot + 2] * tile, zero, 0), load(right, cols[slot + 3] * tile, zero, 0)
            results = dots(own, (first, second, third, fourth))
            _put(results[0], slot, step)
            _put(results[1], slot + 1, step)
            _put(results[2], slot + 2, step)
            _put(results[3], slot + 3, step)
            slot = opaque(slot + 4)
        while slot < end:
            _put(dots(own, (load(right, cols[slot] * tile, zero, 0),))[0], slot, step)
            slot = opaque(slot + 1)


def _sampled(task: int, runs: Runs, tiles: Tiles, cut: _Cut, given: _Operands) -> None:
    top, first = task // cut.spans * cut.rows, task % cut.spans * cut.blocks
    bottom, right = min(top + cut.rows, runs.height), given.scratch + cut.worker * cut.room
    left = right + runs.width * size(tiles.wide)
    for token in range(0, cut.tokens, size(tiles.wide)):
        tokens = min(cut.tokens - token, size(tiles.wide))
        tile = tile_size(tokens, tiles)
        pack(Region(given.a + (token * runs.height + top), runs.height, tokens, bottom - top), left, tile, tiles.narrow)
        for block in range(first, min(first + cut.blocks, runs.blocks)):
            start = block * runs.width
            b = Region(given.b + (token * runs.depth + start), runs.depth, tokens, min(runs.width, runs.depth - start))
            pack(b, right, tile, tiles.narrow)
            step = _Step(runs, (top, bottom), block, token > 0, left, right, given.out)
            if tile == size(tiles.wide):
                _sample_rows(step, tiles.wide)
            elif tile == size(tiles.half):
                _sample_rows(step, tiles.half)
            else:
                _sample_rows(step, tiles.narrow)


_kernel = Kernel(_sampled)


def linear_sampled(plans: Plans, rows: Key, cols: Key, tokens: int, dtype: torch.dtype) -> Launch | None:
    """`out[e] = Σ a[t, rows(e)] * b[t, cols(e)]`, if the entries suit these kernels."""
    if (runs := runs_of(plans, rows, cols)) is None:
        return None
    tiles, sums = tiles_of(dtype, 8), accumulator(dtype)
    wide, side = capacity(tiles.wide), capacity(tiles.narrow)

    def bind(threads: int) -> tuple[Launch, int]:
        # Each task packs its own rows and columns, so the squarer its part, the less is packed.
        shares = [n for n in range(1, threads + 1) if threads % n == 0 and runs.blocks % n == 0]
        spans = min(shares, key=lambda n: runs.height * n + runs.depth * threads // n)
        chunks = -(-runs.height // _MOST_ROWS)
        chunks += -chunks % (threads // spans)
        height = -(-runs.height // (chunks * side)) * side
        cut = _Cut(tokens, height, spans, runs.blocks // spans, (runs.width + height) * wide, WORKER)
        tasks = -(-runs.height // height) * spans
        return _kernel.bind(tasks, runs, tiles, cut, _Operands(dtype, dtype, sums, sums)), cut.room

    launch = with_scratch(bind, len(runs.cols) * -(-tokens // side), dtype)
    if dtype == sums:
        return launch

    def rounding(a: Tensor, b: Tensor, out: Tensor) -> None:
        launch(a, b, exact := empty(out.shape, out, sums))
        out.copy_(exact)

    return rounding

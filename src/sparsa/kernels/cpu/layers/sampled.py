"""`a.T @ b` at the entries: the gradient of a layer's values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.folding import dots
from sparsa.kernels.cpu.layers.pairs import multiplies_pairs, pair_products, pair_up
from sparsa.kernels.cpu.layers.panels import Bound, Region, Tiles, capacity, opaque, pack, tiles_of, with_scratch
from sparsa.kernels.cpu.layers.runs import Runs, runs_of
from sparsa.kernels.cpu.pointers import prefetch, through
from sparsa.kernels.cpu.runtime import WORKER, Kernel, Static
from sparsa.kernels.cpu.simd import load, size, splat, store
from sparsa.kernels.cpu.tiles import doubled
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.plans import Key, Plans
from sparsa.kernels.records import Launch

_MOST_ROWS = 768  # in a task, whose panel of `a` must stay in the second cache
_AHEAD = 2  # rows


class _Cut(NamedTuple):
    """A task takes so many `rows`, and one of `spans` of so many `blocks`. Its `room` starts with a `panel` of `b`."""

    tokens: int
    rows: int
    spans: int
    blocks: int
    panel: int
    room: int
    worker: Any


class _Operands(NamedTuple):
    a: Any
    b: Any
    out: Any
    scratch: Any


class _Step(NamedTuple):
    """Writes or `adds` to `out` at the entries of the rows `top:bottom` in one `block`."""

    runs: Runs
    top: int
    bottom: int
    block: int
    adds: bool
    out: Any


@helper
def _put(result: Any, slot: int, step: _Step) -> None:
    at = through(step.runs.order, slot)
    store(step.out, at, result + load(step.out, at, result, 0) if step.adds else result, 0)


@helper
def _dots_in_pairs(own: Any, others: Any) -> Any:
    products = pair_products(own, others)
    return dots(splat(1, products[0]), products)


def _sampling(multiply: Callable) -> Callable:
    """The function that takes a `_Step` with one way of multiplying, from panels of its rows and of its block."""

    @helper
    def sample(step: _Step, left: Any, right: Any, zero: Any) -> None:
        runs, tile = step.runs, size(zero)
        cols, right = runs.cols, right + -step.block * runs.width * tile
        for row in range(step.top, step.bottom):
            ahead = runs.starts[min(row + _AHEAD, step.bottom - 1) * runs.blocks + step.block]
            for line in (0, 16):
                prefetch(cols, ahead + line)
                prefetch(step.out, ahead + line)
            starts, own = runs.starts + row * runs.blocks, load(left, (row - step.top) * tile, zero, 0)
            slot, end = starts[step.block], starts[step.block + 1]
            while slot + 4 <= end:
                a, b = load(right, cols[slot] * tile, zero, 0), load(right, cols[slot + 1] * tile, zero, 0)
                c, d = load(right, cols[slot + 2] * tile, zero, 0), load(right, cols[slot + 3] * tile, zero, 0)
                results = multiply(own, (a, b, c, d))
                _put(results[0], slot, step)
                _put(results[1], slot + 1, step)
                _put(results[2], slot + 2, step)
                _put(results[3], slot + 3, step)
                slot = opaque(slot + 4)
            while slot < end:
                _put(multiply(own, (load(right, cols[slot] * tile, zero, 0),))[0], slot, step)
                slot = opaque(slot + 1)

    return sample


_sample, _sample_in_pairs = map(_sampling, (dots, _dots_in_pairs))


@helper
def _paired(panel: Any, count: int, in_pairs: Any) -> bool:
    if in_pairs is None:
        return False
    return pair_up(panel, count, panel + count)


@helper
def _sample_paired(step: _Step, left: Any, right: Any, zero: Any, in_pairs: Any) -> None:
    if in_pairs is not None:
        _sample_in_pairs(step, left, right, zero)


def _sampled(task: int, runs: Runs, tiles: Tiles, in_pairs: Any, cut: _Cut, given: _Operands) -> None:
    top, first = task // cut.spans * cut.rows, task % cut.spans * cut.blocks
    rows, right = min(cut.rows, runs.height - top), given.scratch + cut.worker * cut.room
    left = right + cut.panel
    for token in range(0, cut.tokens, size(tiles.eight)):
        tokens = min(cut.tokens - token, size(tiles.eight))
        tile = doubled(size(tiles.one) if tokens <= size(tiles.one) else size(tiles.four), tokens)
        pack(Region(given.a + (token * runs.height + top), runs.height, tokens, rows), left, tile, tiles.one)
        may_pair = tile == size(tiles.eight) and _paired(left, rows * tile, in_pairs)
        for block in range(first, first + cut.blocks):
            start = block * runs.width
            features = min(runs.width, runs.depth - start)
            pack(Region(given.b + (token * runs.depth + start), runs.depth, tokens, features), right, tile, tiles.one)
            step = _Step(runs, top, top + rows, block, token > 0, given.out)
            if may_pair and _paired(right, features * tile, in_pairs):
                _sample_paired(step, left + rows * tile, right + features * tile, tiles.four, in_pairs)
            elif tile == size(tiles.eight):
                _sample(step, left, right, tiles.eight)
            elif tile == size(tiles.four):
                _sample(step, left, right, tiles.four)
            else:
                _sample(step, left, right, tiles.one)


_kernel = Kernel(_sampled)


def linear_sampled(plans: Plans, rows: Key, cols: Key, tokens: int, dtype: torch.dtype) -> Launch | None:
    """`out[e] = Σ a[t, rows(e)] * b[t, cols(e)]`, if the entries suit these kernels."""
    if (runs := runs_of(plans, rows, cols)) is None:
        return None
    tiles, sums = tiles_of(dtype), accumulator(dtype)
    in_pairs, side = Static(True) if multiplies_pairs(dtype) else None, capacity(tiles.one)
    each = capacity(tiles.eight) + (capacity(tiles.four) if in_pairs else 0)  # a feature, and its paired copy

    def bind(threads: int) -> Bound:
        # Each task packs its own rows and columns, so the squarer its part, the less is packed.
        shares = [n for n in range(1, threads + 1) if threads % n == 0 and runs.blocks % n == 0]
        spans = min(shares, key=lambda n: runs.height * n + runs.depth * threads // n)
        chunks = -(-runs.height // _MOST_ROWS)
        chunks += -chunks % (threads // spans)
        height = -(-runs.height // (chunks * side)) * side
        cut = _Cut(tokens, height, spans, runs.blocks // spans, runs.width * each, (runs.width + height) * each, WORKER)
        tasks = -(-runs.height // height) * spans
        return Bound(
            _kernel.bind(tasks, runs, tiles, in_pairs, cut, _Operands(dtype, dtype, sums, sums)), tasks, cut.room
        )

    launch = with_scratch(bind, runs.work * -(-tokens // side), dtype)
    if dtype == sums:
        return launch

    def rounding(a: Tensor, b: Tensor, out: Tensor) -> None:
        launch(a, b, exact := empty(out.shape, out, sums))
        out.copy_(exact)

    return rounding

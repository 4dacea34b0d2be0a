"""`x @ A.T + bias` for a token or two, where vectors run across the entries of a row.

The columns of sixteen sorted entries lie close together. So AVX-512 can look their features up by permuting a few
*windows* of 32 consecutive ones, which is several times quicker than a gather.
"""

import math
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import float32, types
from numba.core import cgutils
from numba.extending import intrinsic

from sparsa.kernels.cpu.layers.panels import Bound, Operands, opaque, register_at, with_scratch
from sparsa.kernels.cpu.layers.runs import Runs
from sparsa.kernels.cpu.pointers import FLOAT, I32, I64, call, constant
from sparsa.kernels.cpu.processor import REGISTER_BYTES
from sparsa.kernels.cpu.runtime import WORKER, Kernel, share
from sparsa.kernels.cpu.simd import (
    Tile,
    broadcast,
    first_lanes,
    load,
    masked_load,
    multiply_add,
    register_count,
    size,
    store,
)
from sparsa.kernels.memory import accumulator
from sparsa.kernels.records import Launch

_LANES, _WINDOW = 16, 32
_WINDOW_COUNTS = 3, 4  # each is compiled in
_MOST_LOOKUPS = 8  # windows times tokens; past it a panel is quicker
_LONGEST_ROW = 1 << 16  # the plain sum of a longer one would be inaccurate
_FLOATS, _WORDS = ir.VectorType(FLOAT, _LANES), ir.VectorType(I32, _LANES)
_ENTRIES = Tile("float32", _LANES, ragged=True)


class _Tiles(NamedTuple):
    """A register of `sums` for each token; one for some `entries`; and as many numbers as the `windows` hold."""

    sums: Any
    entries: Any
    windows: Any


class _Cut(NamedTuple):
    """Each of `tasks` takes a share of the rows. It copies the tokens, `stride` apart, to leave room for windows."""

    tasks: int
    stride: int
    has_bias: int
    worker: Any


@intrinsic
def _add_windows(typing: Any, sums: Any, weights: Any, entries: Any, x: Any, stride: Any, windows: Any) -> Any:
    """Add the terms of those `entries`, as `(cols, count, base)`, whose columns lie in the windows from `base` on."""
    reach = windows.tile.lanes * windows.tile.registers

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cols, count, base = (builder.extract_value(args[2], field) for field in range(3))
        exists = first_lanes(builder, list(range(_LANES)), count)
        places = masked_load(builder, builder.bitcast(cols, _WORDS.as_pointer()), exists)
        places = builder.sub(places, broadcast(builder, builder.trunc(base, I32), _LANES))
        is_term = builder.and_(exists, builder.icmp_unsigned("<", places, constant(_WORDS, reach)))
        (factors,), results = weights.split(builder, args[1]), []
        for token, total in enumerate(sums.split(builder, args[0])):
            start, found = x.at(builder, args[3], builder.add(base, builder.mul(args[4], I64(token)))), None
            for window in range(0, reach, _WINDOW):
                low, high = (
                    builder.load(register_at(builder, x, sums, start, I64(window + n)), align=1) for n in (0, 16)
                )
                picked = call(builder, "llvm.x86.avx512.vpermi2var.ps.512", _FLOATS, low, places, high)
                is_before = builder.icmp_signed("<", places, constant(_WORDS, window))
                found = picked if found is None else builder.select(is_before, found, picked)
            results.append(builder.select(is_term, multiply_add(builder, 1, factors, found, total), total))
        return sums.join(builder, results)

    return sums(sums, weights, entries, x, types.int64, windows), generate


@intrinsic
def _totals(typing: Any, sums: Any) -> Any:
    """The sum of each register's lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name, registers = "llvm.vector.reduce.fadd.v16f32", sums.split(builder, args[0])
        totals = [call(builder, name, FLOAT, FLOAT(-0.0), register) for register in registers]
        for total in totals:
            total.fastmath.add("reassoc")  # as a tree
        return cgutils.pack_array(builder, totals)

    return types.UniTuple(types.float32, sums.tile.registers)(sums), generate


def _by_windows(task: int, runs: Runs, tiles: _Tiles, cut: _Cut, given: Operands) -> None:
    tokens, cols, (top, bottom) = register_count(tiles.sums), runs.cols, share(task, cut.tasks, runs.height)
    x = given.scratch + cut.worker * tokens * cut.stride
    for token in range(tokens):
        feature = 0
        while feature < runs.depth:
            part = load(given.x, token * runs.depth + feature, tiles.entries, runs.depth - feature)
            store(x, token * cut.stride + feature, part, _LANES)
            feature = opaque(feature + _LANES)
    for row in range(top, bottom):
        slot, end, sums = runs.starts[row * runs.blocks], runs.starts[(row + 1) * runs.blocks], tiles.sums
        while slot < end:
            count = min(end - slot, _LANES)
            weights, base = load(given.values, slot, tiles.entries, count), cols[slot] & -_LANES
            while True:
                sums = _add_windows(sums, weights, (cols + slot, count, base), x, cut.stride, tiles.windows)
                base = opaque(base + size(tiles.windows))
                if base > cols[slot + count - 1]:
                    break
            slot += _LANES
        totals = _totals(sums)
        for token in range(tokens):
            given.out[token * runs.height + row] = totals[token] + (given.bias[row] if cut.has_bias else float32(0))


_kernel = Kernel(_by_windows)


def by_windows(runs: Runs, tokens: int, dtype: torch.dtype, has_bias: bool) -> Launch | None:
    """The product, where this way is possible and the quickest."""
    if REGISTER_BYTES < 64 or accumulator(dtype) != torch.float32 or runs.cols.dtype != torch.int32:
        return None
    count = next((count for count in _WINDOW_COUNTS if 0 <= runs.reach < count * _WINDOW), math.inf)
    if count * tokens > _MOST_LOOKUPS or runs.depth > _LONGEST_ROW:
        return None
    windows = Tile("float32", _WINDOW, int(count))
    tiles = _Tiles(Tile("float32", _LANES, tokens), _ENTRIES, windows)
    stride = -(-runs.depth // _LANES) * _LANES + _WINDOW * windows.registers
    given = Operands(dtype, dtype, dtype, dtype, torch.float32)

    def bind(threads: int) -> Bound:
        tasks = 1 if threads == 1 else 4 * threads
        cut = _Cut(tasks, stride, int(has_bias), WORKER)
        return Bound(_kernel.bind(tasks, runs, tiles, cut, given), tasks, tokens * stride)

    return with_scratch(bind, runs.work * tokens, dtype)

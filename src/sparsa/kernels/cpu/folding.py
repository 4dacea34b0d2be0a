"""Sums across the lanes of vectors."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparsa.kernels.cpu.simd import Tile, Vector, add_registers, multiply_add


def _fold(builder: ir.IRBuilder, vector: Vector, registers: list, run: int, step: int) -> ir.Value:
    """Sum each run of `run` numbers down to `step`, packing the results of two registers into one at each round."""
    lanes = vector.tile.lanes
    while run > lanes:
        whole = run // lanes
        groups = [registers[n : n + whole] for n in range(0, len(registers), whole)]
        for group in groups:
            while len(group) > 1:
                group.append(add_registers(builder, group.pop(0), group.pop(0)))
        registers, run = [group[0] for group in groups], lanes
    while run > step:
        pairs = list(zip(registers[::2], registers[1::2])) or [(registers[0], registers[0])]
        span = lanes * min(len(registers), 2)
        low = [n for n in range(span) if n % run < run // 2]
        high = [n + run // 2 for n in low]
        registers = [
            add_registers(builder, vector.pick(builder, *pair, low), vector.pick(builder, *pair, high))
            for pair in pairs
        ]
        run, lanes = run // 2, len(low)
    return registers[0]


def _runs(tile: Tile) -> tuple[int, int]:
    """The length of the runs that hold a channel's numbers, and how many channels are interleaved in one."""
    return (tile.lanes * tile.registers, tile.channels) if tile.channels == 1 or tile.repeat == 1 else (tile.repeat, 1)


@intrinsic
def fold(typing: Any, vector: Any) -> Any:
    """The sum of each channel's lanes."""
    result, tile = vector.per_channel(), vector.tile
    run, step = _runs(tile)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return result.join(builder, [_fold(builder, vector, vector.split(builder, args[0]), run, step)])

    return result(vector), generate


def _products(builder: ir.IRBuilder, vector: Vector, a: ir.Value, b: ir.Value, run: int) -> list[ir.Value]:
    """`a * b`, with each run of so many registers added up into one."""
    pairs, sums = list(zip(vector.split(builder, a), vector.split(builder, b))), []
    for start in range(0, len(pairs), run):
        chains = [vector.register(None)] * (1 + (run > 4))
        for pair in pairs[start : start + run]:
            chains.append(multiply_add(builder, vector.parts, *pair, chains.pop(0)))
        sums.append(add_registers(builder, *chains) if len(chains) > 1 else chains[0])
    return sums


@intrinsic
def dots(typing: Any, a: Any, others: Any) -> Any:
    """`fold(a * b)` for each `b` of a tuple. With one channel, they share the shuffles that add up their lanes."""
    result, tile = a.per_channel(), a.tile
    run, step = _runs(tile)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        each = [
            _products(builder, a, args[0], b, max(run // tile.lanes, 1)) for b in cgutils.unpack_tuple(builder, args[1])
        ]
        if tile.channels == 1 and tile.lanes >= len(each):
            together = _fold(builder, a, [register for (register,) in each], tile.lanes, 1)
            sums = [a.pick(builder, together, together, [n]) for n in range(len(each))]
        else:
            sums = [_fold(builder, a, registers, min(run, tile.lanes), step) for registers in each]
        return cgutils.pack_array(builder, [result.join(builder, [total]) for total in sums])

    return types.UniTuple(result, len(others))(a, others), generate

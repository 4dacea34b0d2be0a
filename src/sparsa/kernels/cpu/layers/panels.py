"""Panels: a few tokens of some features, transposed, so that each feature is one vector of tokens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import I64, Pointer, shaped_like
from sparsa.kernels.cpu.runtime import task_count
from sparsa.kernels.cpu.simd import Tile, Vector, size
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.cpu.tiles import lanes_of, whole
from sparsa.kernels.memory import accumulator, allocator
from sparsa.kernels.records import Launch


class Tiles(NamedTuple):
    """The sizes of a tile of tokens, named for their registers. All but the last tile of a product are the widest."""

    eight: Any
    four: Any
    two: Any
    one: Any
    half: Any
    quarter: Any


class Operands(NamedTuple):
    """Those of `x @ A.T + bias`."""

    values: Any
    x: Any
    bias: Any
    out: Any
    scratch: Any


class Region(NamedTuple):
    """`tokens × features` numbers of a dense operand, whose tokens are `stride` apart."""

    data: Any
    stride: int
    tokens: int
    features: int


@functools.cache
def tiles_of(dtype: torch.dtype) -> Tiles:
    """The tiles for tokens of `dtype`."""
    return Tiles(*(whole(dtype, max(quarters * lanes_of(dtype) // 4, 1)) for quarters in (32, 16, 8, 4, 2, 1)))


def capacity(tile: Tile) -> int:
    """How many tokens a tile holds."""
    return tile.lanes * tile.registers


class Bound(NamedTuple):
    """A launch of so many `tasks`, whose threads each need `room` for so many sums."""

    launch: Launch
    tasks: int
    room: int


def with_scratch(bind: Callable[[int], Bound], work: int, dtype: torch.dtype) -> Launch:
    """Give a launch scratch memory, as its last tensor. `bind(threads)` cuts the `work` for a number of threads."""

    @functools.lru_cache(2)
    def bound(threads: int) -> tuple[Launch, Callable[[], Tensor]]:
        launch, tasks, room = bind(thread_count(task_count(work)))
        return launch, allocator((min(tasks, threads), room), torch.empty(0, device="cpu"), accumulator(dtype))

    def launch(*tensors: Tensor) -> None:
        kernel, allocate = bound(torch.get_num_threads())
        kernel(*tensors, allocate())

    return launch


def hidden(builder: ir.IRBuilder, value: ir.Value, register: str = "r") -> ir.Value:
    """`value` in a register of some class, with nothing known of it to the compiler."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], side_effect=False)


@intrinsic
def opaque(typing: Any, number: Any) -> Any:
    """A hidden `number`. A loop that it counts is not unrolled, which in a short one adds mispredicted branches."""
    return types.int64(types.int64), lambda context, builder, signature, args: hidden(builder, args[0])


def _transposed(builder: ir.IRBuilder, vector: Vector, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose a square of registers: first within each 16 bytes, where shuffles are cheapest, and then those."""
    side = len(rows)
    run = min(side, 16 * 8 // vector.dtype.bitwidth)
    zipped = [n - n % run + n % run // 2 + n % 2 * side for n in range(side)]
    dealt = [n // run * 2 * run + n % run for n in range(side)]
    groups = [rows[start : start + run] for start in range(0, side, run)]
    halves = zipped, [n + run // 2 for n in zipped]
    for _ in range(run.bit_length() - 1):
        groups = [
            [vector.pick(builder, a, b, half) for a, b in zip(group, group[run // 2 :]) for half in halves]
            for group in groups
        ]
    for _ in range(len(groups).bit_length() - 1):
        groups = [
            [vector.pick(builder, a, b, half) for a, b in zip(first, second)]
            for half in (dealt, [n + run for n in dealt])
            for first, second in zip(groups[::2], groups[1::2])
        ]
    return [row for group in groups for row in group]


def register_at(builder: ir.IRBuilder, pointer: Pointer, like: Vector, base: ir.Value, offset: ir.Value) -> ir.Value:
    """The address of a register's worth of numbers."""
    return builder.bitcast(pointer.at(builder, base, offset), shaped_like(pointer.stored, like.register).as_pointer())


def _token_at(builder: ir.IRBuilder, token: int, count: ir.Value, stride: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Whether a token exists, and its offset: or that of the first, if it does not."""
    exists = builder.icmp_signed("<", I64(token), count)
    return exists, builder.select(exists, builder.mul(stride, I64(token)), I64(0))


@intrinsic
def _pack_square(typing: Any, x: Any, stride: Any, count: Any, panel: Any, step: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows = []
        for token in range(like.tile.lanes):
            exists, offset = _token_at(builder, token, args[2], args[1])
            row = x.widen(builder, builder.load(register_at(builder, x, like, args[0], offset), align=1))
            rows.append(builder.select(exists, row, row.type(None)))
        for feature, row in enumerate(_transposed(builder, like, rows)):
            builder.store(row, register_at(builder, panel, like, args[3], builder.mul(args[4], I64(feature))), align=1)

    return types.void(x, types.int64, types.int64, panel, types.int64, like), generate


@intrinsic
def _unpack_square(typing: Any, panel: Any, step: Any, out: Any, stride: Any, count: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        offsets = [builder.mul(args[1], I64(feature)) for feature in range(like.tile.lanes)]
        rows = [builder.load(register_at(builder, panel, like, args[0], offset), align=1) for offset in offsets]
        for token, row in reversed(list(enumerate(_transposed(builder, like, rows)))):
            # A token that does not exist is written in the place of the first, which comes last.
            place = register_at(builder, out, like, args[2], _token_at(builder, token, args[4], args[3])[1])
            builder.store(out.narrow(builder, row), place, align=1)

    return types.void(panel, types.int64, out, types.int64, types.int64, like), generate


@helper
def pack(x: Region, panel: Any, step: int, like: Any) -> None:
    """`panel[feature * step + token] = x[token, feature]`, with zeros for the tokens that are missing.

    With a `step` under a register, each feature overwrites the excess of the one before, and the last runs over.
    """
    side = size(like)
    squares = x.features - x.features % side
    for token in range(0, step, side):
        source = x.data + min(token, x.tokens - 1) * x.stride
        for feature in range(0, squares, side):
            _pack_square(source + feature, x.stride, x.tokens - token, panel + (feature * step + token), step, like)
    for feature in range(squares, x.features):
        token = 0
        while token < step:
            panel[feature * step + token] = x.data[token * x.stride + feature] if token < x.tokens else 0
            token = opaque(token + 1)


@helper
def unpack(panel: Any, step: int, out: Region, like: Any) -> None:
    """`out[token, feature] = panel[feature * step + token]`."""
    side = size(like)
    squares = out.features - out.features % side
    for token in range(0, out.tokens, side):
        target, left = out.data + token * out.stride, out.tokens - token
        for feature in range(0, squares, side):
            source = panel + (feature * step + token)
            _unpack_square(source, step, target + feature, out.stride, left, like)
    for feature in range(squares, out.features):
        token = 0
        while token < out.tokens:
            out.data[token * out.stride + feature] = panel[feature * step + token]
            token = opaque(token + 1)

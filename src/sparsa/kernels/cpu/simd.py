"""Explicit vectors for kernels. They lower to portable LLVM vectors, so they run on AVX-512, AVX2 and NEON.

A kernel takes a `Tile` as an argument, which arrives as a vector of zeros. Loads take their shape from it.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from sparsa.kernels.cpu.pointers import ELEMENTS, I32, I64, Pointer, call, shaped_like


class Tile(NamedTuple):
    """`registers × lanes` numbers. Number `n` belongs to channel `n // repeat % channels`.

    In a `ragged` tile the last register is loaded and stored under a mask.
    """

    element: str
    lanes: int
    registers: int = 1
    ragged: bool = False
    channels: int = 1
    repeat: int = 1


class Vector(types.Type):
    """The Numba type of a tile's worth of numbers, held in registers."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        scalar, self.dtype = ELEMENTS[tile.element]
        self.parts = Pointer(tile.element).parts
        self.register = ir.VectorType(scalar, tile.lanes * self.parts)
        super().__init__(f"Vector{tuple(tile)}")

    def split(self, builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
        return [builder.extract_value(value, index) for index in range(self.tile.registers)]

    def join(self, builder: ir.IRBuilder, registers: list[ir.Value]) -> ir.Value:
        value = ir.ArrayType(self.register, self.tile.registers)(ir.Undefined)
        for index, register in enumerate(registers):
            value = builder.insert_value(value, register, index)
        return value

    def pick(self, builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
        """The given lanes of two registers laid end to end."""
        return shuffle(builder, first, second, [n * self.parts + part for n in lanes for part in range(self.parts)])

    def per_channel(self) -> "Vector":
        """The type with one number for each channel."""
        return Vector(Tile(self.tile.element, self.tile.channels, channels=self.tile.channels))


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.ArrayType(vector.register, vector.tile.registers))


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, one, one, [0] * lanes)


def suffix(register: ir.VectorType) -> str:
    return f"v{register.count}{register.element.intrinsic_name}"


def is_integer(register: ir.Value) -> bool:
    return isinstance(register.type.element, ir.IntType)


def add_registers(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.add(a, b) if is_integer(a) else builder.fadd(a, b)


def multiply_add(builder: ir.IRBuilder, parts: int, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    if is_integer(a):
        return builder.add(builder.mul(a, b), c)
    name, lanes = "llvm.fmuladd." + suffix(a.type), range(a.type.count)
    if parts == 2:
        imaginary = shuffle(builder, builder.fneg(a), a, [n + 1 if n % 2 == 0 else n + len(lanes) for n in lanes])
        c = call(builder, name, a.type, imaginary, shuffle(builder, b, b, [n ^ 1 for n in lanes]), c)
        a = shuffle(builder, a, a, [n & ~1 for n in lanes])
    return call(builder, name, a.type, a, b, c)


def first_lanes(builder: ir.IRBuilder, numbers: list[int], count: ir.Value) -> ir.Value:
    limit = broadcast(builder, builder.trunc(count, I32), len(numbers))
    return builder.icmp_signed("<", limit.type(numbers), limit)


def masked_load(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value) -> ir.Value:
    """The register at `address`, with zeros in the lanes that `mask` leaves out. Those are not read."""
    kind = address.type.pointee
    return call(builder, f"llvm.masked.load.{suffix(kind)}.p0", kind, address, I32(1), mask, kind(None))


def _places(builder: ir.IRBuilder, pointer: Pointer, vector: Vector, base: Any, offset: Any, count: Any) -> Any:
    """The address of each register, and its mask if it has one."""
    tile, stored = vector.tile, shaped_like(pointer.stored, vector.register)
    for index in range(tile.registers):
        address = pointer.at(builder, base, builder.add(offset, I64(index * tile.lanes)))
        mask = None
        if tile.ragged and index == tile.registers - 1:
            mask = first_lanes(builder, [index * tile.lanes + n // vector.parts for n in range(stored.count)], count)
        yield builder.bitcast(address, stored.as_pointer()), mask


def _load(builder: ir.IRBuilder, pointer: Pointer, vector: Vector, base: Any, offset: Any, count: Any) -> list:
    registers = [
        builder.load(address, align=1) if mask is None else masked_load(builder, address, mask)
        for address, mask in _places(builder, pointer, vector, base, offset, count)
    ]
    return [pointer.widen(builder, register) for register in registers]


def _store(builder: ir.IRBuilder, pointer: Pointer, vector: Vector, where: tuple, registers: list) -> None:
    for (address, mask), register in zip(_places(builder, pointer, vector, *where), registers):
        stored = pointer.narrow(builder, register)
        if mask is None:
            builder.store(stored, address, align=1)
        else:
            call(builder, f"llvm.masked.store.{suffix(stored.type)}.p0", ir.VoidType(), stored, address, I32(1), mask)


@intrinsic
def load(typing: Any, pointer: Any, offset: Any, like: Any, count: Any) -> Any:
    """The `count` numbers from `pointer + offset` on, as a vector like `like`. Lanes past them are zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return like.join(builder, _load(builder, pointer, like, args[0], args[1], args[3]))

    return like(pointer, types.int64, like, types.int64), generate


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, vector: Any, count: Any) -> Any:
    """Write the first `count` numbers of `vector` from `pointer + offset` on, unless `pointer` is `None`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if pointer != types.none:
            _store(builder, pointer, vector, (args[0], args[1], args[3]), vector.split(builder, args[2]))

    return types.void(pointer, types.int64, vector, types.int64), generate


@intrinsic
def size(typing: Any, vector: Any) -> Any:
    """The number of lanes in a vector, as a constant."""
    return types.int64(vector), lambda *_: I64(vector.tile.lanes * vector.tile.registers)


@intrinsic
def register_count(typing: Any, vector: Any) -> Any:
    """The number of registers in a vector, as a constant."""
    return types.int64(vector), lambda *_: I64(vector.tile.registers)


@intrinsic
def channel_zeros(typing: Any, like: Any) -> Any:
    """A zero for each channel of `like`."""
    result = like.per_channel()
    return result(like), lambda context, *_: context.get_constant_null(result)


@intrinsic
def splat(typing: Any, value: Any, like: Any) -> Any:
    """A real number in each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = args[0] if args[0].type == like.register.element else builder.trunc(args[0], like.register.element)
        return like.join(builder, [broadcast(builder, scalar, like.tile.lanes)] * like.tile.registers)

    return like(like.dtype, like), generate


@intrinsic
def spread(typing: Any, weights: Any, like: Any) -> Any:
    """Each channel's weight, in the lanes of `like` that belong to the channel."""
    tile = like.tile

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (source,) = weights.split(builder, args[0])
        channel = [n // tile.repeat % tile.channels for n in range(tile.lanes * tile.registers)]
        starts = range(0, len(channel), tile.lanes)
        return like.join(builder, [like.pick(builder, source, source, channel[n : n + tile.lanes]) for n in starts])

    return like(weights, like), generate


def lanewise(vector: Vector, arity: int, function: Callable[..., ir.Value]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        columns = zip(*(vector.split(builder, argument) for argument in args))
        return vector.join(builder, [function(builder, *registers) for registers in columns])

    return vector(*[vector] * arity), generate


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`."""
    return lanewise(a, 3, lambda builder, *registers: multiply_add(builder, a.parts, *registers))


def _define_operator(symbol: Callable, function: Callable[..., ir.Value]) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        return lanewise(a, 2, function)

    @overload(symbol, strict=False)
    def resolve(a: Any, b: Any) -> Any:
        if isinstance(a, Vector):
            return lambda a, b: apply(a, b)


_define_operator(operator.add, add_registers)
_define_operator(operator.sub, lambda builder, a, b: builder.sub(a, b) if is_integer(a) else builder.fsub(a, b))
_define_operator(operator.mul, lambda builder, a, b: builder.mul(a, b) if is_integer(a) else builder.fmul(a, b))
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


def _beats(builder: ir.IRBuilder, new: ir.Value, best: ir.Value, is_max: ir.Value) -> ir.Value:
    if is_integer(new):
        return builder.select(is_max, builder.icmp_signed(">", new, best), builder.icmp_signed("<", new, best))
    beats = builder.select(is_max, builder.fcmp_unordered(">", new, best), builder.fcmp_unordered("<", new, best))
    return builder.and_(beats, builder.fcmp_ordered("ord", best, best))


@intrinsic
def where_better(typing: Any, new: Any, best: Any, is_max: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `new` is the greater (or lesser) or the first NaN, and `otherwise` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        columns = zip(*(signature.args[n].split(builder, args[n]) for n in (0, 1, 3, 4)))
        return then.join(builder, [builder.select(_beats(builder, x, y, args[2]), p, q) for x, y, p, q in columns])

    return then(new, best, types.boolean, then, otherwise), generate


@intrinsic
def best_lane(typing: Any, vector: Any, is_max: Any) -> Any:
    """The greatest or least lane of a register, or NaN if it holds one."""
    result = vector.per_channel()

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (best,), half = vector.split(builder, args[0]), vector.tile.lanes // 2
        while half:
            low, high = (shuffle(builder, best, best, list(range(start, start + half))) for start in (0, half))
            best, half = builder.select(_beats(builder, high, low, args[1]), high, low), half // 2
        return result.join(builder, [best])

    return result(vector, types.boolean), generate


@intrinsic
def padded(typing: Any, vector: Any, count: Any, filling: Any) -> Any:
    """The first `count` lanes of a real register, and then those of `filling`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = first_lanes(builder, list(range(vector.tile.lanes)), args[1])
        return vector.join(
            builder, [builder.select(mask, *vector.split(builder, args[0]), *vector.split(builder, args[2]))]
        )

    return vector(vector, types.int64, vector), generate


@intrinsic
def add_outer(typing: Any, total: Any, column: Any, stride: Any, row: Any) -> Any:
    """`total[i] + column[i * stride] * row`, where `total` is a stack of vectors like `row`."""
    height, one = total.tile.registers // row.tile.registers, Vector(Tile(row.tile.element, 1))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, registers = iter(total.split(builder, args[0])), []
        for index in range(height):
            (scalar,) = _load(builder, column, one, args[1], builder.mul(args[2], I64(index)), None)
            weight = row.pick(builder, scalar, scalar, [0] * row.tile.lanes)
            registers += [multiply_add(builder, row.parts, weight, x, next(sums)) for x in row.split(builder, args[3])]
        return total.join(builder, registers)

    return total(total, column, types.int64, row), generate


@intrinsic
def store_stack(typing: Any, pointer: Any, stride: Any, stack: Any, like: Any, count: Any) -> Any:
    """Write a stack of vectors like `like`, `stride` apart."""
    each = like.tile.registers

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        registers = stack.split(builder, args[2])
        for index in range(len(registers) // each):
            where = args[0], builder.mul(args[1], I64(index)), args[4]
            _store(builder, pointer, like, where, registers[index * each : (index + 1) * each])

    return types.void(pointer, types.int64, stack, like, types.int64), generate


@intrinsic
def transpose_square(typing: Any, source: Any, source_stride: Any, out: Any, out_stride: Any, like: Any) -> Any:
    """Copy a square with as many rows as `like` has lanes, transposed."""
    side = like.tile.lanes
    row = ir.VectorType(source.stored, side)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def place(base: ir.Value, stride: ir.Value, index: int) -> ir.Value:
            return builder.bitcast(builder.gep(base, [builder.mul(stride, I64(index))]), row.as_pointer())

        rows = [builder.load(place(args[0], args[1], index), align=1) for index in range(side)]
        halves = [[half * side // 2 + n // 2 + n % 2 * side for n in range(side)] for half in range(2)]
        for _ in range(side.bit_length() - 1):
            rows = [shuffle(builder, a, b, half) for a, b in zip(rows, rows[side // 2 :]) for half in halves]
        for index, value in enumerate(rows):
            builder.store(value, place(args[2], args[3], index), align=1)

    return types.void(source, types.int64, out, types.int64, like), generate

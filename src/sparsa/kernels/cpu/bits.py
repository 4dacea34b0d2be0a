"""Words of bits: counting them, and making them from the lanes of vectors."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sparsa.kernels.cpu.pointers import I64, call
from sparsa.kernels.cpu.simd import broadcast, is_integer, suffix


@intrinsic
def trailing_zeros(typing: Any, word: Any) -> Any:
    """The position of the lowest set bit of a non-zero word."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(args[0], ir.IntType(1)(1))


@intrinsic
def leading_zeros(typing: Any, word: Any) -> Any:
    """How many bits lie above the highest set one."""
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctlz(args[0], ir.IntType(1)(0))


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    """The number of set bits in a word."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def bits_below(typing: Any, a: Any, b: Any) -> Any:
    """A word with a bit for each lane of one register in which `a < b`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.fcmp_ordered("<", *a.split(builder, args[0]), *a.split(builder, args[1]))
        return builder.zext(builder.bitcast(lanes, ir.IntType(a.tile.lanes)), I64)

    return types.int64(a, a), generate


@intrinsic
def nonzero_bits(typing: Any, vector: Any) -> Any:
    """A word with a bit for each lane of a real vector of one register, set unless the lane is zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (register,) = vector.split(builder, args[0])
        compare = builder.icmp_signed if is_integer(register) else builder.fcmp_unordered
        bits = builder.bitcast(compare("!=", register, register.type(None)), ir.IntType(vector.tile.lanes))
        return bits if vector.tile.lanes == 64 else builder.zext(bits, I64)

    return types.int64(vector), generate


@intrinsic
def bits_within(typing: Any, pointer: Any, low: Any, length: Any) -> Any:
    """A word with a bit for each of 64 integers, set if it is one of the `length` from `low` on."""
    row = ir.VectorType(pointer.stored, 64)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, length = (broadcast(builder, builder.trunc(bound, pointer.stored), 64) for bound in args[1:])
        ranks = builder.sub(builder.load(builder.bitcast(args[0], row.as_pointer()), align=1), low)
        return builder.bitcast(builder.icmp_unsigned("<", ranks, length), I64)

    return types.int64(pointer, types.int64, types.int64), generate


@intrinsic
def bits_of(typing: Any, flags: Any, bit: Any) -> Any:
    """A word with a bit for each of 16 bytes, set if the byte has `bit`."""
    row = ir.VectorType(flags.stored, 16)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = builder.load(builder.bitcast(args[0], row.as_pointer()), align=1)
        chosen = builder.and_(loaded, broadcast(builder, builder.trunc(args[1], flags.stored), 16))
        return builder.zext(builder.bitcast(builder.icmp_signed("!=", chosen, row(None)), ir.IntType(16)), I64)

    return types.int64(flags, types.int64), generate


@intrinsic
def load_expanded(typing: Any, pointer: Any, offset: Any, bits: Any, rest: Any) -> Any:
    """Consecutive real numbers in those of 16 lanes that `bits` has set, and the lanes of `rest` in the others."""
    stored = ir.VectorType(pointer.stored, 16)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.bitcast(builder.trunc(args[2], ir.IntType(16)), ir.VectorType(ir.IntType(1), 16))
        others = pointer.narrow(builder, *rest.split(builder, args[3]))
        name = "llvm.masked.expandload." + suffix(stored)
        loaded = call(builder, name, stored, pointer.at(builder, *args[:2]), mask, others)
        return rest.join(builder, [pointer.widen(builder, loaded)])

    return rest(pointer, types.int64, types.int64, rest), generate

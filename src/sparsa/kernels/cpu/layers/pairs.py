"""AVX-512's `vdpbf16ps`, which adds two products of bfloat16 numbers to each float32 lane.

It treats subnormal operands and results as zero. So it is used only where no number is *tiny*: non-zero and under
2⁻⁵⁶. Every product and sum is then a multiple of 2⁻¹²⁶, the least normal number.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.layers.panels import opaque
from sparsa.kernels.cpu.pointers import I16, I32, I64, call, constant
from sparsa.kernels.cpu.processor import FEATURES, REGISTER_BYTES
from sparsa.kernels.cpu.simd import Tile, Vector, broadcast, first_lanes, masked_load, shuffle

_HALVES, _WORDS = ir.VectorType(I16, 32), ir.VectorType(I32, 16)
_LEAST = (127 - 56) << 7  # the bits of 2⁻⁵⁶
# `vpunpcklwd` and `vpunpckhwd`. A paired panel holds its tokens in the order that these put right.
_ZIPS = [[n // 8 * 8 + n % 8 // 2 + half + n % 2 * 32 for n in range(32)] for half in (0, 4)]
_HIGH_HALVES = [2 * (n // 8 * 4 + n % 4 + n % 8 // 4 * 16) + 1 for n in range(32)]


def multiplies_pairs(dtype: torch.dtype) -> bool:
    """Whether this processor has the instruction for `dtype`."""
    return dtype == torch.bfloat16 and REGISTER_BYTES == 64 and "+avx512bf16" in FEATURES.split(",")


def _halves_at(builder: ir.IRBuilder, address: ir.Value, register: int = 0) -> ir.Value:
    return builder.gep(builder.bitcast(address, _HALVES.as_pointer()), [I64(register)])


def _any_tiny(builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    below = builder.sub(builder.and_(halves, constant(_HALVES, 0x7FFF)), constant(_HALVES, 1))  # zero wraps round
    is_tiny = builder.icmp_unsigned("<", below, constant(_HALVES, _LEAST - 1))
    return builder.icmp_unsigned("!=", builder.bitcast(is_tiny, I32), I32(0))


def _dot(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    # LLVM 15 takes the pairs as words, and later versions upgrade such a call.
    operands = [builder.bitcast(register, _WORDS) for register in (a, b)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *operands)


@intrinsic
def _has_tiny(typing: Any, values: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = first_lanes(builder, list(range(32)), args[1])
        return _any_tiny(builder, masked_load(builder, _halves_at(builder, args[0]), mask))

    return types.boolean(values, types.int64), generate


@intrinsic
def _pair_up(typing: Any, panel: Any, paired: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, high = (builder.load(_halves_at(builder, args[0], register), align=1) for register in range(2))
        halves = shuffle(builder, low, high, _HIGH_HALVES)
        builder.store(halves, _halves_at(builder, args[1]), align=1)
        return _any_tiny(builder, halves)

    return types.boolean(panel, paired), generate


@helper
def are_plain(values: Any, start: int, stop: int) -> bool:
    """Whether none of `values[start:stop]` is tiny."""
    found = False
    while start < stop:
        found |= _has_tiny(values + start, min(stop - start, 32))
        start = opaque(start + 32)
    return not found


@helper
def pair_up(panel: Any, count: int, paired: Any) -> bool:
    """Copy `count` numbers of a panel back to bfloat16, two to a word of `paired`. Gives whether none is tiny."""
    found = False
    for word in range(0, count // 2, 16):
        found |= _pair_up(panel + 2 * word, paired + word)
    return not found


@intrinsic
def add_pair(typing: Any, total: Any, values: Any, features: Any) -> Any:
    """`total + Σ values[n] * features[n]`, for a tuple of one or two places in a paired panel."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = cgutils.unpack_tuple(builder, args[2])
        both = builder.load(builder.bitcast(args[1], ir.IntType(16 * len(places)).as_pointer()), align=1)
        weights, sums, results = broadcast(builder, builder.zext(both, I32), 16), total.split(builder, args[0]), []
        for register in range(len(sums) // 2):
            # A lone term is paired with 0 * 0: a copy of its own feature would turn infinity into NaN.
            loaded = [builder.load(_halves_at(builder, place, register), align=1) for place in places]
            for half, lanes in enumerate(_ZIPS):
                zipped = shuffle(builder, loaded[0], loaded[1] if len(loaded) == 2 else _HALVES(None), lanes)
                results.append(_dot(builder, sums[2 * register + half], weights, zipped))
        return total.join(builder, results)

    return total(total, values, features), generate


@intrinsic
def pair_products(typing: Any, a: Any, others: Any) -> Any:
    """For each `b` of a tuple, a register whose lanes add up to `a · b`. All are features of paired panels."""
    result = Vector(Tile("float32", 16))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        products = []
        for b in cgutils.unpack_tuple(builder, args[1]):
            total = result.register(None)
            for registers in zip(a.split(builder, args[0]), a.split(builder, b)):
                total = _dot(builder, total, *registers)
            products.append(result.join(builder, [total]))
        return cgutils.pack_array(builder, products)

    return types.UniTuple(result, len(others))(a, others), generate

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
from sparsa.kernels.cpu.processor import FEATURES

_HALVES, _WORDS = ir.VectorType(I16, 32), ir.VectorType(I32, 16)
_LEAST = (127 - 56) << 7  # the bits of 2⁻⁵⁶
# `vpunpcklwd` and `vpunpckhwd`. A paired panel holds its tokens in the order that these put right.
_ZIPS = [[n // 8 * 8 + n % 8 // 2 + half + n % 2 * 32 for n in range(32)] for half in (0, 4)]
_HIGH_HALVES = [2 * (n // 8 * 4 + n % 4 + n % 8 // 4 * 16) + 1 for n in range(32)]


def multiplies_pairs(dtype: torch.dtype) -> bool:
    """Whether this processor has the instruction for `dtype`."""
    return dtype == torch.bfloat16 and "+avx512bf16" in FEATURES.split(",")


def _halves_at(builder: ir.IRBuilder, address: ir.Value, register: int = 0) -> ir.Value:
    return builder.gep(builder.bitcast(address, _HALVES.as_pointer()), [I64(register)])


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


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
        lanes = ir.VectorType(I64, 32)
        count = builder.insert_element(lanes(None), args[1], I32(0))
        mask = builder.icmp_signed("<", lanes(list(range(32))), _shuffle(builder, count, count, [0] * 32))
        operands = _halves_at(builder, args[0]), I32(1), mask, _HALVES(None)
        return _any_tiny(builder, call(builder, "llvm.masked.load.v32i16.p0", _HALVES, *operands))

    return types.boolean(values, types.int64), generate


@intrinsic
def _pair_up(typing: Any, panel: Any, paired: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = [builder.load(_halves_at(builder, args[0], register), align=1) for register in range(2)]
        halves = _shuffle(builder, *wide, _HIGH_HALVES)
        builder.store(halves, _halves_at(builder, args[1]), align=1)
        return _any_tiny(builder, halves)

    return types.boolean(panel, paired), generate


@helper
def are_plain(values: Any, start: int, stop: int) -> bool:
    """Whether none of `values[start:stop]` is tiny."""
    found = False
    while start < stop:
        found |= _has_tiny(values + start, stop - start)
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
def add_terms(typing: Any, total: Any, values: Any, features: Any) -> Any:
    """`total + Σ values[n] * features[n]`, for a tuple of one or two places in a paired panel."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = cgutils.unpack_tuple(builder, args[2])
        both = builder.load(builder.bitcast(args[1], ir.IntType(16 * len(places)).as_pointer()), align=1)
        weights = builder.insert_element(_WORDS(None), builder.zext(both, I32), I32(0))
        weights, sums, results = _shuffle(builder, weights, weights, [0] * 16), total.split(builder, args[0]), []
        for register in range(len(sums) // 2):
            # A lone term is paired with 0 * 0: a copy of its own feature would turn infinity into NaN.
            first, second, *_ = (
                *(builder.load(_halves_at(builder, p, register), align=1) for p in places),
                _HALVES(None),
            )
            for half, lanes in enumerate(_ZIPS):
                results.append(
                    _dot(builder, sums[2 * register + half], weights, _shuffle(builder, first, second, lanes))
                )
        return total.join(builder, results)

    return total(total, values, features), generate

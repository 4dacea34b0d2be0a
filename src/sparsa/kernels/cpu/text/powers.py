"""Powers of ten to 128 bits, and the unsigned arithmetic that converts between binary and decimal with them.

Doubles travel as their bits, so the conversions do not depend on the processor's rounding or flushing.
"""

import array
import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import I64

LEAST, GREATEST = -343, 324  # enough to read 19 digits of the least double, and to print it
FRACTION_BITS = 52
SLACK = 8  # bytes past the end of a text that a word may reach


class Powers(NamedTuple):
    """`10**n` for `n` up to 19; and from `LEAST` on, the first 128 bits of each power as two words, rounded down."""

    small: Any
    wide: Any


def _words(numbers: list[int]) -> array.array:
    return array.array("q", array.array("Q", numbers).tobytes())


@functools.cache
def powers() -> Powers:
    """The tables, for a kernel."""
    wide = []
    for exponent in range(LEAST, GREATEST + 1):
        scaled = 10**exponent << 128 if exponent >= 0 else (1 << 1400) // 10**-exponent
        wide += divmod(scaled >> scaled.bit_length() - 128, 1 << 64)
    return Powers(_words([10**n for n in range(20)]), _words(wide))


@helper
def log2_of_power(exponent: int) -> int:
    """`floor(log2(10**exponent))`."""
    return exponent * 1741647 >> 19


@intrinsic
def top_of_product(typing: Any, word: Any, high: Any, low: Any) -> Any:
    """The upper two words of `word * (high * 2**64 + low)`."""
    result, wide = types.UniTuple(types.uint64, 2), ir.IntType(128)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, high, low = (builder.zext(argument, wide) for argument in args)
        top = builder.add(builder.mul(word, high), builder.lshr(builder.mul(word, low), wide(64)))
        return context.make_tuple(builder, result, [builder.trunc(x, I64) for x in (builder.lshr(top, wide(64)), top)])

    return result(types.uint64, types.uint64, types.uint64), generate


@intrinsic
def load_word(typing: Any, text: Any) -> Any:
    """Eight characters, the first in the lowest byte."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(args[0], I64.as_pointer()), align=1)

    return types.uint64(text), generate


@intrinsic
def store_word(typing: Any, text: Any, word: Any) -> Any:
    """The inverse of `load_word`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.bitcast(args[0], I64.as_pointer()), align=1)

    return types.void(text, types.uint64), generate


@intrinsic
def distance(typing: Any, start: Any, end: Any) -> Any:
    """How many characters lie between two places in a text."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(builder.ptrtoint(args[1], I64), builder.ptrtoint(args[0], I64))

    return types.int64(start, end), generate

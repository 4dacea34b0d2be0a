"""The exponential on vectors, for softmax and its like."""

import math
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from sparsa.kernels.cpu.pointers import DOUBLE, FLOAT, I32, I64, constant, shaped_like
from sparsa.kernels.cpu.simd import lanewise, multiply_add


def _exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """`2**n * exp(r)` with `|r| <= log(2) / 2`, and `exp(r)` by its series to the last bit."""
    is_single = x.type.element == FLOAT
    integer, mantissa, bias, terms = (I32, 23, 127, 8) if is_single else (I64, 52, 1023, 14)
    # log(2) in two parts, the first so short that its product with n is exact.
    log2_high, log2_low = (0.693359375, -2.12194440e-4) if is_single else (0.693145751953125, 1.4286068203094173e-06)

    def number(value: float) -> ir.Constant:
        return constant(x.type, value)

    # Adding 1.5 * 2**mantissa rounds to an integer, and leaves it in the low bits.
    rounder = 1.5 * 2**mantissa + bias
    shifted = multiply_add(builder, 1, x, number(1 / math.log(2)), number(rounder))
    n = builder.fsub(shifted, number(rounder))
    r = multiply_add(builder, 1, n, number(-log2_low), multiply_add(builder, 1, n, number(-log2_high), x))
    series = number(1 / math.factorial(terms - 1))
    for term in reversed(range(terms - 1)):
        series = multiply_add(builder, 1, series, r, number(1 / math.factorial(term)))
    bits = builder.bitcast(shifted, shaped_like(integer, x.type))
    power = builder.bitcast(builder.shl(bits, constant(bits.type, mantissa)), x.type)
    underflows = builder.fcmp_ordered("<", x, number((1.5 - bias) * math.log(2)))
    return builder.select(underflows, number(0), builder.fmul(series, power))


@intrinsic
def exp(typing: Any, x: Any) -> Any:
    """The exponential of numbers that are at most zero."""
    return lanewise(x, 1, _exp) if x.register.element in (FLOAT, DOUBLE) else None

"""The entry-wise operations of a lowered program, on LLVM vectors of float or double.

Nothing here may be reordered or contracted: the gradient of a maximum computes each message again, and compares.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from llvmlite import ir

from sparsa.kernels.cpu.pointers import DOUBLE, FLOAT, I32, I64, call, pointer_to, shaped_like
from sparsa.kernels.cpu.simd import suffix

_ERF_IS_ONE = 6.0  # from here on, in either type


class Literal(ir.Value):
    """A constant vector, spelled out: llvmlite's own make an object for each lane, which is slow."""

    def __init__(self, kind: ir.VectorType, text: str) -> None:
        self.type, self.text = kind, text

    def get_reference(self) -> str:
        return self.text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def filled(kind: ir.VectorType, value: float) -> Literal:
    """`value` in each lane."""
    return Literal(kind, f"<{', '.join([str(kind.element(value))] * kind.count)}>")  # LLVM 15 has no `splat`


@functools.cache
def _erf_tail(terms: int) -> Sequence[float]:
    """The Chebyshev series of `erfc(x) * exp(x * x)` in `1 / x`, for `x` from 1 on."""
    start, odd = 1 / _ERF_IS_ONE, range(1, 2 * terms, 2)

    def cosine(multiple: int) -> float:
        return math.cos(math.pi * (multiple % (4 * terms)) / (2 * terms))

    values = [math.erfc(x) * math.exp(x * x) for x in [2 / (1 + start + (1 - start) * cosine(n)) for n in odd]]
    sums = [math.fsum([value * cosine(k * n) for value, n in zip(values, odd)]) for k in range(terms)]
    return [total * (2 if k else 1) / terms for k, total in enumerate(sums)]


class Arithmetic:
    """Emits operations at the end of one block. A method has the name of its operation, and takes numbers too."""

    def __init__(self, block: ir.Block, dtype: torch.dtype) -> None:
        self.builder, self.is_single = ir.IRBuilder(block), dtype == torch.float32
        self.element, self.integer = (FLOAT, I32) if self.is_single else (DOUBLE, I64)
        self.mantissa, self.bias = (23, 127) if self.is_single else (52, 1023)

    def _emit(self, instruction: Callable[..., ir.Value], *operands: ir.Value | float) -> ir.Value:
        kind = next(x.type for x in operands if isinstance(x, ir.Value))
        return instruction(*[x if isinstance(x, ir.Value) else filled(kind, x) for x in operands])

    def _intrinsic(self, name: str, *operands: ir.Value | float) -> ir.Value:
        def emit(*args: ir.Value) -> ir.Value:
            return call(self.builder, f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)

        return self._emit(emit, *operands)

    def add(self, a: ir.Value, b: ir.Value | float) -> ir.Value:
        return self._emit(self.builder.fadd, a, b)

    def sub(self, a: ir.Value | float, b: ir.Value | float) -> ir.Value:
        return self._emit(self.builder.fsub, a, b)

    def mul(self, a: ir.Value, b: ir.Value | float) -> ir.Value:
        return self._emit(self.builder.fmul, a, b)

    def div(self, a: ir.Value | float, b: ir.Value) -> ir.Value:
        return self._emit(self.builder.fdiv, a, b)

    def multiply_add(self, a: ir.Value | float, b: ir.Value | float, c: ir.Value | float) -> ir.Value:
        return self._intrinsic("fmuladd", a, b, c)

    def neg(self, x: ir.Value) -> ir.Value:
        return self.builder.fneg(x)

    def abs(self, x: ir.Value) -> ir.Value:
        return self._intrinsic("fabs", x)

    sqrt, floor = functools.partialmethod(_intrinsic, "sqrt"), functools.partialmethod(_intrinsic, "floor")
    sin, cos = functools.partialmethod(_intrinsic, "sin"), functools.partialmethod(_intrinsic, "cos")

    def _test(self, symbol: str, a: ir.Value, b: ir.Value | float) -> ir.Value:
        return self._emit(functools.partial(self.builder.fcmp_ordered, symbol), a, b)

    def _choose(self, mask: ir.Value, then: ir.Value | float, otherwise: ir.Value | float) -> ir.Value:
        kind = shaped_like(self.element, mask.type)
        return self.builder.select(
            mask, *[x if isinstance(x, ir.Value) else filled(kind, x) for x in (then, otherwise)]
        )

    def _truth(self, symbol: str, a: ir.Value, b: ir.Value) -> ir.Value:
        mask = self._test(symbol, a, b)
        truth = self._choose(mask, 1.0, 0.0)
        truth.truth_mask = mask  # `where` takes this, and the numbers are then never made
        return truth

    lt, le = functools.partialmethod(_truth, "<"), functools.partialmethod(_truth, "<=")
    eq = functools.partialmethod(_truth, "==")

    def where(self, condition: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
        return self._choose(getattr(condition, "truth_mask", None) or self._test("!=", condition, 0.0), then, otherwise)

    def better(self, new: ir.Value, best: ir.Value, is_max: bool) -> ir.Value:
        """The greater or lesser, or NaN if either is."""
        kept = self._choose(self._test(">" if is_max else "<", new, best), new, best)
        return self._choose(self.builder.fcmp_unordered("uno", new, new), new, kept)

    def widened(self, stored: ir.Value, dtype: torch.dtype) -> ir.Value:
        """Numbers of `dtype` as they lie in memory, in the type to compute in."""
        value = pointer_to(dtype).widen(self.builder, stored)
        kind = shaped_like(self.element, value.type)
        return value if value.type == kind else self.builder.fpext(value, kind)

    def narrowed(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        """The inverse of `widened`."""
        if not self.is_single and dtype != torch.float64:
            value = self.builder.fptrunc(value, shaped_like(FLOAT, value.type))
        return pointer_to(dtype).narrow(self.builder, value)

    def _polynomial(self, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
        total: ir.Value | float = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = self.multiply_add(total, x, coefficient)
        return total

    def _bits(self, x: ir.Value) -> ir.Value:
        return self.builder.bitcast(x, shaped_like(self.integer, x.type))

    def exp(self, x: ir.Value) -> ir.Value:
        """`2**n * exp(r)`, where `|r| <= log(2) / 2`. The power comes in halves, to reach the extremes."""
        builder, limit = self.builder, (self.bias + self.mantissa + 2) * math.log(2)
        x = self._choose(self._test(">", x, limit), limit, x)
        x = self._choose(self._test("<", x, -limit), -limit, x)
        rounder = 1.5 * 2**self.mantissa + 2 * self.bias  # adding it leaves an integer in the low bits
        shifted = self.multiply_add(x, 1 / math.log(2), rounder)
        n, high = self.sub(shifted, rounder), 2839 / 4096  # so short a part of log(2) that its product is exact
        r = self.multiply_add(n, -3.19461849453094172e-05, self.multiply_add(n, -high, x))
        series = self._polynomial(r, [1 / math.factorial(k) for k in range(8 if self.is_single else 14)])
        both = self._bits(shifted)
        half = self._emit(builder.lshr, both, 1)
        for exponent in (half, builder.sub(both, half)):
            series = self.mul(series, builder.bitcast(self._emit(builder.shl, exponent, self.mantissa), x.type))
        return series

    def log(self, x: ir.Value) -> ir.Value:
        """`n * log(2) + 2 * atanh((m - 1) / (m + 1))`, where `x = m * 2**n` and `m` is from about 0.7 to 1.4."""
        builder, is_tiny = self.builder, self._test("<", x, 2.0 ** (1 - self.bias))
        bits = self._bits(self._choose(is_tiny, self.mul(x, 2.0**self.mantissa), x))
        lowest = ((self.bias - 1) << self.mantissa) + int((math.sqrt(2) - 1) * 2**self.mantissa)
        n = self._emit(builder.ashr, self._emit(builder.sub, bits, lowest), self.mantissa)
        m = builder.bitcast(builder.sub(bits, self._emit(builder.shl, n, self.mantissa)), x.type)
        n = self.sub(builder.sitofp(n, x.type), self._choose(is_tiny, float(self.mantissa), 0.0))
        s = self.div(self.sub(m, 1.0), self.add(m, 1.0))
        series = self._polynomial(self.mul(s, s), [2 / (2 * k + 1) for k in range(5 if self.is_single else 11)])
        result = self._choose(self._test("<", x, math.inf), self.multiply_add(n, math.log(2), self.mul(s, series)), x)
        return self._choose(
            self._test(">", x, 0.0), result, self._choose(self._test("==", x, 0.0), -math.inf, math.nan)
        )

    def erf(self, x: ir.Value) -> ir.Value:
        """Its power series up to 1, and then `1 - exp(-x * x)` times a smooth function of `1 / x`."""
        terms = range(11 if self.is_single else 18)
        series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in terms]
        size, square, start = self.abs(x), self.mul(x, x), 1 / _ERF_IS_ONE
        # Clenshaw's recurrence, on twice `1 / x` moved to [-1, 1].
        twice = self.sub(self.div(4 / (1 - start), size), 2 * (1 + start) / (1 - start))
        first, *others = _erf_tail(10 if self.is_single else 28)
        newer = older = filled(x.type, 0.0)
        for coefficient in reversed(others):
            newer, older = self.multiply_add(twice, newer, self.sub(coefficient, older)), newer
        tail = self.multiply_add(self.mul(twice, 0.5), newer, self.sub(first, older))
        far = self._intrinsic("copysign", self.sub(1.0, self.mul(tail, self.exp(self.neg(square)))), x)
        return self._choose(self._test("<", size, 1.0), self.mul(x, self._polynomial(square, series)), far)

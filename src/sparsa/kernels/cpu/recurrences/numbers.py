"""The operations of a step on registers of real or complex numbers."""

from collections.abc import Callable

from llvmlite import ir

from sparsa.kernels.cpu.pointers import call, constant
from sparsa.kernels.recurrences.recording import Value

Number = tuple[ir.Value, ...]  # the real parts, and the imaginary ones if it has any; or a mask


class Numbers:
    """Emits values. `known` has those of reads and dots by their name and number; `load` gives any other."""

    def __init__(self, builder: ir.IRBuilder, register: ir.VectorType, load: Callable[[Value], Number]) -> None:
        self.builder, self.register, self.load = builder, register, load
        self.known: dict[Value | tuple[str, int], Number] = {}

    def __call__(self, value: Value | float) -> Number:
        if not isinstance(value, Value):
            return (constant(self.register, float(value)),)
        key = value if value.operands else (value.name, value.number)
        if key not in self.known:
            self.known[key] = (
                getattr(self, value.op)(*map(self, value.operands)) if value.operands else self.load(value)
            )
        return self.known[key]

    def padded(self, a: Number, parts: int) -> Number:
        assert len(a) <= parts, "a real variable cannot hold a complex number"
        return (*a, self.register(None))[:parts]

    def add(self, a: Number, b: Number) -> Number:
        sums = tuple(self.builder.fadd(x, y, flags=["contract"]) for x, y in zip(a, b))
        return (*sums, *a[len(sums) :], *b[len(sums) :])

    def neg(self, a: Number) -> Number:
        return tuple(map(self.builder.fneg, a))

    def sub(self, a: Number, b: Number) -> Number:
        return self.add(a, self.neg(b))

    def mul(self, a: Number, b: Number) -> Number:
        if len(a) == 2:
            real, imaginary = self.mul(a[:1], b), self.mul(a[1:], b)
            return (*real, *imaginary) if len(b) == 1 else self.add(real, (*self.neg(imaginary[1:]), imaginary[0]))
        return tuple(self.builder.fmul(a[0], part, flags=["contract"]) for part in b)

    def div(self, a: Number, b: Number) -> Number:
        if len(b) == 2:
            size = self.abs(b)
            return self.div(self.mul(a, self.div(self.conj(b), size)), size)
        return tuple(self.builder.fdiv(part, b[0]) for part in a)

    def real(self, a: Number) -> Number:
        return a[:1]

    def conj(self, a: Number) -> Number:
        return (a[0], *self.neg(a[1:]))

    def _intrinsic(self, name: str, x: ir.Value) -> Number:
        suffix = f"v{self.register.count}{self.register.element.intrinsic_name}"
        return (call(self.builder, f"llvm.{name}.{suffix}", self.register, x),)

    def sqrt(self, a: Number) -> Number:
        return self._intrinsic("sqrt", *a)

    def abs(self, a: Number) -> Number:
        if len(a) == 1:
            return self._intrinsic("fabs", *a)
        scale = self.add(self.abs(a[:1]), self.abs(a[1:]))  # as the squares could leave the range
        unit = self.div(a, self.where(scale, self.greater(scale, self(0)), self(1)))
        return self.mul(scale, self.sqrt(self.real(self.mul(self.conj(unit), unit))))

    def greater(self, a: Number, b: Number) -> Number:
        return (self.builder.fcmp_ordered(">", *a, *b),)

    def both(self, a: Number, b: Number) -> Number:
        return (self.builder.and_(*a, *b),)

    def either(self, a: Number, b: Number) -> Number:
        return (self.builder.or_(*a, *b),)

    def where(self, a: Number, mask: Number, b: Number) -> Number:
        parts = max(len(a), len(b))
        return tuple(self.builder.select(*mask, *pair) for pair in zip(self.padded(a, parts), self.padded(b, parts)))

"""Raw memory for kernels: no bounds, no reference counts, and conversion to the accumulator type on the way."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from sparsa.kernels.cpu.processor import CONVERTS_FLOAT16

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
HALF, FLOAT, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()

# A torch dtype's name: the LLVM type of its parts in memory, and the Numba type that kernels compute in.
ELEMENTS = {
    "bool": (I8, types.int64),
    "uint8": (I8, types.int64),
    "int8": (I8, types.int64),
    "int16": (I16, types.int64),
    "int32": (I32, types.int64),
    "int64": (I64, types.int64),
    "bfloat16": (I16, types.float32),
    "float16": (HALF if CONVERTS_FLOAT16 else I16, types.float32),
    "float32": (FLOAT, types.float32),
    "float64": (DOUBLE, types.float64),
    "complex64": (FLOAT, types.complex64),
    "complex128": (DOUBLE, types.complex128),
}


def shaped_like(element: ir.Type, model: ir.Type) -> ir.Type:
    """`element`, or a vector of it if `model` is a vector."""
    return ir.VectorType(element, model.count) if isinstance(model, ir.VectorType) else element


def constant(of: ir.Type, value: float) -> ir.Constant:
    """`value` as a scalar, or in each lane of a vector."""
    return of([value] * of.count if isinstance(of, ir.VectorType) else value)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def fetch_line(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Ask for the cache line at `address`, to be read."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(address, I8.as_pointer()), I32(0), I32(3), I32(1))


def _from_float16_bits(builder: ir.IRBuilder, half: ir.Value) -> ir.Value:
    words, floats = shaped_like(I32, half.type), shaped_like(FLOAT, half.type)
    word, bits = functools.partial(constant, words), builder.zext(half, words)
    size = builder.and_(bits, word(0x7FFF))
    # The exponent's bias goes from 15 to 127; that of infinity and NaN stays all ones.
    bias = builder.select(builder.icmp_signed(">=", size, word(0x7C00)), word(224 << 23), word(112 << 23))
    normal = builder.add(builder.shl(size, word(13)), bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, floats), constant(floats, 2.0**-24)), words)
    magnitude = builder.select(builder.icmp_signed("<", size, word(0x400)), subnormal, normal)
    return builder.bitcast(builder.or_(magnitude, builder.shl(builder.xor(bits, size), word(16))), floats)


def _rounded_shift(builder: ir.IRBuilder, bits: ir.Value, places: int) -> ir.Value:
    """`bits >> places`, rounded to nearest even."""
    word = functools.partial(constant, bits.type)
    odd = builder.and_(builder.lshr(bits, word(places)), word(1))
    return builder.lshr(builder.add(bits, builder.add(odd, word((1 << places - 1) - 1))), word(places))


def _to_float16_bits(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    words = shaped_like(I32, value.type)
    word, bits = functools.partial(constant, words), builder.bitcast(value, words)
    size = builder.and_(bits, word(0x7FFFFFFF))
    half = _rounded_shift(builder, builder.sub(size, word(112 << 23)), 13)
    # The floats just above 0.5 are as far apart as float16's subnormals, so adding it does the rounding.
    lifted = builder.bitcast(builder.fadd(builder.bitcast(size, value.type), constant(value.type, 0.5)), words)
    half = builder.select(builder.icmp_signed("<", size, word(113 << 23)), builder.sub(lifted, word(126 << 23)), half)
    half = builder.select(builder.icmp_signed(">=", size, word(143 << 23)), word(0x7C00), half)
    half = builder.select(builder.fcmp_unordered("uno", value, value), word(0x7E00), half)
    return builder.trunc(builder.or_(half, builder.lshr(builder.xor(bits, size), word(16))), shaped_like(I16, words))


class Pointer(types.Type):
    """The address of a tensor's elements. It supports `p[i]`, `p[i] = x` and `p + n`."""

    def __init__(self, element: str) -> None:
        self.element = element
        self.stored, self.dtype = ELEMENTS[element]
        self.parts = 2 if element.startswith("complex") else 1
        super().__init__(f"Pointer({element})")

    def at(self, builder: ir.IRBuilder, address: ir.Value, offset: ir.Value) -> ir.Value:
        return builder.gep(address, [builder.mul(offset, I64(self.parts))])

    def widen(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        """A scalar or vector as it was loaded, in the type to compute in."""
        if self.element == "bfloat16":
            bits = builder.zext(value, shaped_like(I32, value.type))
            return builder.bitcast(builder.shl(bits, constant(bits.type, 16)), shaped_like(FLOAT, value.type))
        if self.element == "float16":
            floats = shaped_like(FLOAT, value.type)
            return builder.fpext(value, floats) if CONVERTS_FLOAT16 else _from_float16_bits(builder, value)
        if self.dtype == types.int64 and self.stored != I64:
            extend = builder.zext if self.element in ("bool", "uint8") else builder.sext
            return extend(value, shaped_like(I64, value.type))
        return value

    def narrow(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        """The inverse of `widen`, rounding to nearest even."""
        stored = shaped_like(self.stored, value.type)
        if self.element == "bfloat16":
            rounded = _rounded_shift(builder, builder.bitcast(value, shaped_like(I32, value.type)), 16)
            is_nan = builder.fcmp_unordered("uno", value, value)
            return builder.trunc(builder.select(is_nan, constant(rounded.type, 0x7FC0), rounded), stored)
        if self.element == "float16":
            return builder.fptrunc(value, stored) if CONVERTS_FLOAT16 else _to_float16_bits(builder, value)
        if self.element == "bool":
            return builder.zext(builder.icmp_signed("!=", value, constant(value.type, 0)), stored)
        return value if stored == value.type else builder.trunc(value, stored)


def pointer_to(dtype: torch.dtype) -> Pointer:
    """The type of the address of a tensor of `dtype`."""
    return Pointer(str(dtype).removeprefix("torch."))


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, pointer.stored.as_pointer())


def _typed_as(symbol: Callable, signature: Callable[[Pointer], Signature]) -> None:
    """Type an operator on a pointer and an integer. `overload` would compile a function for each kind of pointer."""

    @infer_global(symbol)
    class Operator(AbstractTemplate):
        def generic(self, args: tuple, kwargs: dict) -> Signature | None:
            return signature(args[0]) if isinstance(args[0], Pointer) else None


_typed_as(operator.getitem, lambda pointer: pointer.dtype(pointer, types.int64))
_typed_as(operator.setitem, lambda pointer: types.void(pointer, types.int64, pointer.dtype))
_typed_as(operator.add, lambda pointer: pointer(pointer, types.int64))


@lower_builtin(operator.getitem, Pointer, types.int64)
def _read(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
    pointer = signature.args[0]
    address = pointer.at(builder, *args)
    if pointer.parts == 2:
        address = builder.bitcast(address, context.get_value_type(pointer.dtype).as_pointer())
    return pointer.widen(builder, builder.load(address))


@lower_builtin(operator.setitem, Pointer, types.int64, types.Any)
def _write(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> None:
    pointer = signature.args[0]
    narrowed = args[2] if pointer.parts == 2 else pointer.narrow(builder, args[2])
    builder.store(narrowed, builder.bitcast(pointer.at(builder, *args[:2]), narrowed.type.as_pointer()))


@lower_builtin(operator.add, Pointer, types.int64)
def _advance(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
    return args[0] if signature.args[0] == types.none else signature.args[0].at(builder, *args)


@intrinsic
def advance(typing: Any, pointer: Any, offset: Any) -> Any:
    """`pointer + offset`, where `None` stays `None`."""
    return pointer(pointer, types.int64), _advance


@intrinsic
def through(typing: Any, table: Any, index: Any) -> Any:
    """`table[index]`, where `None` is the identity."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[1] if table == types.none else table.widen(builder, builder.load(table.at(builder, *args)))

    return types.int64(table, types.int64), generate


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any) -> Any:
    """Ask for the cache line at `pointer + offset`. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if pointer != types.none:
            fetch_line(builder, pointer.at(builder, *args))

    return types.void(pointer, types.int64), generate


@intrinsic(prefer_literal=True)
def stack_zeros(typing: Any, count: Any) -> Any:
    """A constant number of int64 zeros on the stack."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = cgutils.alloca_once(builder, I64, size=count.literal_value)
        cgutils.memset(builder, address, I64(8 * count.literal_value), 0)
        return address

    return Pointer("int64")(count), generate

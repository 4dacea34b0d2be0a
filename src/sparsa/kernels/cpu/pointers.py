"""Raw memory for kernels: no bounds, no reference counts, and conversion to the accumulator type on the way."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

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
    "float16": (HALF, types.float32),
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
            return builder.fpext(value, shaped_like(FLOAT, value.type))
        if self.dtype == types.int64 and self.stored != I64:
            extend = builder.zext if self.element in ("bool", "uint8") else builder.sext
            return extend(value, shaped_like(I64, value.type))
        return value

    def narrow(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        """The inverse of `widen`, rounding to nearest even."""
        stored = shaped_like(self.stored, value.type)
        if self.element == "bfloat16":
            bits = builder.bitcast(value, shaped_like(I32, value.type))
            sixteen = constant(bits.type, 16)
            odd = builder.and_(builder.lshr(bits, sixteen), constant(bits.type, 1))
            rounded = builder.lshr(builder.add(bits, builder.add(odd, constant(bits.type, 0x7FFF))), sixteen)
            is_nan = builder.fcmp_unordered("uno", value, value)
            return builder.trunc(builder.select(is_nan, constant(bits.type, 0x7FC0), rounded), stored)
        if self.element == "float16":
            return builder.fptrunc(value, stored)
        if self.element == "bool":
            return builder.zext(builder.icmp_signed("!=", value, constant(value.type, 0)), stored)
        return value if stored == value.type else builder.trunc(value, stored)


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, pointer.stored.as_pointer())


@intrinsic
def _read(typing: Any, pointer: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = pointer.at(builder, *args)
        if pointer.parts == 2:
            address = builder.bitcast(address, context.get_value_type(pointer.dtype).as_pointer())
        return pointer.widen(builder, builder.load(address))

    return pointer.dtype(pointer, types.int64), generate


@intrinsic
def _write(typing: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        narrowed = args[2] if pointer.parts == 2 else pointer.narrow(builder, args[2])
        builder.store(narrowed, builder.bitcast(pointer.at(builder, *args[:2]), narrowed.type.as_pointer()))

    return types.void(pointer, types.int64, pointer.dtype), generate


@intrinsic
def advance(typing: Any, pointer: Any, offset: Any) -> Any:
    """`pointer + offset`, where `None` stays `None`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return args[0] if pointer == types.none else pointer.at(builder, *args)

    return pointer(pointer, types.int64), generate


@overload(operator.getitem, strict=False)
def _getitem(pointer: Any, offset: Any) -> Any:
    if isinstance(pointer, Pointer):
        return lambda pointer, offset: _read(pointer, offset)


@overload(operator.setitem, strict=False)
def _setitem(pointer: Any, offset: Any, value: Any) -> Any:
    if isinstance(pointer, Pointer):
        return lambda pointer, offset, value: _write(pointer, offset, value)


@overload(operator.add, strict=False)
def _add(pointer: Any, offset: Any) -> Any:
    if isinstance(pointer, Pointer):
        return lambda pointer, offset: advance(pointer, offset)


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
            address = builder.bitcast(pointer.at(builder, *args), I8.as_pointer())
            call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    return types.void(pointer, types.int64), generate


@intrinsic
def trailing_zeros(typing: Any, word: Any) -> Any:
    """The position of the lowest set bit of a non-zero word."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(args[0], ir.IntType(1)(1))


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    """The number of set bits in a word."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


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

"""Random numbers for kernels: those of `kernels/randomness.py`, one at a time.

They are written in LLVM's terms because Numba takes it that a signed product never overflows.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core.typing.templates import Signature
from numba.extending import intrinsic

from sparsa.kernels.cpu.pointers import DOUBLE, I64
from sparsa.kernels.randomness import GOLDEN, ROUNDS

_I128 = ir.IntType(128)
_Typed = tuple[Signature, Callable[..., ir.Value]]


def _mixed(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    for places, factor in ROUNDS:
        word = builder.mul(builder.xor(word, builder.lshr(word, I64(places))), I64(factor))
    return word


def _word(builder: ir.IRBuilder, stream: ir.Value, draw: ir.Value) -> ir.Value:
    return _mixed(builder, builder.add(stream, builder.mul(builder.add(draw, I64(1)), I64(GOLDEN))))


def _below(builder: ir.IRBuilder, stream: ir.Value, draw: ir.Value, bound: ir.Value) -> ir.Value:
    word, wide = _word(builder, stream, draw), builder.zext(bound, _I128)
    product, start = builder.mul(builder.zext(word, _I128), wide), builder.block
    # The fraction's second word can carry into the result only once in 2⁶⁴ / bound draws.
    with builder.if_then(builder.icmp_unsigned(">", builder.trunc(product, I64), builder.not_(bound)), likely=False):
        tail = builder.mul(builder.zext(_mixed(builder, builder.add(word, stream)), _I128), wide)
        refined, rare = builder.add(product, builder.lshr(tail, _I128(64))), builder.block
    exact = builder.phi(_I128)
    exact.add_incoming(product, start)
    exact.add_incoming(refined, rare)
    return builder.trunc(builder.lshr(exact, _I128(64)), I64)


def _unit(builder: ir.IRBuilder, stream: ir.Value, draw: ir.Value) -> ir.Value:
    steps = builder.sitofp(builder.lshr(_word(builder, stream, draw), I64(12)), DOUBLE)
    return builder.fmul(builder.fadd(steps, DOUBLE(0.5)), DOUBLE(2.0**-52))


def _typed(result: types.Type, count: int, emit: Callable[..., ir.Value]) -> _Typed:
    return result(*[types.int64] * count), lambda context, builder, signature, args: emit(builder, *args)


@intrinsic
def random_word(typing: object, stream: types.Type, draw: types.Type) -> _Typed:
    """64 random bits: draw number `draw` of `stream`."""
    return _typed(types.int64, 2, _word)


stream_of = random_word  # `stream_of(seed, index)`: the stream of a row or a walk


@intrinsic
def random_below(typing: object, stream: types.Type, draw: types.Type, bound: types.Type) -> _Typed:
    """A uniform integer in `range(bound)`."""
    return _typed(types.int64, 3, _below)


@intrinsic
def random_unit(typing: object, stream: types.Type, draw: types.Type) -> _Typed:
    """A uniform float64 strictly between 0 and 1."""
    return _typed(types.float64, 2, _unit)

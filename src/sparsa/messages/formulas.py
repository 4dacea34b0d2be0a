"""Torch's entry-wise functions as terms, under torch's names and with its arguments. Kinks follow torch too."""

import functools
import math
import operator
from collections.abc import Callable

import torch

from sparsa.kernels.messages.expression import Operand, Term, Unfusable, apply, equal, where
from sparsa.messages.rewrites import added

Formula = Callable[..., Term]


def _op(name: str) -> Formula:
    return lambda input: apply(name, input)


exp, expm1, log, log1p, sqrt, sigmoid, tanh, floor = map(_op, "exp expm1 log log1p sqrt sigmoid tanh floor".split())
_POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def power(input: Term, exponent: Term) -> Term:
    if exponent.op == "number" and exponent.detail in _POWERS:
        return _POWERS[exponent.detail](input)
    return apply("pow", input, exponent)


def _divide(input: Term, other: Term, *, rounding_mode: str | None = None) -> Term:
    if rounding_mode is not None:
        raise Unfusable
    return input / other


_is_clamped = operator.le if torch.__version__ >= "2.14" else operator.lt  # 2.14 gives a bound itself no gradient


def _clamp(input: Term, min: Term | None = None, max: Term | None = None) -> Term:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds or any([bound.op != "number" or math.isnan(bound.detail) for bound in bounds]):
        raise Unfusable
    input = input if min is None else where(_is_clamped(input, min), min, input)
    return input if max is None else where(_is_clamped(max, input), max, input)


def _hardtanh(input: Term, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Term:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def _elu(input: Term, alpha: Operand = 1.0, inside: Formula = lambda x: x) -> Term:
    # The branch not taken must stay finite, or its gradient would be 0 * inf.
    return where(input > 0, input, expm1(inside(where(input > 0, 0, input))) * alpha)


def _softplus(input: Term, beta: Operand = 1.0, threshold: Operand = 20.0) -> Term:
    is_linear = input * beta > threshold
    return where(is_linear, input, log1p(exp(where(is_linear, 0, input * beta))) / beta)


def _gelu(input: Term, approximate: str = "none") -> Term:
    if approximate == "none":
        return input * 0.5 * (apply("erf", input * math.sqrt(0.5)) + 1)
    if approximate != "tanh":
        raise Unfusable
    return input * 0.5 * (tanh((input + input * input * input * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _not(input: Term) -> Term:
    return equal(input, 0)


def _with_aliases(table: dict[str, Formula]) -> dict[str, Formula]:
    return {name: formula for names, formula in table.items() for name in names.split()}


# The result has the operands' common type, which must be a floating-point one.
ARITHMETIC = _with_aliases(
    {name: _op(name) for name in "exp expm1 log log1p sqrt tanh sin cos erf floor".split()}
    | {
        "add __radd__": lambda input, other, *, alpha=None: added(input, other if alpha is None else other * alpha),
        "sub subtract": lambda input, other, *, alpha=None: input - (other if alpha is None else other * alpha),
        "rsub __rsub__": lambda input, other: other - input,
        "mul multiply __rmul__": lambda input, other: input * other,
        "div divide true_divide": _divide,
        "__rtruediv__": lambda input, other: other / input,
        "pow __pow__": power,
        "__rpow__": lambda input, other: power(other, input),
        "addcmul": lambda input, tensor1, tensor2, *, value=1.0: input + tensor1 * value * tensor2,
        "addcdiv": lambda input, tensor1, tensor2, *, value=1.0: input + tensor1 * value / tensor2,
        "lerp": lambda input, end, weight: input + weight * (end - input),
        "maximum": lambda input, other: apply("maximum", input, other),
        "minimum": lambda input, other: -apply("maximum", -input, -other),
        "clamp clip": _clamp,
        "clamp_min": lambda input, min: _clamp(input, min),
        "clamp_max": lambda input, max: _clamp(input, None, max),
        "masked_fill": lambda input, mask, value: where(mask, value, input),
        "where": lambda condition, input, other: where(condition, input, other),
        "neg negative __neg__": _op("neg"),
        "abs absolute __abs__": _op("abs"),
        "sign": lambda input: (input > 0) - (input < 0),
        "ceil": lambda input: -floor(-input),
        "square": _POWERS[2],
        "rsqrt": _POWERS[-0.5],
        "reciprocal": _POWERS[-1],
        "log2": lambda input: log(input) / math.log(2),
        "log10": lambda input: log(input) / math.log(10),
        "sigmoid expit": sigmoid,
        "relu": lambda input: where(input <= 0, 0, input),
        "leaky_relu": lambda input, negative_slope=0.01: where(input > 0, input, input * negative_slope),
        "hardtanh": _hardtanh,
        "relu6": functools.partial(_hardtanh, min_val=0.0, max_val=6.0),
        "elu": lambda input, alpha=1.0: _elu(input, alpha),
        "celu": lambda input, alpha=1.0: _elu(input, alpha, lambda x: x / alpha),
        "selu": lambda input: _elu(input, 1.6732632423543772) * 1.0507009873554805,
        "softplus": _softplus,
        "logsigmoid": lambda input: -_softplus(-input, 1.0, 40.0),
        "silu": lambda input: input * sigmoid(input),
        "mish": lambda input: input * tanh(_softplus(input)),
        "gelu": _gelu,
    }
)

# The result is bool, and the operands are compared in their common type.
COMPARISONS = _with_aliases(
    {
        "lt less __lt__": lambda input, other: input < other,
        "le less_equal __le__": lambda input, other: input <= other,
        "gt greater __gt__": lambda input, other: input > other,
        "ge greater_equal __ge__": lambda input, other: input >= other,
        "eq __eq__": lambda input, other: equal(input, other),
        "ne not_equal __ne__": lambda input, other: _not(equal(input, other)),
        "isnan": lambda input: _not(equal(input, input)),
        "isinf": lambda input: equal(apply("abs", input), math.inf),
        "isfinite": lambda input: apply("abs", input) < math.inf,
    }
)

# The operands and the result are bool.
LOGIC = _with_aliases(
    {
        "logical_not bitwise_not __invert__": _not,
        "logical_and bitwise_and __and__": lambda input, other: input * other,
        "logical_or bitwise_or __or__": lambda input, other: input + other > 0,
        "logical_xor bitwise_xor __xor__": lambda input, other: _not(equal(input, other)),
    }
)

"""A program as emitters take it: few operations, on flat vectors, with each broadcast and sum spelled out.

`spread` and `total` have the detail `(outer, count, inner)`. The first repeats `(outer, inner)` to
`(outer, count, inner)`, and the second sums that back. All arguments of an entry-wise step have its size.
"""

import math
from collections.abc import Callable

import torch

from sparsa.kernels.messages.expression import Program, Shape, Term, apply, equal, padded, program_of, where


def _expm1(x: Term, dtype: torch.dtype) -> Term:
    """Near 0, where `exp(x) - 1` would cancel, its series to the last bit."""
    terms = 9 if dtype == torch.float32 else 15
    series = x * (1 / math.factorial(terms))
    for power in range(terms - 1, 0, -1):
        series = (series + 1 / math.factorial(power)) * x
    return where(apply("abs", x) < 0.5, series, apply("exp", x) - 1)


def _log1p(x: Term, _: torch.dtype) -> Term:
    """The quotient undoes the rounding of `1 + x`."""
    near = x + 1
    return where(equal(near, 1) + equal(x, math.inf), x, apply("log", near) * (x / (near - 1)))


def _tanh(x: Term, dtype: torch.dtype) -> Term:
    grown = _expm1(where(x > 20, 40, x + x), dtype)  # from 20 on it is 1 in any type
    return grown / (grown + 2)


def _pow(x: Term, y: Term, _: torch.dtype) -> Term:
    base, half = apply("abs", x), y * 0.5
    size = where(equal(y, 0) + equal(base, 1), 1, apply("exp", y * apply("log", base)))
    signed = where(equal(apply("floor", half), half), size, -size)
    return where(x < 0, where(equal(apply("floor", y), y), signed, math.nan), size)


_FORMULAS: dict[str, Callable[..., Term]] = {
    "detach": lambda x, _: x,
    "maximum": lambda a, b, _: where(a < b, b, where(equal(b, b), a, b)),
    "sigmoid": lambda x, _: 1 / (apply("exp", -x) + 1),
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "pow": _pow,
}


def _runs(small: Shape, large: Shape) -> list[tuple[int, int, int]]:
    """The spreads that broadcast `small` to `large`, the innermost first."""
    small, runs, inner, dim = padded(small, len(large)), [], 1, len(large)
    while dim:
        count = 1
        while dim and small[dim - 1] == 1:
            count, dim = count * large[dim - 1], dim - 1
        if count > 1:
            runs.append((math.prod(small[:dim]), count, inner))
        if dim:
            inner, dim = inner * count * large[dim - 1], dim - 1
    return runs


def _spread(flat: Term, small: Shape, large: Shape) -> Term:
    for run in _runs(small, large):
        flat = Term("spread", (flat,), (math.prod(run),), run)
    return flat


def _lowered(term: Term, args: list[Term], dtype: torch.dtype) -> Term:
    op, size = term.op, (term.size,)
    if op == "view" or (op == "round" and term.detail == dtype):
        return args[0]
    if op == "sum":
        (flat,) = args
        for outer, count, inner in reversed(_runs(term.shape, term.args[0].shape)):
            flat = Term("total", (flat,), (outer * inner,), (outer, count, inner))
        return flat
    args = [_spread(flat, arg.shape, term.shape) for flat, arg in zip(args, term.args)]
    if op == "expand":
        return args[0]
    return _FORMULAS[op](*args, dtype) if op in _FORMULAS else Term(op, tuple(args), size, term.detail)


def lowered(program: Program) -> Program:
    """The same outputs in flat steps. A constant that a formula brings in has the shape `()`, and fits any size."""
    flat: dict[Term, Term] = {}

    def lower(term: Term) -> Term:
        if term not in flat:
            flat[term] = _lowered(term, [lower(arg) for arg in term.args], program.dtype)
        return flat[term]

    terms = [lower(term) for term in program.terms()]  # in order, so that the recursion stays shallow
    return program_of([terms[result] for result in program.results], program.outputs, program.dtype)

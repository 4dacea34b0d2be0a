"""The derivative of each operation, and the program that gives a program's gradients."""

import functools
import math
from collections.abc import Callable

import torch

from sparsa.kernels.messages.expression import (
    PROGRAMS_KEPT,
    ROW,
    Output,
    Program,
    Term,
    apply,
    equal,
    expanded,
    in_order,
    program_of,
    summed,
    viewed,
    where,
)


def _winner(grad: Term, wins: Term, a: Term, b: Term) -> Term:
    return where(equal(a, b), grad * 0.5, where(wins, grad, 0))


def _by_exponent(grad: Term, out: Term, a: Term, b: Term) -> Term:
    return grad * where(equal(a, 0) * (b >= 0), 0, out * apply("log", a))


# `rule(grad, result, *arguments)` is the gradient of one argument; `None` where it has none. Kinks follow torch.
DERIVATIVES: dict[str, tuple[Callable[..., Term] | None, ...]] = {
    "add": (lambda g, *_: g, lambda g, *_: g),
    "sub": (lambda g, *_: g, lambda g, *_: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * (y / b))),
    "pow": (lambda g, y, a, b: where(equal(b, 0), 0, g * (b * apply("pow", a, b - 1))), _by_exponent),
    "maximum": (lambda g, y, a, b: _winner(g, 1 - (a < b), a, b), lambda g, y, a, b: _winner(g, 1 - (b < a), a, b)),
    "where": (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    "neg": (lambda g, *_: -g,),
    "abs": (lambda g, y, x: g * ((x > 0) - (x < 0)),),
    "sqrt": (lambda g, y, x: g / (y + y),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sigmoid": (lambda g, y, x: g * (y * (1 - y)),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sin": (lambda g, y, x: g * apply("cos", x),),
    "cos": (lambda g, y, x: -(g * apply("sin", x)),),
    "erf": (lambda g, y, x: g * (apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))),),
    "round": (lambda g, *_: g,),
    "view": (lambda g, y, x: viewed(g, x.shape),),
    "expand": (lambda g, *_: g,),
    "sum": (lambda g, y, x: expanded(g, x.shape),),
}
CONSTANT_OPS = frozenset(["lt", "le", "eq", "floor", "detach"])


def _total(terms: list[Term]) -> Term:
    return functools.reduce(Term.__add__, terms)


def _cotangents(seeds: list[tuple[Term, Term]], wanted: Callable[[Term], bool]) -> dict[Term, Term]:
    """The gradient of each wanted input that the results reach, given pairs of a result and its gradient."""
    terms = list(in_order([result for result, _ in seeds]))
    active: set[Term] = set()
    for term in terms:
        if wanted(term) if term.op == "input" else term.op not in CONSTANT_OPS and not active.isdisjoint(term.args):
            active.add(term)
    parts: dict[Term, list[Term]] = {}
    for result, grad in seeds:
        parts.setdefault(result, []).append(grad)
    found = {}
    for term in reversed(terms):
        if term not in active or term not in parts:
            continue
        grad = _total(parts[term])
        if term.op == "input":
            found[term] = grad
        for rule, arg in zip(DERIVATIVES.get(term.op, ()), term.args):
            if rule is not None and arg in active:
                parts.setdefault(arg, []).append(summed(rule(grad, term, *term.args), arg.shape))
    return found


def _wins(result: Term, position: int) -> Term:
    return equal(result, Term("input", (), result.shape, (position, ROW)))


@functools.lru_cache(PROGRAMS_KEPT)
def ties(program: Program, input_count: int, chosen: tuple[int, ...]) -> Program:
    """Counts the entries of each row that give the `chosen` extreme outputs, which follow the inputs as arguments."""
    terms = program.terms()
    wins = [_wins(terms[program.results[n]], position) for position, n in enumerate(chosen, input_count)]
    return program_of(wins, [Output(ROW, program.dtype)] * len(wins), program.dtype)


@functools.lru_cache(PROGRAMS_KEPT)
def gradients(
    program: Program, wanted: tuple[torch.dtype | None, ...], given: tuple[int, ...]
) -> tuple[Program, list[int]]:
    """The program of the gradients of the inputs that have a dtype in `wanted`, and which inputs they are for.

    After the inputs it takes the gradient of each `given` output, and then those of these outputs that are extremes.
    The gradient of an extreme must already be divided by its `ties`.
    """
    terms, seeds, extremes = program.terms(), [], len(wanted) + len(given)
    for position, n in enumerate(given, len(wanted)):
        result = terms[program.results[n]]
        grad = Term("input", (), result.shape, (position, program.outputs[n].place))
        if n in program.extremes:
            grad, extremes = where(_wins(result, extremes), grad, 0), extremes + 1
        seeds.append((result, grad))
    by_input: dict[tuple[int, str], list[Term]] = {}
    for term, grad in _cotangents(seeds, lambda term: wanted[term.detail[0]] is not None).items():
        by_input.setdefault(term.detail, []).append(viewed(grad, (term.size,)))
    outputs = [Output(place, wanted[position]) for position, place in by_input]  # type: ignore[arg-type]
    roots = [_total(parts) for parts in by_input.values()]
    return program_of(roots, outputs, program.dtype), [position for position, _ in by_input]

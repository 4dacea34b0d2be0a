"""The one expression that messages are recorded in, differentiated in and compiled from.

A `Term` is a value at one entry, so its shape leaves out the dimension of the entries. Truth values are 0 and 1.
A `Program` lists the distinct terms of some outputs. It holds no tensor and no number of the user's, so it keys caches.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]

# What an input is indexed by, and what an output is reduced over.
ROW, COL, ENTRY, SHARED = "row", "col", "entry", "shared"
PROGRAMS_KEPT = 512


class Unfusable(Exception):
    """The expression cannot hold this operation."""


class Source(NamedTuple):
    """The tensor that an input term reads, and the version that it had when it was recorded."""

    tensor: Tensor
    place: str
    version: int = 0


class Term:
    """`op(*args)`. The operators build terms, and take a Python number as a constant of the code.

    Beside the entry-wise operations, which broadcast, `op` is one of: `input`, whose detail is a `Source`; `number`,
    an argument of the kernel; `constant`; `view`, `expand` and `sum`, to `shape`; `matmul`, by a shared matrix; and
    `round`, to the dtype in its detail.
    """

    __slots__ = ("args", "depth", "detail", "op", "shape", "tracked")

    def __init__(self, op: str, args: tuple[Term, ...], shape: Shape, detail: Any = None) -> None:
        self.op, self.args, self.shape, self.detail = op, args, shape, detail
        self.depth: int = 1 + max([arg.depth for arg in args]) if args else 0
        self.tracked: tuple[Tensor, ...] | None = None  # the recorder's: inputs that a gradient would reach

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: Operand) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Term:
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> Term:
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Term:
        return apply("div", self, other)

    def __rsub__(self, other: float) -> Term:
        return apply("sub", other, self)

    def __rtruediv__(self, other: float) -> Term:
        return apply("div", other, self)

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Term:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Term:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Term:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Term:
        return apply("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Term | float


def broadcast(first: Shape, second: Shape) -> Shape:
    """The shape of an entry-wise result."""
    if first == second or not second:
        return first
    if len(first) < len(second):
        first, second = second, first
    second = padded(second, len(first))
    if any([a != b and a != 1 and b != 1 for a, b in zip(first, second)]):
        raise Unfusable
    return tuple(map(max, first, second))


def padded(shape: Shape, rank: int) -> Shape:
    """`shape` with leading ones, to that rank."""
    return (1,) * (rank - len(shape)) + shape


def apply(op: str, *operands: Operand) -> Term:
    """An entry-wise operation."""
    args = tuple([x if isinstance(x, Term) else Term("constant", (), (), float(x)) for x in operands])
    return Term(op, args, functools.reduce(broadcast, [arg.shape for arg in args]))


def where(condition: Term, then: Operand, otherwise: Operand) -> Term:
    return apply("where", condition, then, otherwise)


def equal(a: Operand, b: Operand) -> Term:
    return apply("eq", a, b)


def rounded(term: Term, dtype: torch.dtype) -> Term:
    """The nearest value of `dtype`. Terms are otherwise computed in the program's one type."""
    return Term("round", (term,), term.shape, dtype)


def viewed(term: Term, shape: Shape) -> Term:
    """The same numbers in another shape."""
    term = term.args[0] if term.op == "view" else term
    if term.shape == shape:
        return term
    return Term("input", (), shape, term.detail) if term.op == "input" else Term("view", (term,), shape)


def expanded(term: Term, shape: Shape) -> Term:
    """`term` broadcast to `shape`."""
    return term if term.shape == shape else Term("expand", (term,), shape)


def summed(term: Term, shape: Shape) -> Term:
    """`term` summed to a `shape` that broadcasts to its own."""
    kept = padded(shape, len(term.shape))
    return viewed(term if kept == term.shape else Term("sum", (term,), kept), shape)


class Step(NamedTuple):
    """A term whose arguments are earlier steps. An input's detail is `(position, place)`, a number's its position."""

    op: str
    args: tuple[int, ...]
    shape: Shape
    detail: Any


class Output(NamedTuple):
    """The `reduction` ("sum", "max" or "min") of a step over the entries of each row, or column, or over all."""

    place: str
    dtype: torch.dtype
    reduction: str = "sum"


class Program:
    """Steps, and the outputs that the steps at `results` give. Equal programs are usually one object."""

    def __init__(
        self, steps: tuple[Step, ...], results: tuple[int, ...], outputs: tuple[Output, ...], dtype: torch.dtype
    ) -> None:
        self.steps, self.results, self.outputs, self.dtype = steps, results, outputs, dtype
        self.shapes = [steps[result].shape for result in results]
        self.inputs = {step.detail[0]: step for step in steps if step.op == "input"}
        self.extremes = [n for n, output in enumerate(outputs) if output.reduction != "sum"]

    def terms(self) -> list[Term]:
        """A term for each step. Its details stay positions, so a program made of them takes the same arguments."""
        terms: list[Term] = []
        for op, args, shape, detail in self.steps:
            operands = tuple([terms[arg] for arg in args])
            if op == "matmul":
                x, matrix = operands
                products = viewed(x, (*x.shape, 1)) * matrix
                terms.append(viewed(summed(products, (*shape[:-1], 1, shape[-1])), shape))
            else:
                terms.append(Term(op, operands, shape, detail))
        return terms


_interned = functools.lru_cache(PROGRAMS_KEPT)(Program)


def in_order(roots: Iterable[Term]) -> dict[Term, None]:
    """The terms under `roots`, each after its arguments."""
    ordered: dict[Term, None] = {}
    pending = list(roots)[::-1]
    while pending:
        missing = [arg for arg in pending[-1].args if arg not in ordered]
        if missing:
            pending += missing[::-1]
        else:
            ordered[pending.pop()] = None
    return ordered


class Arguments:
    """The tensors and numbers of recorded terms, which a program refers to by position."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.numbers: list[float] = []
        self._positions: dict[tuple[int, str, int], int] = {}

    def detail(self, term: Term) -> Hashable:
        if term.op == "number":
            self.numbers.append(term.detail)
            return len(self.numbers) - 1
        source = term.detail
        position = self._positions.setdefault((id(source.tensor), source.place, source.version), len(self.sources))
        if position == len(self.sources):
            self.sources.append(source)
        return position, source.place


def program_of(
    roots: Sequence[Term], outputs: Sequence[Output], dtype: torch.dtype, arguments: Arguments | None = None
) -> Program:
    """The program of `roots`, with what they share computed once. Recorded terms fill in `arguments`.

    It computes in `dtype`, or in float64 if any recorded part is of that type.
    """
    steps: dict[Step, int] = {}
    position: dict[Term, int] = {}
    for term in in_order(roots):
        op, detail = term.op, term.detail
        if arguments is not None and detail is not None:
            if (detail.tensor.dtype if op == "input" else detail) is torch.float64:
                dtype = torch.float64
            if op in ("input", "number"):
                detail = arguments.detail(term)
        step = Step(op, tuple([position[arg] for arg in term.args]), term.shape, detail)
        position[term] = steps.setdefault(step, len(steps))
    return _interned(tuple(steps), tuple([position[root] for root in roots]), tuple(outputs), dtype)

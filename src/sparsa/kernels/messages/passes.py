"""Running a program: one pass by rows and one by columns, each for the outputs that it reduces."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol, cast

from torch import Tensor

from sparsa.kernels.backends import backend_name, load
from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import empty, packed, require_fit
from sparsa.kernels.messages.expression import (
    COL,
    ENTRY,
    PROGRAMS_KEPT,
    ROW,
    SHARED,
    Output,
    Program,
    Shape,
    Term,
    program_of,
)
from sparsa.kernels.messages.lowering import lowered
from sparsa.kernels.plans import Key, plans_of
from sparsa.kernels.records import UNSORTED


class Where(NamedTuple):
    """The entries that a program runs over."""

    coords: Tensor
    rows: Key
    cols: Key

    def count(self, place: str) -> int:  # type: ignore[override]
        """The length of the first dimension of a tensor at `place`."""
        if place == ENTRY:
            return self.coords.shape[1]
        return 1 if place == SHARED else (self.rows if place == ROW else self.cols)[-1]


class Operands(NamedTuple):
    """What a pass reads and writes. All are contiguous, and steps refer to them by position."""

    inputs: Sequence[Tensor]
    numbers: Sequence[float]
    outputs: Sequence[Tensor]


class Emitter(Hashable, Protocol):
    """A device's way to run a lowered program that has no output by columns."""

    def fuses(self, program: Program, /) -> bool:
        """Whether it can, and so can run the program's derivatives."""

    def run(self, program: Program, rows: Rows, operands: Operands, /) -> None: ...


def emitter(tensor: Tensor) -> Emitter | None:
    """What generates kernels for a tensor of real floating-point numbers, if anything does."""
    name = backend_name(tensor)
    return None if name == "reference" else cast(Emitter, load(name + ".messages"))


class Pass(NamedTuple):
    """A lowered program, and which outputs it gives. For a pass by columns it has rows and columns swapped."""

    program: Program
    positions: list[int]
    by_cols: bool


def _pass(program: Program, positions: list[int], by_cols: bool) -> Pass:
    terms, swap = program.terms(), {ROW: COL, COL: ROW} if by_cols else {}
    for term in terms:
        if term.op == "input":
            term.detail = term.detail[0], swap.get(term.detail[1], term.detail[1])
    outputs = [program.outputs[n] for n in positions]
    outputs = [output._replace(place=swap.get(output.place, output.place)) for output in outputs]
    roots = [terms[program.results[n]] for n in positions]
    return Pass(lowered(program_of(roots, outputs, program.dtype)), positions, by_cols)


@functools.lru_cache(PROGRAMS_KEPT)
def passes(program: Program, prefers_cols: bool = False) -> list[Pass]:
    """Outputs that either pass could give join one that is needed anyway, and else the one that is preferred."""
    places = [output.place for output in program.outputs]
    prefers_cols = prefers_cols if (ROW in places) == (COL in places) else COL in places
    by_cols = [n for n, place in enumerate(places) if place == COL or (prefers_cols and place != ROW)]
    by_rows = [n for n in range(len(places)) if n not in by_cols]
    return [_pass(program, chosen, chosen is by_cols) for chosen in (by_rows, by_cols) if chosen]


class Merge(NamedTuple):
    """A lowered program that reduces the partial results of some outputs, which it reads as columns."""

    program: Program
    positions: list[int]

    def operands(self, partials: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Operands:
        return Operands([cast(Tensor, partials[n]) for n in self.positions], (), [outputs[n] for n in self.positions])


@functools.lru_cache(PROGRAMS_KEPT)
def merging(program: Program, place: str) -> Merge | None:
    """The merge for a lowered program's outputs at `place`, if it has any."""
    chosen = [n for n, output in enumerate(program.outputs) if output.place == place]
    parts = [Term("input", (), program.shapes[n], (position, COL)) for position, n in enumerate(chosen)]
    outputs = [Output(ROW, *program.outputs[n][1:]) for n in chosen]
    return Merge(program_of(parts, outputs, program.dtype), chosen) if chosen else None


def run(
    program: Program, where: Where, inputs: Sequence[Tensor], numbers: Sequence[float], shapes: Sequence[Shape]
) -> list[Tensor]:
    """The outputs of `program`, in `shapes`."""
    outputs = [empty(shape, inputs[0], output.dtype) for shape, output in zip(shapes, program.outputs)]
    write(program, where, Operands(inputs, numbers, outputs))
    return outputs


def write(program: Program, where: Where, operands: Operands) -> None:
    """Fill the outputs. There must be an entry, and an emitter that fuses the program."""
    inputs, numbers, outputs = operands
    sizes = [(inputs[n], where.count(step.detail[1]) * math.prod(step.shape)) for n, step in program.inputs.items()]
    require_fit(where.coords, *sizes)
    inputs = [packed(x) if n in program.inputs else x for n, x in enumerate(inputs)]
    plans, kernels = plans_of(where.coords), cast(Emitter, emitter(inputs[0]))
    # A pass in the order of the entries reads and writes what they have of their own in one sweep.
    for part, positions, by_cols in passes(program, plans.ordering(where.cols) != UNSORTED):
        rows = plans.rows(where.cols, where.rows) if by_cols else plans.rows(where.rows, where.cols)
        kernels.run(part, rows, Operands(inputs, numbers, [outputs[n] for n in positions]))

"""Records a step, and cuts it into stages that each make one pass over the vectors."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from sparsa.kernels.recurrences.state import State, Step


class Variable(NamedTuple):
    """Vectors of one length share a `space`. A scalar has none, and a diagonal has one column for all."""

    name: str
    is_complex: bool
    space: int | None = None
    is_diagonal: bool = False


def _method(op: str, reflected: bool = False) -> Callable[..., Value]:
    def method(*operands: Value | float) -> Value:
        return Value(op, operands[::-1] if reflected else operands)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """`op(*operands)`. A "read" is of a variable after so many writes, and a "dot" has its number in the stage."""

    op: str
    operands: tuple[Value | float, ...] = ()
    name: str = ""
    number: int = 0

    __add__, __sub__, __mul__, __truediv__ = map(_method, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_method(op, True) for op in ("add", "sub", "mul", "div"))
    __gt__, __lt__, __and__, __or__ = _method("greater"), _method("greater", True), _method("both"), _method("either")
    __neg__, conj, sqrt, abs, where = map(_method, ("neg", "conj", "sqrt", "abs", "where"))
    real = property(_method("real"))

    def reads(self) -> list[Value]:
        """The variables that it is computed from."""
        parts = [operand for operand in self.operands if isinstance(operand, Value)]
        return [self] if self.op == "read" else [read for part in parts for read in part.reads()]


@dataclass
class Stage:
    """A pass over one space that writes vectors and sums `dots`; and after it, writes to scalars.

    Each write is a pair: the "read" that will give it back, and its value. `before` has the number of earlier writes.
    """

    before: Counter[str]
    space: int | None = None
    vectors: list[tuple[Value, Value]] = field(default_factory=list)
    dots: list[Value] = field(default_factory=list)
    scalars: list[tuple[Value, Value]] = field(default_factory=list)


class Call(NamedTuple):
    """`target = map(source)`."""

    map: str
    source: str
    target: str


class _Recording:
    def __init__(self, variables: tuple[Variable, ...]) -> None:
        self.variables = {variable.name: variable for variable in variables}
        self.writes = Counter[str]()
        self.program: list[Stage | Call] = []

    def read(self, name: str) -> Value:
        return Value("read", (), name, self.writes[name])

    def _stage(self, space: int | None) -> Stage:
        """The last stage if work in `space` can join it, and otherwise a new one."""
        last = self.program[-1] if self.program else None
        if not (isinstance(last, Stage) and (space is None or (space == last.space and not last.scalars))):
            self.program.append(last := Stage(self.writes.copy(), space))
        return last

    def dot(self, a: Value, b: Value) -> Value:
        (space,) = {self.variables[read.name].space for read in (a * b).reads()} - {None}
        dots = self._stage(space).dots
        dots.append(a.conj() * b)
        return Value("dot", number=len(dots) - 1)

    def apply(self, name: str, x: Value) -> Value:
        return self.read(name) * x if name in self.variables else Value("call", (x,), name)

    def write(self, name: str, value: Value) -> None:
        if value.op == "call":
            (source,) = value.reads()
            self.program.append(Call(value.name, source.name, name))
            self.writes[name] += 1
            return
        stage = self._stage(space := self.variables[name].space)
        self.writes[name] += 1
        (stage.scalars if space is None else stage.vectors).append((self.read(name), value))


class _Recorder:
    """The `State` that a step is recorded on."""

    _recording: _Recording

    def __init__(self, recording: _Recording) -> None:
        vars(self).update(_recording=recording, dot=recording.dot)

    def __getattr__(self, name: str) -> Value | Callable[[Value], Value]:
        variable = self._recording.variables.get(name)
        if variable is None or variable.is_diagonal:
            return functools.partial(self._recording.apply, name)
        return self._recording.read(name)

    def __setattr__(self, name: str, value: Value) -> None:
        self._recording.write(name, value)


def recorded(step: Step, variables: tuple[Variable, ...]) -> list[Stage | Call]:
    """What `step` does, in order. Any other name that it uses is a map."""
    recording = _Recording(variables)
    step(cast(State, _Recorder(recording)))
    return recording.program

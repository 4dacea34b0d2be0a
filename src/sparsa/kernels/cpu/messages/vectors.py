"""The values of a lowered program's steps at one entry, as vector registers.

Sizes are constants, so the code is straight. It is emitted on demand: a request names a step and the element wanted in
each lane, and equal requests share their result. Each step is emitted in the outermost loop that it varies in.
"""

import functools
from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from sparsa.kernels.cpu.messages.arithmetic import Arithmetic, filled
from sparsa.kernels.cpu.pointers import I32, I64, pointer_to
from sparsa.kernels.cpu.tiles import covering, is_power_of_two, lanes_of
from sparsa.kernels.messages.expression import COL, ENTRY, ROW, SHARED, Program

Lanes = tuple[int | None, ...]  # `None` where any value will do
Emitting = Generator[tuple[int, Lanes], ir.Value, ir.Value]  # yields the requests that it depends on
LOOP_OF = {SHARED: 0, ROW: 1, COL: 2, ENTRY: 2}


class Item(NamedTuple):
    """The address of one row of a tensor."""

    address: ir.Value
    dtype: torch.dtype
    is_constant: bool = False  # nothing writes to it while the kernel runs

    def at(self, builder: ir.IRBuilder, start: int, count: int) -> ir.Value:
        """The address of a vector of `count` elements from `start` on."""
        kind = ir.VectorType(pointer_to(self.dtype).stored, count)
        return builder.bitcast(builder.gep(self.address, [I64(start)]) if start else self.address, kind.as_pointer())

    def store(self, block: Arithmetic, lanes: Lanes, value: ir.Value) -> None:
        """Write one of the `registers` of the row."""
        count, stored = len(lanes) - lanes.count(None), block.narrowed(value, self.dtype)
        address = self.at(block.builder, lanes[0] or 0, count)
        block.builder.store(shuffled(block.builder, stored, stored, range(count)), address, align=1)


def shuffled(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int | None]) -> ir.Value:
    """The given lanes of two vectors laid end to end."""
    if len(lanes) == first.type.count and all([lane in (n, None) for n, lane in enumerate(lanes)]):
        return first
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))([lane or 0 for lane in lanes]))


def registers(size: int, dtype: torch.dtype) -> list[Lanes]:
    """How so many elements lie in registers."""
    width = min(lanes_of(dtype), covering(size))
    return [tuple([n if n < size else None for n in range(at, at + width)]) for at in range(0, size, width)]


class Vectors:
    """Emits into `loops`: before all rows, for each row, and for each entry."""

    def __init__(
        self, program: Program, loops: Sequence[Arithmetic], inputs: dict[int, Item], numbers: dict[int, ir.Value]
    ) -> None:
        self.steps, self.loops, self.inputs, self.numbers = program.steps, loops, inputs, numbers
        self.width = lanes_of(program.dtype)
        self.levels: list[int] = []
        for op, args, _, detail in program.steps:
            self.levels.append(LOOP_OF[detail[1]] if op == "input" else max([self.levels[n] for n in args], default=0))
        self._values: dict[tuple[int, Lanes], ir.Value] = {}
        self._totals: dict[tuple[int, int], ir.Value] = {}

    def value(self, step: int, lanes: Lanes) -> ir.Value:
        """A vector with those elements of a step."""
        return self._finished(self._plus(None, step, lanes, self.loops[0]))

    def added(self, total: ir.Value, step: int, lanes: Lanes) -> ir.Value:
        """`total + value(step, lanes)`, for each entry."""
        return self._finished(self._plus(total, step, lanes, self.loops[-1]))

    def _finished(self, emitting: Emitting) -> ir.Value:
        """Run `emitting` and what it asks for, on a stack of its own: derivatives are deeper than Python's allows."""
        stack: list[tuple[tuple[int, Lanes] | None, Emitting]] = [(None, emitting)]
        value = None
        while stack:
            try:
                request = stack[-1][1].send(value)
            except StopIteration as done:
                value, (answered, _) = done.value, stack.pop()
                if answered is not None:
                    self._values[answered] = value
            else:
                value = self._values.get(request)
                if value is None:
                    stack.append((request, self._emit(*request)))
        return value

    def _plus(self, total: ir.Value | None, step: int, lanes: Lanes, loop: Arithmetic) -> Emitting:
        if total is None:
            return (yield step, lanes)
        op, args, *_ = self.steps[step]
        if op == "mul":
            return loop.multiply_add((yield args[0], lanes), (yield args[1], lanes), total)
        return loop.add(total, (yield step, lanes))

    def _emit(self, step: int, lanes: Lanes) -> Emitting:
        (op, args, _, detail), loop = self.steps[step], self.loops[self.levels[step]]
        if op == "constant":
            return filled(ir.VectorType(loop.element, len(lanes)), detail)
        if op == "number":
            return shuffled(loop.builder, self.numbers[detail], self.numbers[detail], [0] * len(lanes))
        if op == "input":
            return (yield from self._loaded(step, lanes, loop))
        if op == "total":
            return (yield from self._picked(step, lanes, loop))
        if op == "spread":
            _, count, inner = detail
            wanted = tuple([n if n is None else n // (count * inner) * inner + n % inner for n in lanes])
            if self.steps[args[0]].op in ("constant", "number", "input", "spread"):
                return (yield args[0], wanted)
            return (yield from self._picked(args[0], wanted, loop))  # so that it is computed at its own, smaller size
        operands = []
        for arg in args:
            operands.append((yield arg, lanes))
        if op == "round":
            return loop.widened(loop.narrowed(operands[0], detail), detail)
        return getattr(loop, op)(*operands)

    def _loaded(self, step: int, lanes: Lanes, loop: Arithmetic) -> Emitting:
        used = [n for n in lanes if n is not None]
        low, count = min(used), max(used) - min(used) + 1
        if count > self.width:
            return (yield from self._picked(step, lanes, loop))
        item = self.inputs[self.steps[step].detail[0]]
        stored = loop.builder.load(item.at(loop.builder, low, count), align=1)
        if item.is_constant:
            stored.set_metadata("invariant.load", loop.builder.module.add_metadata([]))
        order = [n if n is None else n - low for n in lanes]
        if count < len(lanes) and order[:count] == list(range(count)) and len(used) == count:
            # Spare lanes get zeros, as stray bits could be subnormal, and slow.
            order = [count if n is None else n for n in order]
        return loop.widened(shuffled(loop.builder, stored, stored.type(None), order), item.dtype)

    def _picked(self, step: int, lanes: Lanes, loop: Arithmetic) -> Emitting:
        """Shuffle `lanes` out of the registers that a step lies in."""
        (size,), result = self.steps[step].shape, None
        width = min(self.width, covering(size))
        for index in dict.fromkeys([n // width for n in lanes if n is not None]):
            own = tuple([n if n < size else None for n in range(index * width, (index + 1) * width)])
            if self.steps[step].op != "total":
                register = yield step, own
            elif (register := self._totals.get((step, index))) is None:
                register = self._totals[step, index] = yield from self._total(step, own, loop)
            order = [n % width if n is not None and n // width == index else None for n in lanes]
            part = shuffled(loop.builder, register, register, order)
            blend = [lane if n is None else len(lanes) + lane for lane, n in enumerate(order)]
            result = part if result is None else shuffled(loop.builder, result, part, blend)
        return result

    def _total(self, step: int, lanes: Lanes, loop: Arithmetic) -> Emitting:
        """One register of a sum."""
        _, (arg,), _, (_, count, inner) = self.steps[step]
        if inner >= self.width or not is_power_of_two(inner):
            chains: list[ir.Value | None] = [None] * (1 + (count >= 8))  # or each addition would wait for the last
            for k in range(count):
                terms = tuple([n if n is None else (n // inner * count + k) * inner + n % inner for n in lanes])
                chains[k % len(chains)] = yield from self._plus(chains[k % len(chains)], arg, terms, loop)
            return functools.reduce(loop.add, chains)
        # Each sum is first brought down to `span` lanes. Several of those may share a register.
        run, outers = count * inner, [n // inner for n in lanes[::inner] if n is not None]
        span = min(self.width, covering(run))
        together = min(self.width // span, covering(len(outers)))
        parts: list[ir.Value] = []
        for first in range(0, len(outers), together):
            group, total = (*outers[first : first + together], *[None] * together)[:together], None
            for start in range(0, run, span):
                offsets = range(start, start + span)
                terms = tuple([None if o is None or n >= run else o * run + n for o in group for n in offsets])
                if start + span <= run:
                    total = yield from self._plus(total, arg, terms, loop)
                else:
                    part = yield arg, terms
                    kept = [len(terms) if n is None else lane for lane, n in enumerate(terms)]
                    part = shuffled(loop.builder, part, part.type(None), kept)
                    total = part if total is None else loop.add(total, part)
            parts.append(total)
        for _ in range((span // inner).bit_length() - 1):
            parts = self._halved(parts, inner, loop)
        return shuffled(loop.builder, parts[0], parts[0], [n % parts[0].type.count for n in range(len(lanes))])

    def _halved(self, parts: list[ir.Value], inner: int, loop: Arithmetic) -> list[ir.Value]:
        """Add neighbouring runs of `inner` lanes, in registers laid end to end."""
        count = parts[0].type.count // (2 if len(parts) == 1 else 1)
        orders = [[(n // inner * 2 + side) * inner + n % inner for n in range(count)] for side in range(2)]
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
        return [loop.add(*[shuffled(loop.builder, *pair, order) for order in orders]) for pair in pairs]

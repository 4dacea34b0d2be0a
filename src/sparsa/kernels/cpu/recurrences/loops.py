"""A stage as two LLVM functions of an array of words and a task: its pass over the vectors, and its work on scalars.

The words are the `Header`, and then the address of each variable.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from sparsa.kernels.cpu.pointers import DOUBLE, FLOAT, I32, I64, call
from sparsa.kernels.cpu.recurrences.numbers import Number, Numbers
from sparsa.kernels.cpu.simd import masked_load, shuffle, suffix
from sparsa.kernels.recurrences.recording import Stage, Value, Variable


class Header(NamedTuple):
    """A task takes one of the `chunks` of `rows_each` rows, in `items_each` items.

    `partials` is the address of each chunk's sums, in float64: `(items, chunks, dots, 2, columns)`.
    """

    items: int
    rows: int
    columns: int
    chunks: int
    rows_each: int
    items_each: int
    partials: int


class Layout(NamedTuple):
    """A register holds `lanes` rows of a single column, or so many columns of one row."""

    is_double: bool
    lanes: int
    is_single_column: bool


class _Function:
    """What both functions of a stage need: the header, loops, and loads and stores."""

    def __init__(self, module: ir.Module, name: str, variables: Sequence[Variable], register: ir.VectorType) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64]), name)
        function.attributes.add("nounwind")
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        self.register, (block, self.task), fields = register, function.args, len(Header._fields)
        words = [builder.load(builder.gep(block, [I64(n)])) for n in range(fields + len(variables))]
        self.header, self.variables = Header(*words[:fields]), {variable.name: variable for variable in variables}
        self.addresses = dict(zip(self.variables, words[fields:]))

    @contextlib.contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.builder, start, stop, I64(step), I64) as (index, _):
            yield index

    def at(self, *places: ir.Value) -> ir.Value:
        """The position `(first * size + second) * size + third ...`, from `first, size, second, size, third ...`."""
        position = places[0]
        for size, index in zip(places[1::2], places[2::2]):
            position = self.builder.add(self.builder.mul(position, size), index)
        return position

    def least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def pick(self, first: ir.Value, lanes: Sequence[int], second: ir.Value | None = None) -> ir.Value:
        return shuffle(self.builder, first, second or first, list(lanes))

    def _mask(self, count: ir.Value | None, lanes: int, parts: int) -> ir.Value:
        limit = self.builder.trunc(I64(lanes) if count is None else count, I32)
        limits = self.pick(self.builder.bitcast(limit, ir.VectorType(I32, 1)), [0] * lanes * parts)
        return self.builder.icmp_signed("<", limits.type([n // parts for n in range(lanes * parts)]), limits)

    def _pointer(self, address: ir.Value, position: ir.Value, kind: ir.VectorType) -> ir.Value:
        first = self.builder.gep(self.builder.inttoptr(address, kind.element.as_pointer()), [position])
        return self.builder.bitcast(first, kind.as_pointer())

    def load(self, name: str, position: ir.Value, count: ir.Value | None = None, is_one: bool = False) -> Number:
        """The first `count` lanes from `position` on and then zeros; or, if `is_one`, that number in each lane."""
        lanes, parts = self.register.count, 1 + self.variables[name].is_complex
        kind = ir.VectorType(self.register.element, parts * (1 if is_one else lanes))
        pointer = self._pointer(self.addresses[name], self.builder.mul(position, I64(parts)), kind)
        mask = self._mask(None if is_one else count, kind.count // parts, parts)
        loaded = masked_load(self.builder, pointer, mask)
        return tuple(
            self.pick(loaded, [(n * parts + part) % kind.count for n in range(lanes)]) for part in range(parts)
        )

    def store(self, address: ir.Value, position: ir.Value, number: Number, count: ir.Value | None) -> None:
        lanes, parts = number[0].type.count, len(number)
        stored = self.pick(number[0], [n // parts + n % parts * lanes for n in range(lanes * parts)], number[-1])
        pointer = self._pointer(address, self.builder.mul(position, I64(parts)), stored.type)
        mask = self._mask(count, lanes, parts)
        call(self.builder, f"llvm.masked.store.{suffix(stored.type)}.p0", ir.VoidType(), stored, pointer, I32(1), mask)

    def write(self, numbers: Numbers, writes: list[tuple[Value, Value]], at: ir.Value, count: ir.Value | None) -> None:
        """Evaluate all of `writes` before any is stored, as a later one may read what an earlier one replaces."""
        last = {}
        for read, value in writes:
            parts = 1 + self.variables[read.name].is_complex
            last[read.name] = numbers.known[read.name, read.number] = numbers.padded(numbers(value), parts)
        for name, number in last.items():
            self.store(self.addresses[name], at, number, count)

    def partial(self, stage: Stage, item: ir.Value, chunk: ir.Value, slot: int, column: ir.Value) -> ir.Value:
        return self.at(
            item, self.header.chunks, chunk, I64(2 * len(stage.dots)), I64(slot), self.header.columns, column
        )


class _Pass(_Function):
    def _register(self, stage: Stage, scalars: dict, row: ir.Value, column: ir.Value, count: ir.Value | None) -> None:
        """Do the stage's work on one register of each vector."""
        builder, position = self.builder, self.at(row, self.header.columns, column)

        def load(read: Value) -> Number:
            assert read.number == stage.before[read.name], f"a local name outlived {read.name}"
            if self.variables[read.name].is_diagonal:
                return self.load(read.name, row, count, not self.is_single_column)
            return scalars.get(read.name) or self.load(read.name, position, count)

        numbers = Numbers(builder, self.register, load)
        for read in (read for dot in stage.dots for read in dot.reads() if read.number == stage.before[read.name]):
            numbers(read)  # before it is overwritten
        self.write(numbers, stage.vectors, position, count)
        for dot, slots in zip(stage.dots, self.sums):
            term = numbers.where(numbers(dot), (self._mask(count, self.register.count, 1),), numbers(0))
            for slot, part in zip(slots, term):
                builder.store(*numbers.add((builder.load(slot),), (part,)), slot)

    def _put_sums(self, stage: Stage, item: ir.Value, chunk: ir.Value, column: ir.Value, count: ir.Value) -> None:
        builder = self.builder
        for number, slot in enumerate(slot for slots in self.sums for slot in slots):
            total = builder.fpext(builder.load(slot), ir.VectorType(DOUBLE, self.register.count))
            while self.is_single_column and (half := total.type.count // 2):
                total = builder.fadd(self.pick(total, range(half)), self.pick(total, range(half, 2 * half)))
            self.store(self.header.partials, self.partial(stage, item, chunk, number, column), (total,), count)

    def build(self, stage: Stage, is_single_column: bool) -> None:
        builder, lanes, self.is_single_column = self.builder, self.register.count, is_single_column
        self.header = header = self.header._replace(columns=I64(1)) if is_single_column else self.header
        self.sums = [[builder.alloca(self.register) for _ in range(2)] for _ in stage.dots]
        first_item = builder.mul(builder.sdiv(self.task, header.chunks), header.items_each)
        chunk = builder.srem(self.task, header.chunks)
        start = builder.mul(chunk, header.rows_each)
        stop = self.least(builder.add(start, header.rows_each), header.rows)
        with (
            self.loop(first_item, self.least(builder.add(first_item, header.items_each), header.items)) as item,
            self.loop(I64(0), header.columns, lanes) as column,
        ):
            count, place = (
                self.least(builder.sub(header.columns, column), I64(lanes)),
                self.at(item, header.columns, column),
            )
            names = [name for name, variable in self.variables.items() if variable.space is None]
            scalars = {name: self.load(name, place, count, is_single_column) for name in names}
            work = functools.partial(self._register, stage, scalars)
            for slot in (slot for slots in self.sums for slot in slots):
                builder.store(self.register(None), slot)
            first, last = (self.at(item, header.rows, row) for row in (start, stop))
            if is_single_column:
                rest = builder.and_(builder.sub(last, first), I64(lanes - 1))
                with self.loop(first, tail := builder.sub(last, rest), lanes) as row:
                    work(row, column, None)
                work(tail, column, rest)
            else:
                with self.loop(first, last) as row:
                    work(row, column, count)
            self._put_sums(stage, item, chunk, column, count)
        builder.ret_void()


class _Scalars(_Function):
    def _is_complex(self, value: Value) -> bool:
        return any(self.variables[read.name].is_complex for read in value.reads())

    def _total(self, stage: Stage, item: ir.Value, column: ir.Value, slot: int) -> ir.Value:
        builder, wide = self.builder, ir.VectorType(DOUBLE, 1)
        total = cgutils.alloca_once_value(builder, wide(None))
        with self.loop(I64(0), self.header.chunks) as chunk:
            pointer = self._pointer(self.header.partials, self.partial(stage, item, chunk, slot, column), wide)
            builder.store(builder.fadd(builder.load(total), builder.load(pointer)), total)
        return builder.fptrunc(builder.load(total), self.register)

    def build(self, stage: Stage) -> None:
        header = self.header
        with self.loop(I64(0), header.items) as item, self.loop(I64(0), header.columns) as column:
            place = self.at(item, header.columns, column)

            def load(value: Value) -> Number:
                if value.op == "dot":
                    parts = range(1 + self._is_complex(stage.dots[value.number]))
                    return tuple(self._total(stage, item, column, 2 * value.number + part) for part in parts)
                assert value.number == stage.before[value.name], f"a local name outlived {value.name}"
                return self.load(value.name, place)

            self.write(Numbers(self.builder, self.register, load), stage.scalars, place, None)
        self.builder.ret_void()


def module_of(stages: dict[str, Stage], variables: Sequence[Variable], layout: Layout) -> ir.Module:
    """The module that defines `<name>_vectors` and `<name>_scalars` for each stage."""
    module, element = ir.Module(), DOUBLE if layout.is_double else FLOAT
    for name, stage in stages.items():
        register = ir.VectorType(element, layout.lanes)
        _Pass(module, f"{name}_vectors", variables, register).build(stage, layout.is_single_column)
        _Scalars(module, f"{name}_scalars", variables, ir.VectorType(element, 1)).build(stage)
    return module

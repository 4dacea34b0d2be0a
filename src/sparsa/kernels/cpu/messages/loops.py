"""A lowered program as an LLVM function: each thread takes tasks, each task pieces of rows, each piece its entries.

The function takes an array of words. They are the `HEADER`, then the numbers, the inputs and the outputs, and then for
each output the array for partial results: those of cut rows, or of each task if the output is shared.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from sparsa.kernels.cpu.messages.arithmetic import Arithmetic, filled, pointer_to
from sparsa.kernels.cpu.messages.vectors import LOOP_OF, Item, Lanes, Vectors, shuffled
from sparsa.kernels.cpu.pointers import DOUBLE, I8, I32, I64, call
from sparsa.kernels.messages.expression import COL, ENTRY, ROW, SHARED, Program

SYMBOL = "message"
TABLES = ("indptr", "cols", "order", "targets", "owners")  # see `Rows` and `Pieces`
HEADER = ("taken", "tasks", "pieces", "nnz", *TABLES)
_AHEAD = 12  # entries from asking for a row of an operand to reading it
_LINES_AHEAD = 8  # of each row; the processor fetches the rest of a longer one by itself
_STARTS = {"sum": 0.0, "max": -math.inf, "min": math.inf}


class Signature(NamedTuple):
    """The types that a kernel is compiled for. A table that is `None` is the identity."""

    tables: tuple[torch.dtype | None, ...]
    inputs: tuple[torch.dtype, ...]
    numbers: int


class _Register(NamedTuple):
    """Some lanes of an output, and where they are summed, if they are."""

    output: int
    lanes: Lanes
    slot: ir.Value | None


class _Kernel:
    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature, self.module = program, signature, ir.Module()
        self.function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), SYMBOL)
        self.function.attributes.add("nounwind")
        self.function.attributes.alignstack = 64  # or spilled registers straddle cache lines
        self.setup = self._block()
        self.tables = {
            name: None if dtype is None else self._pointer(HEADER.index(name), dtype)
            for name, dtype in zip(TABLES, signature.tables)
        }
        self.first_input = len(HEADER) + signature.numbers
        self.first_output = self.first_input + len(signature.inputs)

    def _block(self) -> Arithmetic:
        return Arithmetic(self.function.append_basic_block(), self.program.dtype)

    def _word(self, position: int) -> ir.Value:
        return self.setup.builder.load(self.setup.builder.gep(self.function.args[0], [I64(position)]))

    def _pointer(self, position: int, dtype: torch.dtype) -> ir.Value:
        return self.setup.builder.inttoptr(self._word(position), pointer_to(dtype).stored.as_pointer())

    def _item(self, builder: ir.IRBuilder, position: int, dtype: torch.dtype, index: ir.Value, size: int) -> Item:
        return Item(builder.gep(self._pointer(position, dtype), [builder.mul(index, I64(size))]), dtype)

    def _through(self, builder: ir.IRBuilder, name: str, index: ir.Value) -> ir.Value:
        table = self.tables[name]
        return index if table is None else builder.sext(builder.load(builder.gep(table, [index])), I64)

    def _number(self, position: int) -> ir.Value:
        builder = self.setup.builder
        number = builder.bitcast(self._word(len(HEADER) + position), ir.VectorType(DOUBLE, 1))
        return builder.fptrunc(number, ir.VectorType(self.setup.element, 1)) if self.setup.is_single else number

    def _first_piece(self, builder: ir.IRBuilder, task: ir.Value) -> ir.Value:
        """Tasks are of equal work, where a piece costs its entries and two more. This ends in another block."""
        tasks, pieces, nnz = (self._word(HEADER.index(name)) for name in ("tasks", "pieces", "nnz"))
        each = builder.add(builder.sdiv(builder.add(nnz, builder.add(pieces, pieces)), tasks), I64(1))
        work, before = builder.mul(each, task), builder.block
        head, body, done = (self.function.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        low, high = builder.phi(I64), builder.phi(I64)
        builder.cbranch(builder.icmp_signed("<", low, high), body, done)
        builder.position_at_end(body)
        middle = builder.lshr(builder.add(low, high), I64(1))
        so_far = builder.add(self._through(builder, "indptr", middle), builder.add(middle, middle))
        is_short = builder.icmp_signed("<", so_far, work)
        for phi, first, choices in ((low, I64(0), (builder.add(middle, I64(1)), low)), (high, pieces, (high, middle))):
            phi.add_incoming(first, before)
            phi.add_incoming(builder.select(is_short, *choices), body)
        builder.branch(head)
        builder.position_at_end(done)
        return low

    def _loop(self, start: ir.Value, stop: ir.Value, body: Arithmetic, after: Arithmetic) -> ir.PhiInstr:
        """The counter of a loop, in a block of its own. `_close` leads into that block."""
        head = self._block().builder
        counter = head.phi(I64)
        head.cbranch(head.icmp_signed("<", counter, stop), body.builder.block, after.builder.block)
        counter.first = start
        return counter

    def _close(self, counter: ir.PhiInstr, before: Arithmetic, last: Arithmetic) -> None:
        for builder, value in ((before.builder, counter.first), (last.builder, last.builder.add(counter, I64(1)))):
            counter.add_incoming(value, builder.block)
            builder.branch(counter.parent)

    def _read_ahead(self, builder: ir.IRBuilder, slot: ir.Value) -> None:
        """Ask for the rows that a later entry reads or writes, where the processor cannot foresee them."""
        later, nnz = builder.add(slot, I64(_AHEAD)), self._word(HEADER.index("nnz"))
        later, program = builder.select(builder.icmp_signed("<", later, nnz), later, slot), self.program
        operands = [
            (self.first_input + n, self.signature.inputs[n], step.detail[1], step.shape)
            for n, step in program.inputs.items()
        ]
        for n, (output, shape) in enumerate(zip(program.outputs, program.shapes)):
            operands.append((self.first_output + n, output.dtype, output.place, shape))
        for position, dtype, place, (size,) in operands:
            table = {COL: "cols", ENTRY: "order"}.get(place)
            if table is not None and self.tables[table] is not None:
                item = self._item(builder, position, dtype, self._through(builder, table, later), size)
                for start in range(0, size, 64 // dtype.itemsize)[:_LINES_AHEAD]:
                    address = builder.bitcast(item.at(builder, start, 1), I8.as_pointer())
                    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    def _registers(self, vectors: Vectors) -> list[_Register]:
        """In an order that keeps together the same lanes of different outputs, which share their steps."""
        ranked = []
        for n, (output, (size,)) in enumerate(zip(self.program.outputs, self.program.shapes)):
            all_lanes = vectors.registers(size)
            for index, lanes in enumerate(all_lanes):
                slot = None
                if output.place != ENTRY:
                    slot = self.setup.builder.alloca(ir.VectorType(self.setup.element, len(lanes)))
                ranked.append((index / len(all_lanes), _Register(n, lanes, slot)))
        return [register for _, register in sorted(ranked, key=lambda pair: pair[0])]

    def _store(self, block: Arithmetic, item: Item, lanes: Lanes, value: ir.Value) -> None:
        count, stored = len(lanes) - lanes.count(None), block.narrowed(value, item.dtype)
        address = item.at(block.builder, lanes[0] or 0, count)
        block.builder.store(shuffled(block.builder, stored, stored, range(count)), address, align=1)

    def _results(self, block: Arithmetic, index: ir.Value, place: str, is_partial: bool) -> dict[int, Item]:
        """Item `index` of each output at `place`, or of its partial results."""
        program = self.program
        first = self.first_output + is_partial * len(program.outputs)
        return {
            n: self._item(block.builder, first + n, program.dtype if is_partial else output.dtype, index, *shape)
            for n, (output, shape) in enumerate(zip(program.outputs, program.shapes))
            if output.place == place
        }

    def _finish(
        self, block: Arithmetic, items: dict[int, Item], registers: Sequence[_Register], is_empty: ir.Value | None
    ) -> None:
        for output, lanes, slot in registers:
            if output in items:
                total = block.builder.load(slot)
                if is_empty is not None and output in self.program.extremes:
                    total = block.builder.select(is_empty, total.type(None), total)
                self._store(block, items[output], lanes, total)

    def build(self) -> ir.Module:
        program, setup = self.program, self.setup
        taking, task_start, row_start, entry, row_end, task_end, done = (self._block() for _ in range(7))
        task = taking.builder.atomic_rmw("add", self.function.args[0], I64(1), "monotonic")
        has_task = taking.builder.icmp_signed("<", task, self._word(HEADER.index("tasks")))
        taking.builder.cbranch(has_task, task_start.builder.block, done.builder.block)
        done.builder.ret_void()

        bounds = [self._first_piece(task_start.builder, task_start.builder.add(task, I64(n))) for n in range(2)]
        piece = self._loop(*bounds, row_start, task_end)
        start, end = (
            self._through(row_start.builder, "indptr", row_start.builder.add(piece, I64(n))) for n in range(2)
        )
        slot = self._loop(start, end, entry, row_end)
        self._read_ahead(entry.builder, slot)
        index = {SHARED: I64(0), ROW: self._through(row_start.builder, "owners", piece)}
        index |= {COL: self._through(entry.builder, "cols", slot), ENTRY: self._through(entry.builder, "order", slot)}

        loops, inputs = (setup, row_start, entry), {}
        for n, (_, _, (size,), (_, place)) in program.inputs.items():
            builder = loops[LOOP_OF[place]].builder
            inputs[n] = self._item(builder, self.first_input + n, self.signature.inputs[n], index[place], size)
        vectors = Vectors(program, loops, inputs, {n: self._number(n) for n in range(self.signature.numbers)})
        registers, per_entry = self._registers(vectors), self._results(entry, index[ENTRY], ENTRY, False)
        for output, lanes, total in registers:
            step, (place, _, reduction) = program.results[output], program.outputs[output]
            if total is None:
                self._store(entry, per_entry[output], lanes, vectors.value(step, lanes))
                continue
            (row_start if place == ROW else task_start).builder.store(
                filled(total.allocated_type, _STARTS[reduction]), total
            )
            so_far = entry.builder.load(total)
            if reduction == "sum":
                entry.builder.store(vectors.added(so_far, step, lanes), total)
            else:
                entry.builder.store(entry.better(vectors.value(step, lanes), so_far, reduction == "max"), total)
        self._close(slot, row_start, entry)

        builder = row_end.builder
        target, is_empty = self._through(builder, "targets", piece), builder.icmp_signed("==", start, end)
        if self.tables["targets"] is None:
            self._finish(row_end, self._results(row_end, target, ROW, False), registers, is_empty)
        else:
            with builder.if_else(builder.icmp_signed("<", target, I64(0)), likely=False) as (is_part, is_whole):
                with is_part:
                    self._finish(row_end, self._results(row_end, builder.not_(target), ROW, True), registers, None)
                with is_whole:
                    self._finish(row_end, self._results(row_end, target, ROW, False), registers, is_empty)
        self._close(piece, task_start, row_end)
        self._finish(task_end, self._results(task_end, task, SHARED, True), registers, None)
        task_end.builder.branch(taking.builder.block)
        setup.builder.branch(taking.builder.block)
        return self.module


def module_of(program: Program, signature: Signature) -> ir.Module:
    """The module that defines `SYMBOL`."""
    return _Kernel(program, signature).build()

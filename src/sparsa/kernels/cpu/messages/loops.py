"""A lowered program as an LLVM function: each thread takes tasks, each task pieces of rows, each piece its entries.

The function takes an array of words. They are the `HEADER`, then the numbers, the inputs and the outputs, and then for
each output the array for partial results: those of cut rows, or of each task if the output is shared.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from llvmlite import ir

from sparsa.kernels.cpu.messages.arithmetic import Arithmetic, filled
from sparsa.kernels.cpu.messages.outer_products import OuterProduct, factors_of
from sparsa.kernels.cpu.messages.vectors import LOOP_OF, Item, Lanes, Vectors, registers
from sparsa.kernels.cpu.pointers import DOUBLE, I64, fetch_line, pointer_to
from sparsa.kernels.cpu.processor import LINE_BYTES
from sparsa.kernels.messages.expression import COL, ENTRY, ROW, SHARED, Program

SYMBOL = "message"
TABLES = ("indptr", "cols", "order", "targets", "owners")  # see `Rows` and `Pieces`
HEADER = ("taken", "tasks", "pieces", "nnz", *TABLES)
_LINES_AHEAD = 192  # cache lines on their way at once, which is enough to hide the wait for memory
_LINES_OF_A_ROW = 8  # the processor fetches the rest of a longer one by itself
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

    def _loop(self, stop: ir.Value, body: Arithmetic, after: Arithmetic) -> ir.PhiInstr:
        """The counter of a loop, in a block of its own. `_close` leads into that block."""
        head = self._block().builder
        counter = head.phi(I64)
        head.cbranch(head.icmp_signed("<", counter, stop), body.builder.block, after.builder.block)
        return counter

    def _close(self, counter: ir.PhiInstr, start: ir.Value, before: Arithmetic, last: Arithmetic) -> None:
        for builder, value in ((before.builder, start), (last.builder, last.builder.add(counter, I64(1)))):
            counter.add_incoming(value, builder.block)
            builder.branch(counter.parent)

    def _read_ahead(self, builder: ir.IRBuilder, slot: ir.Value) -> None:
        """Ask for the rows that a later entry reads or writes, where the processor cannot foresee them."""
        program = self.program
        operands = [
            (self.first_input + n, self.signature.inputs[n], step.detail[1], step.shape)
            for n, step in program.inputs.items()
        ]
        for n, (output, shape) in enumerate(zip(program.outputs, program.shapes)):
            operands.append((self.first_output + n, output.dtype, output.place, shape))
        lines = [
            (table, position, dtype, size, start)
            for position, dtype, place, (size,) in operands
            if self.tables.get(table := {COL: "cols", ENTRY: "order"}.get(place, "")) is not None
            for start in range(0, size, LINE_BYTES // dtype.itemsize)[:_LINES_OF_A_ROW]
        ]
        later = builder.add(slot, I64(max(8, _LINES_AHEAD // max(len(lines), 4))))
        later = builder.select(builder.icmp_signed("<", later, self._word(HEADER.index("nnz"))), later, slot)
        for table, position, dtype, size, start in lines:
            item = self._item(builder, position, dtype, self._through(builder, table, later), size)
            fetch_line(builder, item.at(builder, start, 1))

    def _registers(self, products: dict[int, OuterProduct]) -> list[_Register]:
        """In an order that keeps together the same lanes of different outputs, which share their steps."""
        ranked, builder = [], self.setup.builder
        for n, (output, (size,)) in enumerate(zip(self.program.outputs, self.program.shapes)):
            all_lanes = registers(size, self.program.dtype)
            kind = None if output.place == ENTRY else ir.VectorType(self.setup.element, len(all_lanes[0]))
            slots = products[n].slots(builder) if n in products else [kind and builder.alloca(kind) for _ in all_lanes]
            ranked += [(k / len(slots), _Register(n, *register)) for k, register in enumerate(zip(all_lanes, slots))]
        return [register for _, register in sorted(ranked, key=lambda pair: pair[0])]

    def _results(self, block: Arithmetic, index: ir.Value, place: str, is_partial: bool = False) -> dict[int, Item]:
        """Item `index` of each output at `place`, or of its partial results."""
        program = self.program
        first = self.first_output + is_partial * len(program.outputs)
        return {
            n: self._item(block.builder, first + n, program.dtype if is_partial else output.dtype, index, *shape)
            for n, (output, shape) in enumerate(zip(program.outputs, program.shapes))
            if output.place == place
        }

    def _finish(
        self, block: Arithmetic, items: dict[int, Item], sums: Sequence[_Register], is_empty: ir.Value | None
    ) -> None:
        for output, lanes, slot in sums:
            if output in items:
                total = block.builder.load(slot)
                if is_empty is not None and output in self.program.extremes:
                    total = block.builder.select(is_empty, total.type(None), total)
                items[output].store(block, lanes, total)

    def _vectors(self, loops: Sequence[Arithmetic], index: dict[str, ir.Value]) -> Vectors:
        inputs = {}
        for n, (_, _, (size,), (_, place)) in self.program.inputs.items():
            builder = loops[LOOP_OF[place]].builder
            item = self._item(builder, self.first_input + n, self.signature.inputs[n], index[place], size)
            inputs[n] = item._replace(is_constant=True)
        return Vectors(self.program, loops, inputs, {n: self._number(n) for n in range(self.signature.numbers)})

    def _each_entry(
        self, task: Arithmetic, row: Arithmetic, entry: Arithmetic, index: dict[str, ir.Value]
    ) -> tuple[list[_Register], list[OuterProduct]]:
        """Start the sums in `task` or `row`, and add to them in `entry`."""
        program, products = self.program, {}
        vectors, per_entry = self._vectors((self.setup, row, entry), index), self._results(entry, index[ENTRY], ENTRY)
        for n, step in enumerate(program.results):
            if program.outputs[n].place == SHARED and (factors := factors_of(program, step)):
                products[n] = OuterProduct(program, step, factors, self.setup)
                products[n].start(task.builder)
        sums = self._registers(products)
        for output, lanes, total in sums:
            step, (place, _, reduction) = program.results[output], program.outputs[output]
            if total is None:
                per_entry[output].store(entry, lanes, vectors.value(step, lanes))
            elif output not in products:
                (row if place == ROW else task).builder.store(filled(total.allocated_type, _STARTS[reduction]), total)
                so_far = entry.builder.load(total)
                if reduction == "sum":
                    entry.builder.store(vectors.added(so_far, step, lanes), total)
                else:
                    entry.builder.store(entry.better(vectors.value(step, lanes), so_far, reduction == "max"), total)
        for product in products.values():
            product.put(entry, vectors)
        for product in products.values():
            product.flush(entry.builder, is_last=False)
        return sums, list(products.values())

    def _end_row(self, block: Arithmetic, piece: ir.Value, sums: Sequence[_Register], is_empty: ir.Value) -> None:
        builder, target = block.builder, self._through(block.builder, "targets", piece)
        if self.tables["targets"] is None:
            return self._finish(block, self._results(block, target, ROW), sums, is_empty)
        with builder.if_else(builder.icmp_signed("<", target, I64(0)), likely=False) as (is_part, is_whole):
            with is_part:
                self._finish(block, self._results(block, builder.not_(target), ROW, is_partial=True), sums, None)
            with is_whole:
                self._finish(block, self._results(block, target, ROW), sums, is_empty)

    def build(self) -> ir.Module:
        taking, task_start, row_start, entry, row_end, task_end, done = (self._block() for _ in range(7))
        task = taking.builder.atomic_rmw("add", self.function.args[0], I64(1), "monotonic")
        has_task = taking.builder.icmp_signed("<", task, self._word(HEADER.index("tasks")))
        taking.builder.cbranch(has_task, task_start.builder.block, done.builder.block)
        done.builder.ret_void()

        first, last = (self._first_piece(task_start.builder, task_start.builder.add(task, I64(n))) for n in (0, 1))
        piece = self._loop(last, row_start, task_end)
        start, end = (self._through(row_start.builder, "indptr", row_start.builder.add(piece, I64(n))) for n in (0, 1))
        slot = self._loop(end, entry, row_end)
        self._read_ahead(entry.builder, slot)
        index = {SHARED: I64(0), ROW: self._through(row_start.builder, "owners", piece)}
        index |= {COL: self._through(entry.builder, "cols", slot), ENTRY: self._through(entry.builder, "order", slot)}
        sums, products = self._each_entry(task_start, row_start, entry, index)
        self._close(slot, start, row_start, entry)
        self._end_row(row_end, piece, sums, row_end.builder.icmp_signed("==", start, end))
        self._close(piece, first, task_start, row_end)

        for product in products:
            product.flush(task_end.builder, is_last=True)
        self._finish(task_end, self._results(task_end, task, SHARED, is_partial=True), sums, None)
        for block in (self.setup, task_end):
            block.builder.branch(taking.builder.block)
        return self.module


def module_of(program: Program, signature: Signature) -> ir.Module:
    """The module that defines `SYMBOL`."""
    return _Kernel(program, signature).build()

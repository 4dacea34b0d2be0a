"""Sums of outer products over all entries, which are the gradients of linear layers.

Added one entry at a time, each would load and store the whole matrix. So the two factors wait in a buffer, and are
added a batch at a time to as much of the matrix as the registers hold.
"""

from llvmlite import ir

from sparsa.kernels.cpu.messages.arithmetic import Arithmetic
from sparsa.kernels.cpu.messages.vectors import Item, Vectors, registers
from sparsa.kernels.cpu.pointers import I64
from sparsa.kernels.cpu.processor import REGISTER_BYTES, SUM_REGISTERS
from sparsa.kernels.messages.expression import ENTRY, Program, Term, program_of

_BATCH = 32  # entries; their factors stay in the first cache


def factors_of(program: Program, step: int) -> list[int] | None:
    """The steps that a step is the outer product of, if it is one and too large for the registers."""
    op, args, (size,), _ = program.steps[step]
    spreads = [program.steps[arg] for arg in args]
    if op != "mul" or any([x.op != "spread" for x in spreads]) or len(registers(size, program.dtype)) <= SUM_REGISTERS:
        return None
    return [x.args[0] for x in spreads]


class OuterProduct:
    """The sum of one output for one task. Its memory is allocated in `setup`."""

    def __init__(self, program: Program, step: int, factors: list[int], setup: Arithmetic) -> None:
        self.factors, self.dtype, self.element = factors, program.dtype, setup.element
        self.sizes = [program.steps[factor].shape[0] for factor in factors]
        self.lanes, spreads = registers(program.steps[step].shape[0], self.dtype), []
        for n, spread in enumerate([program.steps[arg] for arg in program.steps[step].args]):
            spreads.append(Term("spread", (Term("input", (), (self.sizes[n],), (n, ENTRY)),), *spread[2:]))
        self.product = program_of([spreads[0] * spreads[1]], [], program.dtype)
        self.sums = setup.builder.alloca(ir.VectorType(self.element, len(self.lanes[0])), len(self.lanes))
        self.buffers = [setup.builder.alloca(self.element, _BATCH * size) for size in self.sizes]
        for buffer in self.buffers:
            buffer.align = REGISTER_BYTES
        self.count = setup.builder.alloca(I64)
        self.add_batch = self._adder(setup.builder.module)

    def slots(self, builder: ir.IRBuilder) -> list[ir.Value]:
        """Where each register of the sum is."""
        return [builder.gep(self.sums, [I64(n)]) for n in range(len(self.lanes))]

    def _items(self, builder: ir.IRBuilder, buffers: list[ir.Value], index: ir.Value) -> dict[int, Item]:
        starts = [builder.gep(buffer, [builder.mul(index, I64(size))]) for buffer, size in zip(buffers, self.sizes)]
        return {n: Item(start, self.dtype) for n, start in enumerate(starts)}

    def _adder(self, module: ir.Module) -> ir.Function:
        """`(sums, *buffers, count)`, for a count of at least 1."""
        kind = ir.FunctionType(ir.VoidType(), [x.type for x in (self.sums, *self.buffers)] + [I64])
        function = ir.Function(module, kind, module.get_unique_name("add_batch"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        (sums, *buffers, count), builder = function.args, ir.IRBuilder(function.append_basic_block())
        for first in range(0, len(self.lanes), SUM_REGISTERS):
            group, before = self.lanes[first : first + SUM_REGISTERS], builder.block
            slots = [builder.gep(sums, [I64(first + n)]) for n in range(len(group))]
            starts, loop = [I64(0), *map(builder.load, slots)], Arithmetic(function.append_basic_block(), self.dtype)
            builder.branch(loop.builder.block)
            index, *totals = carried = [loop.builder.phi(start.type) for start in starts]
            vectors = Vectors(self.product, [loop] * 3, self._items(loop.builder, buffers, index), {})
            ends = [loop.builder.add(index, I64(1))]
            ends += [vectors.added(total, self.product.results[0], lanes) for total, lanes in zip(totals, group)]
            for phi, start, end in zip(carried, starts, ends):
                phi.add_incoming(start, before)
                phi.add_incoming(end, loop.builder.block)
            builder = ir.IRBuilder(function.append_basic_block())
            loop.builder.cbranch(loop.builder.icmp_signed("<", ends[0], count), loop.builder.block, builder.block)
            for slot, total in zip(slots, ends[1:]):
                builder.store(total, slot)
        builder.ret_void()
        return function

    def start(self, builder: ir.IRBuilder) -> None:
        """Begin a task."""
        for slot in (self.count, *self.slots(builder)):
            builder.store(slot.type.pointee(None), slot)

    def put(self, entry: Arithmetic, vectors: Vectors) -> None:
        """Keep the factors of this entry."""
        count = entry.builder.load(self.count)
        for factor, size, item in zip(
            self.factors, self.sizes, self._items(entry.builder, self.buffers, count).values()
        ):
            for lanes in registers(size, self.dtype):
                item.store(entry, lanes, vectors.value(factor, lanes))
        entry.builder.store(entry.builder.add(count, I64(1)), self.count)

    def flush(self, builder: ir.IRBuilder, is_last: bool) -> None:
        """Add the buffer if it is full, or at the end of a task. This ends in another block."""
        count = builder.load(self.count)
        with builder.if_then(builder.icmp_signed(">=", count, I64(1 if is_last else _BATCH)), likely=is_last):
            builder.call(self.add_batch, [self.sums, *self.buffers, count])
            builder.store(I64(0), self.count)

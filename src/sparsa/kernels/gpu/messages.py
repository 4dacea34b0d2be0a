"""Messages as generated Triton kernels."""

import array
import functools
import itertools
import linecache
import weakref
from typing import NamedTuple

import triton
import triton.language as tl

from sparsa.kernels.compressed import Rows
from sparsa.kernels.gpu.messages_source import NAME, axes_of, block_size, source_of
from sparsa.kernels.gpu.runtime import launch, load_pieces, store_pieces, sum_type, through, tiles
from sparsa.kernels.gpu.schedule import Schedule, schedule
from sparsa.kernels.memory import empty
from sparsa.kernels.messages.expression import ROW, SHARED, Program
from sparsa.kernels.messages.passes import Operands, merging

_KERNELS_KEPT = 256
_WIDEST = 1 << 13  # elements in a step's block; a wider one would live in local memory
_BLOCK = 1024  # elements of the widest step in a program: eight for each thread of four warps
_MOST_PROGRAMS = 2048  # where each has its own partial sums of shared outputs
_serial = itertools.count()


class _Code(NamedTuple):
    kernel: triton.JITFunction
    pieces: int
    options: dict[str, int]


def fuses(program: Program) -> bool:
    axes = axes_of(program)
    return axes is not None and max(map(block_size, axes)) <= _WIDEST


@functools.lru_cache(_KERNELS_KEPT)
def _compiled(program: Program, numbers: int) -> _Code:
    axes = axes_of(program) or []
    source, filename = source_of(program, axes, numbers), f"<sparsa message {next(_serial)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # Triton reads it there
    names = {function.__name__: function for function in (load_pieces, store_pieces, through)}
    names |= {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), names)
    weakref.finalize(names[NAME], linecache.cache.pop, filename, None)
    # Where rows are not whole vectors, the alignment of the first gains nothing, and would only compile variants.
    operands = {f"input{n}": step.shape for n, step in program.inputs.items()}
    operands |= {f"output{n}": shape for n, shape in enumerate(program.shapes)}
    unaligned = [name for name, (size,) in operands.items() if size % 4]
    kernel = triton.jit(
        names[NAME],
        do_not_specialize=["count", *[f"number{n}" for n in range(numbers)]],
        do_not_specialize_on_alignment=["cols", "order", *unaligned],
    )
    widest = max(map(block_size, axes))
    # The gradient of an extreme computes each message again and compares, so both must round alike.
    is_compared = bool(program.extremes) or any([step.op == "eq" for step in program.steps])
    options = {"num_warps": 4 if widest <= 2 * _BLOCK else 8, "enable_fp_fusion": not is_compared}
    return _Code(kernel, max(1, min(_BLOCK // widest, 128)), options)


def _run(program: Program, pieces: Schedule, rows: Rows | None, operands: Operands) -> None:
    inputs, numbers, outputs = operands
    code, places = _compiled(program, len(numbers)), [output.place for output in program.outputs]
    programs = tiles(pieces.count, code.pieces)
    programs = min(programs, _MOST_PROGRAMS) if SHARED in places else programs
    counts = [{ROW: pieces.parts, SHARED: programs}.get(place) for place in places]
    partials = [
        empty((count, *shape), outputs[0], program.dtype) if count else None
        for count, shape in zip(counts, program.shapes)
    ]
    tables = (None, None) if rows is None else (rows.cols, rows.order)
    bits = array.array("q", array.array("d", numbers).tobytes())  # Triton would round a float to 32 bits
    launch(
        code.kernel, programs, outputs[0].device,
        pieces.starts, pieces.lengths, pieces.targets, pieces.owners, pieces.count, *tables,
        *bits, *[inputs[n] for n in program.inputs], *outputs, *partials,
        PIECES=code.pieces, REAL=sum_type(program.dtype), **code.options,
    )  # fmt: skip
    for place, partial, out in zip(places, partials, outputs):
        if place == SHARED and partial is not None:
            out.view(-1).copy_(partial.sum(0))
    if pieces.rest is not None and (merge := merging(program, ROW)) is not None:
        _run(merge.program, pieces.rest, None, merge.operands(partials, outputs))


def run(program: Program, rows: Rows, operands: Operands) -> None:
    """No atomics are used, so the same inputs give the same bits."""
    _run(program, schedule(rows), rows, operands)

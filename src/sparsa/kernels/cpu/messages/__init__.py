"""Messages as vector code, straight through llvmlite. It compiles in milliseconds, so nothing is cached on disk."""

import array
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from llvmlite import binding
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu import native
from sparsa.kernels.cpu.messages.loops import SYMBOL, Signature, module_of
from sparsa.kernels.cpu.pieces import Pieces, cut
from sparsa.kernels.cpu.threads import run_on_threads, thread_count
from sparsa.kernels.memory import empty
from sparsa.kernels.messages.expression import ROW, SHARED, Program
from sparsa.kernels.messages.passes import Operands, merging

_KERNELS_KEPT = 256
_WIDEST = 1 << 14  # elements in a step: code grows with them, as does the stack
_PIECE = 1024  # the most entries that are summed in one go, and that one thread takes of a row
_TASK_ENTRIES = 1024
_MOST_TASKS = 1024  # each has its own partial sums of the shared outputs


class _Code(NamedTuple):
    function: native.Function
    run_here: Callable[[int], None]


@functools.lru_cache(_KERNELS_KEPT)
def _compiled(program: Program, signature: Signature) -> _Code:
    module = binding.parse_assembly(str(module_of(program, signature)), binding.create_context())
    function = native.load(native.object_code(module), SYMBOL)
    return _Code(function, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.address))


def fuses(program: Program) -> bool:
    return max([math.prod(step.shape) for step in program.steps]) <= _WIDEST


@functools.lru_cache(_MOST_TASKS)
def _one_row(length: int) -> Pieces:
    return Pieces(Rows(torch.tensor([0, length], device="cpu"), None, None, length, length), None)


def _run(program: Program, pieces: Pieces, operands: Operands) -> None:
    (inputs, numbers, outputs), rows = operands, pieces.rows
    tasks = min((rows.nnz + 2 * rows.count) // _TASK_ENTRIES + 1, _MOST_TASKS)
    rests = {ROW: pieces.rest, SHARED: _one_row(tasks)}
    partials = [
        None if (rest := rests.get(output.place)) is None else empty((rest.rows.nnz, *shape), outputs[0], program.dtype)
        for output, shape in zip(program.outputs, program.shapes)
    ]
    tables = rows.indptr, rows.cols, rows.order, pieces.targets, pieces.owners
    types = tuple([None if table is None else table.dtype for table in tables]), tuple([x.dtype for x in inputs])
    code = _compiled(program, Signature(*types, len(numbers)))
    words = array.array("q", [0, tasks, rows.count, rows.nnz, *_addresses(tables)])
    words.frombytes(array.array("d", numbers).tobytes())
    words.extend(_addresses([*inputs, *outputs, *partials]))
    if (threads := thread_count(tasks)) == 1:
        code.run_here(words.buffer_info()[0])
    else:
        run_on_threads(code.function.address, words.buffer_info()[0], threads)
    for place, rest in rests.items():
        if rest is not None and (merge := merging(program, place)) is not None:
            _run(merge.program, rest, merge.operands(partials, outputs))


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def run(program: Program, rows: Rows, operands: Operands) -> None:
    """Tasks depend on the pattern alone and write to separate places, so the bits do not depend on the threads."""
    _run(program, rows.kept(cut, _PIECE), operands)

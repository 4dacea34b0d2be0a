"""Recorded steps as vector code, straight through llvmlite. It compiles in milliseconds, so none is cached on disk.

Dot products are summed in chunks of a fixed length and then in order, so their bits do not depend on the threads.
"""

import ctypes
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from sparsa.kernels.cpu import native
from sparsa.kernels.cpu.pointers import I64
from sparsa.kernels.cpu.recurrences.loops import Header, Layout, module_of
from sparsa.kernels.cpu.recurrences.strips import strip_product
from sparsa.kernels.cpu.runtime import Kernel, words
from sparsa.kernels.cpu.tiles import covering, lanes_of
from sparsa.kernels.recurrences.recording import Call, Stage, Variable, recorded
from sparsa.kernels.recurrences.state import Map, Step, Variables

__all__ = ["bind", "strip_product"]

_CHUNK = 8192  # numbers of a vector in a task
_FEWEST_SHARED = 1 << 15  # numbers; shorter vectors are done before another core has fetched its part
_STEPS_KEPT = 128
_Pass = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class _Code(NamedTuple):
    """The addresses of a stage's two functions, which live as long as `owner`."""

    stage: Stage
    vectors: int
    scalars: int
    owner: native.Function


@intrinsic
def _call(typing: Any, function: Any, block: Any, task: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(types.int64, block, types.int64), generate


def _share(task: int, function: int, block: Any) -> None:
    _call(function, block, task)


_kernel = Kernel(_share)


@functools.lru_cache(_STEPS_KEPT)
def _compiled(step: Step, variables: tuple[Variable, ...], layout: Layout) -> list[_Code | Call]:
    program = recorded(step, variables)
    stages = {f"stage{number}": part for number, part in enumerate(program) if isinstance(part, Stage)}
    module = binding.parse_assembly(str(module_of(stages, variables, layout)), binding.create_context())
    owner = native.load(native.object_code(module), f"{next(iter(stages))}_vectors")
    address = owner.engine.get_function_address
    return [
        _Code(part, address(f"stage{n}_vectors"), address(f"stage{n}_scalars"), owner)
        if isinstance(part, Stage)
        else part
        for n, part in enumerate(program)
    ]


def _launches(code: _Code, shape: torch.Size, tensors: list[Tensor]) -> tuple[list[Callable[[], object]], object]:
    """The calls that run a stage, and the memory that they point to."""
    (items, rows, columns), stage = shape, code.stage
    each = _CHUNK if columns == 1 else max(_CHUNK // columns, 64)
    chunks = 0 if stage.space is None else -(-rows // each)
    partials = torch.empty(2 * len(stage.dots) * items * chunks * columns, dtype=torch.float64, device="cpu")
    header = Header(items, rows, columns, chunks, each, max(_CHUNK // max(rows * columns, 1), 1), partials.data_ptr())
    block = torch.frombuffer(words([*header, *map(Tensor.data_ptr, tensors)]), dtype=torch.int64)
    tasks, address = -(-items // header.items_each) * chunks, block.data_ptr()
    launches: list[Callable[[], object]]
    if items * rows * columns < _FEWEST_SHARED or not tasks:
        launches = [partial(_Pass(code.vectors), address, task) for task in range(tasks)]
    else:
        launches = [partial(_kernel.bind(tasks, code.vectors, block.dtype), block)]
    if stage.scalars:
        launches.append(partial(_Pass(code.scalars), address, 0))
    return launches, (block, partials)


def bind(step: Step, variables: Variables) -> Callable[[int], None]:
    """A function that takes `step` so many times, in the memory of `variables`."""
    vectors, scalars, maps = variables
    diagonals = {name: map for name, map in maps.items() if isinstance(map, Tensor)}
    calls: dict[str, Map] = {name: map for name, map in maps.items() if not isinstance(map, Tensor)}
    tensors, shapes = vectors | scalars | diagonals, list(dict.fromkeys(x.shape for x in vectors.values()))
    lengths, columns, dtype = [shape[1] for shape in shapes], shapes[0][2], next(iter(vectors.values())).dtype.to_real()
    described = tuple(
        Variable(name, x.is_complex(), None if name in scalars else lengths.index(x.shape[1]), name in diagonals)
        for name, x in tensors.items()
    )
    for name, x in tensors.items():  # kernels check no bounds
        assert x.is_contiguous() and x.dtype.to_real() == dtype and len(x) == shapes[0][0], name
        assert x.shape[2] == (1 if name in diagonals else columns) and not (x.is_conj() or x.is_neg()), name
    lanes = lanes_of(dtype) if columns == 1 else min(lanes_of(dtype), covering(columns))
    launches: list[Callable[[], object]] = []
    program = _compiled(step, described, Layout(dtype == torch.float64, lanes, columns == 1))
    memory: list[object] = [program, tensors]
    for part in program:
        if isinstance(part, Call):
            launches.append(partial(calls[part.map], vectors[part.source], vectors[part.target]))
        else:
            more, held = _launches(part, shapes[part.stage.space or 0], list(tensors.values()))
            launches, memory = launches + more, [*memory, held]

    def repeat(times: int, alive: object = memory) -> None:
        for launch in launches * times:
            launch()

    return repeat

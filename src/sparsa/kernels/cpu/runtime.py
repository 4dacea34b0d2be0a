"""Compiles kernels on first use, caches them on disk, and runs their tasks on torch's own threads.

A kernel is a serial function of a task number and its arguments. Tasks write to separate places, so the result does
not depend on which thread takes which. Numba's threading layer is never started: it compiles several times slower,
overwrites torch's thread count, and does not survive a fork.
"""

import array
import ctypes
import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from sparsa.kernels.cpu.compiling import cache_name, compiled, helper
from sparsa.kernels.cpu.pointers import I64, Pointer
from sparsa.kernels.cpu.simd import Tile, Vector
from sparsa.kernels.cpu.threads import run_on_threads, thread_count

TASK_WORK = 1 << 15  # elements in a task: about what it costs to wake a thread
WORKER = "worker"  # as an argument, this becomes the number of the thread, to index scratch memory by
_HEADER = 4  # words before the arguments: threads arrived, threads, tasks, and where the counters start
_LINE = array.array("q", [0] * 8)  # each thread's counter gets a cache line


class Static(NamedTuple):
    """An integer argument that is compiled into the kernel."""

    value: int


class _Code(NamedTuple):
    owner: Any
    address: int
    run_here: Callable[[int], None]


_NOT_TENSORS = frozenset([Tile, Static, str, float, array.array, torch.dtype])


def words(numbers: Iterable[int] | int) -> array.array:
    """A few int64 numbers, or so many zeros, for a kernel to read or write. It is quicker to make than a tensor."""
    return array.array("q", bytes(8 * numbers) if isinstance(numbers, int) else numbers)


def task_count(work: int) -> int:
    """How many tasks to make of `work` elements."""
    return work // TASK_WORK + 1


@helper
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """The part of `range(count)` that falls to a task."""
    each = (count + tasks - 1) // tasks
    return min(task * each, count), min((task + 1) * each, count)


@helper
def _row_at(indptr: Any, count: int, work: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if indptr[middle] + 2 * middle < work:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def share_rows(task: int, tasks: int, indptr: Any, count: int) -> tuple[int, int]:
    """The rows that fall to a task, by work: a row costs its entries and two more."""
    start, stop = share(task, tasks, indptr[count] + 2 * count)
    return _row_at(indptr, count, start), _row_at(indptr, count, stop)


@intrinsic
def _fetch_and_increment(typing: Any, words: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), I64(1), "monotonic")

    return types.int64(words, types.int64), generate


@intrinsic(prefer_literal=True)
def _unpack(typing: Any, words: Any, worker: Any, name: Any) -> Any:
    """The arguments of a launch, typed by the signature that `name` stands for."""
    if not isinstance(name, types.StringLiteral):
        return None
    kinds = _signatures[name.literal_value]
    result = types.Tuple([_numba_type(kind) for kind in kinds])

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, position = [], _HEADER
        for kind, numba_type in zip(kinds, result):
            if kind in (int, float) or isinstance(kind, torch.dtype):
                word = builder.gep(args[0], [I64(position)])
                values.append(builder.load(builder.bitcast(word, context.get_value_type(numba_type).as_pointer())))
                position += 1
            elif isinstance(kind, Static):
                values.append(I64(int(kind.value)))
            else:
                values.append(args[1] if kind == WORKER else context.get_constant_null(numba_type))
        return context.make_tuple(builder, result, values)

    return result(words, types.int64, name), generate


def _numba_type(kind: Any) -> types.Type:
    if isinstance(kind, torch.dtype):
        return Pointer(str(kind).removeprefix("torch."))
    if isinstance(kind, Tile):
        return Vector(kind)
    return {None: types.none, float: types.float64}.get(kind, types.int64)


_signatures: dict[str, tuple] = {}


def _compile(body: Callable, kinds: tuple) -> Any:
    name = cache_name(body, kinds)
    _signatures[name] = kinds

    def run(words: Any) -> None:
        worker = _fetch_and_increment(words, 0)
        threads, tasks, counters = words[1], words[2], words[3]
        arguments = _unpack(words, worker, name)
        # A thread starts on its own share, which its cache may still hold, and then helps the others.
        for turn in range(threads):
            owner = (worker + turn) % threads
            first, last = share(owner, threads, tasks)
            while True:
                task = first + _fetch_and_increment(words, counters + 8 * owner)
                if task >= last:
                    break
                body(task, *arguments)

    return compiled(run, name)


class Kernel:
    """A function `body(task, *arguments)`, to be launched as `Kernel(body)(tasks, *arguments)`.

    Contiguous tensors and `words` arrive as pointers, and numbers as they are. `None`, `Tile` and `Static` are
    compiled in.
    """

    def __init__(self, body: Callable) -> None:
        self.body = helper(body)
        self.compiled: dict[tuple, _Code] = {}

    def __call__(self, tasks: int, *arguments: Any) -> None:
        _run(*self._encode(tasks, arguments))

    def bind(self, tasks: int, *arguments: Any) -> Callable[..., None]:
        """A launch to repeat. A dtype among the arguments stands for a tensor that each call supplies."""
        code, template = self._encode(tasks, arguments)
        passed = [argument for argument in arguments if not (argument is None or isinstance(argument, (tuple, str)))]
        places = [place for place, argument in enumerate(passed, _HEADER) if isinstance(argument, torch.dtype)]

        def launch(*tensors: Tensor, alive: Any = arguments) -> None:
            block = template[:]
            for place, tensor in zip(places, tensors):
                block[place] = tensor.data_ptr()
            _run(code, block)

        return launch

    def _encode(self, tasks: int, arguments: tuple) -> tuple[_Code, array.array]:
        kinds, block = list(arguments), [0, 1, tasks, 0]
        for position, argument in enumerate(arguments):
            kind = type(argument)
            if kind is int:
                kinds[position] = int
                block.append(argument)
            elif kind is Tensor or (kind not in _NOT_TENSORS and argument is not None):
                kinds[position] = argument.dtype
                block.append(argument.data_ptr())
            elif kind is array.array:
                kinds[position] = torch.int64
                block.append(argument.buffer_info()[0])
            elif kind is float:
                kinds[position] = float
                block += struct.unpack("q", struct.pack("d", argument))
            elif kind is torch.dtype:
                block.append(0)
        block[3], signature = len(block), tuple(kinds)
        code = self.compiled.get(signature)
        if code is None:
            function = _compile(self.body, signature)
            code = _Code(function, function.address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.address))
            code = self.compiled.setdefault(signature, code)
        return code, array.array("q", block)


def _run(code: _Code, block: array.array) -> None:
    block[1] = threads = thread_count(block[2])
    block += _LINE * threads
    if threads == 1:
        code.run_here(block.buffer_info()[0])
    else:
        run_on_threads(code.address, block.buffer_info()[0], threads)

"""Launches kernels: packs their arguments, and shares their tasks among torch's own threads.

A kernel is a serial function of a task number and its arguments. Tasks write to separate places, so the result does
not depend on which thread takes which. Numba's threading layer is never started: it compiles several times slower,
overwrites torch's thread count, and does not survive a fork.
"""

import array
import ctypes
import itertools
import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import cache_name, compiled, helper
from sparsa.kernels.cpu.pointers import I64, pointer_to
from sparsa.kernels.cpu.processor import LINE_BYTES
from sparsa.kernels.cpu.simd import Tile, Vector
from sparsa.kernels.cpu.threads import run_on_threads, thread_count
from sparsa.kernels.records import Launch
from sparsa.torch_internals import require_data

TASK_WORK = 1 << 15  # elements in a task: about what it costs to wake a thread
WORKER = "worker"  # as an argument, this becomes the number of the thread, to index scratch memory by
_HEADER = 4  # words before the arguments: threads arrived, threads, tasks, and where the counters start, a line each


class Static(NamedTuple):
    """An integer argument that is compiled into the kernel."""

    value: int


class _Code(NamedTuple):
    owner: Any
    address: int
    run_here: Callable[[bytes], None]


class Compressed(NamedTuple):
    """`Rows` as a kernel takes it."""

    count: int  # type: ignore[assignment]
    indptr: Any
    cols: Any
    order: Any


def compressed(rows: Rows) -> Compressed:
    """The arrays of `rows`, for a kernel."""
    return Compressed(rows.count, rows.indptr, rows.cols, rows.order)


def words(numbers: Iterable[int] | int) -> array.array:
    """A few int64 numbers, or so many zeros, for a kernel to read or write. It is quicker to make than a tensor."""
    return array.array("q", bytes(8 * numbers) if isinstance(numbers, int) else numbers)


def task_count(work: int) -> int:
    """How many tasks to make of `work` elements."""
    return work // TASK_WORK + 1


def part_count(nnz: int, count: int) -> int:
    """How many arrays of `count` to scatter into: never the thread count, which would change the bits."""
    return 1 << min(task_count(nnz), nnz // (4 * count) + 1, 8).bit_length() - 1


@helper
def share(task: int, tasks: int, count: int) -> tuple[int, int]:
    """The part of `range(count)` that falls to a task."""
    each = (count + tasks - 1) // tasks
    return min(task * each, count), min((task + 1) * each, count)


@helper
def put(pointer: Any, offset: int, number: Any) -> None:
    """`pointer[offset] = number`, unless `pointer` is `None`."""
    if pointer is not None:
        pointer[offset] = number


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
        positions = itertools.count(_HEADER)

        def argument(kind: Any) -> Any:
            numba_type = _numba_type(kind)
            if type(kind) is tuple:
                return context.make_tuple(builder, numba_type, [argument(field) for field in kind[1:]])
            if kind in (int, float) or isinstance(kind, torch.dtype):
                word = builder.gep(args[0], [I64(next(positions))])
                return builder.load(builder.bitcast(word, context.get_value_type(numba_type).as_pointer()))
            if isinstance(kind, Static):
                return I64(int(kind.value))
            return args[1] if kind == WORKER else context.get_constant_null(numba_type)

        return context.make_tuple(builder, result, [argument(kind) for kind in kinds])

    return result(words, types.int64, name), generate


def _numba_type(kind: Any) -> types.Type:
    if type(kind) is tuple:
        return types.NamedTuple([_numba_type(field) for field in kind[1:]], kind[0])
    if isinstance(kind, torch.dtype):
        return pointer_to(kind)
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


def _encode(arguments: tuple, block: list[int], late: list[int]) -> list[Any]:
    """Append the arguments' words to `block`, and give what the compiler must know of each."""
    kinds = list(arguments)
    for position, argument in enumerate(arguments):
        kind = type(argument)
        if kind is int:
            kinds[position] = int
            block.append(argument)
        elif kind is Tensor:
            kinds[position] = argument.dtype
            block.append(argument.data_ptr())
        elif argument is None or kind is Static or kind is Tile or kind is str:
            continue
        elif kind is torch.dtype:
            late.append(len(block))
        elif kind is array.array:
            kinds[position] = torch.int64
            block.append(argument.buffer_info()[0])
        elif kind is float:
            kinds[position] = float
            block += struct.unpack("q", struct.pack("d", argument))
        elif isinstance(argument, tuple):
            kinds[position] = (kind, *_encode(argument, block, late))
        else:
            require_data(argument)
            kinds[position] = argument.dtype
            block.append(argument.data_ptr())
    return kinds


_address = Tensor.data_ptr


class Kernel:
    """A function `body(task, *arguments)`, to be launched as `Kernel(body)(tasks, *arguments)`.

    Contiguous tensors and `words` arrive as pointers, numbers as they are, and named tuples of any of these as named
    tuples. `None`, `Tile` and `Static` are compiled in.
    """

    def __init__(self, body: Callable) -> None:
        self.body = helper(body)
        self.compiled: dict[tuple, _Code] = {}

    def __call__(self, tasks: int, *arguments: Any) -> None:
        block = [0, threads := 1 if tasks < 2 else thread_count(tasks), tasks, 0]
        signature = tuple(_encode(arguments, block, []))
        code, block[3] = self.compiled.get(signature) or self._build(signature), len(block)
        packed = struct.pack(f"{len(block)}q{threads * LINE_BYTES}x", *block)
        if threads == 1:
            code.run_here(packed)
        else:
            run_on_threads(code.address, packed, threads)

    def bind(self, tasks: int, *arguments: Any) -> Launch:
        """A launch to repeat. Each dtype among the last arguments stands for a tensor that the caller supplies."""
        block, late = [0, 1, tasks, 0], list[int]()
        signature = tuple(_encode(arguments, block, late))
        assert late[0] == len(block), "a word follows the tensors that each launch supplies"
        code, block[3] = self.compiled.get(signature) or self._build(signature), len(block) + len(late)
        head, run_here = struct.pack(f"{len(block)}q", *block), code.run_here
        pack = partial(struct.Struct(f"{len(head)}s{len(late)}q{LINE_BYTES}x").pack, head)

        def launch(*tensors: Tensor, alive: tuple = arguments) -> None:
            if 0 in (addresses := [*map(_address, tensors)]):
                raise ValueError("an operand has no memory: was its storage resized or freed?")
            if tasks < 2 or (threads := thread_count(tasks)) == 1:
                return run_here(pack(*addresses))
            layout = f"2q{len(head) - 16}s{len(late)}q{threads * LINE_BYTES}x"
            return run_on_threads(code.address, struct.pack(layout, 0, threads, head[16:], *addresses), threads)

        return launch

    def _build(self, signature: tuple) -> _Code:
        function = _compile(self.body, signature)
        code = _Code(function, function.address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.address))
        return self.compiled.setdefault(signature, code)

"""What a set of kernels offers, and which set serves a tensor.

Each of `cpu`, `gpu` and `reference` is a module that fits these protocols; `reference` documents every function.
Kernels on a hot path are *bound*: given a plan and the operands' types, they return a `Launch` to call many times.
"""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Protocol, cast

import torch
from torch import Tensor

from sparsa.errors import warn_slow
from sparsa.kernels.compressed import Matrix, Rows, Union
from sparsa.kernels.forks import no_fork
from sparsa.kernels.graphs import Clouds, Walks
from sparsa.kernels.records import EdgePairs, Launch, Pick, Sizes, Sorted, Types
from sparsa.kernels.sampling import Draw, Hops, Sampler
from sparsa.torch_internals import require_data

if TYPE_CHECKING:
    from sparsa.kernels.plans import Key, Plans

BY_DEVICE = {"cpu": "cpu", "cuda": "gpu"}  # any other device gets the reference
_forced: str | None = None


class IndexKernels(Protocol):
    """Work on indices, and moves of data of any type."""

    def contiguous(self, tensor: Tensor, /) -> Tensor: ...
    def copy_checked(self, indices: Tensor, shape: Sequence[int], out: Tensor, /) -> int: ...
    def copy_pointers(self, indptr: Tensor, count: int, out: Tensor, /) -> bool: ...
    def append_checked(self, indices: Tensor, size: int, coords: Tensor, /) -> int: ...
    def known_ordering(self, coords: Tensor, /) -> int: ...
    def linear(self, coords: Tensor, strides: Sequence[int], dtype: torch.dtype, /) -> Tensor: ...
    def unravel(self, ids: Tensor, sizes: Sequence[int], out: Tensor, /) -> None: ...
    def group(self, ids: Tensor, count: int, is_sorted: bool, /) -> Rows: ...
    def count_by_id(self, ids: Tensor, count: int, /) -> Tensor: ...
    def sort(self, coords: Tensor, shape: Sequence[int], /) -> Sorted: ...
    def merge(self, a: Tensor, b: Tensor, shape: Sequence[int], /) -> tuple[Tensor, Union]: ...
    def narrow(
        self, coords: Tensor, entries: slice | Tensor, tests: dict[int, range], kept: dict[int, range], /
    ) -> tuple[Tensor, slice | Tensor]: ...
    def pick(self, rows: Rows, others: Tensor, wanted: Tensor, dtype: torch.dtype | None, /) -> Pick: ...
    def expand_ranges(self, starts: Tensor, offsets: Tensor, /) -> tuple[Tensor, Tensor]: ...
    def fill_ranges(self, offsets: Tensor, owners: Tensor, /) -> None: ...
    def shift_ranges(self, numbers: Tensor, bounds: list[int], amounts: list[int], /) -> None: ...
    def count_nonzero(self, x: Tensor, /) -> Tensor: ...
    def nonzero(self, x: Tensor, grid: Sequence[int], height: int, run: int, /) -> Tensor: ...
    def product_pattern(self, a: Rows, b: Rows, allocate: Callable[[int], Tensor], /) -> tuple[Tensor, Tensor]: ...
    def move(self, origins: Tensor | None, targets: Tensor | None, width: int, dtype: torch.dtype, /) -> Launch: ...
    def place(self, slots: Tensor, count: int, width: int, dtype: torch.dtype, /) -> Launch: ...


class ProductKernels(Protocol):
    """Products, and reductions over groups of entries."""

    def interleaves(self, dtype: torch.dtype, channels: int, /) -> bool: ...
    def spmm(self, rows: Rows, sizes: Sizes, types: Types, /) -> Launch: ...
    def sampled(self, rows: Rows, sizes: Sizes, types: Types, /) -> Launch: ...
    def spmm_and_sampled(self, rows: Rows, sizes: Sizes, dtype: torch.dtype, /) -> Launch | None: ...
    def extreme(self, rows: Rows, width: int, is_max: bool, types: Types, /) -> Launch: ...
    def softmax(self, rows: Rows, width: int, dtype: torch.dtype, /) -> Launch: ...
    def sum_by_id(self, ids: Tensor, count: int, is_sorted: bool, dtype: torch.dtype, /) -> Launch | None: ...
    def extreme_by_id(
        self, ids: Tensor, count: int, is_max: bool, full: int, dtype: torch.dtype, /
    ) -> Launch | None: ...
    def block_spmm(self, rows: Rows, values: Tensor, x: Tensor, out: Tensor, /) -> None: ...
    def block_sampled(self, rows: Rows, a: Tensor, b: Tensor, out: Tensor, /) -> None: ...
    def spgemm(self, a: Matrix, b: Matrix, c: Matrix, operands: tuple, is_complete: bool, /) -> None: ...


class GraphKernels(Protocol):
    """Walks, negative samples, components and neighbour searches. They are in a backend's `graphs` package."""

    def walk(self, rows: Rows, walks: Walks, /) -> Tensor: ...
    def integers(self, bound: int, seed: int, out: Tensor, /) -> None: ...
    def permutation(self, seed: int, out: Tensor, /) -> None: ...
    def unstored_columns(self, rows: Rows, given: Tensor, seed: int, /) -> Tensor: ...
    def components(self, rows: Tensor, cols: Tensor, count: int, /) -> Tensor: ...
    def loopless(self, rows: Tensor, cols: Tensor, count: int, /) -> Tensor: ...
    def is_among_least(self, rows: Rows, keys: Tensor, k: int, /) -> Tensor: ...
    def nearest(self, clouds: Clouds, reach: float, out: Tensor, /) -> None: ...
    def within(self, clouds: Clouds, reach: float, most: float, /) -> Tensor | None: ...


class DegreeKernels(Protocol):
    """Scaling by degrees, fused."""

    def normalize(self, rows: Tensor, cols: Tensor | None, values: Tensor, scale: Tensor, /) -> Tensor: ...


class AttentionKernels(Protocol):
    """Fused attention, on blocks. That on single entries is generated, in `kernels.messages`."""

    def fuses_blocks(self, dtype: torch.dtype, size: int, /) -> bool: ...
    def block_attention(
        self, rows: Rows, operands: tuple, out: Tensor, statistics: Tensor, scale: float, /
    ) -> None: ...
    def block_attention_backward(self, matrix: Matrix, operands: tuple, grads: tuple, scale: float, /) -> None: ...


class MatchingKernels(Protocol):
    """The inner loops of graph matching."""

    def pair_edges(self, pairs: EdgePairs, coords: Tensor, origins: Tensor, /) -> None: ...
    def balance_gradient(self, shape: torch.Size, steps: int, dtype: torch.dtype, /) -> Launch: ...
    def balance(self, shape: torch.Size, steps: int, dtype: torch.dtype, /) -> Launch: ...


class SamplingKernels(Protocol):
    """Random entries of rows, and the neighbourhoods that they span."""

    def draw(self, rows: Rows, count: int, how: Draw, /) -> Tensor: ...
    def sampler(self, rows: Rows, count: int, hops: Hops, like: Draw, /) -> Sampler: ...


class LayerKernels(Protocol):
    """Products with operands of tokens by features. Each gives `None` for entries that do not suit it."""

    def linear(
        self, plans: "Plans", rows: "Key", cols: "Key", tokens: int, dtype: torch.dtype, has_bias: bool, /
    ) -> Launch | None: ...
    def linear_sampled(
        self, plans: "Plans", rows: "Key", cols: "Key", tokens: int, dtype: torch.dtype, /
    ) -> Launch | None: ...


class TextKernels(Protocol):
    """Lines of indices and values, to and from text."""

    def parse_lines(
        self, text: str, sizes: Sequence[int], width: int, is_real: bool, /
    ) -> tuple[Tensor, Tensor] | None: ...
    def print_lines(self, indices: Tensor, values: Tensor, /) -> Iterator[str]: ...


@functools.cache
def _load(name: str) -> ModuleType:
    with no_fork:
        return importlib.import_module(f"sparsa.kernels.{name}")


@functools.cache
def _lacks_triton() -> str | None:
    """Why the GPU's kernels cannot run here, if they cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return _load("gpu.card").unusable()


def _name_for_device(tensor: Tensor) -> str:
    name = _forced or ("cpu" if tensor.is_cpu else BY_DEVICE.get(tensor.device.type, "reference"))
    if name == "gpu" and not _forced and (reason := _lacks_triton()):
        warn_slow(f"{reason}: using plain torch operations")
        return "reference"
    return name


def backend_name(tensor: Tensor) -> str:
    """Which kernels compute on the values in `tensor`: "cpu", "gpu" or "reference"."""
    name = _name_for_device(tensor)
    is_untuned = tensor.is_complex() if name == "gpu" else name == "reference" and tensor.device.type not in BY_DEVICE
    if is_untuned and not _forced:
        warn_slow(f"no tuned kernels for {tensor.dtype} on {tensor.device.type}: using plain torch operations")
    return "reference" if is_untuned else name


def index_kernels(tensor: Tensor) -> IndexKernels:
    """The kernels for the device of `tensor`, imported on first use."""
    if type(tensor) is not Tensor or tensor.is_meta:
        require_data(tensor)
    return _load(_name_for_device(tensor))


def sampling_kernels(tensor: Tensor) -> SamplingKernels:
    """Likewise. A GPU samples with torch's own sorts and scans."""
    return _load("cpu.sampling" if _name_for_device(tensor) == "cpu" else "reference.sampling")


def product_kernels(tensor: Tensor) -> ProductKernels:
    """The kernels for the device and the dtype of `tensor`."""
    return _load(backend_name(tensor))


def graph_kernels(tensor: Tensor) -> GraphKernels:
    """The kernels for the device of `tensor`. A GPU runs the reference."""
    require_data(tensor)
    return _load("cpu.graphs" if _name_for_device(tensor) == "cpu" else "reference.graphs")


def degree_kernels() -> DegreeKernels:
    """The CPU's. Other devices compose the primitives."""
    return _load("cpu.graphs")


def attention_kernels(tensor: Tensor) -> AttentionKernels | None:
    """Likewise, where attention is fused."""
    name = backend_name(tensor)
    return None if name == "reference" else cast(AttentionKernels, _load(name))


def matching_kernels(tensor: Tensor) -> MatchingKernels:
    """Numba's on the CPU, and plain torch elsewhere."""
    return _load("cpu.matching" if _name_for_device(tensor) == "cpu" else "reference.matching")


def layer_kernels(tensor: Tensor) -> LayerKernels | None:
    """Likewise, where a linear layer has kernels of its own."""
    return cast(LayerKernels, _load("cpu.layers")) if backend_name(tensor) == "cpu" else None


def text_kernels() -> TextKernels:
    """Text is always on the host."""
    return _load("cpu.text")


@contextlib.contextmanager
def forced(name: str) -> Iterator[None]:
    """Use one backend on every device, to test it. Calls that a pattern has already prepared keep their kernels."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous

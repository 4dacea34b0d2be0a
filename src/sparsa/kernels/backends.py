"""Which kernels serve a tensor. Each family is imported on first use."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from types import ModuleType
from typing import cast

from torch import Tensor

from sparsa.errors import warn_slow
from sparsa.kernels.forks import no_fork
from sparsa.kernels.protocols import (
    AttentionKernels,
    DegreeKernels,
    GraphKernels,
    IndexKernels,
    LayerKernels,
    MatchingKernels,
    ProductKernels,
    SamplingKernels,
    TextKernels,
)
from sparsa.torch_internals import require_data

BY_DEVICE = {"cpu": "cpu", "cuda": "gpu"}  # any other device gets the reference
_forced: str | None = None


@functools.cache
def load(name: str) -> ModuleType:
    """A module under `sparsa.kernels`. A fork waits for its import."""
    with no_fork:
        return importlib.import_module(f"sparsa.kernels.{name}")


@functools.cache
def _lacks_triton() -> str | None:
    """Why the GPU's kernels cannot run here, if they cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    return load("gpu.card").unusable()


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


def _cpu_or_reference(tensor: Tensor, family: str) -> ModuleType:
    return load(("cpu." if _name_for_device(tensor) == "cpu" else "reference.") + family)


def index_kernels(tensor: Tensor) -> IndexKernels:
    """The kernels for the device of `tensor`."""
    if type(tensor) is not Tensor or tensor.is_meta:
        require_data(tensor)
    return load(_name_for_device(tensor))


def sampling_kernels(tensor: Tensor) -> SamplingKernels:
    """Numba's on the CPU, and plain torch elsewhere."""
    return _cpu_or_reference(tensor, "sampling")


def product_kernels(tensor: Tensor) -> ProductKernels:
    """The kernels for the device and the dtype of `tensor`."""
    return load(backend_name(tensor))


def graph_kernels(tensor: Tensor) -> GraphKernels:
    """Numba's on the CPU, and plain torch elsewhere."""
    require_data(tensor)
    return _cpu_or_reference(tensor, "graphs")


def degree_kernels() -> DegreeKernels:
    """The CPU's. Other devices compose the primitives."""
    return load("cpu.graphs")


def attention_kernels(tensor: Tensor) -> AttentionKernels | None:
    """The kernels for the device and the dtype of `tensor`, if attention is fused there."""
    name = backend_name(tensor)
    return None if name == "reference" else cast(AttentionKernels, load(name))


def matching_kernels(tensor: Tensor) -> MatchingKernels:
    """Numba's on the CPU, and plain torch elsewhere."""
    return _cpu_or_reference(tensor, "matching")


def layer_kernels(tensor: Tensor) -> LayerKernels | None:
    """The CPU's. Other devices have none, and use the general products."""
    return cast(LayerKernels, load("cpu.layers")) if backend_name(tensor) == "cpu" else None


def text_kernels() -> TextKernels:
    """Text is always on the host."""
    return load("cpu.text")


@contextlib.contextmanager
def forced(name: str) -> Iterator[None]:
    """Use one backend on every device, to test it. Calls that a pattern has already prepared keep their kernels."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous

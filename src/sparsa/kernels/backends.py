"""Which set of kernels serves a tensor."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparsa.errors import warn_slow
from sparsa.kernels.forks import no_fork

_TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_forced: str | None = None


@functools.cache
def _load(name: str) -> Any:
    with no_fork:
        return importlib.import_module(f"sparsa.kernels.{name}")


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def backend(tensor: Tensor) -> Any:
    """The module with the kernels for `tensor`, imported on first use. `reference` documents what they share."""
    if _forced is None and tensor.is_cpu:
        return _load("cpu")
    name = _forced or ("gpu" if tensor.is_cuda and _has_triton() else "reference")
    if name == "gpu" and tensor.dtype not in _TRITON_DTYPES:
        name = "reference"
    if name == "reference" and not _forced and (tensor.is_floating_point() or tensor.is_complex()):
        warn_slow(f"no tuned kernels for {tensor.dtype} on {tensor.device.type}: using plain torch operations")
    return _load(name)


@contextlib.contextmanager
def forced(name: str) -> Iterator[None]:
    """Use one backend on every device, to test it."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous

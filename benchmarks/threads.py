"""Sets the thread count of every peer's pool."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

ALL = torch.get_num_threads()
OTHER_POOLS: list[Callable[[int], object]] = []  # what sets the count of each further library that is loaded


@functools.cache
def _torch_pools() -> list[Callable[[int], object]]:
    """Not `torch.set_num_threads`: that also starts a pool of new threads, which spin through the next rival's turn."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    has_mkl = torch.backends.mkl.is_available()
    return [library.omp_set_num_threads, *([library.MKL_Set_Num_Threads_Local] if has_mkl else [])]


def _set(count: int) -> None:
    for setter in _torch_pools() + OTHER_POOLS:
        setter(count)


@contextlib.contextmanager
def limited_to(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    _set(count)
    try:
        yield
    finally:
        _set(before)

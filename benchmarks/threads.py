"""Sets the thread count of every peer's pool."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

ALL = torch.get_num_threads()

# Not `torch.set_num_threads`: that also starts a pool of new threads, which spin through the next rival's turn.
_torch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
SETTERS: list[Callable[[int], object]] = [_torch.omp_set_num_threads]
if torch.backends.mkl.is_available():
    SETTERS.append(_torch.MKL_Set_Num_Threads_Local)


@contextlib.contextmanager
def limited_to(count: int) -> Iterator[None]:
    for setter in SETTERS:
        setter(count)
    try:
        yield
    finally:
        for setter in SETTERS:
            setter(ALL)

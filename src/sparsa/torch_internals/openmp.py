"""The OpenMP runtime that torch is linked to."""

import ctypes
from collections.abc import Callable

import torch

_torch = ctypes.CDLL(torch._C.__file__)  # a symbol is looked up in the libraries that this one needs, too
_SOFT_PAUSE = 1


def openmp_parallel() -> Callable[[int, int | bytes, int, int], None] | None:
    """`GOMP_parallel(function, data, threads, flags)`, if the runtime has GNU's interface."""
    launch = getattr(_torch, "GOMP_parallel", None)
    if launch is not None:
        launch.argtypes, launch.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return launch


def end_openmp_pool() -> bool:
    """End the threads that wait for this one's parallel work, and tell whether that could be done."""
    pause = getattr(_torch, "omp_pause_resource_all", None)
    return pause is not None and pause(_SOFT_PAUSE) == 0

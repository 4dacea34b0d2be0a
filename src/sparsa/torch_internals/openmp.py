"""The OpenMP runtime that torch is linked to."""

import ctypes
from collections.abc import Callable

import torch


def openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """`GOMP_parallel(function, data, threads, flags)` from the OpenMP runtime that torch is linked to."""
    launch = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if launch is not None:
        launch.argtypes, launch.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return launch

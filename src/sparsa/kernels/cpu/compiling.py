"""Compiles kernels on first use, and caches them on disk."""

from collections.abc import Callable
from typing import TypeVar

import llvmlite
import numba

from sparsa.kernels.cpu import disk_cache, lowering, native, processor
from sparsa.kernels.forks import no_fork

F = TypeVar("F", bound=Callable)

# Machines that share a home folder share the cache, whatever their processors and packages.
_TOOLS = processor.TRIPLE, processor.NAME, processor.FEATURES, numba.__version__, llvmlite.__version__


def helper(function: F) -> F:
    """Make a function callable from kernels."""
    disk_cache.version(function.__module__)  # read now, as the source may be upgraded under a running process
    lowering.inline(function)
    return function


def cache_name(body: Callable, kinds: tuple) -> str:
    """A name for one specialisation of a kernel, which changes with its source and with the processor."""
    specialisation = disk_cache.digest(repr((body.__qualname__, kinds, _TOOLS)).encode())
    return f"{body.__module__}-{disk_cache.version(body.__module__)}-{specialisation}"


def compiled(run: Callable, name: str) -> native.Function:
    """`run(words)` as a C function."""
    with no_fork:
        code = disk_cache.read(name)
        if code is None:
            code = native.object_code(lowering.kernel_module(run))
            disk_cache.write(name, code)
        return native.load(code, lowering.ENTRY)

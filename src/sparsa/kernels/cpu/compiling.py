"""Compiles kernels on first use, and caches them on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types


@functools.cache
def _source_digest() -> bytes:
    """Numba's cache looks only at the file of the outermost function, so names carry the state of all of them."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).digest()


def cache_name(body: Callable, kinds: tuple) -> str:
    """A name for one specialisation of a kernel, which changes with the source."""
    return (
        f"{body.__name__}_{hashlib.sha256(_source_digest() + repr((body.__module__, kinds)).encode()).hexdigest()[:16]}"
    )


def compiled(run: Callable, name: str) -> Any:
    """`run(words)` as a C function. The result has its `address`, and keeps its code alive."""
    run.__qualname__ = run.__name__ = name  # a cache file each, so that processes never race for one
    build = functools.partial(numba.cfunc, types.void(types.CPointer(types.int64)), error_model="numpy", _nrt=False)
    try:
        return build(cache=True)(run)
    except RuntimeError as error:
        if "cannot cache" not in str(error):
            raise
        return build()(run)  # no folder is writable

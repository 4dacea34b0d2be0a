"""Allocation, and the width of indices."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from sparsa.errors import ResultTooLargeError
from sparsa.torch_internals import empty_on_cpu, is_lazy_zero

INT32_LIMIT = 2**31 - 1
_HUGE_PAGE = 2 << 20
_HOST_BYTES = sys.maxsize if sys.platform == "win32" else os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def index_dtype(largest: int) -> torch.dtype:
    """The narrower of the two index types that holds `largest`."""
    return torch.int32 if largest <= INT32_LIMIT else torch.int64


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, in a tenth of the time if there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are taken."""
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return dtype if dtype.is_complex else torch.int64


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in the type in which its sums are taken."""
    return as_dtype(tensor, accumulator(tensor.dtype))


def _too_large(what: str, size: int) -> ResultTooLargeError:
    return ResultTooLargeError(
        f"out of memory: {what} needs {size / 2**30:,.1f} GiB; compute it in parts, or mask it to the entries you need"
    )


def require_room(what: str, size: int, device: torch.device) -> None:
    """Refuse `size` bytes that the device could not hold even if it were empty."""
    if size > (torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _HOST_BYTES):
        raise _too_large(what, size)


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = (), 1
    for size in reversed(shape):
        strides, step = (step, *strides), step * (size or 1)  # type: ignore[assignment]
    return strides


def allocator(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Callable[[], Tensor]:
    """`empty` with its choices made, for a prepared call."""
    dtype = dtype or like.dtype
    if (size := math.prod(shape) * dtype.itemsize) >= 2 * _HUGE_PAGE:
        require_room(f"an array of shape {tuple(shape)}", size, like.device)  # before any plan is made for it
    elif like.is_cpu:
        return partial(empty_on_cpu, tuple(shape), _strides(shape), dtype)
    return partial(empty, shape, like.new_empty(0), dtype)


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised tensor on the device of `like`. Large ones get huge pages, which saves most page faults."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < 2 * _HUGE_PAGE:
        return like.new_empty(size=shape, dtype=dtype)  # by name, torch parses it in a third less time
    what = f"an array of shape {tuple(shape)}"
    require_room(what, size, like.device)
    if not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    try:
        out = like.new_empty(shape, dtype=dtype)
    except RuntimeError as error:
        raise _too_large(what, size) from error
    if _madvise is not None:
        skip = -out.data_ptr() % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(out.data_ptr() + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE)
    return out


def zeros(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`empty`, filled with zeros."""
    return empty(shape, like, dtype).zero_()


def is_packed(tensor: Tensor) -> bool:
    """Whether kernels can read `tensor` as it is."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or is_lazy_zero(tensor))


def packed(tensor: Tensor) -> Tensor:
    """`tensor` as kernels read it: contiguous, in real memory, with no lazy conjugation or negation."""
    if is_lazy_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


def require_fit(coords: Tensor, *operands: tuple[Tensor, int]) -> None:
    """Kernels check no bounds, so each operand must have the given number of elements, beside `coords`."""
    device = coords.device
    for tensor, count in operands:
        if tensor.device != device:
            raise ValueError(f"operands are on different devices, {device} and {tensor.device}: move one with .to()")
        if tensor.numel() != count:
            raise ValueError(f"an operand of shape {tuple(tensor.shape)} should have {count} elements: was it resized?")

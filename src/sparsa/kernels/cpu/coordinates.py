"""Single passes over coordinates: checking them, and numbering them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.cpu.runtime import Kernel, Static, helper, share, task_count, words
from sparsa.kernels.memory import empty, packed
from sparsa.kernels.records import INCREASING, SORTED, UNSORTED


def _copy_checked(task: int, tasks: int, dims: int, nnz: int, source: Any, out: Any, sizes: Any, faults: Any) -> None:
    first, last = share(task, tasks, nnz)
    signs = 0
    for dim in range(dims):
        top = sizes[dim] - 1
        for entry in range(dim * nnz + first, dim * nnz + last):
            index = source[entry]
            signs |= index | (top - index)
            out[entry] = index
    faults[task] = signs < 0


_copy_checked_kernel = Kernel(_copy_checked)


def copy_checked(indices: Tensor, shape: Sequence[int], out: Tensor) -> bool:
    """Copy `indices` to `out`, and say whether all are inside `shape`."""
    tasks = task_count(indices.numel() // 2)
    _copy_checked_kernel(tasks, tasks, *indices.shape, packed(indices), out, words(shape), faults := words(tasks))
    return not any(faults)


def _ordering(task: int, tasks: int, dims: int, nnz: int, coords: Any, results: Any) -> None:
    first, last = share(task, tasks, nnz)
    least = 1
    for chunk in range(max(first, 1), last, 1024):
        for entry in range(chunk, min(chunk + 1024, last)):
            step = 0
            for dim in range(dims):
                step = step if step else coords[dim * nnz + entry] - coords[dim * nnz + entry - 1]
            least = min(least, step)
        if least < 0:
            break
    results[task] = INCREASING if least > 0 else SORTED if least == 0 else UNSORTED


_ordering_kernel = Kernel(_ordering)


def ordering(coords: Tensor) -> int:
    """Whether the columns of `coords` are `UNSORTED`, `SORTED` or `INCREASING`."""
    tasks = task_count(coords.numel() // 2)
    results = words(tasks)
    _ordering_kernel(tasks, tasks, Static(coords.shape[0]), coords.shape[1], coords, results)
    return min(results)


def _linear(task: int, tasks: int, dims: int, nnz: int, coords: Any, strides: Any, out: Any) -> None:
    first, last = share(task, tasks, nnz)
    for entry in range(first, last):
        out[entry] = 0
    for dim in range(dims):  # a dimension at a time, which the compiler vectorises
        line, stride = coords + dim * nnz, strides[dim]
        for entry in range(first, last if stride else first):
            out[entry] += line[entry] * stride


_linear_kernel = Kernel(_linear)


def linear(coords: Tensor, strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`strides · coords[:, e]` for each entry."""
    dims, nnz = coords.shape
    out, tasks = empty((nnz,), coords, dtype), task_count(coords.numel())
    _linear_kernel(tasks, tasks, dims, nnz, coords, words(strides), out)
    return out


def _unravel(task: int, tasks: int, nnz: int, ids: Any, dims: int, sizes: Any, out: Any) -> None:
    first, last = share(task, tasks, nnz)
    for entry in range(first, last):
        rest = ids[entry]
        for dim in range(dims - 1, 0, -1):
            rest, out[dim * nnz + entry] = divmod(rest, sizes[dim])
        out[entry] = rest


_unravel_kernel = Kernel(_unravel)


def unravel(ids: Tensor, sizes: Sequence[int], out: Tensor) -> None:
    """The coordinates in a grid of `sizes` of the row-major positions `ids`."""
    tasks = task_count(out.numel())
    _unravel_kernel(tasks, tasks, ids.shape[0], ids, Static(len(sizes)), words(sizes), out)


@helper
def lower_bound(keys: Any, count: int, key: int) -> int:
    """The first position in sorted `keys` whose key is at least `key`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low

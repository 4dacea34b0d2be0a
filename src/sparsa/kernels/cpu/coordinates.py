"""Single passes over coordinates: checking them, and numbering them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.runtime import Kernel, Static, share, task_count, words
from sparsa.kernels.memory import empty, packed
from sparsa.kernels.records import INCREASING, OUTSIDE, SORTED, UNSORTED


class Columns(NamedTuple):
    """Coordinates as a kernel takes them: `dims` rows of `nnz`."""

    data: Any
    dims: Any
    nnz: int


def columns(coords: Tensor) -> Columns:
    """A contiguous tensor of coordinates, with its number of rows compiled in."""
    dims, nnz = coords.shape
    return Columns(coords, Static(dims), nnz)


def key_shifts(shape: Sequence[int]) -> list[int]:
    """With coordinates laid side by side in one key: the bits of the key, and then the shift of each dimension."""
    return [*itertools.accumulate((max(size - 1, 0).bit_length() for size in reversed(shape)), initial=0)][::-1]


@helper
def _order_of(coords: Columns, first: int, last: int) -> int:
    data, dims, nnz = coords
    least = 1
    for chunk in range(max(first, 1), last, 1024):
        for entry in range(chunk, min(chunk + 1024, last)):
            step = 0
            for dim in range(dims):
                step = step if step else data[dim * nnz + entry] - data[dim * nnz + entry - 1]
            least = min(least, step)
        if least < 0:
            break
    return INCREASING if least > 0 else SORTED if least == 0 else UNSORTED


def _copy_checked(task: int, tasks: int, source: Columns, out: Any, sizes: Any, results: Any) -> None:
    first, last = share(task, tasks, source.nnz)
    signs = 0
    for dim in range(source.dims):
        top = sizes[dim] - 1
        for entry in range(dim * source.nnz + first, dim * source.nnz + last):
            index = source.data[entry]
            signs |= index | (top - index)
            out[entry] = index
    results[task] = OUTSIDE if signs < 0 else _order_of(source, first, last)


def _ordering(task: int, tasks: int, coords: Columns, results: Any) -> None:
    results[task] = _order_of(coords, *share(task, tasks, coords.nnz))


_copy_checked_kernel, _ordering_kernel = Kernel(_copy_checked), Kernel(_ordering)


def copy_checked(indices: Tensor, shape: Sequence[int], out: Tensor) -> int:
    """Copy `indices` to `out`. Gives their `ordering`, or `OUTSIDE` unless all are inside `shape`."""
    tasks = task_count(indices.numel() // 2)
    _copy_checked_kernel(tasks, tasks, columns(packed(indices)), out, words(shape), results := words(tasks))
    return min(results)


def ordering(coords: Tensor) -> int:
    """Whether the columns of `coords` are `UNSORTED`, `SORTED` or `INCREASING`."""
    tasks = task_count(coords.numel() // 2)
    _ordering_kernel(tasks, tasks, columns(coords), results := words(tasks))
    return min(results)


known_ordering = ordering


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


def _unravel(task: int, tasks: int, ids: Any, sizes: Any, fits_float: int, out: Columns) -> None:
    """Floats divide several at a time, and exactly if they hold the ids."""
    first, last = share(task, tasks, out.nnz)
    for entry in range(first, last):
        rest = ids[entry]
        for dim in range(out.dims - 1, 0, -1):
            above = int(rest / sizes[dim]) if fits_float else rest // sizes[dim]
            rest, out.data[dim * out.nnz + entry] = above, rest - above * sizes[dim]
        out.data[entry] = rest


_unravel_kernel = Kernel(_unravel)


def unravel(ids: Tensor, sizes: Sequence[int], out: Tensor) -> None:
    """The coordinates in a grid of `sizes` of the row-major positions `ids`."""
    tasks = task_count(out.numel())
    _unravel_kernel(tasks, tasks, ids, words(sizes), Static(int(math.prod(sizes) < 2**52)), columns(out))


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

"""Finding the entries of a dense tensor. It is read once, into a bit for each element."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.cpu.bits import count_bits, nonzero_bits, trailing_zeros
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import stack_zeros
from sparsa.kernels.cpu.runtime import Kernel, Static, share, task_count, words
from sparsa.kernels.cpu.simd import Tile, load
from sparsa.kernels.cpu.tiles import element_of
from sparsa.kernels.memory import empty, index_dtype, packed


def _mark_elements(task: int, tasks: int, count: int, x: Any, word: Any, bits: Any, counts: Any) -> None:
    first, last = share(task, tasks, (count + 63) // 64)
    total = 0
    for index in range(first, last):
        if index * 64 + 64 <= count:
            found = nonzero_bits(load(x, index * 64, word, 64))
        else:
            found = 0
            for bit in range(count - index * 64):
                found |= (x[index * 64 + bit] != 0) << bit
        bits[index] = found
        total += count_bits(found)
    counts[task] = total


@helper
def _any_bit(bits: Any, start: int, length: int) -> bool:
    first, last = start >> 6, (start + length - 1) >> 6
    found, keep = bits[first] & -1 << (start & 63), ~(-2 << ((start + length - 1) & 63))
    if first == last:
        return found & keep != 0
    for index in range(first + 1, last):
        found |= bits[index]
    return found | bits[last] & keep != 0


def _mark_entries(
    task: int, tasks: int, count: int, elements: Any, across: int, height: int, run: int, bits: Any, counts: Any
) -> None:
    first, last = share(task, tasks, (count + 63) // 64)
    total, row, column = 0, first * 64 // across, first * 64 % across
    for index in range(first, last):
        found = 0
        for bit in range(min(64, count - index * 64)):
            is_stored = False
            for line in range(row * height, row * height + height):
                is_stored |= _any_bit(elements, (line * across + column) * run, run)
            found |= is_stored << bit
            column += 1
            if column == across:
                row, column = row + 1, 0
        bits[index] = found
        total += count_bits(found)
    counts[task] = total


def _list_entries(
    task: int, tasks: int, count: int, bits: Any, dims: int, grid: Any, starts: Any, nnz: int, coords: Any
) -> None:
    first, last = share(task, tasks, (count + 63) // 64)
    slot, across, line_start, outer = starts[task], grid[dims - 1], -1 << 62, stack_zeros(64)
    for index in range(first, last):
        found = bits[index]
        while found:
            position = index * 64 + trailing_zeros(found)
            found &= found - 1
            if position - line_start >= across:
                line = position // across
                line_start = line * across
                for dim in range(dims - 2, -1, -1):
                    line, outer[dim] = line // grid[dim], line % grid[dim]
            for dim in range(dims - 1):
                coords[dim * nnz + slot] = outer[dim]
            coords[(dims - 1) * nnz + slot] = position - line_start
            slot += 1


_elements_kernel, _entries_kernel, _list_kernel = Kernel(_mark_elements), Kernel(_mark_entries), Kernel(_list_entries)


def nonzero(x: Tensor, grid: Sequence[int], height: int, run: int) -> Tensor:
    """The coordinates in `grid` of the entries that are not all zero. An entry is `height` runs of `run` elements."""
    if x.is_complex():
        x, run = torch.view_as_real(x), 2 * run
    count, tasks = x.numel(), task_count(x.numel() // 8)
    bits, counts = empty(((count + 63) // 64,), x, torch.int64), words(tasks)
    _elements_kernel(tasks, tasks, count, x, Tile(element_of(x.dtype), 64), bits, counts)
    if height * run > 1:
        count, elements = math.prod(grid), bits
        bits = empty(((count + 63) // 64,), elements)
        _entries_kernel(tasks, tasks, count, elements, grid[-1], height, run, bits, counts)
    *starts, nnz = itertools.accumulate(counts, initial=0)
    coords = empty((len(grid), nnz), x, index_dtype(max(grid)))
    _list_kernel(tasks, tasks, count, bits, Static(len(grid)), words(grid), words(starts), nnz, coords)
    return coords


def _count(task: int, tasks: int, count: int, length: int, x: Any, out: Any) -> None:
    first, last = share(task, tasks, count)
    for row in range(first, last):
        total = 0
        for element in range(row * length, (row + 1) * length):
            total += x[element] != 0
        out[row] = total


_count_kernel = Kernel(_count)


def count_nonzero(x: Tensor) -> Tensor:
    """The number of elements in each row that are not zero."""
    out, tasks = empty(x.shape[:1], x, torch.int64), task_count(x.numel() // 8)
    _count_kernel(tasks, tasks, *x.shape, packed(x), out)
    return out

"""Kernels that move data without arithmetic."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.coordinates import lower_bound
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.processor import REGISTER_BYTES
from sparsa.kernels.cpu.runtime import Kernel, Static, share, share_rows, task_count, words
from sparsa.kernels.cpu.simd import Tile, size, transpose_square
from sparsa.kernels.memory import empty, index_dtype, packed
from sparsa.kernels.records import Launch


def _move(task: int, tasks: int, count: int, origins: Any, targets: Any, width: int, source: Any, out: Any) -> None:
    first, last = share(task, tasks, count)
    for item in range(first, last):
        origin, target = source + through(origins, item) * width, out + through(targets, item) * width
        for column in range(width):
            target[column] = origin[column]


_move_kernel = Kernel(_move)


def move(origins: Tensor | None, targets: Tensor | None, width: int, dtype: torch.dtype) -> Launch:
    """`out[targets[n]] = source[origins[n]]` on rows of `width`. Targets are distinct; one side may be `None`."""
    count = (targets if origins is None else origins).numel()  # type: ignore[union-attr]
    tasks = task_count(count * (width + 3))
    return _move_kernel.bind(tasks, tasks, count, origins, targets, Static(1) if width == 1 else width, dtype, dtype)


class _Places(NamedTuple):
    """`nnz` increasing `slots` among `count` rows of `width`."""

    slots: Any
    nnz: int
    count: int  # type: ignore[assignment]
    width: Any


def _place(task: int, tasks: int, places: _Places, values: Any, out: Any) -> None:
    slots, nnz, count, width = places
    first, last = share(task, tasks, count)
    for element in range(first * width, last * width):
        out[element] = 0
    for entry in range(lower_bound(slots, nnz, first), lower_bound(slots, nnz, last)):
        target, source = out + slots[entry] * width, values + entry * width
        for column in range(width):
            target[column] = source[column]


_place_kernel = Kernel(_place)


def place(slots: Tensor, count: int, width: int, dtype: torch.dtype) -> Launch:
    """`count` rows of zeros, with the rows of `values` at the increasing `slots`."""
    places = _Places(slots, slots.shape[0], count, Static(1) if width == 1 else width)
    tasks = task_count((count // 8 + places.nnz) * width)
    return _place_kernel.bind(tasks, tasks, places, dtype, dtype)


def _expand(task: int, tasks: int, count: int, starts: Any, offsets: Any, owners: Any, positions: Any) -> None:
    first, last = share_rows(task, tasks, offsets, count)
    limit = offsets[last]
    for item in range(first, last):
        start, stop = offsets[item], offsets[item + 1]
        shift = through(starts, item) - start
        # Writing sixteen at a time overshoots into the next range, and spares short ones a mispredicted loop.
        while start < stop and start + 16 <= limit:
            for step in range(16):
                owners[start + step] = item
            if positions is not None:
                for step in range(16):
                    positions[start + step] = start + step + shift
            start += 16
        for slot in range(start, stop):
            owners[slot] = item
            if positions is not None:
                positions[slot] = slot + shift


_expand_kernel = Kernel(_expand)


def fill_ranges(offsets: Tensor, owners: Tensor) -> None:
    """`owners[offsets[n]:offsets[n + 1]] = n`."""
    count = offsets.shape[0] - 1
    _expand_kernel(tasks := task_count(owners.shape[0] + 4 * count), tasks, count, None, offsets, owners, None)


def expand_ranges(starts: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Lay ranges end to end, range `n` at `offsets[n]`: each slot's range, and its position counted from `starts`."""
    count, total = offsets.shape[0] - 1, int(offsets[-1])
    owners, positions = empty((total,), offsets, index_dtype(count)), empty((total,), starts)
    _expand_kernel(tasks := task_count(total + 4 * count), tasks, count, starts, offsets, owners, positions)
    return owners, positions


def _shift(task: int, tasks: int, count: int, bounds: Any, amounts: Any, numbers: Any) -> None:
    first, last = share(task, tasks, bounds[count])
    for item in range(max(lower_bound(bounds, count, first) - 1, 0), lower_bound(bounds, count, last)):
        amount = amounts[item]
        for slot in range(max(bounds[item], first), min(bounds[item + 1], last)):
            numbers[slot] += amount


_shift_kernel = Kernel(_shift)


def shift_ranges(numbers: Tensor, bounds: list[int], amounts: list[int]) -> None:
    """Add `amounts[n]` to `numbers[bounds[n]:bounds[n + 1]]`."""
    tasks = task_count(bounds[-1] // 4)
    _shift_kernel(tasks, tasks, len(bounds) - 1, words(bounds), words(amounts), numbers)


class _Stack(NamedTuple):
    items: int
    height: int
    width: int


def _transpose(task: int, tasks: int, shape: _Stack, square: Any, source: Any, out: Any) -> None:
    items, height, width = shape
    # Panels of 64 × 64 use whole cache lines on both sides, and few pages.
    side, down, across = size(square), (height + 63) // 64, (width + 63) // 64
    first, last = share(task, tasks, items * down * across)
    for panel in range(first, last):
        base = panel // (down * across) * height * width
        top, left = panel // across % down * 64, panel % across * 64
        for column in range(left, min(left + 64, width), side):
            for row in range(top, min(top + 64, height), side):
                i, j = min(row, height - side), min(column, width - side)
                transpose_square(source + (base + i * width + j), width, out + (base + j * height + i), height, square)


_transpose_kernel = Kernel(_transpose)


def contiguous(tensor: Tensor) -> Tensor:
    """`packed`, with a quicker way for a transposed matrix than torch's."""
    if tensor.is_contiguous() or tensor.ndim < 2 or not tensor.is_floating_point() or not tensor.mT.is_contiguous():
        return packed(tensor)
    source, out = packed(tensor.mT), empty(tensor.shape, tensor)
    height, width = source.shape[-2:]
    side = min(16, REGISTER_BYTES // tensor.itemsize, 1 << min(height, width).bit_length() - 1)
    tasks = task_count(tensor.numel() // 2)
    square = Tile("float32", side)
    _transpose_kernel(tasks, tasks, _Stack(tensor.numel() // (height * width), height, width), square, source, out)
    return out

"""Kernels that move data without arithmetic."""

from typing import Any

from torch import Tensor

from sparsa.kernels.cpu.coordinates import lower_bound
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import Kernel, Static, share, share_rows, task_count, words
from sparsa.kernels.cpu.simd import Tile, size, transpose_square
from sparsa.kernels.cpu.tiles import REGISTER_BYTES
from sparsa.kernels.memory import empty, index_dtype, packed


def _move(task: int, tasks: int, count: int, source: Any, origins: Any, out: Any, targets: Any, width: int) -> None:
    first, last = share(task, tasks, count)
    for item in range(first, last):
        origin, target = source + through(origins, item) * width, out + through(targets, item) * width
        for column in range(width):
            target[column] = origin[column]


_move_kernel = Kernel(_move)


def move(source: Tensor, origins: Tensor | None, out: Tensor, targets: Tensor | None, width: int) -> None:
    """`out[targets[n]] = source[origins[n]]` on rows of `width`. Targets are distinct; one side may be `None`."""
    count = (targets if origins is None else origins).numel()  # type: ignore[union-attr]
    tasks = task_count(count * (width + 3))
    _move_kernel(tasks, tasks, count, source, origins, out, targets, Static(1) if width == 1 else width)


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


def expand_ranges(starts: Tensor | None, offsets: Tensor, owners: Tensor | None = None) -> tuple[Tensor, Any]:
    """Lay ranges end to end, range `n` at `offsets[n]`: each slot's range, and its position if there are `starts`."""
    count, total = offsets.shape[0] - 1, int(offsets[-1]) if owners is None else owners.shape[0]
    owners = empty((total,), offsets, index_dtype(count)) if owners is None else owners
    positions = None if starts is None else empty((total,), starts)
    tasks = task_count(total + 4 * count)
    _expand_kernel(tasks, tasks, count, starts, offsets, owners, positions)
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


def _transpose(task: int, tasks: int, items: int, height: int, width: int, source: Any, out: Any, square: Any) -> None:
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
    _transpose_kernel(tasks, tasks, tensor.numel() // (height * width), height, width, source, out, square)
    return out

"""The sampled product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.folding import dots
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import Kernel, Static, helper
from sparsa.kernels.cpu.schedule import pieces_of, read_ahead, schedule
from sparsa.kernels.cpu.simd import channel_zeros, load, size, store
from sparsa.kernels.cpu.tiles import TILE_REGISTERS, lanes_of, tiling, whole
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.records import Sizes


@helper
def _put(result: Any, slot: int, order: Any, out: Any, channels: int, adds: int) -> None:
    at = through(order, slot) * channels
    store(out, at, result + load(out, at, result, 0) if adds else result, 0)


def _sampled(
    task: int, windows: int, bounds: Any, visits: Any, reads_ahead: int, indptr: Any, cols: Any, order: Any,
    owners: Any, zero: Any, adds: int, groups: int, width: int, start: int, stop: int, a: Any, b: Any, out: Any,
) -> None:  # fmt: skip
    window, group, stride, per_tile = task % windows, task // windows, groups * width, size(channel_zeros(zero))
    where = order, out + group * per_tile, groups * per_tile, adds
    for offset in range(start, stop, size(zero)):
        left, right, count = a + (group * width + offset), b + (group * width + offset), min(stop - offset, size(zero))
        cursor = indptr[bounds[window + 1]]
        for visit in range(bounds[window], bounds[window + 1]):
            piece = visits[visit]
            slot, end = indptr[piece], indptr[piece + 1]
            if slot == end:
                continue
            row = load(left, through(owners, piece) * stride, zero, count)
            if reads_ahead:
                cursor = read_ahead(cursor, end - slot, cols, order, out, groups * per_tile)
            while slot + 4 <= end:
                first, second = (
                    load(right, cols[slot] * stride, zero, count),
                    load(right, cols[slot + 1] * stride, zero, count),
                )
                third, fourth = (
                    load(right, cols[slot + 2] * stride, zero, count),
                    load(right, cols[slot + 3] * stride, zero, count),
                )
                results = dots(row, (first, second, third, fourth))
                _put(results[0], slot, *where)
                _put(results[1], slot + 1, *where)
                _put(results[2], slot + 2, *where)
                _put(results[3], slot + 3, *where)
                slot += 4
            for rest in range(slot, min(end, slot + 3)):
                _put(dots(row, (load(right, cols[rest] * stride, zero, count),))[0], rest, *where)


_kernel = Kernel(_sampled)


def _plan(rows: Rows, sizes: Sizes, dtype: torch.dtype, other: torch.dtype) -> Callable[..., None]:
    """A tile of a row of `a` stays in registers. Wider rows take a pass for each tile, which adds to the result."""
    pieces, (tile, groups, width, _, _) = pieces_of(rows), tiling(dtype, *sizes[:3])
    visits, step = schedule(pieces.rows), TILE_REGISTERS * lanes_of(dtype)
    last = (width - 1) // step * step

    def bind(start: int, stop: int, adds: bool) -> Callable[..., None]:
        zero, shape = whole(dtype, min(step, stop - start), tile.channels, tile.repeat), (groups, width, start, stop)
        return _kernel.bind(
            visits.windows * groups, *visits, pieces.rows.indptr, rows.cols, rows.order, pieces.owners,
            zero, Static(adds), *(map(Static, shape) if groups * width == tile.lanes else shape),
            dtype, other, accumulator(dtype) if last else dtype,
        )  # fmt: skip

    if not last:
        return bind(0, width, False)
    passes = bind(last, width, False), bind(0, last, True)

    def launch(a: Tensor, b: Tensor, out: Tensor) -> None:
        sums = out if dtype == accumulator(dtype) else empty(out.shape, out, accumulator(dtype))
        for one in passes:
            one(a, b, sums)
        if sums is not out:
            out.copy_(sums)

    return launch


def sampled(rows: Rows, a: Tensor, b: Tensor, out: Tensor, sizes: Sizes) -> None:
    """`out[e] = a[row(e)] · b[col(e)]`, for each channel."""
    rows.kept(_plan, sizes, a.dtype, b.dtype)(a, b, out)

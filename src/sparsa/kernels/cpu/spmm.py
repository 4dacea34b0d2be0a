"""Sparse × dense."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.compressed import Pieces, Rows
from sparsa.kernels.cpu.pointers import advance, through
from sparsa.kernels.cpu.runs import sum_run
from sparsa.kernels.cpu.runtime import Kernel, Static, helper
from sparsa.kernels.cpu.schedule import CHUNK, pieces_of, read_ahead, schedule
from sparsa.kernels.cpu.simd import channel_zeros, fma, load, register_count, size, spread, store
from sparsa.kernels.cpu.tiles import locate, one_register, tiling
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.records import Sizes


@helper
def _add_entry(
    total: Any, slot: int, cols: Any, order: Any, values: Any, channels: int, x: Any, stride: int, count: int
) -> Any:
    row = load(x, through(cols, slot) * stride, total, count)
    if values is None:
        return total + row
    weights = load(values, through(order, slot) * channels, channel_zeros(total), 0)
    return fma(spread(weights, total), row, total)


@helper
def _sum_chunk(slot: int, end: int, zero: Any, operands: tuple) -> Any:
    total = zero
    if register_count(zero) <= 2:
        # So narrow a sum would wait for its own additions: keep four going.
        second = third = fourth = zero
        while slot + 4 <= end:
            total = _add_entry(total, slot, *operands)
            second = _add_entry(second, slot + 1, *operands)
            third = _add_entry(third, slot + 2, *operands)
            fourth = _add_entry(fourth, slot + 3, *operands)
            slot += 4
        total = (total + second) + (third + fourth)
    while slot < end:
        total = _add_entry(total, slot, *operands)
        slot += 1
    return total


def _spmm(
    task: int, windows: int, bounds: Any, visits: Any, reads_ahead: int, indptr: Any, cols: Any, order: Any,
    targets: Any, zero: Any, run: Any, groups: int, width: int, tiles: int, last: int, values: Any, x: Any,
    out: Any, scratch: Any,
) -> None:  # fmt: skip
    window, stride, per_tile = task % windows, groups * width, size(channel_zeros(zero))
    group, offset, count = locate(task // windows, tiles, last, width, size(zero))
    operands = cols, order, advance(values, group * per_tile), groups * per_tile, x + offset, stride, count
    cursor = indptr[bounds[window + 1]]
    for visit in range(bounds[window], bounds[window + 1]):
        piece = visits[visit]
        start, end = indptr[piece], indptr[piece + 1]
        if reads_ahead:
            cursor = read_ahead(cursor, end - start, cols, order, values, groups * per_tile)
        total = zero
        if run is not None:
            total = sum_run(start, end, x, run)
        elif end - start < 8:  # told that the loop is short, the compiler does not unroll it
            for slot in range(start, end):
                total = _add_entry(total, slot, *operands)
        else:
            while start < end:
                total, start = total + _sum_chunk(start, min(start + CHUNK, end), zero, operands), start + CHUNK
        target = through(targets, piece)
        if scratch is not None and target < 0:
            store(scratch, ~target * stride + offset, total, count)
        else:
            store(out, target * stride + offset, total, count)


_kernel = Kernel(_spmm)


def _plan(pieces: Pieces, sizes: Sizes, values: Any, x: torch.dtype, out: torch.dtype) -> Callable[..., None]:
    rows, targets, rest = pieces[:3]
    visits = schedule(rows)
    tile, groups, width, tiles, last = tiling(x, *sizes[:3])
    is_run = values is None and rows.cols is None and groups * width == 1 and rows.nnz > 6 * rows.count
    shape = (groups, width, tiles, last)
    launch = _kernel.bind(
        visits.windows * groups * tiles, *visits, rows.indptr, rows.cols, rows.order, targets,
        tile, one_register(x) if is_run else None, *(map(Static, shape) if groups * width == tile.lanes else shape),
        values, x, out, None if rest is None else accumulator(x),
    )  # fmt: skip
    if rest is None:
        return launch
    add_up = _plan(rest, Sizes(groups * width), None, accumulator(x), out)

    def launch_both(*tensors: Tensor) -> None:
        launch(*tensors, scratch := empty((rest.rows.nnz, groups * width), tensors[-1], accumulator(x)))
        add_up(scratch, tensors[-1])

    return launch_both


def _plan_rows(rows: Rows, *arguments: Any) -> Callable[..., None]:
    return _plan(pieces_of(rows), *arguments)


def spmm(rows: Rows, values: Tensor | None, x: Tensor, out: Tensor, sizes: Sizes) -> None:
    """`out[i] = Σ values[e] * x[col(e)]` over the entries of row `i`. No values means ones."""
    if values is None:
        rows.kept(_plan_rows, sizes, None, x.dtype, out.dtype)(x, out)
    else:
        rows.kept(_plan_rows, sizes, values.dtype, x.dtype, out.dtype)(values, x, out)

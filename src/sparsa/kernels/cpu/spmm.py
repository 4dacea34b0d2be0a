"""Sparse × dense."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.cpu.pointers import advance, stack_zeros, through
from sparsa.kernels.cpu.runtime import Kernel, helper, share_rows
from sparsa.kernels.cpu.simd import channel_zeros, fma, load, register_count, size, spread, store
from sparsa.kernels.cpu.tiles import locate, tiling
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.rows import Pieces, Rows, Sizes, cut

CHUNK = 256  # the longest run of terms that is summed in one go, as in a dense product
_PIECE = 16 * CHUNK  # the most of a row that one thread takes
_WINDOW_WORK = 2048


def _order_by_length(window: int, windows: int, indptr: Any, count: int, bounds: Any, visits: Any) -> None:
    first, last = share_rows(window, windows, indptr, count)
    bounds[window + 1] = last
    starts = stack_zeros(34)
    for row in range(first, last):
        starts[min(indptr[row + 1] - indptr[row], 32) + 1] += 1
    for length in range(33):
        starts[length + 1] += starts[length]
    for row in range(first, last):
        length = min(indptr[row + 1] - indptr[row], 32)
        visits[first + starts[length]] = row
        starts[length] += 1


_order = Kernel(_order_by_length)


def _schedule(rows: Rows) -> tuple[int, Tensor, Tensor]:
    """Windows of equal work, whose rows are visited by length so that the loop over a row is predictable."""
    windows = (rows.nnz + 2 * rows.count) // _WINDOW_WORK + 1
    bounds = torch.zeros(windows + 1, dtype=torch.int64, device="cpu")
    visits = empty((rows.count,), rows.indptr)
    _order(windows, windows, rows.indptr, rows.count, bounds, visits)
    return windows, bounds, visits


@helper
def _add_entry(total: Any, slot: int, cols: Any, order: Any, values: Any, channels: int, x: Any, stride: int, count: int) -> Any:
    row = load(x, through(cols, slot) * stride, total, count)
    if values is None:
        return total + row
    weights = load(values, through(order, slot) * channels, channel_zeros(total), 0)
    return fma(spread(weights, total), row, total)


@helper
def _sum_chunk(slot: int, end: int, zero: Any, operands: tuple) -> Any:
    total = zero
    if register_count(zero) <= 2 and end - slot >= 8:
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
    task: int, windows: int, bounds: Any, visits: Any, indptr: Any, cols: Any, order: Any, targets: Any,
    values: Any, x: Any, out: Any, scratch: Any, zero: Any, groups: int, width: int, tiles: int, last: int,
) -> None:  # fmt: skip
    window, stride, per_tile = task % windows, groups * width, size(channel_zeros(zero))
    group, offset, count = locate(task // windows, tiles, last, width, size(zero))
    operands = cols, order, advance(values, group * per_tile), groups * per_tile, x + offset, stride, count
    for visit in range(bounds[window], bounds[window + 1]):
        piece = visits[visit]
        start, end, total = indptr[piece], indptr[piece + 1], zero
        while end - start > CHUNK:
            total, start = total + _sum_chunk(start, start + CHUNK, zero, operands), start + CHUNK
        total = total + _sum_chunk(start, end, zero, operands)
        target = through(targets, piece)
        if scratch is not None and target < 0:
            store(scratch, ~target * stride + offset, total, count)
        else:
            store(out, target * stride + offset, total, count)


_kernel = Kernel(_spmm)


def _sum_pieces(pieces: Pieces, values: Tensor | None, x: Tensor, out: Tensor, sizes: Sizes) -> None:
    rows, targets, rest, _ = pieces
    windows, bounds, visits = rows.kept(_schedule)
    tile, groups, width, tiles, last = tiling(x.dtype, *sizes[:3])
    scratch = None if rest is None else empty((rest.rows.nnz, groups * width), x, accumulator(x.dtype))
    _kernel(
        windows * groups * tiles, windows, bounds, visits, rows.indptr, rows.cols, rows.order, targets,
        values, x, out, scratch, tile, groups, width, tiles, last,
    )  # fmt: skip
    if rest is not None and scratch is not None:
        _sum_pieces(rest, None, scratch, out, Sizes(groups * width))


def spmm(rows: Rows, values: Tensor | None, x: Tensor, out: Tensor, sizes: Sizes) -> None:
    """`out[i] = Σ values[e] * x[col(e)]` over the entries of row `i`. No values means ones."""
    _sum_pieces(rows.kept(cut, _PIECE), values, x, out, sizes)

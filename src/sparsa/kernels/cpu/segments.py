"""Sums, extremes and softmax over groups of entries."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.cpu.pointers import advance, through
from sparsa.kernels.cpu.runtime import Kernel, Static, helper, share, share_rows, task_count
from sparsa.kernels.cpu.simd import Tile, channel_zeros, exp, load, size, splat, spread, store, where_better
from sparsa.kernels.cpu.spmm import CHUNK
from sparsa.kernels.cpu.tiles import locate, tiling
from sparsa.kernels.memory import zeros
from sparsa.kernels.rows import Rows


def _scatter_add(part: int, parts: int, nnz: int, ids: Any, values: Any, count: int, sums: Any) -> None:
    first, last = share(part, parts, nnz)
    mine = sums + part * count
    for entry in range(first, last):
        mine[ids[entry]] += values[entry]


def _add_parts(task: int, tasks: int, count: int, parts: int, sums: Any, out: Any) -> None:
    first, last = share(task, tasks, count)
    for part in range(1, parts):
        for row in range(first, last):
            sums[row] += sums[part * count + row]
    for row in range(first, last):
        out[row] = sums[row]


_scatter_kernel, _parts_kernel = Kernel(_scatter_add), Kernel(_add_parts)


def scatter_add(ids: Tensor, values: Tensor, out: Tensor) -> None:
    """`out[i] = Σ values[e]` where `ids[e] == i`, for real numbers. It needs no plan, and sums in double precision."""
    nnz, count = len(ids), out.numel()
    parts = 1 << min(task_count(nnz), nnz // (4 * count) + 1, 8).bit_length() - 1  # never the thread count
    sums, tasks = zeros((parts, count), out, torch.float64), task_count(parts * count)
    _scatter_kernel(parts, parts, nnz, ids, values, count, sums)
    _parts_kernel(tasks, tasks, count, parts, sums, out)


@helper
def _term(slot: int, cols: Any, order: Any, values: Any, x: Any, stride: int, zero: Any, count: int) -> Any:
    row = load(x, through(cols, slot) * stride, zero, count)
    if values is None:
        return row
    return spread(load(values, through(order, slot), channel_zeros(zero), 0), zero) * row


def _extreme(
    task: int, tasks: int, row_count: int, indptr: Any, cols: Any, order: Any, values: Any, x: Any, out: Any,
    winners: Any, is_max: int, zero: Any, no_entry: Any, width: int, tiles: int, last: int,
) -> None:  # fmt: skip
    _, offset, count = locate(task // tasks, tiles, last, width, size(zero))
    operands = cols, order, values, x + offset, width, zero, count
    first, stop = share_rows(task % tasks, tasks, indptr, row_count)
    for row in range(first, stop):
        start, end, best, winner = indptr[row], indptr[row + 1], zero, splat(-1, no_entry)
        if start < end:
            best, winner = _term(start, *operands), splat(through(order, start), no_entry)
        for slot in range(start + 1, end):
            term, entry = _term(slot, *operands), splat(through(order, slot), no_entry)
            winner = where_better(term, best, is_max, entry, winner)
            best = where_better(term, best, is_max, term, best)
        store(out, row * width + offset, best, count)
        store(advance(winners, offset), row * width, winner, count)


_extreme_kernel = Kernel(_extreme)


def extreme(rows: Rows, values: Tensor | None, x: Tensor, out: Tensor, winners: Tensor | None, is_max: bool) -> None:
    """The greatest or least `values[e] * x[col(e)]` of each row, and the first entry that gives it, or -1."""
    width = out.numel() // rows.count
    tile, _, _, tiles, last = tiling(x.dtype, width, most=4)
    entries = Tile("int32" if rows.indptr.dtype == torch.int32 else "int64", *tile[1:])
    tasks = task_count((rows.nnz + 2 * rows.count) * 8)
    _extreme_kernel(
        tasks * tiles, tasks, rows.count, rows.indptr, rows.cols, rows.order, values, x, out,
        winners, Static(is_max), tile, entries, width, tiles, last,
    )  # fmt: skip


@helper
def normalise(scores: Any, stride: int, order: Any, start: int, end: int, top: Any, zero: Any, count: int) -> None:
    """Replace the scores of the slots `start:end`, whose greatest is `top`, by their softmax."""
    total = zero
    for chunk in range(start, end, CHUNK):
        part = zero
        for slot in range(chunk, min(chunk + CHUNK, end)):
            weight = exp(load(scores, through(order, slot) * stride, zero, count) - top)
            store(scores, through(order, slot) * stride, weight, count)
            part = part + weight
        total = total + part
    one = splat(1, zero)
    scale = one / where_better(total, one, True, total, one)  # under one only if every score is -inf
    for slot in range(start, end):
        store(scores, through(order, slot) * stride, load(scores, through(order, slot) * stride, zero, count) * scale, count)


def _softmax(
    task: int, tasks: int, row_count: int, indptr: Any, order: Any, scores: Any, out: Any, lowest: float,
    zero: Any, width: int,
) -> None:  # fmt: skip
    first, stop = share_rows(task, tasks, indptr, row_count)
    for offset in range(0, width, size(zero)):
        count = min(size(zero), width - offset)
        for row in range(first, stop):
            start, end, top = indptr[row], indptr[row + 1], splat(lowest, zero)
            for slot in range(start, end):
                at = through(order, slot) * width + offset
                score = load(scores, at, zero, count)
                store(out, at, score, count)
                top = where_better(score, top, True, score, top)
            normalise(out + offset, width, order, start, end, top, zero, count)


_softmax_kernel = Kernel(_softmax)


def softmax(rows: Rows, scores: Tensor, out: Tensor) -> None:
    """The softmax of each row's scores, for each channel. `out` has the accumulator type."""
    width = scores.numel() // rows.nnz
    tile, tasks = tiling(scores.dtype, width, most=1).tile, task_count(scores.numel() * 8)
    _softmax_kernel(tasks, tasks, rows.count, rows.indptr, rows.order, scores, out, torch.finfo(out.dtype).min, tile, width)

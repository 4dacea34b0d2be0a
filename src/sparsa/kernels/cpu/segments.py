"""Sums, extremes and softmax over groups of entries."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu import runs
from sparsa.kernels.cpu.coordinates import lower_bound
from sparsa.kernels.cpu.pointers import advance, through
from sparsa.kernels.cpu.runtime import Kernel, Static, helper, share, share_rows, task_count
from sparsa.kernels.cpu.schedule import CHUNK, schedule
from sparsa.kernels.cpu.simd import Tile, channel_zeros, exp, load, size, splat, spread, store, where_better
from sparsa.kernels.cpu.tiles import locate, tiling
from sparsa.kernels.memory import empty


def _scatter_add(part: int, parts: int, nnz: int, ids: Any, values: Any, count: int, sums: Any) -> None:
    first, last = share(part, parts, nnz)
    mine = sums + part * count
    for row in range(count):
        mine[row] = 0
    for entry in range(first, last):
        mine[ids[entry]] += values[entry]


def _add_parts(task: int, tasks: int, count: int, parts: int, sums: Any, out: Any) -> None:
    first, last = share(task, tasks, count)
    for part in range(1, parts):
        for row in range(first, last):
            sums[row] += sums[part * count + row]
    for row in range(first, last):
        out[row] = sums[row]


def _sum_sorted(task: int, tasks: int, nnz: int, ids: Any, values: Any, count: int, out: Any) -> None:
    first, last = share(task, tasks, count)
    for row in range(first, last):
        out[row] = 0
    total, previous = 0.0, -1
    for entry in range(lower_bound(ids, nnz, first), lower_bound(ids, nnz, last)):
        total, previous = values[entry] + (total if ids[entry] == previous else 0.0), ids[entry]
        out[previous] = total


_scatter_kernel, _parts_kernel, _sorted_kernel = Kernel(_scatter_add), Kernel(_add_parts), Kernel(_sum_sorted)


def sum_sorted(ids: Tensor, values: Tensor, out: Tensor) -> None:
    """`scatter_add` for sorted ids. It suits groups of one or two."""
    tasks = task_count(2 * values.numel())
    _sorted_kernel(tasks, tasks, values.numel(), ids, values, out.numel(), out)


def scatter_add(ids: Tensor, values: Tensor, out: Tensor) -> None:
    """`out[i] = Σ values[e]` where `ids[e] == i`, for real numbers. It needs no plan, and sums in double precision."""
    nnz, count = values.numel(), out.numel()
    parts = 1 << min(task_count(nnz), nnz // (4 * count) + 1, 8).bit_length() - 1  # never the thread count
    sums, tasks = empty((parts, count), out, torch.float64), task_count(parts * count)
    _scatter_kernel(parts, parts, nnz, ids, values, count, sums)
    _parts_kernel(tasks, tasks, count, parts, sums, out)


@helper
def _term(slot: int, cols: Any, order: Any, values: Any, x: Any, stride: int, zero: Any, count: int) -> Any:
    row = load(x, through(cols, slot) * stride, zero, count)
    if values is None:
        return row
    return spread(load(values, through(order, slot), channel_zeros(zero), 0), zero) * row


def _extreme(
    task: int, windows: int, bounds: Any, visits: Any, _: int, indptr: Any, cols: Any, order: Any, is_max: int,
    zero: Any, no_entry: Any, width: int, tiles: int, last: int, values: Any, x: Any, out: Any, winners: Any,
) -> None:  # fmt: skip
    window, (_, offset, count) = task % windows, locate(task // windows, tiles, last, width, size(zero))
    operands = cols, order, values, x + offset, width, zero, count
    for visit in range(bounds[window], bounds[window + 1]):
        row = visits[visit]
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


def _plan_extreme(rows: Rows, width: int, is_max: bool, *dtypes: Any) -> Callable[..., None]:
    (tile, _, _, tiles, last), visits = tiling(dtypes[1], width, most=4), schedule(rows)
    entries = Tile("int32" if rows.indptr.dtype == torch.int32 else "int64", *tile[1:])
    return _extreme_kernel.bind(
        visits.windows * tiles, *visits, rows.indptr, rows.cols, rows.order, Static(is_max), tile, entries,
        width, tiles, last, *dtypes,
    )  # fmt: skip


def extreme(rows: Rows, values: Tensor | None, x: Tensor, out: Tensor, winners: Tensor | None, is_max: bool) -> None:
    """The greatest or least `values[e] * x[col(e)]` of each row, and the first entry that gives it, or -1."""
    if values is None and winners is None and runs.suits(rows, x):
        return runs.extreme(rows, x, out, is_max)
    tensors = values, x, out, winners
    launch = rows.kept(
        _plan_extreme, out.numel() // rows.count, is_max, *[t if t is None else t.dtype for t in tensors]
    )
    launch(*[tensor for tensor in tensors if tensor is not None])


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
        store(
            scores,
            through(order, slot) * stride,
            load(scores, through(order, slot) * stride, zero, count) * scale,
            count,
        )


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
    if runs.suits(rows, scores, shortest=2):
        return runs.softmax(rows, scores, out)
    width = scores.numel() // rows.nnz
    tile, tasks = tiling(scores.dtype, width, most=1).tile, task_count(scores.numel() * 8)
    _softmax_kernel(
        tasks, tasks, rows.count, rows.indptr, rows.order, scores, out, torch.finfo(out.dtype).min, tile, width
    )

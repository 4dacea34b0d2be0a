"""Sparse × dense."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pieces import Pieces
from sparsa.kernels.cpu.pointers import advance, through
from sparsa.kernels.cpu.runs import sum_run
from sparsa.kernels.cpu.runtime import Compressed, Kernel, Static, compressed
from sparsa.kernels.cpu.schedule import (
    CHUNK,
    Dense,
    Schedule,
    pieces_of,
    read_ahead,
    read_by,
    read_value_ahead,
    schedule,
)
from sparsa.kernels.cpu.simd import channel_zeros, fma, load, register_count, size, spread, store
from sparsa.kernels.cpu.tiles import Tiling, locate, one_register, tiling
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.records import Launch, Sizes, Types


class Terms(NamedTuple):
    """The term of a slot is `values[entries[slot] * channels]` times the numbers that it reads from `dense`."""

    entries: Any
    values: Any
    channels: int
    dense: Dense


class Operands(NamedTuple):
    """Whole rows go to `out`, and the pieces of cut rows to `scratch`, as `Pieces.targets` says."""

    targets: Any
    values: Any
    x: Any
    out: Any
    scratch: Any


@helper
def add_weighted(total: Any, row: Any, values: Any, at: int) -> Any:
    """`total + values[at] * row` for each channel. No values means ones."""
    if values is None:
        return total + row
    return fma(spread(load(values, at, channel_zeros(total), 0), total), row, total)


@helper
def _add_term(total: Any, slot: int, terms: Terms) -> Any:
    row = read_by(slot, terms.dense, total)
    read_value_ahead(slot, terms.dense.order, terms.entries, terms.values, terms.channels)
    return add_weighted(total, row, terms.values, through(terms.entries, slot) * terms.channels)


@helper
def _sum_chunk(slot: int, end: int, zero: Any, terms: Terms) -> Any:
    total = zero
    if register_count(zero) <= 2:
        # So narrow a sum would wait for its own additions: keep four going.
        second = third = fourth = zero
        while slot + 4 <= end:
            total = _add_term(total, slot, terms)
            second = _add_term(second, slot + 1, terms)
            third = _add_term(third, slot + 2, terms)
            fourth = _add_term(fourth, slot + 3, terms)
            slot += 4
        total = (total + second) + (third + fourth)
    while slot < end:
        total = _add_term(total, slot, terms)
        slot += 1
    return total


@helper
def put_piece(given: Any, piece: int, total: Any, stride: int, offset: int, count: int) -> None:
    """Write the sum of a piece."""
    target = through(given.targets, piece)
    if given.scratch is not None and target < 0:
        store(given.scratch, ~target * stride + offset, total, count)
    else:
        store(given.out, target * stride + offset, total, count)


def _spmm(task: int, order: Schedule, rows: Compressed, shape: Tiling, run: Any, given: Operands) -> None:
    zero, groups, width, tiles, last = shape
    window, stride, per_tile = task % order.windows, groups * width, size(channel_zeros(zero))
    group, offset, count = locate(task // order.windows, tiles, last, width, size(zero))
    dense = Dense(order, rows.cols, given.x + offset, stride, count)
    terms = Terms(rows.order, advance(given.values, group * per_tile), groups * per_tile, dense)
    cursor = rows.indptr[order.bounds[window + 1]]
    for visit in range(order.bounds[window], order.bounds[window + 1]):
        piece = through(order.visits, visit)
        start, end = rows.indptr[piece], rows.indptr[piece + 1]
        if order.reads_ahead:
            cursor = read_ahead(cursor, end - start, rows, given.values, terms.channels)
        total = zero
        if run is not None:
            total = sum_run(start, end, given.x, run)
        elif end - start < 8:  # told that the loop is short, the compiler does not unroll it
            for slot in range(start, end):
                total = _add_term(total, slot, terms)
        else:
            while start < end:
                total, start = total + _sum_chunk(start, min(start + CHUNK, end), zero, terms), start + CHUNK
        put_piece(given, piece, total, stride, offset, count)


_kernel = Kernel(_spmm)


@functools.lru_cache(256)
def compiled_in(shape: Tiling) -> Tiling:
    """A row of one register has its sizes compiled into the kernel, which then needs no multiplication."""
    return Tiling(shape.tile, *map(Static, shape[1:])) if shape.groups * shape.width == shape.tile.lanes else shape  # type: ignore[arg-type]


def with_cut_rows(launch: Launch, rest: Pieces | None, stride: int, dtype: torch.dtype, result: int = -1) -> Launch:
    """Give `launch` scratch memory, after its tensor number `result`, and then add the pieces of cut rows up."""
    if rest is None:
        return launch
    add_up = _bind(rest, Sizes(stride), Types(None, accumulator(dtype), dtype))

    def launch_both(*tensors: Tensor) -> None:
        out, split = tensors[result], result % len(tensors) + 1
        launch(*tensors[:split], scratch := empty((rest.rows.nnz, stride), out, accumulator(dtype)), *tensors[split:])
        add_up(scratch, out)

    return launch_both


def _bind(pieces: Pieces, sizes: Sizes, types: Types) -> Launch:
    rows, shape = pieces.rows, tiling(types.x, *sizes[:3])
    stride = shape.groups * shape.width
    order = schedule(rows, stride, types.x.itemsize)
    is_run = types.values is None and rows.cols is None and stride == 1 and rows.nnz > 6 * rows.count
    launch = _kernel.bind(
        order.windows * shape.groups * shape.tiles,
        order,
        compressed(rows),
        compiled_in(shape),
        one_register(types.x) if is_run else None,
        Operands(pieces.targets, *types[:3], pieces.rest and accumulator(types.x)),
    )
    return with_cut_rows(launch, pieces.rest, stride, types.out)


def spmm(rows: Rows, sizes: Sizes, types: Types) -> Launch:
    """`out[i] = Σ values[e] * x[col(e)]` over the entries of row `i`. No values means ones."""
    return _bind(pieces_of(rows), sizes, types)

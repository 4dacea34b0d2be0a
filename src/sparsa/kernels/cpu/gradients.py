"""Both gradients of a product in one pass: each row of the result's gradient is fetched once, and used twice."""

from typing import Any, NamedTuple

import torch

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.folding import dots
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import Compressed, Kernel, compressed
from sparsa.kernels.cpu.schedule import CHUNK, Dense, Schedule, pieces_of, read_by, read_value_ahead, schedule
from sparsa.kernels.cpu.simd import channel_zeros, load, size, store
from sparsa.kernels.cpu.spmm import add_weighted, compiled_in, put_piece, with_cut_rows
from sparsa.kernels.cpu.tiles import Tiling, tiling
from sparsa.kernels.memory import accumulator
from sparsa.kernels.records import Launch, Sizes


class _Operands(NamedTuple):
    """As for `spmm`; and `dots[e] = a[row(e)] · x[col(e)]`."""

    owners: Any
    targets: Any
    values: Any
    x: Any
    a: Any
    out: Any
    scratch: Any
    dots: Any


@helper
def _use(total: Any, row: Any, product: Any, at: int, given: _Operands) -> Any:
    store(given.dots, at, product, 0)
    return add_weighted(total, row, given.values, at)


def _spmm_and_sampled(task: int, order: Schedule, rows: Compressed, shape: Tiling, given: _Operands) -> None:
    zero: Any = shape.tile
    (_, indptr, cols, entries), width, each = rows, shape.width, size(channel_zeros(zero))
    x = Dense(order, cols, given.x, width, width)
    for visit in range(order.bounds[task], order.bounds[task + 1]):
        piece, total = through(order.visits, visit), zero
        own = load(given.a, through(given.owners, piece) * width, zero, width)
        for slot in range(indptr[piece], indptr[piece + 1], CHUNK):
            part, end = zero, min(slot + CHUNK, indptr[piece + 1])
            while slot + 2 <= end:
                first, second = read_by(slot, x, zero), read_by(slot + 1, x, zero)
                for later in (slot, slot + 1):
                    read_value_ahead(later, order, entries, given.values, each)
                    read_value_ahead(later, order, entries, given.dots, each)
                products = dots(own, (first, second))
                part = _use(part, first, products[0], through(entries, slot) * each, given)
                part = _use(part, second, products[1], through(entries, slot + 1) * each, given)
                slot += 2
            if slot < end:
                last = read_by(slot, x, zero)
                part = _use(part, last, dots(own, (last,))[0], through(entries, slot) * each, given)
            total = total + part
        put_piece(given, piece, total, width, 0, width)


_kernel = Kernel(_spmm_and_sampled)


def spmm_and_sampled(rows: Rows, sizes: Sizes, dtype: torch.dtype) -> Launch | None:
    """`spmm` of `(values, x)` and `sampled` of `(a, x)`, where a row fits one tile."""
    if sizes.channels > 1 or (shape := tiling(dtype, sizes.width)).tiles > 1:
        return None
    pieces = pieces_of(rows)
    order, scratch = schedule(pieces.rows, sizes.width, dtype.itemsize), pieces.rest and accumulator(dtype)
    given = _Operands(pieces.owners, pieces.targets, dtype, dtype, dtype, dtype, scratch, dtype)
    launch = _kernel.bind(order.windows, order, compressed(pieces.rows), compiled_in(shape), given)
    return with_cut_rows(launch, pieces.rest, sizes.width, dtype, result=3)

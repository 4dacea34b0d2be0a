"""The sampled product."""

from typing import Any, NamedTuple

from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.folding import dots
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import Compressed, Kernel, Static, compressed
from sparsa.kernels.cpu.schedule import Dense, Schedule, pieces_of, read_ahead, read_by, schedule
from sparsa.kernels.cpu.simd import channel_zeros, load, size, store
from sparsa.kernels.cpu.tiles import TILE_REGISTERS, lanes_of, tiling, whole
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.records import Launch, Sizes, Types


class _Pass(NamedTuple):
    """The numbers `start:stop` of each of `groups` runs of `width`, a tile at a time. It writes or `adds`."""

    zero: Any
    adds: Any
    groups: Any
    width: Any
    start: Any
    stop: Any


class _Operands(NamedTuple):
    owners: Any
    a: Any
    b: Any
    out: Any


@helper
def _put(result: Any, slot: int, order: Any, out: Any, channels: int, adds: int) -> None:
    at = through(order, slot) * channels
    store(out, at, result + load(out, at, result, 0) if adds else result, 0)


def _sampled(task: int, order: Schedule, rows: Compressed, part: _Pass, given: _Operands) -> None:
    zero, adds, groups, width, start, stop = part
    window, group = task % order.windows, task // order.windows
    stride, per_tile = groups * width, size(channel_zeros(zero))
    where = rows.order, given.out + group * per_tile, groups * per_tile, adds
    for offset in range(start, stop, size(zero)):
        cursor, count = rows.indptr[order.bounds[window + 1]], min(stop - offset, size(zero))
        left = given.a + (group * width + offset)
        right = Dense(order, rows.cols, given.b + (group * width + offset), stride, count)
        for visit in range(order.bounds[window], order.bounds[window + 1]):
            piece = through(order.visits, visit)
            slot, end = rows.indptr[piece], rows.indptr[piece + 1]
            if slot == end:
                continue
            row = load(left, through(given.owners, piece) * stride, zero, count)
            if order.reads_ahead:
                cursor = read_ahead(cursor, end - slot, rows, given.out, groups * per_tile)
            while slot + 4 <= end:
                first = read_by(slot, right, zero)
                second = read_by(slot + 1, right, zero)
                third = read_by(slot + 2, right, zero)
                fourth = read_by(slot + 3, right, zero)
                results = dots(row, (first, second, third, fourth))
                _put(results[0], slot, *where)
                _put(results[1], slot + 1, *where)
                _put(results[2], slot + 2, *where)
                _put(results[3], slot + 3, *where)
                slot += 4
            for rest in range(slot, min(end, slot + 3)):
                _put(dots(row, (read_by(rest, right, zero),))[0], rest, *where)


_kernel = Kernel(_sampled)


def sampled(rows: Rows, sizes: Sizes, types: Types) -> Launch:
    """`out[e] = a[row(e)] · b[col(e)]`, for each channel.

    A tile of a row of `a` stays in registers. Wider rows take a pass for each tile, which adds to the result.
    """
    dtype, pieces = types.out, pieces_of(rows)
    tile, groups, width, _, _ = tiling(dtype, *sizes[:3])
    order, step = schedule(pieces.rows, groups * width, dtype.itemsize), TILE_REGISTERS * lanes_of(dtype)
    last = (width - 1) // step * step
    given = _Operands(pieces.owners, types.values, types.x, accumulator(dtype) if last else dtype)

    def bind(start: int, stop: int, adds: bool) -> Launch:
        zero, shape = whole(dtype, min(step, stop - start), tile.channels, tile.repeat), (groups, width, start, stop)
        part = _Pass(zero, Static(adds), *(map(Static, shape) if groups * width == tile.lanes else shape))
        return _kernel.bind(order.windows * groups, order, compressed(pieces.rows), part, given)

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

"""The sampled product."""

from typing import Any

from torch import Tensor

from sparsa.kernels.cpu.moves import expand_ranges
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import Kernel, Static, helper, share, task_count
from sparsa.kernels.cpu.simd import channel_zeros, fma, fold, load, size, store
from sparsa.kernels.cpu.tiles import TILE_REGISTERS, lanes_of, tiling, whole
from sparsa.kernels.rows import Rows, Sizes


@helper
def dot(a: Any, b: Any, zero: Any, count: int) -> Any:
    """The dot product of two tiles, for each channel."""
    return fold(fma(load(a, 0, zero, count), load(b, 0, zero, count), zero))


@helper
def _long_dot(a: Any, b: Any, body: Any, length: int) -> Any:
    result = channel_zeros(body)
    for chunk in range(0, length, 64 * size(body)):
        total = body
        for start in range(chunk, min(chunk + 64 * size(body), length), size(body)):
            total = fma(load(a, start, body, 0), load(b, start, body, 0), total)
        result = result + fold(total)
    return result


def _sampled(
    task: int, tasks: int, nnz: int, owners: Any, cols: Any, order: Any, a: Any, b: Any, out: Any,
    body: Any, tail: Any, is_long: int, groups: int, width: int, tail_start: int,
) -> None:  # fmt: skip
    first, last = share(task % tasks, tasks, nnz)
    group, stride, per_tile = task // tasks, groups * width, size(channel_zeros(tail))
    for slot in range(first, last):
        left, right = a + (owners[slot] * stride + group * width), b + (cols[slot] * stride + group * width)
        if is_long:
            result = dot(left + tail_start, right + tail_start, tail, width - tail_start)
            result = result + _long_dot(left, right, body, tail_start)
        else:
            result = dot(left, right, tail, width)
        store(out, (through(order, slot) * groups + group) * per_tile, result, 0)


_kernel = Kernel(_sampled)


def sampled(rows: Rows, a: Tensor, b: Tensor, out: Tensor, sizes: Sizes) -> None:
    """`out[e] = a[row(e)] · b[col(e)]`, for each channel."""
    if rows.owners is None:
        rows.owners = expand_ranges(None, rows.indptr)[0]
    tile, groups, width, _, _ = tiling(a.dtype, *sizes[:3])
    step = TILE_REGISTERS * lanes_of(a.dtype)
    tail_start = (width - 1) // step * step
    body, tail = (whole(a.dtype, count, tile.channels, tile.repeat) for count in (min(step, width), width - tail_start))
    tasks = task_count(rows.nnz * (width + 16) // 4)
    _kernel(
        tasks * groups, tasks, rows.nnz, rows.owners, rows.cols, rows.order, a, b, out,
        body, tail, Static(tail_start > 0), groups, width, tail_start,
    )  # fmt: skip

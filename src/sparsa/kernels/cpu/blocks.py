"""Products on dense blocks, a register tile at a time. Channels come first in every operand."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.moves import contiguous
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.processor import SUM_REGISTERS
from sparsa.kernels.cpu.runtime import Compressed, Kernel, compressed, share, share_rows, task_count
from sparsa.kernels.cpu.schedule import CHUNK
from sparsa.kernels.cpu.simd import add_outer, load, register_count, size, store_stack
from sparsa.kernels.cpu.tiles import locate, tiling
from sparsa.kernels.memory import widened


class RegisterTile(NamedTuple):
    """A stack of tiles that fills half the registers, one tile, how many cover a row, and where the last starts."""

    zeros: Any
    zero: Any
    tiles: int
    last: int


class Factors(NamedTuple):
    """Two dense matrices, how far apart the rows of each are, and the length of the sum."""

    left: Any
    left_stride: int
    right: Any
    right_stride: int
    steps: int


class _Sizes(NamedTuple):
    """Blocks are `height × depth`, and dense operands have `width` features."""

    col_count: int
    nnz: int
    height: int
    depth: int
    width: int


class _Operands(NamedTuple):
    first: Any
    second: Any
    out: Any


@helper
def add_product(total: Any, factors: Factors, zero: Any, count: int) -> Any:
    """`total + left @ right` on a stack of tiles."""
    left, left_stride, right, right_stride, steps = factors
    for step in range(steps):
        total = add_outer(total, left + step, left_stride, load(right, step * right_stride, zero, count))
    return total


def _block_spmm(task: int, tasks: int, rows: Compressed, sizes: _Sizes, tile: RegisterTile, given: _Operands) -> None:
    (row_count, indptr, cols, order), (col_count, nnz, height, depth, width) = rows, sizes
    (zeros, zero, tiles, last), (values, x, out) = tile, given
    channel, band = task // tasks // tiles, register_count(zeros) // register_count(zero)
    _, offset, count = locate(task // tasks % tiles, tiles, last, width, size(zero))
    values = values + channel * nnz * height * depth
    x, out = x + (channel * col_count * depth * width + offset), out + (channel * row_count * height * width + offset)
    first, stop = share_rows(task % tasks, tasks, indptr, row_count)
    run = CHUNK // depth + 1
    for row in range(first, stop):
        for step in range(0, height, band):
            top, total = min(step, height - band), zeros
            for chunk in range(indptr[row], indptr[row + 1], run):
                part = zeros
                for slot in range(chunk, min(chunk + run, indptr[row + 1])):
                    block = values + (through(order, slot) * height + top) * depth
                    part = add_product(
                        part, Factors(block, depth, x + cols[slot] * depth * width, width, depth), zero, count
                    )
                total = total + part
            store_stack(out + (row * height + top) * width, width, total, zero, count)


def _block_sampled(
    task: int, tasks: int, rows: Compressed, owners: Any, sizes: _Sizes, shape: RegisterTile, given: _Operands
) -> None:
    (row_count, _, cols, order), (col_count, nnz, height, depth, width) = rows, sizes
    (zeros, zero, tiles, last), (a, b, out) = shape, given
    channel, band = task // tasks, register_count(zeros) // register_count(zero)
    first, stop = share(task % tasks, tasks, nnz)
    for slot in range(first, stop):
        left = a + (channel * row_count + owners[slot]) * height * width
        right = b + (channel * col_count + cols[slot]) * width * depth
        block = out + (channel * nnz + through(order, slot)) * height * depth
        for tile in range(tiles):
            _, offset, count = locate(tile, tiles, last, depth, size(zero))
            for step in range(0, height, band):
                top, total = min(step, height - band), zeros
                for chunk in range(0, width, CHUNK):
                    steps = min(CHUNK, width - chunk)
                    factors = Factors(
                        left + (top * width + chunk), width, right + (chunk * depth + offset), depth, steps
                    )
                    total = total + add_product(zeros, factors, zero, count)
                store_stack(block + (top * depth + offset), depth, total, zero, count)


_spmm_kernel, _sampled_kernel = Kernel(_block_spmm), Kernel(_block_sampled)


def register_tile(dtype: torch.dtype, height: int, width: int) -> RegisterTile:
    """The tiles for a result of `height × width`."""
    tile, _, _, tiles, last = tiling(dtype, width, most=SUM_REGISTERS // 4)
    band = 1 << min(height, 8, SUM_REGISTERS // tile.registers).bit_length() - 1
    return RegisterTile(tile._replace(registers=band * tile.registers, ragged=False), tile, tiles, last)


def block_spmm(rows: Rows, values: Tensor, x: Tensor, out: Tensor) -> None:
    """`out[h, i] = Σ values[h, e] @ x[h, col(e)]` over the entries of row `i`."""
    channels, _, height, depth = values.shape
    width = x.shape[-1]
    tile, sizes = register_tile(x.dtype, height, width), _Sizes(rows.col_count, rows.nnz, height, depth, width)
    tasks = min(rows.count, task_count((rows.nnz * depth + rows.count) * height * min(width, 64) // 16))
    given = _Operands(widened(values), widened(x), out)  # each number is read many times, so is converted once
    _spmm_kernel(tasks * tile.tiles * channels, tasks, compressed(rows), sizes, tile, given)


def block_sampled(rows: Rows, a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out[h, e] = a[h, row(e)] @ b[h, col(e)].T`."""
    channels, _, height, depth = out.shape
    width = a.shape[-1]
    tasks = min(rows.nnz, task_count(rows.nnz * height * depth * width // 16))
    tile, sizes = register_tile(a.dtype, height, depth), _Sizes(rows.col_count, rows.nnz, height, depth, width)
    given = _Operands(widened(a), widened(contiguous(b.mT)), out)
    _sampled_kernel(tasks * channels, tasks, compressed(rows), rows.row_of_slot(), sizes, tile, given)

"""Dense products inside a factorization, in register tiles.

BLAS would need each product written out and then scattered, and its own threads would compete with the subtrees'.
"""

import functools
from typing import Any, NamedTuple

import torch
from numba import types
from numba.extending import intrinsic

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.arguments import Lanes, Memory
from sparsa.kernels.cpu.direct.panels import WIDEST
from sparsa.kernels.cpu.pointers import prefetch
from sparsa.kernels.cpu.simd import Tile, add_outer, channel_zeros, load, size, spread, store, store_stack
from sparsa.kernels.cpu.tiles import one_register


class Tiles(NamedTuple):
    """A product takes as many columns at a time as a register has lanes, and rows in a `strip` or in `one` register."""

    one: Lanes
    strip: Lanes
    square: Lanes  # `one` for each column
    block: Lanes  # `strip` for each column


@functools.cache
def tiles_of(dtype: torch.dtype) -> Tiles:
    """The tiles that fill the registers with sums of `dtype`."""
    one = one_register(dtype)
    registers = 3 if one.lanes > 2 else 4
    strip, square, block = (Tile(one.element, one.lanes, n) for n in (registers, one.lanes, registers * one.lanes))
    return Tiles(one, strip, square, block)


class Product(NamedTuple):
    """A thread's memory for a product, and where it goes: element `i, j` to `row_places[i] + col_places[j]`.

    Attributes:
        packed: The right factor. Each register's worth of its columns is a run of `depth` rows.
        spill: Room for a block.
    """

    packed: Memory
    spill: Memory
    row_places: Memory
    col_places: Memory


PRODUCT_NUMBERS = WIDEST * WIDEST + 256


@helper
def product_memory(numbers: Memory, places: Memory) -> Product:
    """Lay out `PRODUCT_NUMBERS` numbers, and places for `WIDEST` columns and then any number of rows."""
    return Product(numbers + 256, numbers, places + WIDEST, places)


@intrinsic
def conjugate(typing: Any, vector: Any) -> Any:
    """The conjugate of each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        signs = vector.register([1.0, -1.0][: vector.parts] * vector.tile.lanes)
        return vector.join(builder, [builder.fmul(register, signs) for register in vector.split(builder, args[0])])

    return vector(vector), generate


@intrinsic
def store_sum(typing: Any, pointer: Any, vector: Any) -> Any:
    """Write the sum of the lanes of a register."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (total,), half = vector.split(builder, args[1]), vector.tile.lanes // 2
        while half:
            low, high = (vector.pick(builder, total, total, list(range(start, start + half))) for start in (0, half))
            total, half = builder.fadd(low, high), half // 2
        builder.store(total, builder.bitcast(args[0], total.type.as_pointer()), align=1)

    return types.void(pointer, vector), generate


@helper
def everywhere(pointer: Memory, offset: int, like: Lanes) -> Lanes:
    """One number in every lane."""
    return spread(load(pointer, offset, channel_zeros(like), 1), like)


@helper
def combination(columns: Memory, stride: int, weights: Memory, depth: int, one: Lanes, count: int) -> Lanes:
    """`Σ weights[k] * columns[k * stride:][:count]` over `k < depth`, for up to a register of rows."""
    total = one
    for k in range(depth):
        total = add_outer(total, weights + k, 0, load(columns, k * stride, one, count))
    return total


@helper
def _scatter(out: Memory, product: Product, row: int, rows: int, col: int, cols: int, tiles: Tiles) -> None:
    """Subtract the block in `spill`."""
    one, stride = tiles.one, size(tiles.strip)
    for start in range(0, rows, size(one)):
        count, places, spill = min(size(one), rows - start), product.row_places + (row + start), product.spill + start
        if places[count - 1] - places[0] == count - 1:
            for j in range(cols):
                at = product.col_places[col + j] + places[0]
                store(out, at, load(out, at, one, count) - load(spill, j * stride, one, count), count)
        else:
            for i in range(count):
                line = out + places[i]
                for j in range(cols):
                    line[product.col_places[col + j]] -= spill[j * stride + i]


@helper
def subtract_product(out: Memory, left: Memory, stride: int, shape: tuple, product: Product, tiles: Tiles) -> None:
    """`out -= left @ packed`, where the columns of `left` are `stride` apart.

    `shape` is `(rows, depth, cols, slack)`. Element `i, j` is wanted only where `j <= i + slack`; others may change.
    """
    (rows, depth, cols, slack), one, strip = shape, tiles.one, tiles.strip
    row = 0
    while row < rows:
        count = size(strip) if rows - row >= size(strip) else min(size(one), rows - row)
        for col in range(0, min(cols, row + count + slack), size(one)):
            right = product.packed + col * depth
            if count == size(strip):
                block, ahead = tiles.block, row + count + col % count  # each pass asks for a line of the next strip
                for k in range(depth):
                    prefetch(left, ahead + k * stride)
                    block = add_outer(block, right + k * size(one), 1, load(left, row + k * stride, strip, count))
                store_stack(product.spill, size(strip), block, strip, count)
            else:
                square = tiles.square
                for k in range(depth):
                    square = add_outer(square, right + k * size(one), 1, load(left, row + k * stride, one, count))
                store_stack(product.spill, size(strip), square, one, size(one))
            _scatter(out, product, row, count, col, min(size(one), cols - col), tiles)
        row += count

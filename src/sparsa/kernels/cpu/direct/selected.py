"""Selected inversion: the entries of `Z = A⁻¹` where the factor has entries, which need no others.

From `Z L = L⁻ᴴ D⁻¹`, column `j` of `Z` is `-Z[:, j + 1:] @ L[j + 1:, j]`, with `1 / D[j]` more on the diagonal. So the
panels are taken from last to first, for about twice the operations of the factorization.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.arguments import Memory, Worker
from sparsa.kernels.cpu.direct.dense import (
    PRODUCT_NUMBERS,
    Product,
    Tiles,
    combination,
    conjugate,
    product_memory,
    store_sum,
    subtract_product,
    tiles_of,
)
from sparsa.kernels.cpu.direct.panels import WIDEST, Panels, panel_of
from sparsa.kernels.cpu.direct.supernodal import Symbolic
from sparsa.kernels.cpu.runtime import WORKER, Kernel
from sparsa.kernels.cpu.simd import fma, load, size, store
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.memory import empty


@helper
def _gather(panels: Panels, inverse: Memory, rows: Memory, count: int, places: Memory, square: Memory) -> None:
    """`square = Z[rows][:, rows]`, from the panels that hold those columns."""
    col = 0
    while col < count:
        panel = panels.owner[rows[col]]
        first, width, height, own_rows = panel_of(panels, panel)
        place = rows[col] - first
        for row in range(col, count):
            while own_rows[place] != rows[row]:
                place += 1
            places[row] = place
        while col < count and rows[col] < first + width:
            column = inverse + (panels.offset[panel] + places[col] * height)
            for row in range(col, count):
                square[row * count + col] = column[places[row]].conjugate()
                square[col * count + row] = column[places[row]]
            col += 1


@helper
def _from_later_panels(
    out: Memory, own: Memory, width: int, height: int, square: Memory, product: Product, tiles: Tiles
) -> None:
    """The rows below the diagonal block: `out = -square @ own`."""
    below, lanes = height - width, size(tiles.one)
    for row in range(below):
        product.row_places[row] = width + row
    for col in range(width):
        product.col_places[col] = col * height
        for row in range(width, height):
            out[col * height + row] = 0
    for start in range(0, below, WIDEST):
        depth = min(WIDEST, below - start)
        for col in range((width + lanes - 1) // lanes * lanes):
            packed, column = product.packed + (col // lanes * lanes * depth + col % lanes), own + col * height
            for k in range(depth):
                packed[k * lanes] = column[width + start + k] if col < width else 0.0
        subtract_product(out, square + start * below, below, (below, depth, width, width), product, tiles)


@helper
def _within_panel(out: Memory, own: Memory, width: int, height: int, spare: Memory, tiles: Tiles) -> None:
    """The rest. The diagonal block is kept whole, so that a row of it can be read as a column."""
    one = tiles.one
    for col in range(width - 1, -1, -1):
        column, weights, later = out + col * height, own + col * height, out + (col + 1) * height
        for row in range(width, height, size(one)):
            total = combination(later + row, height, weights + (col + 1), width - col - 1, one, height - row)
            store(column, row, load(column, row, one, height - row) - total, height - row)
        for other in range(width - 1, col - 1, -1):
            total = one
            for row in range(col + 1, height, size(one)):
                line = conjugate(load(out, other * height + row, one, height - row))
                total = fma(line, load(weights, row, one, height - row), total)
            store_sum(spare, total)
            column[other], out[other * height + col] = -spare[0], -spare[0].conjugate()
        column[col] = column[col].real + weights[col].real


class _Scratch(NamedTuple):
    worker: Worker
    stride: int
    numbers: Memory
    places: Memory


@Kernel
def _invert(copy: int, plan: Symbolic, factor: Memory, entries: Memory, scratch: _Scratch, tiles: Tiles) -> None:
    A, panels, numbers = plan.entries, plan.panels, scratch.numbers + scratch.worker * scratch.stride
    inverse, square = numbers + PRODUCT_NUMBERS, numbers + (PRODUCT_NUMBERS + panels.storage)
    product = product_memory(numbers, scratch.places + scratch.worker * (WIDEST + A.size))
    own_entries, positions = entries + copy * A.nnz, product.row_places
    for panel in range(panels.total - 1, -1, -1):
        first, width, height, rows = panel_of(panels, panel)
        out, own = inverse + panels.offset[panel], factor + (copy * panels.storage + panels.offset[panel])
        _gather(panels, inverse, rows + width, height - width, positions, square)
        _from_later_panels(out, own, width, height, square, product, tiles)
        _within_panel(out, own, width, height, product.spill, tiles)
        for row in range(height):
            positions[rows[row]] = row
        for col in range(width):
            unknown = plan.tree.order[first + col]
            for entry in range(A.indptr[unknown], A.indptr[unknown + 1]):
                other = plan.tree.rank[A.cols[entry]]
                if other >= first + col:
                    value = out[col * height + positions[other]]
                    own_entries[entry] = value.conjugate()
                    own_entries[A.mirror[entry]] = value


def inverse_entries(plan: Symbolic, factor: Tensor) -> Tensor:
    """`A⁻¹` at the entries of `A`, for each row of `factor`."""
    copies, panels = factor.shape[0], plan.panels
    threads, stride = thread_count(copies), PRODUCT_NUMBERS + panels.storage + panels.tallest**2
    memory = empty((threads, stride), factor), empty((threads, WIDEST + plan.entries.size), factor, torch.int64)
    entries = empty((copies, plan.entries.nnz), factor)
    _invert(copies, plan, factor, entries, _Scratch(WORKER, stride, *memory), tiles_of(factor.dtype))
    return entries

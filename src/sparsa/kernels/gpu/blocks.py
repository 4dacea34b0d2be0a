"""Products on dense blocks, on tensor cores. Channels come first in every operand."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.gpu.runtime import dot_precision, launch, padded, sum_type


@triton.jit
def entry_at(order: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The entry in one slot."""
    if order is not None:
        slot = tl.load(order + slot)
    return tl.cast(slot, tl.int64)


@triton.jit
def _block_spmm(
    indptr: tl.tensor, cols: tl.tensor, order: tl.tensor, row_count: tl.tensor, col_count: tl.tensor,
    nnz: tl.tensor, values: tl.tensor, x: tl.tensor, out: tl.tensor, width: tl.tensor, HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr, BAND: tl.constexpr, STEP: tl.constexpr, FEATURES: tl.constexpr, SUM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    program, bands, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(HEIGHT, BAND), tl.cdiv(width, FEATURES)
    line = program % bands * BAND + tl.arange(0, BAND)[:, None]
    row, outer = program // bands % row_count, program // bands // row_count
    feature, channel = outer % tiles * FEATURES + tl.arange(0, FEATURES)[None, :], outer // tiles
    total = tl.zeros((BAND, FEATURES), SUM)
    for slot in range(tl.load(indptr + row), tl.load(indptr + row + 1)):
        block = values + ((channel * nnz + entry_at(order, slot)) * HEIGHT + line) * DEPTH
        panel = x + (channel * col_count + tl.load(cols + slot)) * DEPTH * width + feature
        for step in range(0, DEPTH, STEP):
            inner = step + tl.arange(0, STEP).to(tl.int64)
            left = tl.load(block + inner[None, :], (line < HEIGHT) & (inner[None, :] < DEPTH), 0)
            right = tl.load(panel + inner[:, None] * width, (inner[:, None] < DEPTH) & (feature < width), 0)
            total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=SUM)
    place = ((channel * row_count + row) * HEIGHT + line) * width + feature
    tl.store(out + place, total.to(out.dtype.element_ty), (line < HEIGHT) & (feature < width))


@triton.jit
def _block_sampled(
    owners: tl.tensor, cols: tl.tensor, order: tl.tensor, row_count: tl.tensor, col_count: tl.tensor,
    nnz: tl.tensor, a: tl.tensor, b: tl.tensor, out: tl.tensor, width: tl.tensor, HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr, BAND: tl.constexpr, STEP: tl.constexpr, FEATURES: tl.constexpr, SUM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    program, bands, steps = tl.program_id(0).to(tl.int64), tl.cdiv(HEIGHT, BAND), tl.cdiv(DEPTH, STEP)
    line = program % bands * BAND + tl.arange(0, BAND)[:, None]
    column, outer = program // bands % steps * STEP + tl.arange(0, STEP)[None, :], program // bands // steps
    slot, channel = outer % nnz, outer // nnz
    left_rows = a + ((channel * row_count + tl.load(owners + slot)) * HEIGHT + line) * width
    right_rows = b + ((channel * col_count + tl.load(cols + slot)) * DEPTH + column) * width
    total = tl.zeros((BAND, STEP), SUM)
    for step in range(0, width, FEATURES):
        feature = step + tl.arange(0, FEATURES)
        left = tl.load(left_rows + feature[None, :], (line < HEIGHT) & (feature[None, :] < width), 0)
        right = tl.load(right_rows + feature[:, None], (column < DEPTH) & (feature[:, None] < width), 0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=SUM)
    place = ((channel * nnz + entry_at(order, slot)) * HEIGHT + line) * DEPTH + column
    tl.store(out + place, total.to(out.dtype.element_ty), (line < HEIGHT) & (column < DEPTH))


def _constants(blocks: Tensor, width: int) -> dict[str, Any]:
    height, depth = blocks.shape[2:]
    return {
        "HEIGHT": height,
        "DEPTH": depth,
        "BAND": padded(height, 16, 64),
        "STEP": padded(depth, 16, 64),
        "FEATURES": padded(width, 16, 256 // blocks.itemsize),
        "SUM": sum_type(blocks.dtype),
        "PRECISION": dot_precision(blocks.dtype),
    }


def block_spmm(rows: Rows, values: Tensor, x: Tensor, out: Tensor) -> None:
    """`out[h, i] = Σ values[h, e] @ x[h, col(e)]` over the entries of row `i`."""
    width = x.shape[-1]
    tile = _constants(values, width)
    programs = len(x) * rows.count * triton.cdiv(tile["HEIGHT"], tile["BAND"]) * triton.cdiv(width, tile["FEATURES"])
    structure = rows.indptr, rows.cols, rows.order, rows.count, rows.col_count, rows.nnz
    launch(_block_spmm, programs, x.device, *structure, values, x, out, width, **tile)


def block_sampled(rows: Rows, a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out[h, e] = a[h, row(e)] @ b[h, col(e)].T`."""
    width = a.shape[-1]
    tile = _constants(out, width)
    programs = len(a) * rows.nnz * triton.cdiv(tile["HEIGHT"], tile["BAND"]) * triton.cdiv(tile["DEPTH"], tile["STEP"])
    structure = rows.row_of_slot(), rows.cols, rows.order, rows.count, rows.col_count, rows.nnz
    launch(_block_sampled, programs, a.device, *structure, a, b, out, width, **tile)

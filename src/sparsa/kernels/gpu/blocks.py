"""Products on dense blocks, on tensor cores. Channels come first in every operand."""

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels import reference
from sparsa.kernels.compressed import Rows
from sparsa.kernels.gpu.card import Multiplier, multiplier
from sparsa.kernels.gpu.runtime import kernel, launch, padded, sum_type, tiles


@triton.jit
def entry_at(order: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The entry in one slot."""
    if order is not None:
        slot = tl.load(order + slot)
    return tl.cast(slot, tl.int64)


@kernel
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


@kernel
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


def _tile(card: Multiplier, down: int, inner: int, across: int) -> tuple[int, int, int, int]:
    """The sides of the tile for a product of these sizes, and how many steps of it shared memory holds at once."""
    most = (64, 64, 256 // card.itemsize) if card.has_tensor_cores else (32, 16, 256 // card.itemsize)
    down, inner, across = (padded(size, 16, bound) for size, bound in zip((down, inner, across), most))
    steps = card.shared // ((down + across) * inner * card.itemsize) - 1  # one is spare, for the result
    return down, inner, across, min(steps, 3)


def block_spmm(rows: Rows, values: Tensor, x: Tensor, out: Tensor) -> None:
    """`out[h, i] = Σ values[h, e] @ x[h, col(e)]` over the entries of row `i`."""
    if not x.is_floating_point():  # `tl.dot` has no 64-bit integers
        return reference.block_spmm(rows, values, x, out)
    (height, depth), width, card = values.shape[2:], x.shape[-1], multiplier(x.dtype, x.device)
    band, step, features, stages = _tile(card, height, depth, width)
    launch(
        _block_spmm, len(x) * rows.count * tiles(height, band) * tiles(width, features), x.device,
        rows.indptr, rows.cols, rows.order, rows.count, rows.col_count, rows.nnz, values, x, out, width,
        HEIGHT=height, DEPTH=depth, BAND=band, STEP=step, FEATURES=features, SUM=sum_type(x.dtype),
        PRECISION=card.precision, num_stages=stages,
    )  # fmt: skip


def block_sampled(rows: Rows, a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out[h, e] = a[h, row(e)] @ b[h, col(e)].T`."""
    if not a.is_floating_point():
        return reference.block_sampled(rows, a, b, out)
    (height, depth), width, card = out.shape[2:], a.shape[-1], multiplier(a.dtype, a.device)
    band, features, step, stages = _tile(card, height, width, depth)
    launch(
        _block_sampled, len(a) * rows.nnz * tiles(height, band) * tiles(depth, step), a.device,
        rows.row_of_slot(), rows.cols, rows.order, rows.count, rows.col_count, rows.nnz, a, b, out, width,
        HEIGHT=height, DEPTH=depth, BAND=band, STEP=step, FEATURES=features, SUM=sum_type(a.dtype),
        PRECISION=card.precision, num_stages=stages,
    )  # fmt: skip

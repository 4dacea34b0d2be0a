"""Sparse × dense."""

import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.compressed import Pieces, Rows
from sparsa.kernels.gpu.runtime import launch, padded, pieces_of, schedule, scratch_for, store_pieces, sum_type, through
from sparsa.kernels.records import Sizes


@triton.jit
def _spmm(
    starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, count: tl.tensor, cols: tl.tensor, order: tl.tensor,
    values: tl.tensor, x: tl.tensor, out: tl.tensor, scratch: tl.tensor, stride: tl.tensor, repeat: tl.tensor,
    channels: tl.tensor, HAS_CHANNELS: tl.constexpr, PIECES: tl.constexpr, LANES: tl.constexpr,
    FEATURES: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    # Feature tiles are the outer axis, so that the part of `x` in use stays in L2.
    blocks = tl.cdiv(count, PIECES)
    first = (tl.program_id(0) % blocks).to(tl.int64) * PIECES
    feature = (tl.program_id(0) // blocks).to(tl.int64) * FEATURES + tl.arange(0, FEATURES)[None, :]
    piece, lane = first + tl.arange(0, PIECES * LANES) // LANES, tl.arange(0, PIECES * LANES) % LANES
    start, length = tl.load(starts + piece, piece < count, 0), tl.load(lengths + piece, piece < count, 0)
    total = tl.zeros((PIECES * LANES, FEATURES), SUM)
    for step in range(0, tl.load(lengths + first), 8 * LANES):
        for unrolled in tl.static_range(8):
            rank = step + unrolled * LANES + lane
            stored = rank < length
            live = stored[:, None] & (feature < stride)
            term = tl.load(x + through(cols, start + rank, stored)[:, None] * stride + feature, live, 0).to(SUM)
            if values is not None:
                entry = through(order, start + rank, stored)
                if HAS_CHANNELS:
                    term *= tl.load(values + entry[:, None] * channels + feature // repeat % channels, live, 0).to(SUM)
                else:
                    term *= tl.load(values + entry, stored, 0).to(SUM)[:, None]
            total += term
    if LANES > 1:
        total = tl.sum(tl.reshape(total, (PIECES, LANES, FEATURES)), 1)
    piece = first + tl.arange(0, PIECES)[:, None]
    target = tl.load(targets + piece, piece < count, 0)
    store_pieces(out, scratch, target, stride, feature, total, (piece < count) & (feature < stride))


def sum_pieces(pieces: Pieces, values: Tensor | None, x: Tensor, out: Tensor, sizes: Sizes) -> None:
    """`spmm` on rows that are already cut."""
    stride, rows = sizes.width * sizes.channels, pieces.rows
    starts, lengths, targets, _, count = schedule(pieces)
    features = padded(stride, most=128 // min(x.itemsize, 4))  # 128 bytes of a row are one transaction
    lanes = max(8 // features, 1) if rows.nnz > 8 * count else 1  # narrow rows share a piece, to coalesce their loads
    each, scratch = max(16, 128 // (features * lanes)), scratch_for(pieces, stride, x)
    launch(
        _spmm, triton.cdiv(count, each) * triton.cdiv(stride, features), x.device,
        starts, lengths, targets, count, rows.cols, rows.order, values, x, out, scratch,
        stride, 1 if sizes.trailing else sizes.width, sizes.channels, HAS_CHANNELS=sizes.channels > 1,
        PIECES=each, LANES=lanes, FEATURES=features, SUM=sum_type(x.dtype), num_warps=4,
    )  # fmt: skip
    if pieces.rest is not None:
        sum_pieces(pieces.rest, None, scratch, out, Sizes(stride))


def spmm(rows: Rows, values: Tensor | None, x: Tensor, out: Tensor, sizes: Sizes) -> None:
    """`out[i] = Σ values[e] * x[col(e)]` over the entries of row `i`. No values means ones."""
    sum_pieces(pieces_of(rows), values, x, out, sizes)

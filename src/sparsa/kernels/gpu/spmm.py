"""Sparse × dense."""

import triton.language as tl
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.gpu.runtime import (
    kernel,
    launch,
    load_pieces,
    padded,
    split_grid,
    store_pieces,
    sum_type,
    through,
    tiles,
)
from sparsa.kernels.gpu.schedule import Schedule, schedule
from sparsa.kernels.records import Sizes


@kernel
def _spmm(
    starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, count: tl.tensor, cols: tl.tensor, order: tl.tensor,
    values: tl.tensor, x: tl.tensor, out: tl.tensor, scratch: tl.tensor, stride: tl.tensor, repeat: tl.tensor,
    channels: tl.tensor, HAS_CHANNELS: tl.constexpr, PIECES: tl.constexpr, LANES: tl.constexpr,
    FEATURES: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    # Feature tiles are the outer axis, so that the part of `x` in use stays in L2.
    first, tile = split_grid(count, PIECES)
    feature = tile * FEATURES + tl.arange(0, FEATURES)[None, :]
    piece, lane = first + tl.arange(0, PIECES * LANES) // LANES, tl.arange(0, PIECES * LANES) % LANES
    start, length = load_pieces(starts, lengths, piece, count)
    total = tl.zeros((PIECES * LANES, FEATURES), SUM)
    for step in range(0, tl.max(length), 8 * LANES):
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
    exists = tl.load(lengths + piece, piece < count, -1) >= 0
    store_pieces(out, scratch, through(targets, piece, exists), stride, feature, total, exists & (feature < stride))


def sum_pieces(
    pieces: Schedule, rows: Rows | None, values: Tensor | None, x: Tensor, out: Tensor, sizes: Sizes
) -> None:
    """`spmm` on rows that are already cut. With no `rows`, slot `s` reads row `s` of `values` and of `x`."""
    stride, (cols, order) = sizes.width * sizes.channels, (None, None) if rows is None else (rows.cols, rows.order)
    features = padded(stride, most=64 if x.itemsize == 2 and stride % 16 == 0 else 32)  # 128 bytes a transaction
    is_long = rows is None or rows.nnz > 8 * rows.count
    lanes = max(8 // features, 1) if is_long else 1  # narrow rows share a piece, to coalesce their loads
    each, scratch = max(16, 128 // (features * lanes)), pieces.scratch(stride, x)
    launch(
        _spmm, tiles(pieces.count, each) * tiles(stride, features), x.device,
        pieces.starts, pieces.lengths, pieces.targets, pieces.count, cols, order, values, x, out, scratch,
        stride, 1 if sizes.trailing else sizes.width, sizes.channels, HAS_CHANNELS=sizes.channels > 1,
        PIECES=each, LANES=lanes, FEATURES=features, SUM=sum_type(x.dtype), num_warps=4,
    )  # fmt: skip
    sum_parts(pieces, scratch, out)


def sum_parts(pieces: Schedule, scratch: Tensor | None, out: Tensor) -> None:
    """Add up the parts of the rows that were cut."""
    if pieces.rest is not None and scratch is not None:
        sum_pieces(pieces.rest, None, None, scratch, out, Sizes(scratch.shape[1]))


def spmm(rows: Rows, values: Tensor | None, x: Tensor, out: Tensor, sizes: Sizes) -> None:
    """`out[i] = Σ values[e] * x[col(e)]` over the entries of row `i`. No values means ones."""
    sum_pieces(schedule(rows), rows, values, x, out, sizes)

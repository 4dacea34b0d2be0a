"""Sparse × dense."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.gpu.runtime import (
    Bound,
    kernel,
    load_pieces,
    padded,
    split_grid,
    store_pieces,
    sum_type,
    through,
    tiles,
)
from sparsa.kernels.gpu.schedule import Schedule, schedule
from sparsa.kernels.memory import accumulator
from sparsa.kernels.records import Launch, Sizes, Types


@kernel
def _spmm(
    values: tl.tensor, x: tl.tensor, out: tl.tensor, scratch: tl.tensor, starts: tl.tensor, lengths: tl.tensor,
    targets: tl.tensor, count: tl.tensor, cols: tl.tensor, order: tl.tensor, stride: tl.tensor, repeat: tl.tensor,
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


def summing(pieces: Schedule, rows: Rows | None, sizes: Sizes, dtype: torch.dtype) -> Launch:
    """`spmm` on rows that are already cut. With no `rows`, slot `s` reads row `s` of `values` and of `x`."""
    stride = sizes.width * sizes.channels
    features = padded(stride, most=64 if dtype.itemsize == 2 and stride % 16 == 0 else 32)  # 128 bytes a transaction
    is_long = rows is None or rows.nnz > 8 * rows.count
    lanes = max(8 // features, 1) if is_long else 1  # narrow rows share a piece, to coalesce their loads
    each = max(16, 128 // (features * lanes))
    of_pieces = Bound(
        _spmm, tiles(pieces.count, each) * tiles(stride, features), pieces.starts.device, **pieces.arguments,
        cols=rows and rows.cols, order=rows and rows.order, stride=stride, repeat=1 if sizes.trailing else sizes.width,
        channels=sizes.channels, HAS_CHANNELS=sizes.channels > 1, PIECES=each, LANES=lanes, FEATURES=features,
        SUM=sum_type(dtype), num_warps=4,
    )  # fmt: skip
    of_parts = summing_parts(pieces, stride, dtype)

    def launch(values: Tensor | None, x: Tensor, out: Tensor) -> None:
        of_pieces(values, x, out, scratch := pieces.scratch(stride, x))
        of_parts(scratch, out)

    return launch


def summing_parts(pieces: Schedule, width: int, dtype: torch.dtype) -> Launch:
    """Add up the parts of the rows that were cut, from `(scratch, out)`."""
    if pieces.rest is None:
        return lambda scratch, out: None
    return partial(summing(pieces.rest, None, Sizes(width), accumulator(dtype)), None)


def spmm(rows: Rows, sizes: Sizes, types: Types) -> Launch:
    """`out[i] = Σ values[e] * x[col(e)]` over the entries of row `i`, from `(values, x, out)`. No values means ones."""
    launch = summing(schedule(rows), rows, sizes, types.x)
    return partial(launch, None) if types.values is None else launch

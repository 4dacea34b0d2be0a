"""Extremes and softmax over groups of entries."""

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
from sparsa.kernels.gpu.spmm import spmm
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.records import Launch, Sizes, Types


@kernel
def _extreme(
    values: tl.tensor, x: tl.tensor, out: tl.tensor, winners: tl.tensor, labels: tl.tensor, scratch: tl.tensor,
    scratch_winners: tl.tensor, starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, count: tl.tensor,
    cols: tl.tensor, order: tl.tensor, width: tl.tensor, IS_MAX: tl.constexpr, PIECES: tl.constexpr,
    FEATURES: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    first, tile = split_grid(count, PIECES)
    piece, feature = first + tl.arange(0, PIECES)[:, None], tile * FEATURES + tl.arange(0, FEATURES)[None, :]
    start, length = load_pieces(starts, lengths, piece, count)
    best, winner = tl.zeros((PIECES, FEATURES), SUM), tl.full((PIECES, FEATURES), -1, tl.int64)
    for step in range(0, tl.max(length), 4):
        for unrolled in tl.static_range(4):
            rank = step + unrolled
            stored = rank < length
            live = stored & (feature < width)
            place, entry = through(cols, start + rank, stored) * width + feature, through(order, start + rank, stored)
            term = tl.load(x + place, live, 0).to(SUM)
            if values is not None:
                term *= tl.load(values + entry, stored, 0).to(SUM)
            beats = (term > best) if IS_MAX else (term < best)
            wins = live & ((rank == 0) | ((beats | (term != term)) & (best == best)))
            best = tl.where(wins, term, best)
            if labels is not None:
                winner = tl.where(wins, tl.load(labels + place, live, 0).to(tl.int64), winner)
            else:
                winner = tl.where(wins, entry, winner)
    target, mask = through(targets, piece, length >= 0), (length >= 0) & (feature < width)
    store_pieces(out, scratch, target, width, feature, best, mask)
    if winners is not None:
        store_pieces(winners, scratch_winners, target, width, feature, winner, mask)


def _choosing(pieces: Schedule, rows: Rows | None, width: int, is_max: bool, dtype: torch.dtype) -> Launch:
    """`extreme` on rows that are already cut. With no `rows`, slot `s` reads row `s` of `x`."""
    features = padded(width, most=32)
    each = max(16, 128 // features)
    of_pieces = Bound(
        _extreme, tiles(pieces.count, each) * tiles(width, features), pieces.starts.device, **pieces.arguments,
        cols=rows and rows.cols, order=rows and rows.order, width=width,
        IS_MAX=is_max, PIECES=each, FEATURES=features, SUM=sum_type(dtype), num_warps=4,
    )  # fmt: skip
    of_parts = pieces.rest and _choosing(pieces.rest, None, width, is_max, dtype)

    def launch(
        values: Tensor | None, x: Tensor, out: Tensor, winners: Tensor | None = None, labels: Tensor | None = None
    ) -> None:
        """`labels` names the entry behind each element of `x`."""
        scratch, behind = pieces.scratch(width, x), None if winners is None else pieces.scratch(width, x, winners.dtype)
        of_pieces(values, x, out, winners, labels, scratch, behind)
        if of_parts:
            of_parts(None, scratch, out, winners, behind)

    return launch


def extreme(rows: Rows, width: int, is_max: bool, types: Types) -> Launch:
    """The greatest or least `values[e] * x[col(e)]` of each row, and the first entry that gives it, or -1."""
    launch = _choosing(schedule(rows), rows, width, is_max, types.x)
    return partial(launch, None) if types.values is None else launch


@kernel
def _rescale(
    scores: tl.tensor, tops: tl.tensor, totals: tl.tensor, out: tl.tensor, owners: tl.tensor,
    order: tl.tensor, count: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, slot, channel = index < count, index // width, index % width
    place, row = through(order, slot, live) * width + channel, through(owners, slot, live) * width + channel
    score = tl.load(scores + place, live, 0).to(out.dtype.element_ty)
    if tops is not None:
        score = tl.where(score == float("-inf"), 0, tl.exp(score - tl.load(tops + row, live, 0).to(score.dtype)))
    if totals is not None:
        total = tl.load(totals + row, live, 1)
        score /= tl.where(total == 0, 1, total)
    tl.store(out + place, score, live)


def _rescaling(rows: Rows, width: int) -> Launch:
    """`out[e] = exp(scores[e] - tops[row(e)]) / totals[row(e)]`, from `(scores, tops, totals, out)`.

    A step whose operand is `None` is left out.
    """
    owners, order, count = rows.row_of_slot(), rows.order, rows.nnz * width
    return Bound(
        _rescale, tiles(count, 1024), owners.device, owners=owners, order=order, count=count, width=width, BLOCK=1024
    )


def softmax(rows: Rows, width: int, dtype: torch.dtype) -> Launch:
    """The softmax of each row's scores, for each channel, from `(scores, out)`. `out` has the accumulator type."""
    wide, rescale = accumulator(dtype), _rescaling(rows, width)
    greatest, total = (
        extreme(rows, width, True, Types(None, dtype, wide)),
        spmm(rows, Sizes(width), Types(None, wide, wide)),
    )

    def launch(scores: Tensor, out: Tensor) -> None:
        greatest(scores, per_row := empty((rows.count, width), out))
        rescale(scores, per_row, None, out)
        total(out, per_row)
        rescale(out, None, per_row, out)

    return launch

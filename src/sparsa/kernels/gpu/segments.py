"""Extremes and softmax over groups of entries."""

import torch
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
from sparsa.kernels.gpu.spmm import spmm
from sparsa.kernels.memory import empty
from sparsa.kernels.records import Sizes


@kernel
def _extreme(
    starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, count: tl.tensor, cols: tl.tensor, order: tl.tensor,
    values: tl.tensor, x: tl.tensor, labels: tl.tensor, out: tl.tensor, scratch: tl.tensor, winners: tl.tensor,
    scratch_winners: tl.tensor, width: tl.tensor, IS_MAX: tl.constexpr, PIECES: tl.constexpr,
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


def extreme_of_pieces(
    pieces: Schedule, rows: Rows | None, values: Tensor | None, x: Tensor, out: Tensor, width: int, is_max: bool,
    winners: Tensor | None = None, labels: Tensor | None = None,
) -> None:  # fmt: skip
    """`extreme` on rows that are already cut. `labels` names the entry behind each element of `x`."""
    cols, order = (None, None) if rows is None else (rows.cols, rows.order)
    features, scratch = padded(width, most=32), pieces.scratch(width, x)
    each = max(16, 128 // features)
    scratch_winners = None if winners is None else pieces.scratch(width, x, torch.int64)
    launch(
        _extreme, tiles(pieces.count, each) * tiles(width, features), x.device,
        pieces.starts, pieces.lengths, pieces.targets, pieces.count, cols, order, values, x, labels,
        out, scratch, winners, scratch_winners, width,
        IS_MAX=is_max, PIECES=each, FEATURES=features, SUM=sum_type(x.dtype), num_warps=4,
    )  # fmt: skip
    if pieces.rest is not None and scratch is not None:
        extreme_of_pieces(pieces.rest, None, None, scratch, out, width, is_max, winners, scratch_winners)


def extreme(rows: Rows, values: Tensor | None, x: Tensor, out: Tensor, winners: Tensor | None, is_max: bool) -> None:
    """The greatest or least `values[e] * x[col(e)]` of each row, and the first entry that gives it, or -1."""
    extreme_of_pieces(schedule(rows), rows, values, x, out, out.numel() // rows.count, is_max, winners)


@kernel
def _rescale(
    owners: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    scores: tl.tensor,
    tops: tl.tensor,
    factors: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, slot, channel = index < count, index // width, index % width
    place, row = through(order, slot, live) * width + channel, through(owners, slot, live) * width + channel
    score = tl.load(scores + place, live, 0).to(out.dtype.element_ty)
    if tops is not None:
        score = tl.where(score == float("-inf"), 0, tl.exp(score - tl.load(tops + row, live, 0).to(score.dtype)))
    if factors is not None:
        score *= tl.load(factors + place, live, 0)
    if totals is not None:
        total = tl.load(totals + row, live, 1)
        score /= tl.where(total == 0, 1, total)
    tl.store(out + place, score, live)


def rescale(
    owners: Tensor, order: Tensor | None, scores: Tensor, out: Tensor, *,
    tops: Tensor | None = None, factors: Tensor | None = None, totals: Tensor | None = None,
) -> None:  # fmt: skip
    """`out[e] = exp(scores[e] - tops[i]) * factors[e] / totals[i]`, less any step whose operand is `None`.

    Slot `s` holds entry `e = order[s]` of row `i = owners[s]`.
    """
    count = out.numel()
    arguments = owners, order, count, count // len(owners), scores, tops, factors, totals, out
    launch(_rescale, tiles(count, 1024), out.device, *arguments, BLOCK=1024)


def softmax(rows: Rows, scores: Tensor, out: Tensor) -> None:
    """The softmax of each row's scores, for each channel. `out` has the accumulator type."""
    width = scores.numel() // rows.nnz
    per_row = empty((rows.count, width), out)
    extreme(rows, None, scores, per_row, None, True)
    rescale(rows.row_of_slot(), rows.order, scores, out, tops=per_row)
    spmm(rows, None, out, per_row, Sizes(width))
    rescale(rows.row_of_slot(), rows.order, out, out, totals=per_row)

"""Extremes and softmax over groups of entries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.compressed import Pieces, Rows
from sparsa.kernels.gpu.runtime import launch, padded, pieces_of, schedule, scratch_for, store_pieces, sum_type, through
from sparsa.kernels.gpu.spmm import spmm
from sparsa.kernels.memory import empty
from sparsa.kernels.records import Sizes


@triton.jit
def _extreme(
    starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, count: tl.tensor, cols: tl.tensor, order: tl.tensor,
    values: tl.tensor, x: tl.tensor, labels: tl.tensor, out: tl.tensor, scratch: tl.tensor, winners: tl.tensor,
    scratch_winners: tl.tensor, width: tl.tensor, IS_MAX: tl.constexpr, PIECES: tl.constexpr,
    FEATURES: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(count, PIECES)
    first = (tl.program_id(0) % blocks).to(tl.int64) * PIECES
    feature = (tl.program_id(0) // blocks).to(tl.int64) * FEATURES + tl.arange(0, FEATURES)[None, :]
    piece = first + tl.arange(0, PIECES)[:, None]
    start, length = tl.load(starts + piece, piece < count, 0), tl.load(lengths + piece, piece < count, 0)
    best, winner = tl.zeros((PIECES, FEATURES), SUM), tl.full((PIECES, FEATURES), -1, tl.int64)
    for step in range(0, tl.load(lengths + first), 4):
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
    target, mask = tl.load(targets + piece, piece < count, 0), (piece < count) & (feature < width)
    store_pieces(out, scratch, target, width, feature, best, mask)
    if winners is not None:
        store_pieces(winners, scratch_winners, target, width, feature, winner, mask)


def extreme_of_pieces(
    pieces: Pieces, values: Tensor | None, x: Tensor, out: Tensor, width: int, is_max: bool,
    winners: Tensor | None = None, labels: Tensor | None = None,
) -> None:  # fmt: skip
    """`extreme` on rows that are already cut. `labels` names the entry behind each element of `x`."""
    starts, lengths, targets, _, count = schedule(pieces)
    features, scratch = padded(width, most=32), scratch_for(pieces, width, x)
    each = max(16, 128 // features)
    scratch_winners = None if winners is None else scratch_for(pieces, width, x, torch.int64)
    launch(
        _extreme, triton.cdiv(count, each) * triton.cdiv(width, features), x.device,
        starts, lengths, targets, count, pieces.rows.cols, pieces.rows.order, values, x, labels,
        out, scratch, winners, scratch_winners, width,
        IS_MAX=is_max, PIECES=each, FEATURES=features, SUM=sum_type(x.dtype), num_warps=4,
    )  # fmt: skip
    if pieces.rest is not None:
        extreme_of_pieces(pieces.rest, None, scratch, out, width, is_max, winners, scratch_winners)


def extreme(rows: Rows, values: Tensor | None, x: Tensor, out: Tensor, winners: Tensor | None, is_max: bool) -> None:
    """The greatest or least `values[e] * x[col(e)]` of each row, and the first entry that gives it, or -1."""
    extreme_of_pieces(pieces_of(rows), values, x, out, out.numel() // rows.count, is_max, winners)


@triton.jit
def _rescale(
    owners: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    scores: tl.tensor,
    tops: tl.tensor,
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
    if totals is not None:
        total = tl.load(totals + row, live, 1)
        score /= tl.where(total == 0, 1, total)
    tl.store(out + place, score, live)


def rescale(rows: Rows, scores: Tensor, tops: Tensor | None, totals: Tensor | None, out: Tensor) -> None:
    """`out[e] = exp(scores[e] - tops[row(e)]) / totals[row(e)]`, leaving out the step whose operand is `None`."""
    count = out.numel()
    arguments = rows.row_of_slot(), rows.order, count, count // rows.nnz, scores, tops, totals, out
    launch(_rescale, triton.cdiv(count, 1024), out.device, *arguments, BLOCK=1024)


def softmax(rows: Rows, scores: Tensor, out: Tensor) -> None:
    """The softmax of each row's scores, for each channel. `out` has the accumulator type."""
    width = scores.numel() // rows.nnz
    per_row = empty((rows.count, width), out)
    extreme(rows, None, scores, per_row, None, True)
    rescale(rows, scores, per_row, None, out)
    spmm(rows, None, out, per_row, Sizes(width))
    rescale(rows, out, None, per_row, out)

"""Attention: scores, a running softmax and the weighted sum in one pass over each piece of a row."""

import torch
import triton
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
from sparsa.kernels.gpu.schedule import schedule
from sparsa.kernels.gpu.segments import extreme_of_pieces, rescale
from sparsa.kernels.gpu.spmm import sum_parts, sum_pieces
from sparsa.kernels.memory import empty
from sparsa.kernels.records import Heads, Sizes


@triton.jit
def _head_rows(
    x: tl.tensor, index: tl.tensor, mask: tl.tensor, width: tl.tensor, TILE: tl.constexpr, SUM: tl.constexpr
) -> tl.tensor:
    feature = tl.arange(0, TILE)[None, :]
    return tl.load(x + index * width + feature, mask & (feature < width), 0).to(SUM)


@kernel
def _forward(
    starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, owners: tl.tensor, count: tl.tensor, cols: tl.tensor,
    order: tl.tensor, heads: tl.tensor, key_width: tl.tensor, value_width: tl.tensor, q: tl.tensor, k: tl.tensor,
    v: tl.tensor, bias: tl.tensor, keep: tl.tensor, out: tl.tensor, scratch: tl.tensor, scores: tl.tensor,
    tops: tl.tensor, scratch_tops: tl.tensor, totals: tl.tensor, scratch_totals: tl.tensor, scale: tl.float64,
    LOWEST: tl.constexpr, PIECES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    first, head = split_grid(count, PIECES)
    piece = first + tl.arange(0, PIECES)[:, None]
    start, length = load_pieces(starts, lengths, piece, count)
    live = length >= 0
    query = _head_rows(q, through(owners, piece, live) * heads + head, live, key_width, KEYS, SUM)
    query *= tl.full((1, 1), scale, tl.float64).to(SUM)
    top, total = tl.full((PIECES, 1), LOWEST, SUM), tl.zeros((PIECES, 1), SUM)
    result = tl.zeros((PIECES, VALUES), SUM)
    for step in range(0, tl.max(length), 4):
        for unrolled in tl.static_range(4):
            slot, stored = start + step + unrolled, step + unrolled < length
            source, place = through(cols, slot, stored) * heads + head, through(order, slot, stored) * heads + head
            score = tl.sum(query * _head_rows(k, source, stored, key_width, KEYS, SUM), 1)[:, None]
            if bias is not None:
                score += tl.load(bias + place, stored, 0).to(SUM)
            tl.store(scores + place, score, stored)
            score = tl.where(stored, score, float("-inf"))
            higher = tl.maximum(top, score)
            fade, weight = tl.exp(top - higher), tl.exp(score - higher)
            top, total = higher, total * fade + weight
            if keep is not None:
                weight *= tl.load(keep + place, stored, 0).to(SUM)
            result = result * fade + weight * _head_rows(v, source, stored, value_width, VALUES, SUM)
    target, feature = tl.load(targets + piece, piece < count, 0), tl.arange(0, VALUES)[None, :]
    result /= tl.where(total == 0, 1, total)
    store_pieces(
        out, scratch, target, heads * value_width, head * value_width + feature, result, live & (feature < value_width)
    )
    live |= target < 0  # a part that is left over gets a weight of zero
    store_pieces(tops, scratch_tops, target, heads, head, top, live)
    store_pieces(totals, scratch_totals, target, heads, head, total, live)


@kernel
def _backward(
    starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, owners: tl.tensor, count: tl.tensor, cols: tl.tensor,
    order: tl.tensor, heads: tl.tensor, key_width: tl.tensor, value_width: tl.tensor, grad: tl.tensor, k: tl.tensor,
    v: tl.tensor, keep: tl.tensor, out: tl.tensor, weights: tl.tensor, q_grad: tl.tensor, scratch: tl.tensor,
    score_grad: tl.tensor, scale: tl.float64, PIECES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    SUM: tl.constexpr,
) -> None:  # fmt: skip
    first, head = split_grid(count, PIECES)
    piece = first + tl.arange(0, PIECES)[:, None]
    start, length = load_pieces(starts, lengths, piece, count)
    live = length >= 0
    row = through(owners, piece, live) * heads + head
    incoming = _head_rows(grad, row, live, value_width, VALUES, SUM)
    mean = tl.sum(incoming * _head_rows(out, row, live, value_width, VALUES, SUM), 1)[:, None]
    result = tl.zeros((PIECES, KEYS), SUM)
    for step in range(0, tl.max(length), 4):
        for unrolled in tl.static_range(4):
            slot, stored = start + step + unrolled, step + unrolled < length
            source, place = through(cols, slot, stored) * heads + head, through(order, slot, stored) * heads + head
            pull = tl.sum(incoming * _head_rows(v, source, stored, value_width, VALUES, SUM), 1)[:, None]
            if keep is not None:
                pull *= tl.load(keep + place, stored, 0).to(SUM)
            change = tl.where(stored, tl.load(weights + place, stored, 0) * (pull - mean), 0)
            tl.store(score_grad + place, change, stored)
            result += change * _head_rows(k, source, stored, key_width, KEYS, SUM)
    target, feature = tl.load(targets + piece, piece < count, 0), tl.arange(0, KEYS)[None, :]
    result *= tl.full((1, 1), scale, tl.float64).to(SUM)
    store_pieces(
        q_grad, scratch, target, heads * key_width, head * key_width + feature, result, live & (feature < key_width)
    )


def _launch(function: triton.JITFunction, rows: Rows, heads: Heads, *arguments: Tensor | None, **named: float) -> None:
    keys, values, pieces, like = padded(heads.key_width), padded(heads.value_width), schedule(rows), arguments[0]
    assert like is not None
    each = min(max(512 // max(keys, values), 4), 128)
    launch(
        function, tiles(pieces.count, each) * heads.count, like.device,
        pieces.starts, pieces.lengths, pieces.targets, pieces.owners, pieces.count, rows.cols, rows.order, *heads,
        *arguments, **named, PIECES=each, KEYS=keys, VALUES=values, SUM=sum_type(like.dtype), num_warps=4,
    )  # fmt: skip


def attention(rows: Rows, operands: tuple, out: Tensor, weights: Tensor, heads: Heads, scale: float) -> None:
    """`weights = softmax(scale * q · k + bias)` over each row, and `out = Σ weights * keep * v`."""
    pieces, tops, totals = schedule(rows), *(empty((rows.count, heads.count), weights) for _ in range(2))
    parts, part_tops, shares = (pieces.scratch(heads.count * n, out) for n in (heads.value_width, 1, 1))
    outputs = out, parts, weights, tops, part_tops, totals, shares
    _launch(_forward, rows, heads, *operands, *outputs, scale=scale, LOWEST=torch.finfo(weights.dtype).min)
    if pieces.rest is not None:  # each part of a cut row counts by its share of the row's softmax
        assert parts is not None and part_tops is not None and shares is not None
        parents = pieces.owners[: pieces.parts]
        extreme_of_pieces(pieces.rest, None, None, part_tops, tops, heads.count, True)
        rescale(parents, None, part_tops, shares, tops=tops, factors=shares)
        sum_parts(pieces, shares, totals)
        rescale(parents, None, shares, shares, totals=totals)
        sum_pieces(pieces.rest, None, shares, parts, out, Sizes(heads.value_width, heads.count))
    rescale(rows.row_of_slot(), rows.order, weights, weights, tops=tops, totals=totals)


def attention_backward(
    rows: Rows, operands: tuple, q_grad: Tensor, score_grad: Tensor, heads: Heads, scale: float
) -> None:
    """The gradients of the queries and of the scores, from `grad, k, v, keep, out, weights`."""
    pieces = schedule(rows)
    parts = pieces.scratch(heads.count * heads.key_width, q_grad)
    _launch(_backward, rows, heads, *operands, q_grad, parts, score_grad, scale=scale)
    sum_parts(pieces, parts, q_grad)

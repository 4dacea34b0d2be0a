"""Attention: scores, a running softmax and the weighted sum in one pass over each piece of a row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.compressed import Pieces, Rows
from sparsa.kernels.gpu.runtime import launch, padded, pieces_of, schedule, scratch_for, store_pieces, sum_type, through
from sparsa.kernels.gpu.segments import extreme_of_pieces, rescale
from sparsa.kernels.gpu.spmm import sum_pieces
from sparsa.kernels.memory import empty
from sparsa.kernels.records import Heads, Sizes


@triton.jit
def _head_rows(
    x: tl.tensor, index: tl.tensor, mask: tl.tensor, width: tl.tensor, TILE: tl.constexpr, SUM: tl.constexpr
) -> tl.tensor:
    feature = tl.arange(0, TILE)[None, :]
    return tl.load(x + index * width + feature, mask & (feature < width), 0).to(SUM)


@triton.jit
def _forward(
    starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, owners: tl.tensor, count: tl.tensor, cols: tl.tensor,
    order: tl.tensor, heads: tl.tensor, key_width: tl.tensor, value_width: tl.tensor, q: tl.tensor, k: tl.tensor,
    v: tl.tensor, bias: tl.tensor, keep: tl.tensor, out: tl.tensor, scratch: tl.tensor, scores: tl.tensor,
    tops: tl.tensor, scratch_tops: tl.tensor, totals: tl.tensor, scratch_totals: tl.tensor, LOWEST: tl.constexpr,
    SCALE: tl.constexpr, PIECES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(count, PIECES)
    first, head = (tl.program_id(0) % blocks).to(tl.int64) * PIECES, tl.program_id(0) // blocks
    piece = first + tl.arange(0, PIECES)[:, None]
    live = piece < count
    start, length = tl.load(starts + piece, live, 0), tl.load(lengths + piece, live, 0)
    query = _head_rows(q, tl.load(owners + piece, live, 0) * heads + head, live, key_width, KEYS, SUM)
    query *= tl.full((1, 1), SCALE, SUM)
    top, total = tl.full((PIECES, 1), LOWEST, SUM), tl.zeros((PIECES, 1), SUM)
    result = tl.zeros((PIECES, VALUES), SUM)
    for step in range(0, tl.load(lengths + first), 4):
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
    target, feature = tl.load(targets + piece, live, 0), tl.arange(0, VALUES)[None, :]
    result /= tl.where(total == 0, 1, total)
    store_pieces(
        out, scratch, target, heads * value_width, head * value_width + feature, result, live & (feature < value_width)
    )
    store_pieces(tops, scratch_tops, target, heads, head, top, live)
    store_pieces(totals, scratch_totals, target, heads, head, total, live)


@triton.jit
def _backward(
    starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, owners: tl.tensor, count: tl.tensor, cols: tl.tensor,
    order: tl.tensor, heads: tl.tensor, key_width: tl.tensor, value_width: tl.tensor, grad: tl.tensor, k: tl.tensor,
    v: tl.tensor, keep: tl.tensor, out: tl.tensor, weights: tl.tensor, q_grad: tl.tensor, scratch: tl.tensor,
    score_grad: tl.tensor, SCALE: tl.constexpr, PIECES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    SUM: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(count, PIECES)
    first, head = (tl.program_id(0) % blocks).to(tl.int64) * PIECES, tl.program_id(0) // blocks
    piece = first + tl.arange(0, PIECES)[:, None]
    live = piece < count
    start, length = tl.load(starts + piece, live, 0), tl.load(lengths + piece, live, 0)
    row = tl.load(owners + piece, live, 0) * heads + head
    incoming = _head_rows(grad, row, live, value_width, VALUES, SUM)
    mean = tl.sum(incoming * _head_rows(out, row, live, value_width, VALUES, SUM), 1)[:, None]
    result = tl.zeros((PIECES, KEYS), SUM)
    for step in range(0, tl.load(lengths + first), 4):
        for unrolled in tl.static_range(4):
            slot, stored = start + step + unrolled, step + unrolled < length
            source, place = through(cols, slot, stored) * heads + head, through(order, slot, stored) * heads + head
            pull = tl.sum(incoming * _head_rows(v, source, stored, value_width, VALUES, SUM), 1)[:, None]
            if keep is not None:
                pull *= tl.load(keep + place, stored, 0).to(SUM)
            change = tl.where(stored, tl.load(weights + place, stored, 0) * (pull - mean), 0)
            tl.store(score_grad + place, change, stored)
            result += change * _head_rows(k, source, stored, key_width, KEYS, SUM)
    target, feature = tl.load(targets + piece, live, 0), tl.arange(0, KEYS)[None, :]
    result *= tl.full((1, 1), SCALE, SUM)
    store_pieces(
        q_grad, scratch, target, heads * key_width, head * key_width + feature, result, live & (feature < key_width)
    )


def _launch(kernel: Any, pieces: Pieces, heads: Heads, scale: float, *arguments: Any, **constants: Any) -> None:
    keys, values, like = padded(heads.key_width), padded(heads.value_width), arguments[0]
    each = min(max(512 // max(keys, values), 4), 128)
    launch(
        kernel, triton.cdiv(pieces.rows.count, each) * heads.count, like.device,
        *schedule(pieces), pieces.rows.cols, pieces.rows.order, *heads, *arguments, **constants,
        SCALE=scale, PIECES=each, KEYS=keys, VALUES=values, SUM=sum_type(like.dtype), num_warps=4,
    )  # fmt: skip


def attention(rows: Rows, operands: tuple, out: Tensor, weights: Tensor, heads: Heads, scale: float) -> None:
    """`weights = softmax(scale * q · k + bias)` over each row, and `out = Σ weights * keep * v`."""
    pieces, tops, totals = pieces_of(rows), *(empty((rows.count, heads.count), weights) for _ in range(2))
    parts, part_tops, part_totals = (scratch_for(pieces, heads.count * n, out) for n in (heads.value_width, 1, 1))
    outputs = out, parts, weights, tops, part_tops, totals, part_totals
    _launch(_forward, pieces, heads, scale, *operands, *outputs, LOWEST=torch.finfo(weights.dtype).min)
    if pieces.rest is not None:  # each part of a cut row counts by its share of the row's softmax
        extreme_of_pieces(pieces.rest, None, part_tops, tops, heads.count, True)
        shares = part_totals * (part_tops - tops[pieces.parents]).exp()
        sum_pieces(pieces.rest, None, shares, totals, Sizes(heads.count))
        shares /= totals[pieces.parents].clamp(min=1)
        sum_pieces(pieces.rest, shares, parts, out, Sizes(heads.value_width, heads.count))
    rescale(rows, weights, tops, totals, weights)


def attention_backward(
    rows: Rows, operands: tuple, q_grad: Tensor, score_grad: Tensor, heads: Heads, scale: float
) -> None:
    """The gradients of the queries and of the scores, from `grad, k, v, keep, out, weights`."""
    pieces, stride = pieces_of(rows), heads.count * heads.key_width
    parts = scratch_for(pieces, stride, q_grad)
    _launch(_backward, pieces, heads, scale, *operands, q_grad, parts, score_grad)
    if pieces.rest is not None:
        sum_pieces(pieces.rest, None, parts, q_grad, Sizes(stride))

"""Attention: scores, a running softmax and the weighted sum in one pass over each piece of a row."""

from collections.abc import Callable

import torch
import triton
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
from sparsa.kernels.gpu.segments import choosing, rescaling
from sparsa.kernels.gpu.spmm import summing, summing_parts
from sparsa.kernels.keeping import remember
from sparsa.kernels.memory import accumulator, empty
from sparsa.kernels.records import Heads, Launch, Sizes


@triton.jit
def _head_rows(
    x: tl.tensor, index: tl.tensor, mask: tl.tensor, width: tl.tensor, TILE: tl.constexpr, SUM: tl.constexpr
) -> tl.tensor:
    feature = tl.arange(0, TILE)[None, :]
    return tl.load(x + index * width + feature, mask & (feature < width), 0).to(SUM)


@kernel
def _forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bias: tl.tensor, keep: tl.tensor, scale: tl.float64, scores: tl.tensor,
    out: tl.tensor, tops: tl.tensor, totals: tl.tensor, scratch: tl.tensor, scratch_tops: tl.tensor,
    scratch_totals: tl.tensor, starts: tl.tensor, lengths: tl.tensor, targets: tl.tensor, owners: tl.tensor,
    count: tl.tensor, cols: tl.tensor, order: tl.tensor, heads: tl.tensor, key_width: tl.tensor, value_width: tl.tensor,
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
    grad: tl.tensor, k: tl.tensor, v: tl.tensor, keep: tl.tensor, out: tl.tensor, weights: tl.tensor, scale: tl.float64,
    q_grad: tl.tensor, score_grad: tl.tensor, scratch: tl.tensor, starts: tl.tensor, lengths: tl.tensor,
    targets: tl.tensor, owners: tl.tensor, count: tl.tensor, cols: tl.tensor, order: tl.tensor, heads: tl.tensor,
    key_width: tl.tensor, value_width: tl.tensor, PIECES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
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


def _over_pieces(function: triton.JITFunction, rows: Rows, heads: Heads, dtype: torch.dtype, **named: float) -> Bound:
    keys, values, pieces = padded(heads.key_width), padded(heads.value_width), schedule(rows)
    each = min(max(512 // max(keys, values), 4), 128)
    return Bound(
        function, tiles(pieces.count, each) * heads.count, rows.indptr.device, **pieces.arguments, **named,
        owners=pieces.owners, cols=rows.cols, order=rows.order, heads=heads.count, key_width=heads.key_width,
        value_width=heads.value_width, PIECES=each, KEYS=keys, VALUES=values, SUM=sum_type(dtype), num_warps=4,
    )  # fmt: skip


def _joining(pieces: Schedule, heads: Heads, wide: torch.dtype) -> Launch:
    """Join the parts of cut rows. Each counts by its share of the row's softmax."""
    if pieces.rest is None:
        return lambda *_: None
    greatest, total = choosing(pieces.rest, None, heads.count, True, wide), summing_parts(pieces, heads.count, wide)
    rescale = rescaling(pieces.owners[: pieces.parts], None, heads.count)
    weighted_sum = summing(pieces.rest, None, Sizes(heads.value_width, heads.count), wide)

    def launch(out: Tensor, tops: Tensor, totals: Tensor, parts: Tensor, part_tops: Tensor, shares: Tensor) -> None:
        greatest(None, part_tops, tops)
        rescale(part_tops, tops, shares, None, shares)
        total(shares, totals)
        rescale(shares, None, None, totals, shares)
        weighted_sum(shares, parts, out)

    return launch


def _bind_forward(rows: Rows, heads: Heads, dtype: torch.dtype) -> Launch:
    pieces, wide, shape = schedule(rows), accumulator(dtype), (rows.count, heads.count)
    of_pieces = _over_pieces(_forward, rows, heads, dtype, LOWEST=torch.finfo(wide).min)
    join, normalise = _joining(pieces, heads, wide), rescaling(rows.row_of_slot(), rows.order, heads.count)

    def launch(operands: tuple, out: Tensor, weights: Tensor, scale: float) -> None:
        tops, totals = empty(shape, weights), empty(shape, weights)
        results = out, tops, totals, *(pieces.scratch(heads.count * n, out) for n in (heads.value_width, 1, 1))
        of_pieces(*operands, scale, weights, *results)
        join(*results)
        normalise(weights, tops, None, totals, weights)

    return launch


def _bind_backward(rows: Rows, heads: Heads, dtype: torch.dtype) -> Launch:
    pieces, width = schedule(rows), heads.count * heads.key_width
    of_pieces, of_parts = _over_pieces(_backward, rows, heads, dtype), summing_parts(pieces, width, dtype)

    def launch(operands: tuple, q_grad: Tensor, score_grad: Tensor, scale: float) -> None:
        of_pieces(*operands, scale, q_grad, score_grad, scratch := pieces.scratch(width, q_grad))
        of_parts(scratch, q_grad)

    return launch


def _launches(_: Rows) -> dict[tuple, Launch]:
    return {}


def _kept(bind: Callable[[Rows, Heads, torch.dtype], Launch], rows: Rows, heads: Heads, dtype: torch.dtype) -> Launch:
    launches, key = rows.kept(_launches), (bind, heads, dtype)
    return launches.get(key) or remember(rows, launches, key, bind(rows, heads, dtype))


def attention(rows: Rows, operands: tuple, out: Tensor, weights: Tensor, heads: Heads, scale: float) -> None:
    """`weights = softmax(scale * q · k + bias)` over each row, and `out = Σ weights * keep * v`."""
    _kept(_bind_forward, rows, heads, out.dtype)(operands, out, weights, scale)


def attention_backward(
    rows: Rows, operands: tuple, q_grad: Tensor, score_grad: Tensor, heads: Heads, scale: float
) -> None:
    """The gradients of the queries and of the scores, from `grad, k, v, keep, out, weights`."""
    _kept(_bind_backward, rows, heads, q_grad.dtype)(operands, q_grad, score_grad, scale)

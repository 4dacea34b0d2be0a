"""Attention over dense blocks, on tensor cores. Weights are never stored: the backward pass computes them again."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.compressed import Matrix, Rows
from sparsa.kernels.gpu.blocks import entry_at
from sparsa.kernels.gpu.runtime import dot_precision, launch, padded


@triton.jit
def _panel(
    block: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tensor:
    """The offsets and the mask of one head's part of a block of rows."""
    line, feature = tl.arange(0, DOWN)[:, None], tl.arange(0, ACROSS)[None, :]
    return ((block.to(tl.int64) * LINES + line) * heads + head) * WIDTH + feature, (line < LINES) & (feature < WIDTH)


@triton.jit
def _read(
    x: tl.tensor,
    block: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tensor:
    offsets, mask = _panel(block, head, heads, LINES, WIDTH, DOWN, ACROSS)
    return tl.load(x + offsets, mask, 0)


@triton.jit
def _scores(
    query: tl.tensor, key: tl.tensor, bias: tl.tensor, entry: tl.tensor, head: tl.tensor, heads: tl.tensor,
    R: tl.constexpr, C: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block's scores, -inf in its padding, with the offsets and the mask of its per-entry data."""
    line, column = tl.arange(0, query.shape[0])[:, None], tl.arange(0, key.shape[0])[None, :]
    place, inside = ((entry * R + line) * C + column) * heads + head, (line < R) & (column < C)
    scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * SCALE
    if bias is not None:
        scores += tl.load(bias + place, inside, 0).to(tl.float32)
    return tl.where(inside, scores, float("-inf")), place, inside


@triton.jit
def _forward(
    indptr: tl.tensor, cols: tl.tensor, order: tl.tensor, count: tl.tensor, heads: tl.tensor, q: tl.tensor,
    k: tl.tensor, v: tl.tensor, bias: tl.tensor, keep: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    R: tl.constexpr, C: tl.constexpr, D: tl.constexpr, E: tl.constexpr, R2: tl.constexpr, C2: tl.constexpr,
    D2: tl.constexpr, E2: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0) % count, tl.program_id(0) // count
    query = _read(q, row, head, heads, R, D, R2, D2)
    top, total = tl.full((R2, 1), -3.4028234663852886e38, tl.float32), tl.zeros((R2, 1), tl.float32)
    result = tl.zeros((R2, E2), tl.float32)
    for slot in range(tl.load(indptr + row), tl.load(indptr + row + 1)):
        col = tl.load(cols + slot)
        key, value = _read(k, col, head, heads, C, D, C2, D2), _read(v, col, head, heads, C, E, C2, E2)
        scores, place, inside = _scores(query, key, bias, entry_at(order, slot), head, heads, R, C, SCALE, PRECISION)
        higher = tl.maximum(top, tl.max(scores, 1)[:, None])
        fade, weights = tl.exp(top - higher), tl.exp(scores - higher)
        top, total = higher, total * fade + tl.sum(weights, 1)[:, None]
        if keep is not None:
            weights *= tl.load(keep + place, inside, 0).to(tl.float32)
        result = tl.dot(weights.to(value.dtype), value, result * fade, input_precision=PRECISION)
    total = tl.where(total == 0, 1, total)
    offsets, mask = _panel(row, head, heads, R, E, R2, E2)
    tl.store(out + offsets, (result / total).to(out.dtype.element_ty), mask)
    offsets, mask = _panel(row, head, heads, R, 1, R2, 1)
    tl.store(statistics + 2 * offsets, top, mask)
    tl.store(statistics + 2 * offsets + 1, total, mask)


@triton.jit
def _backward(
    indptr: tl.tensor, others: tl.tensor, order: tl.tensor, count: tl.tensor, heads: tl.tensor, q: tl.tensor,
    k: tl.tensor, v: tl.tensor, bias: tl.tensor, keep: tl.tensor, grad: tl.tensor, means: tl.tensor,
    statistics: tl.tensor, first_grad: tl.tensor, v_grad: tl.tensor, score_grad: tl.tensor, R: tl.constexpr,
    C: tl.constexpr, D: tl.constexpr, E: tl.constexpr, R2: tl.constexpr, C2: tl.constexpr, D2: tl.constexpr,
    E2: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Along a row for the gradient of `q`, or, given `v_grad`, down a column for those of `k` and `v`."""
    own, head = tl.program_id(0) % count, tl.program_id(0) // count
    LINES: tl.constexpr = R if v_grad is None else C
    DOWN: tl.constexpr = R2 if v_grad is None else C2
    first_total, v_total = tl.zeros((DOWN, D2), tl.float32), tl.zeros((C2, E2), tl.float32)
    for slot in range(tl.load(indptr + own), tl.load(indptr + own + 1)):
        if v_grad is None:
            row, col = own, tl.load(others + slot)
        else:
            row, col = tl.load(others + slot), own
        query, incoming = _read(q, row, head, heads, R, D, R2, D2), _read(grad, row, head, heads, R, E, R2, E2)
        key, value = _read(k, col, head, heads, C, D, C2, D2), _read(v, col, head, heads, C, E, C2, E2)
        scores, place, inside = _scores(query, key, bias, entry_at(order, slot), head, heads, R, C, SCALE, PRECISION)
        lines, mask = _panel(row, head, heads, R, 1, R2, 1)
        top, total = tl.load(statistics + 2 * lines, mask, 0), tl.load(statistics + 2 * lines + 1, mask, 1)
        weights, pull = tl.exp(scores - top) / total, tl.dot(incoming, tl.trans(value), input_precision=PRECISION)
        kept = weights
        if keep is not None:
            factor = tl.load(keep + place, inside, 0).to(tl.float32)
            kept, pull = weights * factor, pull * factor
        change = weights * (pull - tl.load(means + lines, mask, 0))
        if v_grad is None:
            first_total = tl.dot(change.to(key.dtype), key, first_total, input_precision=PRECISION)
            if score_grad is not None:
                tl.store(score_grad + place, change, inside)
        else:
            first_total = tl.dot(tl.trans(change.to(key.dtype)), query, first_total, input_precision=PRECISION)
            v_total = tl.dot(tl.trans(kept.to(key.dtype)), incoming, v_total, input_precision=PRECISION)
    offsets, live = _panel(own, head, heads, LINES, D, DOWN, D2)
    tl.store(first_grad + offsets, (first_total * SCALE).to(first_grad.dtype.element_ty), live)
    if v_grad is not None:
        v_offsets, v_live = _panel(own, head, heads, C, E, C2, E2)
        tl.store(v_grad + v_offsets, v_total.to(v_grad.dtype.element_ty), v_live)


def _launch(kernel: Any, rows: Rows, scale: float, q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> None:
    sizes = {"R": q.shape[1], "C": k.shape[1], "D": q.shape[3], "E": v.shape[3]}
    sizes |= {name + "2": padded(size, 16) for name, size in sizes.items()}
    is_large = sizes["R2"] * sizes["C2"] > 64 * 64
    launch(
        kernel, rows.count * q.shape[2], q.device, rows.indptr, rows.cols, rows.order, rows.count, q.shape[2],
        q, k, v, *arguments, **sizes, SCALE=scale, PRECISION=dot_precision(q.dtype),
        num_warps=8 if is_large else 4, num_stages=1 if is_large or q.itemsize > 2 else 2,
    )  # fmt: skip


def fuses_blocks(dtype: torch.dtype, size: int) -> bool:
    """Whether blocks and heads of up to `size` fit shared memory."""
    return dtype != torch.float64 and size * dtype.itemsize <= 256


def block_attention(rows: Rows, operands: tuple, out: Tensor, statistics: Tensor, scale: float) -> None:
    """`out = softmax(scale * q @ k.T + bias) * keep @ v`, with each row's maximum and sum in `statistics`."""
    _launch(_forward, rows, scale, *operands, out, statistics)


def block_attention_backward(matrix: Matrix, operands: tuple, grads: tuple, scale: float) -> None:
    """The gradients of `q, k, v` and the scores, from `q, k, v, bias, keep, grad, out, statistics`."""
    *inputs, out, statistics = operands
    q_grad, k_grad, v_grad, score_grad = grads
    means = (inputs[-1].to(torch.float32) * out).sum(-1)
    _launch(_backward, matrix.rows(), scale, *inputs, means, statistics, q_grad, None, score_grad)
    _launch(_backward, matrix.cols(), scale, *inputs, means, statistics, k_grad, v_grad, None)

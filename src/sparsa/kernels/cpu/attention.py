"""Attention: a row's scores, their softmax and the weighted sum, while the row is in cache."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.folding import dots
from sparsa.kernels.cpu.pointers import advance, through
from sparsa.kernels.cpu.runtime import Kernel, share_rows, task_count
from sparsa.kernels.cpu.schedule import CHUNK
from sparsa.kernels.cpu.segments import normalise
from sparsa.kernels.cpu.simd import Tile, channel_zeros, fma, load, size, splat, spread, store, where_better
from sparsa.kernels.cpu.tiles import channel_group, whole
from sparsa.kernels.records import Heads


@helper
def plus_bias(score: Any, bias: Any, at: int, count: int) -> Any:
    if bias is None:
        return score
    return score + load(bias, at, score, count)


@helper
def times_keep(weight: Any, keep: Any, at: int, count: int) -> Any:
    if keep is None:
        return weight
    return weight * load(keep, at, weight, count)


def _forward(
    task: int, tasks: int, row_count: int, indptr: Any, cols: Any, order: Any, heads: int, key_width: int,
    value_width: int, key_zero: Any, value_zero: Any, scale: float, q: Any, k: Any, v: Any, bias: Any, keep: Any,
    out: Any, weights: Any, lowest: float,
) -> None:  # fmt: skip
    zero = channel_zeros(key_zero)
    head = task // tasks * size(zero)
    key_count, value_count = size(zero) * key_width, size(zero) * value_width
    q, k, v, out = q + head * key_width, k + head * key_width, v + head * value_width, out + head * value_width
    bias, keep, weights = advance(bias, head), advance(keep, head), weights + head
    first, stop = share_rows(task % tasks, tasks, indptr, row_count)
    for row in range(first, stop):
        start, end, top, total = indptr[row], indptr[row + 1], splat(lowest, zero), value_zero
        query = load(q, row * heads * key_width, key_zero, key_count)
        for slot in range(start, end):
            key, at = load(k, cols[slot] * heads * key_width, key_zero, key_count), through(order, slot) * heads
            score = plus_bias(dots(query, (key,))[0] * splat(scale, zero), bias, at, 0)
            store(weights, at, score, 0)
            top = where_better(score, top, True, score, top)
        normalise(weights, heads, order, start, end, top, 0)
        for chunk in range(start, end, CHUNK):
            part = value_zero
            for slot in range(chunk, min(chunk + CHUNK, end)):
                at = through(order, slot) * heads
                value = load(v, cols[slot] * heads * value_width, value_zero, value_count)
                part = fma(spread(times_keep(load(weights, at, zero, 0), keep, at, 0), value), value, part)
            total = total + part
        store(out, row * heads * value_width, total, value_count)


def _backward(
    task: int, tasks: int, row_count: int, indptr: Any, cols: Any, order: Any, heads: int, key_width: int,
    value_width: int, key_zero: Any, value_zero: Any, scale: float, grad: Any, k: Any, v: Any, keep: Any,
    out: Any, weights: Any, q_grad: Any, score_grad: Any,
) -> None:  # fmt: skip
    zero = channel_zeros(key_zero)
    head = task // tasks * size(zero)
    key_count, value_count = size(zero) * key_width, size(zero) * value_width
    first, stop = share_rows(task % tasks, tasks, indptr, row_count)
    for row in range(first, stop):
        start, end, total = indptr[row], indptr[row + 1], key_zero
        incoming = load(grad, (row * heads + head) * value_width, value_zero, value_count)
        mean = dots(incoming, (load(out, (row * heads + head) * value_width, value_zero, value_count),))[0]
        for chunk in range(start, end, CHUNK):
            part = key_zero
            for slot in range(chunk, min(chunk + CHUNK, end)):
                at, source = through(order, slot) * heads + head, cols[slot] * heads + head
                pull = times_keep(
                    dots(incoming, (load(v, source * value_width, value_zero, value_count),))[0], keep, at, 0
                )
                change = load(weights, at, zero, 0) * (pull - mean)
                store(score_grad, at, change, 0)
                part = fma(spread(change, key_zero), load(k, source * key_width, key_zero, key_count), part)
            total = total + part
        store(q_grad, (row * heads + head) * key_width, total * splat(scale, key_zero), key_count)


_forward_kernel, _backward_kernel = Kernel(_forward), Kernel(_backward)


def _launch(kernel: Kernel, rows: Rows, dtype: torch.dtype, heads: Heads, *arguments: Any) -> None:
    group = min(channel_group(dtype, heads.count, width) for width in heads[1:])
    tiles: list[Tile] = [whole(dtype, group * width, group, width if group > 1 else 1) for width in heads[1:]]
    tasks = task_count((rows.nnz + 2 * rows.count) * 16)
    structure = rows.count, rows.indptr, rows.cols, rows.order
    kernel(tasks * heads.count // group, tasks, *structure, *heads, *tiles, *arguments)


def attention(rows: Rows, operands: tuple, out: Tensor, weights: Tensor, heads: Heads, scale: float) -> None:
    """`weights = softmax(scale * q · k + bias)` over each row, and `out = Σ weights * keep * v`."""
    _launch(_forward_kernel, rows, out.dtype, heads, scale, *operands, out, weights, torch.finfo(weights.dtype).min)


def attention_backward(
    rows: Rows, operands: tuple, q_grad: Tensor, score_grad: Tensor, heads: Heads, scale: float
) -> None:
    """The gradients of the queries and of the scores, from `grad, k, v, keep, out, weights`."""
    _launch(_backward_kernel, rows, q_grad.dtype, heads, scale, *operands, q_grad, score_grad)

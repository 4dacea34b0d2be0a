"""Attention over dense blocks, on tensor cores. Weights are never stored: the backward pass computes them again.

Blocks are `R × C`, and are worked through in tiles of `DOWN × ACROSS` that fit the card. Keys are `D` wide and values
`E`, padded to `KEYS` and `VALUES`.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.compressed import Matrix, Rows
from sparsa.kernels.gpu.blocks import entry_at
from sparsa.kernels.gpu.card import multiplier
from sparsa.kernels.gpu.runtime import kernel, launch, padded, tiles


@triton.jit
def _lines(
    block: tl.tensor, part: tl.tensor, head: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The lines of one tile of a block, and their rows in an operand: negative for padding."""
    line = part * TILE + tl.arange(0, TILE)
    return line, tl.where(line < SIZE, (block.to(tl.int64) * SIZE + line) * heads + head, -1)[:, None]


@triton.jit
def _read(x: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, PADDED)[None, :]
    return tl.load(x + rows * WIDTH + feature, (rows >= 0) & (feature < WIDTH), 0)


@triton.jit
def _write(x: tl.tensor, rows: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    feature = tl.arange(0, tile.shape[1])[None, :]
    tl.store(x + rows * WIDTH + feature, tile.to(x.dtype.element_ty), (rows >= 0) & (feature < WIDTH))


@triton.jit
def _places(
    entry: tl.tensor, line: tl.tensor, column: tl.tensor, R: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile's elements are among all blocks' elements, and which are not padding."""
    return (entry * R + line[:, None]) * C + column[None, :], (line[:, None] < R) & (column[None, :] < C)


@triton.jit
def _biased(scores: tl.tensor, bias: tl.tensor, place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if bias is not None:
        scores += tl.load(bias + place, inside, 0).to(tl.float32)
    return tl.where(inside, scores, float("-inf"))


@kernel
def _forward(
    indptr: tl.tensor, cols: tl.tensor, order: tl.tensor, count: tl.tensor, heads: tl.tensor, q: tl.tensor,
    k: tl.tensor, v: tl.tensor, bias: tl.tensor, keep: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    scale: tl.float32, R: tl.constexpr, C: tl.constexpr, D: tl.constexpr, E: tl.constexpr, DOWN: tl.constexpr,
    ACROSS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    program, bands, steps = tl.program_id(0), tl.cdiv(R, DOWN), tl.cdiv(C, ACROSS)
    row, head = program // bands % count, program // bands // count
    line, queries = _lines(row, program % bands, head, heads, R, DOWN)
    query = _read(q, queries, D, KEYS)
    top, total = tl.full((DOWN, 1), -3.4028234663852886e38, tl.float32), tl.zeros((DOWN, 1), tl.float32)
    result, first = tl.zeros((DOWN, VALUES), tl.float32), tl.load(indptr + row)
    for step in range(0, (tl.load(indptr + row + 1) - first).to(tl.int32) * steps):
        slot = first + step // steps
        column, keys = _lines(tl.load(cols + slot), step % steps, head, heads, C, ACROSS)
        key, value = _read(k, keys, D, KEYS), _read(v, keys, E, VALUES)
        place, inside = _places(entry_at(order, slot), line, column, R, C)
        place = place * heads + head
        scores = _biased(tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale, bias, place, inside)
        higher = tl.maximum(top, tl.max(scores, 1)[:, None])
        fade, weights = tl.exp(top - higher), tl.exp(scores - higher)
        top, total = higher, total * fade + tl.sum(weights, 1)[:, None]
        if keep is not None:
            weights *= tl.load(keep + place, inside, 0).to(tl.float32)
        result = tl.dot(weights.to(value.dtype), value, result * fade, input_precision=PRECISION)
    total = tl.where(total == 0, 1, total)
    _write(out, queries, result / total, E)
    tl.store(statistics + 2 * queries, top, queries >= 0)
    tl.store(statistics + 2 * queries + 1, total, queries >= 0)


@kernel
def _backward(
    indptr: tl.tensor, cols: tl.tensor, order: tl.tensor, count: tl.tensor, heads: tl.tensor, q: tl.tensor,
    k: tl.tensor, v: tl.tensor, bias: tl.tensor, keep: tl.tensor, grad: tl.tensor, means: tl.tensor,
    statistics: tl.tensor, own_grad: tl.tensor, v_grad: tl.tensor, score_grad: tl.tensor, scale: tl.float32,
    R: tl.constexpr, C: tl.constexpr, D: tl.constexpr, E: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Along a row for the gradient of `q`, or, given `v_grad`, down a column for those of `k` and `v`."""
    OWN: tl.constexpr = R if v_grad is None else C
    OWN_TILE: tl.constexpr = DOWN if v_grad is None else ACROSS
    OTHER: tl.constexpr = C if v_grad is None else R
    OTHER_TILE: tl.constexpr = ACROSS if v_grad is None else DOWN
    program, bands, steps = tl.program_id(0), tl.cdiv(OWN, OWN_TILE), tl.cdiv(OTHER, OTHER_TILE)
    block, head = program // bands % count, program // bands // count
    own_line, own = _lines(block, program % bands, head, heads, OWN, OWN_TILE)
    if v_grad is None:
        line, queries, query, incoming = own_line, own, _read(q, own, D, KEYS), _read(grad, own, E, VALUES)
    else:
        column, key, value = own_line, _read(k, own, D, KEYS), _read(v, own, E, VALUES)
    own_total, v_total = tl.zeros((OWN_TILE, KEYS), tl.float32), tl.zeros((ACROSS, VALUES), tl.float32)
    first = tl.load(indptr + block)
    for step in range(0, (tl.load(indptr + block + 1) - first).to(tl.int32) * steps):
        slot = first + step // steps
        other_line, other = _lines(tl.load(cols + slot), step % steps, head, heads, OTHER, OTHER_TILE)
        if v_grad is None:
            column, key, value = other_line, _read(k, other, D, KEYS), _read(v, other, E, VALUES)
        else:
            line, queries, query, incoming = other_line, other, _read(q, other, D, KEYS), _read(grad, other, E, VALUES)
        place, inside = _places(entry_at(order, slot), line, column, R, C)
        place, live = place * heads + head, queries >= 0
        scores = _biased(tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale, bias, place, inside)
        top, total = tl.load(statistics + 2 * queries, live, 0), tl.load(statistics + 2 * queries + 1, live, 1)
        weights, pull = tl.exp(scores - top) / total, tl.dot(incoming, tl.trans(value), input_precision=PRECISION)
        kept = weights
        if keep is not None:
            factor = tl.load(keep + place, inside, 0).to(tl.float32)
            kept, pull = weights * factor, pull * factor
        change = weights * (pull - tl.load(means + queries, live, 0))
        if v_grad is None:
            own_total = tl.dot(change.to(key.dtype), key, own_total, input_precision=PRECISION)
            if score_grad is not None:
                tl.store(score_grad + place, change, inside)
        else:
            own_total = tl.dot(tl.trans(change.to(key.dtype)), query, own_total, input_precision=PRECISION)
            v_total = tl.dot(tl.trans(kept.to(key.dtype)), incoming, v_total, input_precision=PRECISION)
    _write(own_grad, own, own_total * scale, D)
    if v_grad is not None:
        _write(v_grad, own, v_total, E)


def _launch(function: triton.JITFunction, rows: Rows, size: int, scale: float, operands: Sequence) -> None:
    """One program for each head and each tile down the blocks of `rows`, which are `size` lines high."""
    q, k, v = operands[:3]
    (_, height, heads, key_width), depth, value_width = q.shape, k.shape[1], v.shape[3]
    keys, values, card = padded(key_width, 16), padded(value_width, 16), multiplier(q.dtype, q.device)
    side = 64 if card.has_tensor_cores else 32
    if function is _backward and keys + values > 2 * side:  # its sums would not fit in registers
        side //= 2
    # The backward pass holds a tile of each of its four operands, in two layouts or two steps.
    while side > 16 and 4 * side * (keys + values) * card.itemsize > card.shared - 4 * side * side:
        side //= 2
    launch(
        function, rows.count * tiles(size, padded(size, 16, side)) * heads, q.device,
        rows.indptr, rows.cols, rows.order, rows.count, heads, *operands, scale,
        R=height, C=depth, D=key_width, E=value_width, DOWN=padded(height, 16, side), ACROSS=padded(depth, 16, side),
        KEYS=keys, VALUES=values, PRECISION=card.precision,
        num_warps=8 if side * (keys + values) > 8192 else 4, num_stages=2 if card.itemsize == 2 else 1,
    )  # fmt: skip


def fuses_blocks(dtype: torch.dtype, size: int) -> bool:
    """Whether heads of up to `size` fit the shared memory of every card."""
    return dtype != torch.float64 and size <= 128


def block_attention(rows: Rows, operands: tuple, out: Tensor, statistics: Tensor, scale: float) -> None:
    """`out = softmax(scale * q @ k.T + bias) * keep @ v`, with each row's maximum and sum in `statistics`."""
    _launch(_forward, rows, out.shape[1], scale, (*operands, out, statistics))


def block_attention_backward(matrix: Matrix, operands: tuple, grads: tuple, scale: float) -> None:
    """The gradients of `q, k, v` and the scores, from `q, k, v, bias, keep, grad, out, statistics`."""
    *inputs, out, statistics = operands
    q_grad, k_grad, v_grad, score_grad = grads
    inputs += (inputs[-1].to(torch.float32) * out).sum(-1), statistics
    _launch(_backward, matrix.rows(), q_grad.shape[1], scale, (*inputs, q_grad, None, score_grad))
    _launch(_backward, matrix.cols(), k_grad.shape[1], scale, (*inputs, k_grad, v_grad, None))

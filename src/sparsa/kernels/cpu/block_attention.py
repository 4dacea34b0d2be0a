"""Attention on dense blocks. The queries of a block lie along the lanes, so that its softmax needs no shuffle."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Matrix, Rows
from sparsa.kernels.cpu.blocks import Factors, RegisterTile, add_product, block_sampled, block_spmm, register_tile
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.exponential import exp
from sparsa.kernels.cpu.moves import contiguous
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import WORKER, Compressed, Kernel, compressed, share_rows, task_count
from sparsa.kernels.cpu.schedule import CHUNK
from sparsa.kernels.cpu.simd import fma, load, register_count, size, splat, store, store_stack, where_better
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.cpu.tiles import locate
from sparsa.kernels.memory import accumulator, empty


class _Sizes(NamedTuple):
    """Blocks are `height × depth`."""

    col_count: int
    height: int
    depth: int
    key_width: int
    value_width: int


class _Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    bias: Any
    keep: Any


class _Outputs(NamedTuple):
    """The results, scratch memory for each thread, and the least number of their type."""

    out: Any
    statistics: Any
    scratch: Any
    lowest: float
    worker: Any = WORKER


@helper
def _plus_bias(score: Any, bias: Any, at: int, count: int) -> Any:
    if bias is None:
        return score
    return score + load(bias, at, score, count)


@helper
def _times_keep(weight: Any, keep: Any, at: int, count: int) -> Any:
    if keep is None:
        return weight
    return weight * load(keep, at, weight, count)


@helper
def _product(out: Any, height: int, factors: Factors, tile: RegisterTile, count: int) -> None:
    """`out = left @ right` for a `left` of `height` rows, in rows of one tile."""
    (left, depth, right, stride, _), zeros, zero = factors, tile.zeros, tile.zero
    band = register_count(zeros) // register_count(zero)
    for step in range(0, height, band):
        top = min(step, height - band)
        total = add_product(zeros, Factors(left + top * depth, depth, right, stride, depth), zero, count)
        store_stack(out + top * size(zero), size(zero), total, zero, count)


def _forward(
    task: int, tasks: int, rows: Compressed, sizes: _Sizes, tile: RegisterTile, inputs: _Inputs, outputs: _Outputs
) -> None:
    (row_count, indptr, cols, order), (col_count, height, depth, key_width, value_width) = rows, sizes
    (_, zero, tiles, last), (q, k, v, bias, keep), (out, statistics, scratch, lowest, worker) = tile, inputs, outputs
    head, lanes, one = task // tasks, size(zero), splat(1, zero)
    scores = scratch + worker * (depth + value_width) * lanes
    sums = scores + depth * lanes
    first, stop = share_rows(task % tasks, tasks, indptr, row_count)
    for unit in range(first * tiles, stop * tiles):
        row, (_, offset, count) = unit // tiles, locate(unit % tiles, tiles, last, height, lanes)
        item, top, total = head * row_count + row, splat(lowest, zero), zero
        queries, result = q + (item * key_width * height + offset), out + (item * value_width * height + offset)
        for feature in range(value_width):
            store(result, feature * height, zero, count)
        for slot in range(indptr[row], indptr[row + 1]):
            source, previous, part = (head * col_count + cols[slot]) * depth, top, zero
            block = (head * indptr[row_count] + through(order, slot)) * depth * height + offset
            _product(scores, depth, Factors(k + source * key_width, key_width, queries, height, key_width), tile, count)
            for key in range(depth):
                score = _plus_bias(load(scores, key * lanes, zero, count), bias, block + key * height, count)
                store(scores, key * lanes, score, count)
                top = where_better(score, top, True, score, top)
            for key in range(depth):
                weight = exp(load(scores, key * lanes, zero, count) - top)
                store(scores, key * lanes, _times_keep(weight, keep, block + key * height, count), count)
                part = part + weight
            fading = exp(previous - top)
            total = fma(total, fading, part)
            _product(sums, value_width, Factors(v + source * value_width, depth, scores, lanes, depth), tile, count)
            for feature in range(value_width):
                faded = fma(
                    load(result, feature * height, zero, count), fading, load(sums, feature * lanes, zero, count)
                )
                store(result, feature * height, faded, count)
        total = where_better(total, one, True, total, one)  # under one only if every score is -inf
        for feature in range(value_width):
            store(result, feature * height, load(result, feature * height, zero, count) / total, count)
        store(statistics, 2 * item * height + offset, top, count)
        store(statistics, (2 * item + 1) * height + offset, total, count)


_kernel = Kernel(_forward)


def _by_head(x: Any, dim: int = 2, transposed: bool = False) -> Any:
    """A wide, contiguous copy with the heads, which are at `dim`, first."""
    if x is None:
        return None
    x = empty(x.movedim(dim, 0).shape, x, accumulator(x.dtype)).copy_(x.movedim(dim, 0))
    return contiguous(x.mT) if transposed else x


def fuses_blocks(dtype: torch.dtype, size: int) -> bool:
    """Whether blocks and heads of up to `size` are summed accurately in one go."""
    return size <= CHUNK


def block_attention(rows: Rows, operands: tuple, out: Tensor, statistics: Tensor, scale: float) -> None:
    """`out = softmax(scale * q · k + bias) * keep @ v`, and each row's greatest score and sum of weights."""
    q, k, v, bias, keep = operands
    (_, height, heads, key_width), depth, value_width = q.shape, k.shape[1], v.shape[3]
    tile = register_tile(q.dtype, min(depth, value_width), height)
    tasks = min(rows.count, task_count((rows.nnz * depth + rows.count) * height * key_width // 16))
    inputs = _Inputs(
        _by_head(q, 2, True).mul_(scale),
        _by_head(k),
        _by_head(v, 2, True),
        _by_head(bias, 3, True),
        _by_head(keep, 3, True),
    )
    results = [empty((heads, rows.count, width, height), statistics) for width in (value_width, 2)]
    scratch = empty(
        (thread_count(tasks * heads), depth + value_width, tile.zero.lanes * tile.zero.registers), statistics
    )
    sizes = _Sizes(rows.col_count, height, depth, key_width, value_width)
    outputs = _Outputs(results[0], results[1], scratch, torch.finfo(statistics.dtype).min)
    _kernel(tasks * heads, tasks, compressed(rows), sizes, tile, inputs, outputs)
    for target, result in zip((out, statistics), results):
        target.copy_(contiguous(result.mT).movedim(0, 2))


def block_attention_backward(matrix: Matrix, operands: tuple, grads: tuple, scale: float) -> None:
    """The gradients of `q`, `k`, `v` and, if there is room for it, the scores."""
    (q, k, v, grad, out, statistics), (bias, keep) = map(_by_head, (*operands[:3], *operands[5:])), operands[3:5]
    rows, columns = matrix.rows(), matrix.cols()
    owners = empty((rows.nnz,), rows.indptr, rows.row_of_slot().dtype)
    owners[slice(None) if rows.order is None else rows.order] = rows.row_of_slot()
    weights, pulls = (empty((len(q), rows.nnz, q.shape[2], k.shape[2]), q) for _ in range(2))
    block_sampled(rows, q.mul_(scale), k, weights)
    block_sampled(rows, grad, v, pulls)
    if bias is not None:
        weights += bias.movedim(3, 0)
    weights.sub_(statistics[:, owners, :, :1]).exp_().div_(statistics[:, owners, :, 1:])
    if keep is not None:
        pulls *= keep.movedim(3, 0)
    changes = pulls.sub_((grad * out).sum(3, keepdim=True)[:, owners]).mul_(weights)
    if keep is not None:
        weights *= keep.movedim(3, 0)
    for target, plan, blocks, x in zip(
        grads, (rows, columns, columns), (changes, changes.mT, weights.mT), (k.mul_(scale), q, grad)
    ):
        block_spmm(plan, contiguous(blocks), x, result := empty(target.movedim(2, 0).shape, x))
        target.copy_(result.movedim(0, 2))
    if grads[3] is not None:
        grads[3].copy_(changes.movedim(0, 3))

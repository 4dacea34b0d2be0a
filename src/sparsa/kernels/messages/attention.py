"""Attention on single entries as four generated passes, two each way. Shapes are those of `kernels.attention`.

The forward pass leaves `statistics`, `(nnz + rows, heads)`: each entry's `exp(score - top)`, where `top` is the highest
score of its row, and then one over each row's sum of those.
"""

import functools

import torch
from torch import Tensor

from sparsa.kernels.memory import accumulator, as_dtype, empty, packed
from sparsa.kernels.messages.expression import (
    COL,
    ENTRY,
    PROGRAMS_KEPT,
    ROW,
    Output,
    Program,
    Term,
    apply,
    program_of,
    summed,
)
from sparsa.kernels.messages.passes import Operands, Where, run, write
from sparsa.kernels.records import Heads

_SCALE = Term("number", (), (), 0)


def _inputs(heads: Heads, *operands: tuple[str, int]) -> list[Term]:
    return [Term("input", (), (heads.count, width), (n, place)) for n, (place, width) in enumerate(operands)]


def _dots(a: Term, b: Term) -> Term:
    return summed(a * b, (a.shape[0], 1))


@functools.lru_cache(PROGRAMS_KEPT)
def _forward(heads: Heads, wide: torch.dtype, has_bias: bool, has_keep: bool) -> tuple[Program, Program]:
    q, k, bias = _inputs(heads, (ROW, heads.key_width), (COL, heads.key_width), (ENTRY, 1))
    score = _dots(q, k) * _SCALE + bias if has_bias else _dots(q, k) * _SCALE
    scoring = program_of([score, score], [Output(ENTRY, wide), Output(ROW, wide, "max")], wide)
    score, top, v, keep = _inputs(heads, (ENTRY, 1), (ROW, 1), (COL, heads.value_width), (ENTRY, 1))
    weight = apply("exp", score - top)
    roots = [weight, weight, (weight * keep if has_keep else weight) * v]
    return scoring, program_of(roots, [Output(ENTRY, wide), Output(ROW, wide), Output(ROW, wide)], wide)


@functools.lru_cache(PROGRAMS_KEPT)
def _backward(heads: Heads, dtype: torch.dtype, has_keep: bool) -> tuple[Program, Program]:
    (_, keys, values), wide = heads, accumulator(dtype)
    grad, out, k, v, weight, share, keep = _inputs(
        heads, (ROW, values), (ROW, values), (COL, keys), (COL, values), (ENTRY, 1), (ROW, 1), (ENTRY, 1)
    )
    weight, pull = weight * share, _dots(grad, v)
    change = weight * ((pull * keep if has_keep else pull) - _dots(grad, out))
    roots = [change * _SCALE * k, change, weight * keep if has_keep else weight]
    by_rows = program_of(roots, [Output(ROW, dtype), Output(ENTRY, wide), Output(ENTRY, wide)], wide)
    grad, q, change, weight = _inputs(heads, (ROW, values), (ROW, keys), (ENTRY, 1), (ENTRY, 1))
    return by_rows, program_of([change * _SCALE * q, weight * grad], [Output(COL, dtype)] * 2, wide)


def _given(*tensors: Tensor | None) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def forward(where: Where, operands: tuple, scale: float) -> tuple[Tensor, Tensor]:
    """`softmax(scale * q · k + bias) * keep @ v` and the statistics, from `q, k, v, bias, keep`."""
    q, k, v, bias, keep = operands
    (rows, heads, width), wide, nnz = q.shape, accumulator(q.dtype), where.count(ENTRY)
    scoring, weighing = _forward(Heads(heads, width, v.shape[2]), wide, bias is not None, keep is not None)
    scores, tops = run(scoring, where, _given(q, k, bias), [scale], [(nnz, heads), (rows, heads)])
    tops.clamp_(min=torch.finfo(wide).min)  # where all scores are -inf, all weights are then 0
    statistics, out = empty((nnz + rows, heads), scores), empty((rows, heads, v.shape[2]), scores)
    weights, totals = statistics.split([nnz, rows])
    write(weighing, where, Operands(_given(scores, tops, v, keep), (), [weights, totals, out]))
    return as_dtype(out.mul_(totals.clamp_(min=1).reciprocal_()[..., None]), q.dtype), statistics


def backward(where: Where, operands: tuple, scale: float) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k`, `v` and the scores, from `grad, q, k, v, keep, out, statistics`."""
    grad, q, k, v, keep, out, statistics = operands
    by_rows, by_cols = _backward(Heads(q.shape[1], q.shape[2], v.shape[2]), q.dtype, keep is not None)
    grad, (weights, shares) = packed(grad), statistics.split([where.count(ENTRY), len(q)])
    inputs = _given(grad, out, k, v, weights, shares, keep)
    q_grad, changes, weights = run(by_rows, where, inputs, [scale], [q.shape, weights.shape, weights.shape])
    return q_grad, *run(by_cols, where, [grad, q, changes, weights], [scale], [k.shape, v.shape]), changes

"""Solvers that seek the assignment `x` with the greatest `x @ K @ x`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import le

import numpy as np
import torch
from torch import Tensor

from sparsa.arguments import as_count
from sparsa.matching.exact import assign, on_host
from sparsa.matching.extents import Count
from sparsa.matching.problem import Problem
from sparsa.matching.soft import even_balancer, oriented
from sparsa.ops.operation import operation
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import untraced

_CHECK_EVERY = 8  # steps: on small graphs a check costs as much as a step, and on a GPU it waits
_MATRIX = 1, 2


def _normalised(x: Tensor, order: float) -> Tensor:
    """`x` over its norm. Zeros stay zeros."""
    norm = torch.linalg.vector_norm(x, order, _MATRIX, keepdim=True)
    return x / norm.masked_fill(norm == 0, 1)


def _walker(problem: Problem) -> Callable[[Tensor], Tensor]:
    """`K @ x`, as shares of 1. A trace of `x` stays, so that a walk which has nowhere to go is not lost."""
    trace = torch.finfo(problem.values.dtype).tiny ** 0.5

    def walk(x: Tensor) -> Tensor:
        x = problem(x).add_(x, alpha=trace)
        total = x.sum(_MATRIX, keepdim=True)
        return x / (total if problem.padding is None else total.masked_fill(total == 0, 1))

    return walk


def _settled(step: Callable[[Tensor], Tensor], x: Tensor, steps: int, tolerance: float) -> Tensor:
    """Repeat `step`. An item whose shares move by less than `tolerance` in all stays as it is, as it would alone."""
    done = None
    for count in range(1, steps + 1):
        previous, x = x, step(x) if done is None else torch.where(done, x, step(x))
        if tolerance and count % _CHECK_EVERY == 0:
            is_still = (x - previous).abs().sum(_MATRIX, keepdim=True) < tolerance
            if (still := int(is_still.sum())) == len(x):
                break
            done = is_still if still else None
    return x


@operation()
@untraced
def spectral(
    K: SparseTensor,
    n1: Count,
    n2: Count,
    *,
    steps: int = 50,
    tolerance: float = 1e-5,
    start: Tensor | None = None,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """Spectral matching (Leordeanu and Hebert, 2005): the leading eigenvector of `K`, by power iteration.

    It gives scores `(..., n1, n2)` of unit 2-norm, for `hungarian` or `sinkhorn`, with gradients through every step.

    Args:
        K: `(..., n1 * n2, n1 * n2)`, as from `affinity`.
        n1: The number of nodes in the first graph, for all items or for each. Padding gives zeros.
        n2: Likewise for the second.
        steps: The most products with `K`.
        tolerance: Stop once a step moves less than this share of the scores' sum. With 0, take every step.
        start: Scores to start from, which are not negative. By default, all are equal.
        shape: The padded sizes, if they exceed the greatest `n1` and `n2`.

    Examples:
        >>> K = sparsa.diag(torch.tensor([1.0, 3, 3, 1]))
        >>> sparsa.matching.spectral(K, 2, 2).round(decimals=3)
        tensor([[0.0000, 0.7070],
                [0.7070, 0.0000]])
    """
    problem, steps = Problem(K, n1, n2, shape), as_count(steps, "steps", 1)
    walk = _walker(problem)
    x = _settled(walk, problem.first_iterate(start), steps - 1, tolerance)
    # On bipartite graphs the iterates swing between two vectors, and the eigenvector lies halfway.
    last = _normalised(walk(x), 2)
    return problem.result(_normalised(last + _normalised(x, 2), 2) if steps > 1 else last)


@operation()
@untraced
def rrwm(
    K: SparseTensor,
    n1: Count,
    n2: Count,
    *,
    steps: int = 50,
    jump: float = 0.2,
    sharpness: float | None = None,
    sinkhorn_steps: int = 10,
    start: Tensor | None = None,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """Reweighted random walks (Cho, Lee and Lee, 2010), the most accurate of the solvers.

    With `w = K @ x` scaled to sum to 1, a step gives `(1 - jump) * w + jump * sinkhorn(sharpness * w / w.max())`,
    scaled likewise. The result is scores `(..., n1, n2)` that sum to 1, with gradients through every step.

    Args:
        K: `(..., n1 * n2, n1 * n2)`, as from `affinity`.
        n1: The number of nodes in the first graph, for all items or for each. Padding gives zeros.
        n2: Likewise for the second.
        steps: The number of products with `K`.
        jump: From 0 to 1. The soft assignment sums to the number of matches, so it counts for more in larger graphs.
        sharpness: The inverse of the soft assignment's temperature. By default 30, or a tenth of the number of nodes if
            that is more: among so many rivals, a node's best partner would otherwise get too small a share.
        sinkhorn_steps: The steps of each soft assignment.
        start: Scores to start from, which are not negative. By default, all are equal.
        shape: The padded sizes, if they exceed the greatest `n1` and `n2`.

    Examples:
        >>> K = sparsa.diag(torch.tensor([1.0, 3, 3, 1]))
        >>> sparsa.matching.hungarian(sparsa.matching.rrwm(K, 2, 2)).tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    problem, steps = Problem(K, n1, n2, shape), as_count(steps, "steps", 1)
    if not (0 <= jump <= 1 and 0 <= (sharpness or 0) < math.inf):
        raise ValueError(f"jump must be from 0 to 1, and sharpness finite and not negative, not {jump} and {sharpness}")
    x, walk = problem.first_iterate(start), _walker(problem)
    if not x.numel():
        return problem.result(x)
    # The shorter side is scaled first, and the longer shares the matches evenly. Letting nodes go unmatched, as
    # `sinkhorn` does, settles too early on which they are.
    prepare = partial(even_balancer, steps=as_count(sinkhorn_steps, "sinkhorn_steps", 1), like=x)
    balance = oriented(prepare, problem.extents, [*map(le, problem.extents.rows, problem.extents.cols)], x.device)
    tiny, sizes = torch.finfo(x.dtype).tiny ** 0.5, map(max, problem.extents.rows, problem.extents.cols)
    scales = x.new_tensor([max(30, size / 10) if sharpness is None else sharpness for size in sizes]).view(-1, 1, 1)
    # There is no early stop: on symmetric graphs the walk rests for a while between equal assignments, then picks one.
    for _ in range(steps):
        walked = walk(x)
        logits = walked * (scales / walked.amax(_MATRIX, keepdim=True).clamp(min=tiny))
        x = torch.lerp(walked, balance(logits), jump)
        x = x / x.sum(_MATRIX, keepdim=True).clamp(min=tiny)
    return problem.result(x)


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("ij,ij->", a, b, dtype=np.float64))


@operation()
@untraced
def ipfp(
    K: SparseTensor,
    n1: Count,
    n2: Count,
    *,
    steps: int = 50,
    tolerance: float = 1e-5,
    start: Tensor | None = None,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """Integer projected fixed points (Leordeanu, Hebert and Sukthankar, 2009): the best assignment that it meets.

    A step finds `b = hungarian(K @ x)`, and moves `x` to the best point on the way to `b`. The result is
    `(..., n1, n2)` of 0 and 1, with no gradient.

    Args:
        K: `(..., n1 * n2, n1 * n2)`, as from `affinity`.
        n1: The number of nodes in the first graph, for all items or for each. Padding gives zeros.
        n2: Likewise for the second.
        steps: The most assignments to try.
        tolerance: Stop once `b` scores what `x` does, within this share.
        start: Scores to start from, such as another solver's. The result is no worse than their own assignment.
        shape: The padded sizes, if they exceed the greatest `n1` and `n2`.

    Examples:
        >>> sparsa.matching.ipfp(sparsa.diag(torch.tensor([1.0, 3, 3, 1])), 2, 2).tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    with torch.no_grad():
        problem, steps = Problem(K, n1, n2, shape), as_count(steps, "steps", 1)
        first, extents = problem.first_iterate(start), problem.extents
        # Each assignment is found on the host, so the iterates live there, and `K @ x` follows `x` by linearity.
        x, Kx, active = on_host(first).copy(), on_host(problem(first)), list(range(len(first)))

        def assigned(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            b = np.zeros_like(x)
            for n in active:
                assign(scores[n, : extents.rows[n], : extents.cols[n]], b[n], n)
            return b, on_host(problem(torch.from_numpy(b).to(first.device)))

        best, records = np.zeros_like(x), [-math.inf] * len(x)
        if start is not None:
            best, Kb = assigned(x)
            records = [*map(_dot, best, Kb)]
        for _ in range(steps):
            b, Kb = assigned(Kx)
            for n in active.copy():
                here, there, between = _dot(x[n], Kx[n]), _dot(b[n], Kb[n]), _dot(x[n], Kb[n]) + _dot(b[n], Kx[n])
                if there > records[n]:
                    best[n], records[n] = b[n], there
                # A share t of the way scores here + slope * t + curvature * t**2.
                slope, curvature = between - 2 * here, here - between + there
                t = 1 if curvature >= 0 else min(max(-slope / (2 * curvature), 0), 1)
                x[n], Kx[n] = (1 - t) * x[n] + t * b[n], (1 - t) * Kx[n] + t * Kb[n]
                if abs(there - here) <= tolerance * here or not t:
                    active.remove(n)
            if not active:
                break
    return problem.result(torch.from_numpy(best).to(first.device))

"""Knyazev's LOBPCG: the lowest eigenvalues by products alone. Some steps of CG on a shifted matrix precondition it."""

import torch
from torch import Tensor

from sparsa.linalg.eigen.problem import Problem
from sparsa.linalg.eigen.subspaces import Pairs, extension, rayleigh_ritz
from sparsa.linalg.krylov.cg import cg
from sparsa.linalg.krylov.cycles import Operator
from sparsa.linalg.krylov.operators import product_of, weights_of
from sparsa.linalg.randomness import fixed_random

_INNER_GOAL = 0.01  # a squared residual: a better solve saves no outer steps
_INNER_STEPS = 8  # more in each outer step, as estimates become worth the effort
_ROUNDINGS = 32  # in a residual that cannot fall further; each step adds one


def _preconditioned(problem: Problem, residuals: Tensor, shift: float, steps: int) -> Tensor:
    """If the shift is not below every eigenvalue, CG stops at the first sign of it, and what it has is still of use."""
    systems = problem.shifted(shift)
    operator = Operator(product_of(systems), weights_of(systems))
    norms = operator.norms(residuals[None])
    x = cg(operator, residuals / norms, torch.full_like(norms, _INNER_GOAL), steps).x
    return x.where(operator.norms(x) > 0, operator.preconditioned(residuals[None]))[0]


def lobpcg(problem: Problem, count: int, steps: int) -> Pairs:
    """The block has more vectors than are wanted, so it holds each copy of a repeated eigenvalue."""
    like, mass, block = problem.like, problem.mass, count + max(2, count // 4)
    start = fixed_random(problem.A.size, block, like)
    basis, eps = extension(start, start[:, :0], mass, 1), torch.finfo(like.dtype).eps
    for step in range(1, steps + 1):
        all_values, coordinates = rayleigh_ritz(basis, problem.matrix, mass)
        values, best, rest = all_values[:block], coordinates[:, :block], coordinates[:, block:]
        # The last move, orthogonal to the new vectors: of the other Ritz vectors, what the old ones have a part in.
        moves = rest @ torch.linalg.qr(rest[:block].mH.cpu()).Q.to(like.device) if step > 1 else rest
        basis = basis @ torch.cat([best, moves], 1)
        residuals, errors, norms = problem.residuals(values, basis[:, :block])
        is_open = errors > problem.tolerance * values.abs().max() + (_ROUNDINGS + step) * eps * norms
        lowest, highest, error, is_done = torch.stack(
            [values[0], values[-1], errors[0], ~is_open[:count].any()]
        ).tolist()
        if is_done:
            break
        shift = lowest - max(error, (highest - lowest) / 10)
        corrections = _preconditioned(problem, residuals[:, is_open], shift, _INNER_STEPS * step)
        basis = torch.cat([basis, extension(corrections, basis, mass, 16 * step)], 1)
    return Pairs(values[:count], basis[:, :count], bool(is_done))

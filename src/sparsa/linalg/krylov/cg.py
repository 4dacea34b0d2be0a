"""Conjugate gradients, for Hermitian positive definite matrices."""

import torch
from torch import Tensor

from sparsa.linalg.krylov.cycles import Operator, Progress, is_running, iterate, ratio, stop_unless
from sparsa.primitives.recurrences import State

_DIVERGED = 1e30  # a squared residual grows by at most the condition number


def _step(s: State) -> None:
    s.x = s.x + s.alpha * s.p  # a step late, in the pass that reads `p` anyway
    s.p = s.z + s.beta * s.p
    s.q = s.product(s.p)
    curvature = s.dot(s.p, s.q).real
    stop_unless(s, (curvature > 0) & (s.rr < _DIVERGED))
    s.alpha = ratio(s.rho, curvature, is_running(s))
    s.r = s.r - s.alpha * s.q
    s.z = s.precondition(s.r)
    rho, rr = s.dot(s.r, s.z).real, s.dot(s.r, s.r).real
    s.beta, s.rho = ratio(rho, s.rho, is_running(s)), rho
    s.rr = rr.where(is_running(s), s.rr)


def _start(s: State) -> None:
    s.z = s.precondition(s.r)
    s.rho = s.dot(s.r, s.z).real


def cg(operator: Operator, b: Tensor, goal: Tensor, budget: int) -> Progress:
    """A `Cycle`. A column is stuck once it meets a direction in which the matrix is not positive."""
    variables = operator.variables(b, goal, "z p q", "alpha beta rho")
    progress = iterate(_start, _step, variables, budget, operator.total)
    return progress._replace(x=torch.addcmul(progress.x, variables.scalars["alpha"], variables.vectors["p"]))

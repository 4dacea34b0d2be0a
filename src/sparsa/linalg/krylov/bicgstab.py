"""Van der Vorst's BiCGSTAB, for general matrices. It is preconditioned on the right, which keeps the residual."""

from torch import Tensor

from sparsa.linalg.krylov.cycles import Operator, Progress, is_running, iterate, ratio, stop_unless
from sparsa.linalg.randomness import fixed_random
from sparsa.primitives.recurrences import State

_DIVERGED = 1e30
_LEAST_COSINE = 0.01  # the step of least residual is 0 for a skew matrix, and the next would divide by it


def _start(s: State) -> None:
    s.rho = s.dot(s.shadow, s.r)


def _step(s: State) -> None:
    s.p = s.r + s.beta * (s.p - s.omega * s.v)
    s.y = s.precondition(s.p)
    s.v = s.product(s.y)
    slope = s.dot(s.shadow, s.v)
    stop_unless(s, (slope.abs() > 0) & (s.rho.abs() > 0) & (s.rr < _DIVERGED))
    s.alpha = ratio(s.rho, slope, is_running(s))
    s.x, s.r = s.x + s.alpha * s.y, s.r - s.alpha * s.v
    s.y = s.precondition(s.r)
    s.t = s.product(s.y)
    tr, tt, rr = s.dot(s.t, s.r), s.dot(s.t, s.t).real, s.dot(s.r, s.r).real
    least = _LEAST_COSINE * tt.sqrt() * rr.sqrt()
    s.omega = ratio(tr.where(tr.abs() > least, least), tt, is_running(s))
    s.x, s.r = s.x + s.omega * s.y, s.r - s.omega * s.t
    rho, rr = s.dot(s.shadow, s.r), s.dot(s.r, s.r).real
    s.rr = rr.where(is_running(s), s.rr)
    s.beta, s.rho = ratio(rho, s.rho, is_running(s)) * ratio(s.alpha, s.omega, is_running(s)), rho


def bicgstab(operator: Operator, b: Tensor, goal: Tensor, budget: int) -> Progress:
    """A `Cycle`. Its shadow residual is random, as `b` itself breaks down on a matrix as plain as a swap."""
    variables = operator.variables(b, goal, "shadow p v y t", "", "rho alpha beta omega")
    variables.vectors["shadow"].copy_(fixed_random(b.shape[1], 1, b))
    return iterate(_start, _step, variables, budget)

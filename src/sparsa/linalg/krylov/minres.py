"""Paige and Saunders' MINRES, for Hermitian matrices of any sign."""

from torch import Tensor

from sparsa.linalg.krylov.cycles import Operator, Progress, is_running, iterate, ratio, stop_unless
from sparsa.primitives.recurrences import State

_FIRST_REVIEW = 256  # steps. Each later review comes after twice as many, and wants the residual to have fallen
_FALLEN = 0.999


def _start(s: State) -> None:
    s.u = s.r
    s.z = s.precondition(s.u)
    s.beta = s.dot(s.u, s.z).real.sqrt()
    s.left, s.cosine, s.inverse = s.beta, s.cosine - 1, ratio(s.rr, s.beta, is_running(s))
    s.review, s.reviewed = s.review + _FIRST_REVIEW, s.beta


def _lanczos(s: State) -> None:
    """The next vector `u`, of norm `beta` under the preconditioner, and the entry `alpha` of the tridiagonal matrix."""
    s.v = s.inverse * s.z
    s.q = s.product(s.v)
    s.q = s.q - s.back * s.last_u
    s.alpha = s.dot(s.v, s.q).real
    s.last_u, s.u = s.u, s.q - s.alpha * s.inverse * s.u
    s.z = s.precondition(s.u)
    beta = s.dot(s.u, s.z).real.sqrt()
    s.back, s.beta = beta * s.inverse, beta


def _rotate(s: State) -> None:
    """Carry the tridiagonal matrix's QR factorization one column on. `left` is what remains of the right-hand side."""
    s.far, s.near = s.next_far, s.cosine * s.next_near + s.sine * s.alpha
    pivot = s.sine * s.next_near - s.cosine * s.alpha
    s.next_far, s.next_near = s.sine * s.beta, -s.cosine * s.beta
    gamma = (pivot * pivot + s.beta * s.beta).sqrt()
    is_due = s.steps > s.review
    stop_unless(s, (gamma > 0) & ((s.steps < s.review + 0.5) | (s.left < _FALLEN * s.reviewed)))
    s.review, s.reviewed, s.steps = (
        (2 * s.review).where(is_due, s.review),
        s.left.where(is_due, s.reviewed),
        s.steps + 1,
    )
    s.shrink, s.inverse = (1 / gamma).where(is_running(s), 0), (1 / s.beta).where(is_running(s) & (s.beta > 0), 0)
    s.cosine, s.sine = pivot * s.shrink, s.beta * s.shrink
    s.phi, s.left = s.cosine * s.left, s.sine * s.left


def _step(s: State) -> None:
    _lanczos(s)
    _rotate(s)
    s.last_w, s.w = s.w, (s.v - s.far * s.last_w - s.near * s.w) * s.shrink
    s.x = s.x + s.phi * s.w
    s.r = s.sine * s.sine * s.r - s.phi * s.shrink * s.u  # `left` measures it only in the preconditioner's norm
    s.rr = s.dot(s.r, s.r).real.where(is_running(s), s.rr)


def minres(operator: Operator, b: Tensor, goal: Tensor, budget: int) -> Progress:
    """A `Cycle`. A column is stuck once its residual stops falling, as that of an inconsistent system does."""
    scalars = "alpha beta back inverse cosine sine far near next_far next_near shrink phi left steps review reviewed"
    return iterate(_start, _step, operator.variables(b, goal, "u last_u z v q w last_w", scalars), budget)

"""Runs a method until the true residual of each column is small, or says why it is not."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.linalg.krylov.cycles import Cycle, Operator

_GAINED = 0.9  # a restart that leaves more of the residual than this is the last
_HIDDEN = 100  # times the plain residual, past which the one with scaled rows is corrected
_CORRECTIONS, _ROUNDINGS = 4, 8
_POLISH = 0.1  # how far a cycle goes once rounding has parted its residual from the true one
_STEPS_PER_ROW, _LEAST_STEPS = 10, 1000


class Tolerance(NamedTuple):
    """Aim for `‖r‖/‖b‖ ≤ rtol` in so many `steps`, and accept `loosest` if rounding allows no better."""

    rtol: float
    loosest: float
    steps: int


def tolerance_for(dtype: torch.dtype, size: int, rtol: float | None = None, maxiter: int | None = None) -> Tolerance:
    """The user's settings, or the defaults. No fixed `rtol` suits float32, where a good solve may leave 10⁻³."""
    default = (1e-12, 1e-6) if dtype.to_real() == torch.float64 else (1e-6, 3e-2)
    steps = max(_STEPS_PER_ROW * size, _LEAST_STEPS) if maxiter is None else maxiter
    return Tolerance(*(default if rtol is None else (rtol, rtol)), steps)


class Failure(NamedTuple):
    """The first column that did not converge. Its method had `arrived` by its own residual, was `stuck`, or neither."""

    item: int
    column: int
    residual: float
    arrived: bool
    stuck: bool
    tolerance: Tolerance

    def cause(self, method: str, when_stuck: str) -> str:
        """The rest of a sentence that starts "the matrix"."""
        bound = self.tolerance.loosest if self.arrived else self.tolerance.rtol
        start = f'left "{method}" unconverged, with ‖r‖/‖b‖ = {self.residual:.2g} > {bound:.2g} in column {self.column}'
        if self.stuck:
            return f"{start}: {when_stuck}"
        if self.arrived:
            return f"{start}: it is singular, or too ill-conditioned for that tolerance in this dtype"
        return f"{start} after {self.tolerance.steps} steps: raise maxiter, or use a direct method"


class _Best:
    """The solution of least true residual so far, for each column."""

    def __init__(self, operator: Operator, b: Tensor) -> None:
        self.operator, self.b = operator, b
        self.x, self.r, self.norms = torch.zeros_like(b), b, operator.norms(b)

    def consider(self, x: Tensor) -> None:
        r = self.b - self.operator.product(x)
        is_better = (norms := self.operator.norms(r)) < self.norms
        self.x, self.r = x.where(is_better, self.x), r.where(is_better, self.r)
        self.norms = norms.where(is_better, self.norms)


def scales_of(operator: Operator, b: Tensor) -> Tensor:
    """For each column, a size to divide it by, so that its squares stay in range."""
    largest = b.abs().amax(1, keepdim=True) if b.shape[1] else b.real.new_zeros(len(b), 1, b.shape[2])
    largest = largest if operator.total is None else operator.total(largest)
    return largest.where(largest != 0, 1)


def converge(
    cycle: Cycle,
    operator: Operator,
    b: Tensor,
    tolerance: Tolerance,
    error: Callable[[Failure], Exception],
    x0: Tensor | None = None,
) -> Tensor:
    """The solution for each column of `b`, whose result does not depend on when the others converge."""
    scales = scales_of(operator, b)
    is_finite = scales.isfinite()
    best = _Best(operator, (b / scales).where(is_finite, 0))
    sizes, steps, eps = best.norms, 0, torch.finfo(b.dtype).eps
    if x0 is not None:
        best.consider(x0 / scales)
    wanted = tolerance.rtol * sizes
    is_open = best.norms > wanted
    arrived = stuck = torch.zeros_like(is_open)
    while steps < tolerance.steps and is_open.any():
        before = best.norms.where(is_open, 1)
        needed = (wanted / before).clamp(min=eps)
        goal = (needed / 2).clamp(min=_POLISH).where(arrived, 0.99 * needed).square().where(is_open, 2)
        progress = cycle(operator, best.r / before, goal, tolerance.steps - steps)
        best.consider(torch.addcmul(best.x, progress.x, before).where(is_open, best.x))
        arrived, stuck = progress.arrived.where(is_open, arrived), progress.stuck.where(is_open, stuck)
        is_open, steps = is_open & (best.norms > wanted) & (best.norms < _GAINED * before), steps + progress.steps
    # A method may also stick just short of the default. Any further off, the system might be inconsistent.
    nearly = (math.sqrt(tolerance.rtol * tolerance.loosest) * sizes).where(stuck, wanted)
    failed = best.norms > (tolerance.loosest * sizes).where(arrived, nearly)
    if failed.any():
        at = item, _, column = tuple(failed.nonzero()[0].tolist())
        raise error(
            Failure(item, column, float(best.norms[at] / sizes[at]), bool(arrived[at]), bool(stuck[at]), tolerance)
        )
    return best.x * scales  # a column that is not finite gets 0 * inf or 0 * nan


def converge_in_each_row(
    solve: Callable[[Tensor], Tensor],
    rows: Operator,
    b: Tensor,
    x: Tensor,
    tolerance: Tolerance,
    error: Callable[[Failure], Exception],
) -> Tensor:
    """`x`, corrected by `solve` until the residual is also small under the preconditioner of `rows`, a diagonal.

    A few huge rows, such as a penalty on a boundary, would otherwise be all that the norm of the residual sees.
    """
    eps, scales = torch.finfo(b.dtype).eps, scales_of(rows, b)
    weighted_scales = scales_of(rows, weighted := rows.preconditioned(b))
    sizes, weighted_sizes = rows.norms(b / scales), rows.norms(weighted / weighted_scales)
    for corrections in range(_CORRECTIONS + 1):
        r = b - rows.product(x)
        residuals = rows.norms(rows.preconditioned(r) / weighted_scales) / weighted_sizes
        is_off = residuals > _HIDDEN * (rows.norms(r / scales) / sizes).clamp(min=10 * tolerance.rtol)
        if not is_off.any():
            return x
        if corrections < _CORRECTIONS:
            with contextlib.suppress(torch.linalg.LinAlgError):  # what a singular system leaves may be inconsistent
                x = x + solve(r.where(is_off & (r.abs() > _ROUNDINGS * eps * b.abs()), 0))
    if not len(failed := (is_off & (residuals > tolerance.loosest)).nonzero()):
        return x
    at = item, _, column = tuple(failed[0].tolist())
    raise error(Failure(item, column, float(residuals[at]), True, False, tolerance))

"""Restarted GMRES, for general matrices. The preconditioner is on the right, so residuals are the true ones."""

import torch
from torch import Tensor

from sparsa.kernels.memory import empty
from sparsa.linalg.krylov.cycles import Operator, Progress

_SHORTEST, _LONGEST = 30, 480  # vectors in a basis
_MOST_NUMBERS = 1 << 26  # in all the bases together, if they are longer than the shortest
_SLOW, _STUCK = 0.25, 0.998  # the part of a squared residual that a restart leaves
_STEPS_UNSEEN = 5  # looking waits for the device


def _least_residual(operator: Operator, b: Tensor, goal: Tensor, length: int) -> tuple[Tensor, int]:
    """The best solution among `length` Krylov vectors, or among fewer if they reach `goal`; and how many it took."""
    items, size, columns = b.shape
    count, goal = items * columns, goal.reshape(-1, 1, 1)
    basis, hessenberg = empty((count, length + 1, size), b), b.new_zeros(count, length, length + 1)
    basis[:, 0] = b.mT.reshape(count, size)
    # The left null vector of the Hessenberg matrix starts with 1, and the least residual is the inverse of its norm.
    null, squares = b.new_ones(count, length + 1, 1), torch.ones_like(goal)

    def as_columns(x: Tensor) -> Tensor:
        return x.reshape(items, columns, size).mT

    for step in range(1, length + 1):
        known, is_running = basis[:, :step], squares * goal < 1
        w = operator.product(operator.preconditioned(as_columns(basis[:, step - 1]))).mT.reshape(count, 1, size)
        w = torch.baddbmm(w, parts := w @ known.mH, known, alpha=-1)
        if length > _SHORTEST:  # a long basis needs a second pass to stay orthogonal; a restart mends a short one
            w = torch.baddbmm(w, rest := w @ known.mH, known, alpha=-1)
            parts = parts + rest
        norm = (w @ w.mH).real.sqrt()
        basis[:, step : step + 1] = w * norm.reciprocal().where(is_running & (norm > 0), 0)
        hessenberg[:, step - 1 : step, : step + 1] = torch.cat([parts, norm], 2).where(is_running, 0)
        null[:, step : step + 1] = entry = -(parts @ null[:, :step]) / norm
        squares = squares + entry.abs().square()
        if step % _STEPS_UNSEEN == 0 and not (squares * goal < 1).any():
            break
    weights = torch.linalg.pinv(hessenberg[:, :step, : step + 1].nan_to_num(0, 0, 0), rtol=torch.finfo(b.dtype).eps)
    return operator.preconditioned(as_columns(weights[:, :1] @ basis[:, :step])), step


def gmres(operator: Operator, b: Tensor, goal: Tensor, budget: int) -> Progress:
    """A `Cycle`. The basis doubles while restarts gain little, and a column is stuck once the longest gains nothing."""
    longest = min(b.shape[1], max(_SHORTEST, min(_LONGEST, _MOST_NUMBERS // b.numel())))
    x, r, rr, length, steps = torch.zeros_like(b), b, torch.ones_like(goal), min(_SHORTEST, longest), 0
    stuck = torch.zeros_like(goal, dtype=torch.bool)
    while steps < budget and (is_running := (rr > goal) & ~stuck).any():
        norms = rr.sqrt().where(is_running, 1)
        change, taken = _least_residual(
            operator, r / norms, (goal / rr).where(is_running, 2), min(length, budget - steps)
        )
        x, steps = x + change * norms, steps + taken
        r = r - operator.product(change * norms)
        before, rr = rr, operator.norms(r).square()
        is_short = is_running & ~(rr <= goal)
        if length == longest:
            stuck |= is_short & ~(rr < _STUCK * before)
        elif (is_short & ~(rr < _SLOW * before)).any():
            length = min(2 * length, longest)
    return Progress(x, steps, rr <= goal, stuck)

"""`A⁺ b` on plain tensors. The first of several ways that gives an answer is taken."""

import math

import torch
from torch import Tensor

from sparsa.kernels.memory import zeros
from sparsa.linalg.eigen.problem import inverse_of, is_affordable
from sparsa.linalg.krylov.convergence import scales_of
from sparsa.linalg.krylov.cycles import Operator, is_running, iterate, ratio
from sparsa.linalg.krylov.operators import absolute_sums, diagonal_of, product_of
from sparsa.linalg.randomness import fixed_random
from sparsa.linalg.rectangles import dense_items
from sparsa.linalg.shapes import as_systems
from sparsa.linalg.systems import Systems
from sparsa.primitives.recurrences import State

_DENSE_FIRST, _DENSE_LAST = 1 << 17, 1 << 22  # elements of a matrix, which take LAPACK milliseconds and seconds
_ROUNDINGS = 8  # in a residual that counts as zero, or as orthogonal to the columns
_SLACK = 1e3  # by which the true residual may pass the one that the iteration carries
_FIRST_STEPS, _STEPS_PER_UNKNOWN, _LEAST_STEPS = 500, 20, 20_000
_GRAM_GROWTH = 200  # terms of the normal equations for each entry; a dense row would make far more
_WORST_CONDITION = 1e7  # its square times eps is what a step of refinement leaves of the error
_REFINEMENTS = 8


def _start(s: State) -> None:
    s.slope = s.adjoint(s.r)
    s.p = s.slope
    s.gamma = s.dot(s.slope, s.slope).real


def _step(s: State) -> None:
    """CGLS. Every direction lies in the span of the rows, so the solution has the least norm."""
    s.q = s.product(s.p)
    s.alpha = ratio(s.gamma, s.dot(s.q, s.q).real, is_running(s) & (s.gamma > s.flat * s.rr))
    s.r = s.r - s.alpha * s.q
    s.rr = s.dot(s.r, s.r).real.where(s.alpha > 0, 0)
    s.slope = s.adjoint(s.r)
    gamma = s.dot(s.slope, s.slope).real
    s.beta, s.gamma = ratio(gamma, s.gamma, is_running(s)), gamma
    s.x, s.p = s.x + s.alpha * s.p, s.slope + s.beta * s.p


class _Problem:
    """Right-hand sides of norm 1 or 0, for matrices or their adjoints whose entries are exact to within `eps`."""

    def __init__(self, systems: Systems, b: Tensor, adjoint: bool, eps: float) -> None:
        self.systems, self.adjoint, self.eps = systems, adjoint, eps
        self.product, self.transposed = product_of(systems, adjoint), product_of(systems, not adjoint)
        self.operator, self.unknowns = (
            Operator(self.product, self.transposed),
            systems.pattern.grid[-2 if adjoint else -1],
        )
        rows, cols = absolute_sums(systems, adjoint), absolute_sums(systems, not adjoint)
        self.bound = (rows.amax(1, keepdim=True) * cols.amax(1, keepdim=True)).sqrt()  # of the singular values
        # The rounding of the entries as they were given counts at the size of a typical column, not of the largest.
        typical = (cols.median(1, keepdim=True).values / self.bound).nan_to_num(0).clamp(max=1)
        self.tolerance = _ROUNDINGS * (eps * typical).clamp(min=torch.finfo(b.dtype).eps)
        scales = scales_of(self.operator, b)
        sizes = self.operator.norms(b := (b / scales).where(scales.isfinite(), 0))
        self.b, self.scales = b / sizes.where(sizes > 0, 1), sizes * scales
        self.failed = torch.ones_like(sizes, dtype=torch.bool)

    def _checked(self, x: Tensor, arrived: Tensor | bool = True) -> Tensor | None:
        slope, norms = self.operator.norms(self.transposed(self.b - self.product(x))), self.operator.norms(x)
        self.failed = ~((slope <= _SLACK * self.tolerance * self.bound * (1 + self.bound * norms)) & arrived)
        return None if self.failed.any() else x * self.scales

    def iterated(self, steps: int) -> Tensor | None:
        b, goal = self.b, self.tolerance.square().expand(self.scales.shape)
        variables = self.operator.variables(b, goal, "q", "alpha beta gamma flat")
        variables.vectors.update({name: zeros((len(b), self.unknowns, b.shape[2]), b) for name in ("x", "p", "slope")})
        variables.scalars["flat"] += (self.tolerance * self.bound).square()
        variables.maps["adjoint"] = self.transposed
        progress = iterate(_start, _step, variables, steps)
        return self._checked(progress.x, progress.arrived)

    def factored(self) -> Tensor | None:
        """By Cholesky on the normal equations of the shorter side, and refinement. It needs full rank."""
        A, is_tall, norms = self.systems.matrix, self.unknowns <= self.b.shape[1], self.operator.norms
        tall = A if is_tall != self.adjoint else A.mH
        lengths = tall.reduce("count", -1).double()
        if not self.b.is_cpu or lengths.square().sum() > _GRAM_GROWTH * A.nnz:
            return None
        gram = as_systems(tall.mH @ tall, A.dtype)
        if not is_affordable(gram) or (inverse := inverse_of(gram)) is None:
            return None
        # Rounding can hide a lack of rank from the pivots, but not from two steps of inverse iteration.
        weights = diagonal_of(gram)
        least = inverse(weights * inverse(weights.sqrt() * fixed_random(gram.size, 1, weights)))
        image = (self.product if is_tall else self.transposed)(least)
        if not (norms(image) > max(1 / _WORST_CONDITION, _ROUNDINGS * self.eps) * norms(weights.sqrt() * least)).all():
            return None
        x = self.b.new_zeros(len(self.b), self.unknowns, self.b.shape[2])
        for _ in range(_REFINEMENTS):
            r = self.b - self.product(x)
            x += inverse(self.transposed(r)) if is_tall else self.transposed(inverse(r))
        return self._checked(x)


def pseudoinverse_times(systems: Systems, b: Tensor, adjoint: bool, eps: float) -> Tensor:
    """`A⁺ b` or `A⁺ᴴ b`, for matrices whose entries are exact to within `eps`."""
    shape = systems.pattern.grid[-2:]
    if math.prod(shape) > _DENSE_FIRST:
        problem = _Problem(systems, b, adjoint, eps)
        steps = max(_STEPS_PER_UNKNOWN * min(shape), _LEAST_STEPS)
        for attempt in (lambda: problem.iterated(_FIRST_STEPS), problem.factored, lambda: problem.iterated(steps)):
            if (x := attempt()) is not None:
                return x
        if math.prod(shape) > _DENSE_LAST:
            item, _, column = problem.failed.nonzero()[0].tolist()
            cause = f"is too ill-conditioned for lstsq: column {column} has not converged after {steps} steps"
            raise systems.error(item, f"{cause}; scale its columns, or add rows that regularize it")
    inverse = torch.linalg.pinv(dense_items(systems), rtol=eps * max(shape))
    return (inverse.mH if adjoint else inverse) @ b

"""Chooses how to find the lowest eigenvalues of one large matrix, and checks what is found."""

from collections.abc import Iterator

import torch

from sparsa.linalg.eigen.filters import largest_vectors
from sparsa.linalg.eigen.lanczos import Lanczos
from sparsa.linalg.eigen.lobpcg import lobpcg
from sparsa.linalg.eigen.problem import Problem, inverse_of
from sparsa.linalg.eigen.subspaces import Pairs, on_one_item, rayleigh_ritz
from sparsa.linalg.krylov.operators import product_of

_BELOW_ZERO = 1e-7  # of the least positive diagonal entry: enough to make a Laplacian definite
_PLAIN_RESTARTS = 8
_RESTARTS = (4, 16, 64, 256)  # of shift and invert; each round has a shift closer to the lowest eigenvalue
_LOBPCG_STEPS, _SCOUTING_STEPS = 500, 4
_MOST_SHIFTS, _WIDER = 24, 8
_SLACK = 100  # tolerances by which a true residual may pass the one that a method believes in


def _refined(problem: Problem, pairs: Pairs) -> Pairs:
    """The best pairs in the span of these, judged by their true residuals."""
    values, coordinates = rayleigh_ritz(pairs.vectors, problem.matrix, problem.mass)
    vectors = pairs.vectors @ coordinates
    _, errors, norms = problem.residuals(values, vectors)
    return Pairs(values, vectors, pairs.has_converged and bool((errors <= _SLACK * problem.tolerance * norms).all()))


def _shifts_below(problem: Problem, estimate: Pairs) -> Iterator[float]:
    """Ever safer guesses of a shift just below the spectrum. A Cholesky factorization that succeeds proves one."""
    _, errors, norms = problem.residuals(estimate.values, estimate.vectors)
    lowest, highest = estimate.values[[0, -1]].tolist()
    margin = max(float(errors[0]), (highest - lowest) / 20, 1e3 * torch.finfo(norms.dtype).eps * float(norms[0]))
    return (lowest - margin * _WIDER**attempt for attempt in range(_MOST_SHIFTS))


def _inverted(problem: Problem, count: int, shift: float, restarts: int) -> Pairs | None:
    """By shift and invert, unless the shift is not below the spectrum."""
    if (inverse := inverse_of(problem.shifted(shift))) is None:
        return None
    solve, mass, norm = on_one_item(inverse), problem.mass, float(problem.quotients.median()) - shift
    method = Lanczos(lambda x: solve(mass(x)), problem.A.size, count, problem.tolerance, problem.like, mass, norm)
    return _refined(problem, method.run(restarts))


def _by_products(problem: Problem, count: int) -> Pairs:
    """Plain Lanczos, which is quick where the lowest eigenvalues stand apart, as they often do if they are negative."""
    A = problem.A
    method = Lanczos(on_one_item(product_of(A._replace(values=-A.values))), A.size, count, problem.tolerance, A.values)
    return _refined(problem, largest_vectors(method, A.pattern.nnz, _PLAIN_RESTARTS))


def lowest(problem: Problem, count: int) -> Pairs:
    """The `count` lowest pairs, in rising order."""
    quotients, pairs = problem.quotients, None
    may_be_definite = bool(quotients.min() >= 0) and bool(quotients.max() > 0)
    if may_be_definite:
        shift = -_BELOW_ZERO * float(quotients.where(quotients > 0, torch.inf).min())
        if problem.is_affordable:
            pairs = _inverted(problem, count, shift, _RESTARTS[0])
    elif problem.M is None:
        pairs = _by_products(problem, count)
    if pairs is not None and pairs.has_converged:
        return pairs
    if not problem.is_affordable:
        return lobpcg(problem, count, _LOBPCG_STEPS)
    pairs = pairs or lobpcg(problem, count, _SCOUTING_STEPS)
    for restarts in _RESTARTS:
        if not pairs.has_converged:
            attempts = (_inverted(problem, count, shift, restarts) for shift in _shifts_below(problem, pairs))
            pairs = next(filter(None, attempts), pairs)
    return pairs

"""Orthonormal bases, and the best eigenpairs in one. Vectors are the columns of a matrix, for one item of a batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.linalg.randomness import fixed_random
from sparsa.primitives.recurrences import Map

Linear = Callable[[Tensor], Tensor]
_MOST_PASSES = 8
_PASSES_TO_DOUBT = 2  # a column that still cancels after so many lies in the basis, rounding errors and all


class Pairs(NamedTuple):
    """Eigenvalues with their vectors, or estimates of them."""

    values: Tensor
    vectors: Tensor
    has_converged: bool = False


def on_one_item(map: Map) -> Linear:
    return lambda x: map(x[None])[0]


def identity(x: Tensor) -> Tensor:
    return x


def combined(basis: Tensor, weights: Tensor) -> Tensor:
    """`basis @ weights`, with each column contiguous: BLAS is twice as quick on tall matrices that all lie so."""
    return (weights.to(basis.device, basis.dtype).T @ basis.T).T


def project(w: Tensor, basis: Tensor, mass: Linear) -> Tensor:
    """Take from `w`, in place, its parts along an orthonormal `basis`, and give them."""
    parts = basis.mH @ mass(w)
    w.addmm_(basis, parts, alpha=-1)
    return parts


def orthonormal(w: Tensor, gram: Tensor, taken: Tensor, basis: Tensor, mass: Linear, seed: int) -> Tensor:
    """As many orthonormal columns as `w` has, that span it and are orthogonal to `basis`.

    `w` has just had the parts `taken` projected out, and `gram` has its inner products. Where it lacks rank, rounding
    errors or random numbers make up the rest. Small matrices are NumPy's, whose calls cost less.
    """
    eps = torch.finfo(w.dtype).eps
    for passes in range(_MOST_PASSES):
        products = gram.numpy(force=True)
        squares = products.diagonal().real
        has_cancelled = ~(squares > np.square(abs(taken.numpy(force=True))).sum(0))
        is_lost = has_cancelled if passes >= _PASSES_TO_DOUBT else ~(squares > torch.finfo(w.dtype).tiny)
        if is_lost.any():
            w = w.where(torch.from_numpy(~is_lost).to(w.device), fixed_random(len(w), w.shape[1], w, seed + passes))
        else:
            scales = squares**-0.5
            values, vectors = np.linalg.eigh(products * scales * scales[:, None])
            w = combined(w, torch.from_numpy(vectors * scales[:, None] / np.sqrt(values.clip(eps))))
            if values[0] > eps**0.25 and not has_cancelled.any():
                return w
        taken = project(w, basis, mass)
        gram = w.mH @ mass(w)
    raise torch.linalg.LinAlgError("has no orthonormal basis under M, which must be positive definite")


def extension(w: Tensor, basis: Tensor, mass: Linear, seed: int) -> Tensor:
    """`orthonormal` for any `w`, which it overwrites."""
    taken = project(w, basis, mass)
    return orthonormal(w, w.mH @ mass(w), taken, basis, mass, seed)


def decomposition(matrix: Tensor, mass: Tensor | None) -> tuple[Tensor, Tensor]:
    """All eigenvalues of a dense pencil in rising order, and vectors that are orthonormal under `mass`."""
    if mass is None:
        return torch.linalg.eigh(matrix)
    lower = torch.linalg.cholesky(mass)
    half = torch.linalg.solve_triangular(lower, matrix, upper=False)
    values, vectors = torch.linalg.eigh(torch.linalg.solve_triangular(lower, half.mH, upper=False))
    return values, torch.linalg.solve_triangular(lower.mH, vectors, upper=True)


def rayleigh_ritz(basis: Tensor, matrix: Linear, mass: Linear) -> tuple[Tensor, Tensor]:
    """The best eigenvalues in the span of a nearly orthonormal `basis`, and the coordinates of their vectors."""
    values, vectors = decomposition((basis.mH @ matrix(basis)).cpu(), (basis.mH @ mass(basis)).cpu())
    return values.to(basis.device), vectors.to(basis.device)

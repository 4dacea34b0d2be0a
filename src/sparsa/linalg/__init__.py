"""Differentiable solves and eigenvalues, with the shapes and broadcasting of `torch.linalg`."""

from sparsa.linalg.factorization import Factorization, factor, logdet
from sparsa.linalg.solving import solve, solve_triangular

__all__ = [
    "Factorization",
    "factor",
    "logdet",
    "solve",
    "solve_triangular",
]

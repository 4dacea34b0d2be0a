"""Differentiable solves and eigenvalues, with the shapes and broadcasting of `torch.linalg`."""

from sparsa.linalg.exponential import expm_multiply
from sparsa.linalg.factorization import Factorization, factor, logdet
from sparsa.linalg.least_squares import lstsq
from sparsa.linalg.norms import norm, trace
from sparsa.linalg.solving import solve, solve_triangular
from sparsa.linalg.spectra import eigh, svd

__all__ = [
    "Factorization",
    "eigh",
    "expm_multiply",
    "factor",
    "logdet",
    "lstsq",
    "norm",
    "solve",
    "solve_triangular",
    "svd",
    "trace",
]

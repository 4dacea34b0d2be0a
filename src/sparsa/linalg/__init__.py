"""Differentiable solves and eigenvalues, with the shapes and broadcasting of `torch.linalg`."""

from sparsa.linalg.solving import solve

__all__ = [
    "solve",
]

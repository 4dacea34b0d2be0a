"""Differentiable solves and eigenvalues, with the shapes and broadcasting of `torch.linalg`."""

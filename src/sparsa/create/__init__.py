"""Ways in. Indices are validated here, once."""

from sparsa.create.arrays import from_coo, from_csc, from_csr
from sparsa.create.dense import from_dense
from sparsa.create.foreign import from_jax, from_scipy, from_torch
from sparsa.create.special import diag, eye, random

__all__ = [
    "diag",
    "eye",
    "from_coo",
    "from_csc",
    "from_csr",
    "from_dense",
    "from_jax",
    "from_scipy",
    "from_torch",
    "random",
]

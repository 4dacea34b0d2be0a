"""Ways in. Indices are validated here, once."""

from sparsa.create.arrays import from_coo, from_csc, from_csr
from sparsa.create.diagonals import diag, diags, eye
from sparsa.create.foreign import from_jax, from_scipy, from_torch
from sparsa.create.special import random
from sparsa.ops.convert.dense import from_dense

__all__ = [
    "diag",
    "diags",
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

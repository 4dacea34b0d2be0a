"""Kernels made differentiable. The derivative of each is made of the others, so every order comes free."""

from sparsa.primitives.attention import attention
from sparsa.primitives.indices import checked_indices
from sparsa.primitives.products import contiguous, sampled, spgemm, spmm, spmm_extreme
from sparsa.primitives.segments import gather, segment_extreme, segment_sum, softmax

__all__ = [
    "attention", "checked_indices", "contiguous", "gather", "sampled", "segment_extreme", "segment_sum", "softmax",
    "spgemm", "spmm", "spmm_extreme",
]  # fmt: skip

"""Kernels made differentiable. The derivative of each is made of the others, so every order comes free."""

from sparsa.primitives.attention import attention
from sparsa.primitives.indices import checked_indices
from sparsa.primitives.products import contiguous, sampled, spgemm, spmm, spmm_extreme
from sparsa.primitives.segments import gather, merged_sum, segment_count, segment_extreme, segment_sum, softmax
from sparsa.primitives.wiring import is_untracked

__all__ = [
    "attention", "checked_indices", "contiguous", "gather", "is_untracked", "merged_sum", "sampled", "segment_count",
    "segment_extreme", "segment_sum", "softmax", "spgemm", "spmm", "spmm_extreme",
]  # fmt: skip

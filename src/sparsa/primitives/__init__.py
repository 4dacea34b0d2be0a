"""Kernels made differentiable. The derivative of each is made of the others, so every order comes free."""

from sparsa.primitives.attention import attention
from sparsa.primitives.calls import bound
from sparsa.primitives.degrees import normalized
from sparsa.primitives.layers import linear, linear_with_bias
from sparsa.primitives.products import contiguous, sampled, spgemm, spmm, spmm_extreme
from sparsa.primitives.segments import gather, segment_count, segment_extreme, segment_sum, softmax
from sparsa.primitives.wiring import is_untracked

__all__ = [
    "attention", "bound", "contiguous", "gather", "is_untracked", "linear", "linear_with_bias", "normalized",
    "sampled", "segment_count", "segment_extreme", "segment_sum", "softmax", "spgemm", "spmm", "spmm_extreme",
]  # fmt: skip

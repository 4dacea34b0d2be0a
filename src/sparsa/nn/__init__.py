"""Modules with sparse weights."""

from sparsa.nn.linear import SparseLinear
from sparsa.nn.parameter import SparseParameter

__all__ = ["SparseLinear", "SparseParameter"]

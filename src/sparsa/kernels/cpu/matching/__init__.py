"""The inner loops of graph matching."""

from sparsa.kernels.cpu.matching.balancing import balance, balance_gradient
from sparsa.kernels.cpu.matching.pairs import pair_edges

__all__ = ["balance", "balance_gradient", "pair_edges"]

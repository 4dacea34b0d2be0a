"""A pruned linear layer, on dense operands that are laid out as tokens by features.

Vectors run across tokens, so a tile of tokens is transposed in registers into a *panel* that stays in the cache.
"""

from sparsa.kernels.cpu.layers.product import linear
from sparsa.kernels.cpu.layers.sampled import linear_sampled

__all__ = ["linear", "linear_sampled"]

"""Drawing entries from rows, and numbering the nodes that they reach."""

from sparsa.kernels.cpu.sampling.drawing import draw
from sparsa.kernels.cpu.sampling.numbering import numbering

__all__ = ["draw", "numbering"]

"""Random entries of rows, and the neighbourhoods that they span."""

from sparsa.kernels.cpu.sampling.drawing import draw
from sparsa.kernels.cpu.sampling.neighbours import sampler

__all__ = ["draw", "sampler"]

"""The steps of iterative methods, on any device. They need real tensors, and have no derivative."""

from sparsa.kernels.recurrences.binding import Total, dot, product_map, repeating, sums_of_squares
from sparsa.kernels.recurrences.state import Map, State, Step, Variables

__all__ = ["Map", "State", "Step", "Total", "Variables", "dot", "product_map", "repeating", "sums_of_squares"]

"""The records in which the kernels of walks and of neighbour searches take their arguments."""

from typing import NamedTuple

from torch import Tensor


class Bias(NamedTuple):
    """node2vec's factors for a step to the last node, to one in its row, and to any other. The greatest is 1."""

    back: float
    near: float
    far: float


class Walks(NamedTuple):
    """Walks of `length` steps. `weights` has one for each entry. With a `bias`, each row must be sorted by column."""

    starts: Tensor
    length: int
    seed: int
    weights: Tensor | None
    bias: Bias | None


class Clouds(NamedTuple):
    """Points `x` and queries `y`, contiguous in float32 or float64. Neither is empty, and no square overflows.

    Cloud `c` has the rows `x_bounds[c]:x_bounds[c + 1]` of `x`, and likewise of `y`. Results name a row by its id,
    where `None` is the identity. If `is_self`, the queries are the points, and none finds itself.
    """

    x: Tensor
    y: Tensor
    x_bounds: Tensor
    y_bounds: Tensor
    x_ids: Tensor | None
    y_ids: Tensor | None
    is_self: bool

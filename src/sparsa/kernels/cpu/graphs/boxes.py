"""Bounding boxes of runs of points, and distances from a vector of queries to boxes and to points.

Distances are sums of squared differences, and not the products that a matrix multiplication would give. That costs a
subtraction for each product, and loses no digits however far the points are from the origin.
"""

import math
from typing import Any, NamedTuple

from numba.extending import intrinsic
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.runtime import Kernel
from sparsa.kernels.cpu.simd import fma, load, size, splat
from sparsa.kernels.memory import empty


class Boxes(NamedTuple):
    """Points, and a binary tree of boxes over them.

    Node `n` has the children `2n` and `2n + 1`, and node `leaves + i` holds run `i` of `each` points. `corners` has the
    least and then the greatest coordinates of each node.
    """

    points: Any
    dims: int
    each: int
    leaves: int
    corners: Any


def _enclose(_: int, count: int, boxes: Boxes) -> None:
    points, dims, each, leaves, corners = boxes
    for node in range(2 * leaves - 1, 0, -1):
        low, high, first = corners + 2 * node * dims, corners + (2 * node + 1) * dims, (node - leaves) * each
        for dim in range(dims):
            low[dim], high[dim] = math.inf, -math.inf
        # A leaf encloses its points, and any other node the four corners of its children.
        inside = points + first * dims if node >= leaves else corners + 4 * node * dims
        for row in range(min(each, count - first) if node >= leaves else 4):
            if node >= leaves or inside[row // 2 * 2 * dims] < math.inf:
                for dim in range(dims):
                    low[dim], high[dim] = (
                        min(low[dim], inside[row * dims + dim]),
                        max(high[dim], inside[row * dims + dim]),
                    )


_kernel = Kernel(_enclose)


def boxes_of(points: Tensor, each: int) -> Boxes:
    """The boxes of `points` in their present order."""
    (count, dims), leaves = points.shape, 1 << ((len(points) - 1) // each).bit_length()
    _kernel(1, count, boxes := Boxes(points, dims, each, leaves, empty((2 * leaves, 2, dims), points)))
    return boxes


@intrinsic
def where_below(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes of one register in which `a < b`, and `otherwise` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, *choices = (a.split(builder, argument)[0] for argument in args)
        return a.join(builder, [builder.select(builder.fcmp_ordered("<", left, right), *choices)])

    return a(a, a, a, a), generate


@helper
def to_box(boxes: Boxes, node: int, queries: Any, zero: Any) -> Any:
    """The squared distances to a node's box. Rounding cannot make them exceed those to a point inside it."""
    corners, total = boxes.corners + 2 * node * boxes.dims, zero
    for dim in range(boxes.dims):
        y, low, high = load(queries, dim * size(zero), zero, size(zero)), corners[dim], corners[boxes.dims + dim]
        inside = where_below(splat(high, zero), y, splat(high, zero), y)
        gap = y - where_below(inside, splat(low, zero), splat(low, zero), inside)
        total = fma(gap, gap, total)
    return total


@helper
def to_points(boxes: Boxes, first: int, last: int, queries: Any, zero: Any) -> tuple:
    """The squared distances to the four points from `first` on, of which those past `last` repeat it."""
    dims = boxes.dims
    x0, x1, x2 = first * dims, min(first + 1, last) * dims, min(first + 2, last) * dims
    x3, a, b, c, d = min(first + 3, last) * dims, zero, zero, zero, zero
    for dim in range(dims):
        y, x = load(queries, dim * size(zero), zero, size(zero)), boxes.points + dim
        p, q, r, s = y - splat(x[x0], y), y - splat(x[x1], y), y - splat(x[x2], y), y - splat(x[x3], y)
        a, b, c, d = fma(p, p, a), fma(q, q, b), fma(r, r, c), fma(s, s, d)
    return a, b, c, d

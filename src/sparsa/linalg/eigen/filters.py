"""Lanczos on a Chebyshev polynomial of an operator. Where products are cheap, that saves most of its other work."""

import math
from functools import partial

from torch import Tensor

from sparsa.linalg.eigen.lanczos import Lanczos
from sparsa.linalg.eigen.subspaces import Linear, Pairs

_HIGHEST_DEGREE = 11
_STEP_ENTRIES = 80  # in each row: products with so many take about as long as the rest of a Lanczos step
_LARGEST_GROWTH = 1e4  # of the polynomial at the top of the spectrum, which costs the other values as many digits
_MARGIN = 0.02  # of the damped interval, at each end


def _chebyshev(operator: Linear, centre: float, radius: float, degree: int, x: Tensor) -> Tensor:
    """The polynomial that is within ±1 on an interval, and grows fastest outside it. It is monic until the end."""
    before, x = (x := x.contiguous()), operator(x).sub_(x, alpha=centre)
    for step in range(1, degree):
        before, x = x, operator(x).sub_(x, alpha=centre).sub_(before, alpha=radius**2 / (2 if step == 1 else 4))
    return x.mul_((2 / radius) ** degree / 2)


def largest_vectors(method: Lanczos, entries: int, restarts: int) -> Pairs:
    """What `method` finds, but with other values. Its operator reads so many `entries`.

    A short run's values are no higher than the true ones, so all that is below its last wanted one can be damped.
    The degree is odd, so whatever lies under the damped interval stays under it.
    """
    degree = min(_STEP_ENTRIES * method.size // max(entries, 1), _HIGHEST_DEGREE)
    if degree >= 3 and method.like.real.itemsize == 8:
        top, last, bottom = method.estimates()
        centre, radius = (last + bottom) / 2 - _MARGIN * (last - bottom), (last - bottom) / 2
        if 1e10 > radius > _MARGIN * max(top - bottom, abs(centre), 1e-8):  # its powers must stay in range
            degree = min(degree, int(math.acosh(_LARGEST_GROWTH) / math.acosh((top - centre) / radius)))
            polynomial = partial(_chebyshev, method.operator, centre, radius, degree - 1 | 1)
            method = method._replace(operator=polynomial)
    return method.run(restarts)

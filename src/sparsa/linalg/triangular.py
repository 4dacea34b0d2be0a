"""Substitution: a triangular matrix is its own factor."""

from torch import Tensor

from sparsa.linalg.direct import Factors
from sparsa.linalg.systems import Systems
from sparsa.primitives.factoring import substitute_triangular


class Triangular(Factors):
    """Matrices that store nothing outside one triangle."""

    def __init__(self, systems: Systems, upper: bool) -> None:
        super().__init__(systems, None)
        self._upper = upper
        if (item := self.systems.traits().zero_diagonal) is not None:
            raise systems.error(item, "is singular: it has a zero on its diagonal")

    def substitute(self, b: Tensor, adjoint: bool = False) -> Tensor:
        return substitute_triangular(self.systems.structure, self.systems.values, b, self._upper, adjoint)

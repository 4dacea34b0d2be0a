"""Cholesky, for Hermitian positive definite matrices. The ordering and the symbolic factor are plans of the pattern."""

from torch import Tensor

from sparsa.linalg.direct import SquareFactors
from sparsa.linalg.systems import Options, Systems
from sparsa.primitives.factoring import Cholesky, tree_of


class CholeskyFactors(SquareFactors):
    """The factors of matrices that are known to be Hermitian."""

    is_hermitian = True

    def __init__(self, systems: Systems, rtol: float | None = None) -> None:
        super().__init__(systems, rtol)
        self._factors = Cholesky(self.systems.structure, self.systems.values, self.eps)
        pivots, order = self._factors.pivots, self._factors.order
        if pivots.min().item() <= 0:
            self.systems.require_finite()
            copy, step = (pivots <= 0).nonzero()[0].tolist()
            item, row = divmod(copy * len(order) + int(order[step]), systems.size)
            if pivots[copy, step] == 0:
                raise systems.error(item, f"is singular or not positive definite: the pivot of row {row} is negligible")
            raise systems.error(item, f'is not positive definite: the pivot of row {row} is negative; use "lu"')

    def substitute(self, b: Tensor, adjoint: bool = False) -> Tensor:
        return self._factors.substitute(b)

    def logdet(self) -> Tensor:
        pivots = self._factors.pivots
        by_row = pivots.new_empty(pivots.shape).index_copy_(1, self._factors.order.long(), pivots)
        return by_row.log_().view(-1, self.systems.size).cumsum(1)[:, -1]  # `sum` would round by the thread count

    def inverse_entries(self) -> Tensor:
        return self._factors.inverse_entries()


def operation_count(systems: Systems) -> int:
    """The floating-point operations of a Cholesky factorization on the pattern of `A + A.T`, for a mean item."""
    structure = systems.on_host().structure
    return tree_of(structure).operations * structure.copies // systems.items


def cholesky_factors(systems: Systems, rtol: float | None = None) -> CholeskyFactors:
    """The factors, if the matrices are Hermitian and positive definite."""
    systems = systems.on_host()
    systems.require_hermitian("cholesky")
    return CholeskyFactors(systems, rtol)


def cholesky(systems: Systems, options: Options) -> CholeskyFactors:
    """The method."""
    return cholesky_factors(systems, options.rtol)

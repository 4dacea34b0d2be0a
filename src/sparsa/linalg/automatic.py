"""`method="auto"`: a fixed rule of the matrices and their device. It never looks at a clock or at free memory."""

import contextlib
import math

import torch
from torch import Tensor

from sparsa.linalg.cholesky import CholeskyFactors, operation_count
from sparsa.linalg.direct import SquareFactors
from sparsa.linalg.iterative import bicgstab, cg
from sparsa.linalg.lu import LUFactors
from sparsa.linalg.systems import Options, Solver, Systems
from sparsa.primitives.factoring import Traits

# A matrix is factored if that takes no more operations than this, and so many more for each entry. The latter is about
# a thousand steps of CG, since a dense product runs ten times as many operations in a second as a sparse one.
OPERATIONS, OPERATIONS_PER_ENTRY = 10**10, 2 * 10**4
LU_SLOWDOWN = 10  # twice the operations, which SuperLU runs at a fifth of the rate


def _may_be_definite(traits: Traits) -> bool:
    return traits.asymmetric is None and traits.nonpositive_diagonal is None


def direct(systems: Systems, rtol: float | None = None, traits: Traits | None = None) -> SquareFactors:
    """Cholesky where it succeeds, and otherwise LU."""
    systems = systems.on_host()
    if systems.pattern.nnz >= systems.items * systems.size and _may_be_definite(traits or systems.traits()):
        with contextlib.suppress(torch.linalg.LinAlgError):
            return CholeskyFactors(systems, rtol)
    return LUFactors(systems, rtol)


def _is_worth_iterating(systems: Systems, traits: Traits) -> bool:
    if traits.zero_diagonal is not None:  # Jacobi has nothing to work with
        return False
    if not systems.values.is_cpu:
        return True
    most = OPERATIONS + OPERATIONS_PER_ENTRY * systems.pattern.nnz // systems.items
    most //= 1 if _may_be_definite(traits) else LU_SLOWDOWN
    return systems.size**3 // 3 > most and operation_count(systems) > most


class _IterativeThenDirect:
    def __init__(self, systems: Systems, options: Options, traits: Traits) -> None:
        self._systems, self._options, self._traits = systems, options, traits
        self._iterative: Solver | None = None
        self._direct: Solver | None = None

    def solve(self, b: Tensor, adjoint: bool = False, x0: Tensor | None = None) -> Tensor:
        if self._direct is None:
            with contextlib.suppress(torch.linalg.LinAlgError):
                method = cg if _may_be_definite(self._traits) else bicgstab
                self._iterative = self._iterative or method(self._systems, self._options)
                return self._iterative.solve(b, adjoint, x0)
            self._direct = direct(self._systems, self._options.rtol, self._traits)
        return self._direct.solve(b, adjoint)


def auto(systems: Systems, options: Options) -> Solver:
    """The method."""
    traits = systems.traits()
    if not _is_worth_iterating(systems, traits):
        return direct(systems, options.rtol, traits)
    if options.maxiter is None:  # a plane grid takes about 4 √n steps
        options = options._replace(maxiter=max(1000, 20 * math.isqrt(systems.size)))
    return _IterativeThenDirect(systems, options, traits)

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

# A matrix is factored if that takes no more than `OPERATIONS`, and the time of √n steps of CG besides. So a plane grid
# of any size is, while a cube is only up to 24³.
OPERATIONS = 10**9
STEP_OPERATIONS = 32  # of a factorization, in the time that a step of CG spends on an entry


def _may_be_definite(traits: Traits) -> bool:
    return traits.asymmetric is None and traits.nonpositive_diagonal is None


def direct(systems: Systems, rtol: float | None = None, traits: Traits | None = None) -> SquareFactors:
    """Cholesky where it succeeds, and otherwise LU."""
    systems = systems.on_host()
    if systems.pattern.nnz >= systems.items * systems.size and _may_be_definite(traits or systems.traits()):
        with contextlib.suppress(torch.linalg.LinAlgError):
            return CholeskyFactors(systems, rtol)
    return LUFactors(systems, rtol)


def _steps_to_try(systems: Systems, traits: Traits) -> int:
    """How long to iterate before factoring after all; 0 to factor at once."""
    if traits.zero_diagonal is not None:  # Jacobi has nothing to work with
        return 0
    root = math.isqrt(systems.size)
    most = max(1000, 20 * root)  # a plane grid takes about 4 √n
    if not systems.values.is_cpu:
        return most
    step = STEP_OPERATIONS * systems.pattern.nnz // systems.items
    limit = OPERATIONS + root * step
    if systems.size**3 // 3 <= limit or (operations := operation_count(systems)) <= limit:
        return 0
    return min(2 * operations // step, most)  # so that a failure costs about two factorizations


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
    if not (steps := _steps_to_try(systems, traits)):
        return direct(systems, options.rtol, traits)
    return _IterativeThenDirect(
        systems, options._replace(maxiter=steps) if options.maxiter is None else options, traits
    )

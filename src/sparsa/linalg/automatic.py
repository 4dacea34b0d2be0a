"""`method="auto"`: a fixed rule of the matrices and their device. It never looks at a clock or at free memory."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sparsa.linalg.cholesky import CholeskyFactors, operation_count
from sparsa.linalg.direct import SquareFactors
from sparsa.linalg.iterative import bicgstab, cg
from sparsa.linalg.krylov.operators import diagonal_of
from sparsa.linalg.lu import LUFactors
from sparsa.linalg.systems import Options, Solver, Systems
from sparsa.primitives.factoring import Traits, separator_size

# A matrix is factored if that takes no more than `OPERATIONS`, and the time of √n steps of CG besides. So a plane grid
# of any size is, while a cube is only up to 24³.
OPERATIONS = 10**9
STEP_OPERATIONS = 32  # of a factorization, in the time that a step of CG spends on an entry
_ROW_ERRORS = {torch.float32: 1e-5, torch.float64: 1e-10}  # a residual over its diagonal, relative to the solution


def _may_be_definite(traits: Traits) -> bool:
    return traits.asymmetric is None and traits.nonpositive_diagonal is None


def direct(systems: Systems, rtol: float | None = None, traits: Traits | None = None) -> SquareFactors:
    """Cholesky where it succeeds, and otherwise LU."""
    systems = systems.on_host()
    if systems.pattern.nnz >= systems.items * systems.size and _may_be_definite(traits or systems.traits()):
        with contextlib.suppress(torch.linalg.LinAlgError):
            return CholeskyFactors(systems, rtol)
    return LUFactors(systems, rtol)


def _tries(systems: Systems, traits: Traits) -> Iterator[int]:
    """The steps that each try at iterating may take, before the matrices are factored after all."""
    if traits.zero_diagonal is not None:  # Jacobi has nothing to work with
        return
    root = math.isqrt(systems.size)
    most = max(1000, 20 * root)  # a plane grid takes about 4 √n
    if not systems.values.is_cpu:
        yield most
        return
    step = STEP_OPERATIONS * systems.pattern.nnz // systems.items
    limit = OPERATIONS + root * step
    if systems.size**3 // 3 <= limit:
        return
    # Counting the operations takes an ordering, which on a graph with large separators outlasts many a whole solve.
    if _may_be_definite(traits) and 4 * separator_size(systems.structure) ** 3 > limit:
        yield max(200, root)
    if (operations := operation_count(systems)) > limit:
        yield min(2 * operations // step, most)  # so that a failure costs about two factorizations


def _fits_every_row(systems: Systems, x: Tensor, b: Tensor, adjoint: bool) -> bool:
    """A few huge rows, as of a boundary held by penalty, can make `‖r‖/‖b‖` small before the others are solved."""
    errors = ((b - systems.times(x, adjoint)) / diagonal_of(systems).view(systems.items, -1, 1)).abs().amax(1)
    return not (errors > _ROW_ERRORS[errors.dtype] * x.abs().amax(1)).any()


class _IterativeThenDirect:
    """Keeps to the first solver that works, through the solves of the gradient too."""

    def __init__(self, systems: Systems, options: Options, traits: Traits) -> None:
        self._systems, self._options, self._traits, self._tries = systems, options, traits, _tries(systems, traits)
        self._advance()

    def _advance(self) -> None:
        systems, options, steps = self._systems, self._options, next(self._tries, None)
        self._solver: Solver
        if steps is None:
            self._solver = direct(systems, options.rtol, self._traits)
        else:
            method = cg if _may_be_definite(self._traits) else bicgstab
            self._solver = method(systems, options._replace(maxiter=steps) if options.maxiter is None else options)

    def solve(self, b: Tensor, adjoint: bool = False, x0: Tensor | None = None) -> Tensor:
        while not isinstance(self._solver, SquareFactors):
            with contextlib.suppress(torch.linalg.LinAlgError):
                x = self._solver.solve(b, adjoint, x0)
                if self._options.rtol is not None or _fits_every_row(self._systems, x, b, adjoint):
                    return x
            self._advance()
        return self._solver.solve(b, adjoint)


def auto(systems: Systems, options: Options) -> Solver:
    """The method."""
    return _IterativeThenDirect(systems, options, systems.traits())

"""The iterative methods of `solve`."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from sparsa.linalg.krylov import bicgstab as bicgstab_cycle
from sparsa.linalg.krylov import cg as cg_cycle
from sparsa.linalg.krylov import gmres as gmres_cycle
from sparsa.linalg.krylov import minres as minres_cycle
from sparsa.linalg.krylov.convergence import Failure, converge, converge_in_each_row, tolerance_for
from sparsa.linalg.krylov.cycles import Cycle, Operator
from sparsa.linalg.krylov.operators import product_of, weights_of
from sparsa.linalg.systems import Options, Solver, Systems


class Iterative(NamedTuple):
    """A `Method`. `when_stuck` says what it means if its cycle can go no further."""

    name: str
    cycle: Cycle
    is_hermitian: bool
    when_stuck: str

    def __call__(self, systems: Systems, options: Options) -> Solver:
        weights = weights_of(systems, options.preconditioner, self.is_hermitian)
        if self.is_hermitian:
            systems.require_hermitian(self.name)
        return _Iteration(self, systems, options, weights)


class _Iteration(NamedTuple):
    method: Iterative
    systems: Systems
    options: Options
    weights: Tensor

    def solve(self, b: Tensor, adjoint: bool = False, x0: Tensor | None = None) -> Tensor:
        method, systems, options, weights = self
        adjoint = adjoint and not method.is_hermitian
        operator = Operator(product_of(systems, adjoint), weights.conj_physical() if adjoint else weights)
        tolerance = tolerance_for(b.dtype, systems.size, options.rtol, options.maxiter)
        solve = partial(converge, method.cycle, operator, tolerance=tolerance, error=self._error)
        if options.rtol is not None:
            return solve(b, x0=x0)
        rows = operator if options.preconditioner else operator._replace(precondition=weights_of(systems))
        return converge_in_each_row(solve, rows, b, solve(b, x0=x0), tolerance, self._error)

    def _error(self, failure: Failure) -> Exception:
        self.systems.require_finite()
        return self.systems.error(failure.item, failure.cause(self.method.name, self.method.when_stuck))


cg = Iterative("cg", cg_cycle.cg, True, 'it is singular or not positive definite; for any sign, use "minres"')
minres = Iterative("minres", minres_cycle.minres, True, "it is singular, or nearly so")
bicgstab = Iterative("bicgstab", bicgstab_cycle.bicgstab, False, 'it is singular, or needs "gmres" or "lu"')
gmres = Iterative("gmres", gmres_cycle.gmres, False, 'it is singular, or needs "lu"')

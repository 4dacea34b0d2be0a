"""The eigenproblems behind `eigh` and `svd`, for a batch. Small ones go to LAPACK whole."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from sparsa.linalg.eigen.lanczos import Lanczos
from sparsa.linalg.eigen.problem import Problem, inverse_of, is_affordable, shifted
from sparsa.linalg.eigen.search import lowest
from sparsa.linalg.eigen.subspaces import Pairs, decomposition, on_one_item
from sparsa.linalg.krylov.cg import cg
from sparsa.linalg.krylov.convergence import Failure, Tolerance, converge, tolerance_for
from sparsa.linalg.krylov.cycles import Operator
from sparsa.linalg.krylov.operators import absolute_sums, diagonal_of, product_of, weights_of
from sparsa.linalg.randomness import fixed_random
from sparsa.linalg.rectangles import dense_items, times
from sparsa.linalg.systems import Systems
from sparsa.pattern import Pattern
from sparsa.primitives.recurrences import Map, dot

_DENSE_ROWS = 200  # up to here, all eigenvalues take less time than a few
_DENSE_SHARE = 6  # rows for each wanted vector, below which a basis would hold about as much as the dense matrix
_GRAM_RESTARTS = 2000
_TIE = 1e3  # roundings between eigenvalues that count as equal
_NOISE = 100  # tolerances: a part of a gradient this small may be an error of the vectors
_BELOW = 1e-7  # how far under the lowest eigenvalue a preconditioner is shifted
_NO_GRADIENT = "has an eigenvalue or singular value that k cuts off from its copies, so its vectors have no gradient"


def tie_width(w: Tensor) -> Tensor:
    """How close two of the eigenvalues `(items, count)` must be to count as equal, as `(items, 1, 1)`."""
    return _TIE * torch.finfo(w.dtype).eps * w.detach().abs().amax(1).clamp(min=1)[:, None, None]


def _items(systems: Systems) -> Iterator[Systems]:
    for index in itertools.product(*map(range, systems.pattern.grid[:-2])):
        item = systems.matrix[index].coalesce() if index else systems.matrix
        yield Systems(item.pattern, item.values)


class Pencil(ABC):
    """`A v = w M v` for each item, as a function of the `values` on `patterns`. Only `products` has a derivative."""

    def __init__(self, patterns: list[Pattern], count: int, tolerance: float) -> None:
        self.patterns, self.count, self.tolerance, self.size = patterns, count, tolerance, patterns[0].grid[-1]

    @property
    @abstractmethod
    def is_dense(self) -> bool: ...

    @abstractmethod
    def products(self, x: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        """`A @ x` and `M @ x`, whose derivatives are Hermitian too."""

    @abstractmethod
    def _check(self, *systems: Systems) -> None: ...

    @abstractmethod
    def _decomposition(self, *systems: Systems) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _search(self, *item: Systems) -> Pairs: ...

    @abstractmethod
    def _preconditioner(self, w: Tensor, *systems: Systems) -> Map | Tensor:
        """Something like the inverse of `A - w[0] M`."""

    def _systems(self, values: tuple[Tensor, ...]) -> list[Systems]:
        return list(map(Systems, self.patterns, values))

    def _searches(self, systems: list[Systems]) -> Iterator[tuple[Tensor, Tensor]]:
        for number, item in enumerate(zip(*map(_items, systems))):
            try:
                pairs = self._search(*item)
            except torch.linalg.LinAlgError as error:
                raise systems[0].error(number, f"broke the search for eigenvalues off: {error}") from None
            if not pairs.has_converged:
                raise systems[0].error(
                    number, "has values too close together for the search to converge: try a larger k"
                )
            yield pairs.values, pairs.vectors

    def lowest(self, *values: Tensor) -> tuple[Tensor, Tensor]:
        """`w` in rising order, and `V`. A fixed direction decides each vector's sign, so that it varies smoothly."""
        for each in (systems := self._systems(values)):
            each.require_finite()
        self._check(*systems)
        if self.is_dense:
            w, V = (x[..., : self.count] for x in self._decomposition(*systems))
        else:
            w, V = map(torch.stack, zip(*self._searches(systems)))
        signs = (V.mH @ fixed_random(self.size, 1, V)).mT.sgn()
        return w.clone(), (V * signs.where(signs != 0, 1)).contiguous()

    def beside(self, g: Tensor, w: Tensor, V: Tensor, *values: Tensor) -> Tensor:
        """`Σ u uᴴ g[i] / (λ - w[i])` over the eigenpairs `λ, u` that were not asked for, for each column `i`."""
        systems, noise = self._systems(values), _NOISE * self.tolerance * dot(g, g).real.sqrt()
        if not self.is_dense:
            return self._solved_beside(g, noise, w, V, systems)
        others, basis = (x[..., self.count :] for x in self._decomposition(*systems))
        gaps, parts = others[:, :, None] - w[:, None, :], basis.mH @ g
        is_tied = gaps <= tie_width(w)
        if len(found := (is_tied & (parts.abs() > noise * dot(basis, basis).real.sqrt().mT)).nonzero()):
            raise systems[0].error(int(found[0, 0]), _NO_GRADIENT)
        return basis @ (parts / gaps).where(~is_tied, 0)

    def _solved_beside(self, g: Tensor, noise: Tensor, w: Tensor, V: Tensor, systems: list[Systems]) -> Tensor:
        """`A - w[i] M` is positive definite beside `V`, so CG solves it there."""
        values, inverse = [each.values for each in systems], self._preconditioner(w, *systems)
        weighted = self.products(V, *values)[1]

        def product(x: Tensor, out: Tensor | None = None) -> Tensor:
            of_A, of_M = self.products(x, *values)
            y = torch.addcmul(of_A, of_M, w[:, None], value=-1)
            return torch.baddbmm(y, weighted, V.mH @ y, alpha=-1, out=out)

        def precondition(x: Tensor, out: Tensor | None = None) -> Tensor:
            y = inverse * x if isinstance(inverse, Tensor) else inverse(x)
            return torch.baddbmm(y, V, weighted.mH @ y, alpha=-1, out=out)

        def error(failure: Failure) -> Exception:
            return systems[0].error(failure.item, f"{_NO_GRADIENT}, or one nearly so")

        for _ in range(2):  # what is left of `V` by rounding is beyond the reach of CG
            g = g - weighted @ (V.mH @ g)
        g = g.where(~(dot(g, g).real.sqrt() <= noise), 0)
        tolerance = Tolerance(self.tolerance, *tolerance_for(g.dtype, self.size)[1:])
        tolerance = tolerance._replace(loosest=max(tolerance.loosest, _NOISE * self.tolerance))
        y = converge(cg, Operator(product, precondition), g, tolerance, error)
        if len(found := (dot(y, y).real * tie_width(w).square() > dot(g, g).real).nonzero()):
            raise systems[0].error(int(found[0, 0]), _NO_GRADIENT)
        return y


class Hermitian(Pencil):
    """The patterns are those of `A`, and of `M` unless it is the identity."""

    @property
    def is_dense(self) -> bool:
        return self.size <= max(_DENSE_ROWS, _DENSE_SHARE * self.count)

    def products(self, x: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        of_A, *of_M = ((each.times(x) + each.times(x, adjoint=True)) / 2 for each in self._systems(values))
        return of_A, of_M[0] if of_M else x.view_as(x)  # `vjp` cannot give back a tensor of a finished transform

    def _check(self, *systems: Systems) -> None:
        kind = "Hermitian" if systems[0].values.is_complex() else "symmetric"
        for each, subject in zip(systems, ("is", "has an M that is")):
            if (item := each.asymmetric_item()) is not None:
                raise each.error(item, f"{subject} not {kind}, as eigh needs: store both triangles")
        for M in systems[1:]:
            if self.is_dense:
                verdicts = (torch.linalg.cholesky_ex(dense_items(M)).info == 0).tolist()
            else:
                verdicts = [_may_be_definite(item) for item in _items(M)]
            if not all(verdicts):
                raise M.error(verdicts.index(False), "has an M that is not positive definite")

    def _decomposition(self, *systems: Systems) -> tuple[Tensor, Tensor]:
        return decomposition(dense_items(systems[0]), dense_items(systems[1]) if systems[1:] else None)

    def _search(self, *item: Systems) -> Pairs:
        return lowest(Problem(item[0], item[1] if item[1:] else None, self.tolerance), self.count)

    def _preconditioner(self, w: Tensor, *systems: Systems) -> Map | Tensor:
        shifts = w[:, 0] - (w[:, -1] - w[:, 0]) / 20 - _BELOW * w[:, 0].abs().clamp(min=1)
        definite = shifted(systems[0], systems[1] if systems[1:] else None, shifts)
        return (is_affordable(definite) and inverse_of(definite)) or weights_of(definite)


def _may_be_definite(M: Systems) -> bool:
    """Exact where the diagonal dominates or a factorization is affordable."""
    diagonal = diagonal_of(M).real
    if (2 * diagonal > absolute_sums(M)).all():
        return True
    return bool((diagonal > 0).all()) and not (is_affordable(M) and inverse_of(M) is None)


class Gram(Pencil):
    """`-Bᴴ B` for the matrices `B` on its one pattern, which are not wider than they are tall."""

    @property
    def is_dense(self) -> bool:
        return self.patterns[0].grid[-2] * self.size <= _DENSE_ROWS**2 or self.size <= _DENSE_SHARE * self.count

    def products(self, x: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        (B,) = self._systems(values)
        return -times(B, times(B, x), adjoint=True), x.view_as(x)

    def _check(self, *systems: Systems) -> None:
        """Any matrix has singular values."""

    def _decomposition(self, *systems: Systems) -> tuple[Tensor, Tensor]:
        _, S, Vh = torch.linalg.svd(dense_items(systems[0]), full_matrices=False)
        return -S.square(), Vh.mH

    def _search(self, *item: Systems) -> Pairs:
        """Squares drown the values far below the largest, so those are sought again beside the ones found."""
        like, eps = item[0].values, torch.finfo(item[0].values.dtype).eps
        product, adjoint = (on_one_item(product_of(item[0], is_adjoint)) for is_adjoint in (False, True))
        found = like.new_empty(self.size, 0)

        def beside(x: Tensor) -> Tensor:
            return x - found @ (found.mH @ x) if found.numel() else x

        def gram(x: Tensor) -> Tensor:
            return beside(beside(adjoint(product(beside(x)))))

        while True:
            known = found.shape[1]
            _, V, has_converged = Lanczos(gram, self.size, self.count - known, self.tolerance, like).run(_GRAM_RESTARTS)
            V = torch.linalg.qr(torch.cat([found, V], 1)).Q if known else V
            _, S, Vh = torch.linalg.svd(product(V), full_matrices=False)
            V, resolved = V @ Vh.mH, int((eps**0.2 * S[known] < S).sum())
            if resolved == self.count or S[known] <= _TIE * eps * S[0] or not has_converged:
                return Pairs(-S.square(), V, has_converged)
            found = V[:, :resolved]

    def _preconditioner(self, w: Tensor, *systems: Systems) -> Map | Tensor:
        return w.new_ones(len(w), self.size, 1)

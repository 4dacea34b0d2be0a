"""One matrix and its mass matrix: their products, their shifts, and the test of an answer."""

import contextlib
from functools import cached_property

import torch
from torch import Tensor

from sparsa.entries import wrap
from sparsa.errors import ResultTooLargeError
from sparsa.linalg.cholesky import cholesky_factors, operation_count
from sparsa.linalg.eigen.subspaces import Linear, identity, on_one_item
from sparsa.linalg.krylov.operators import absolute_sums, diagonal_of, diagonal_places, product_of
from sparsa.linalg.shapes import as_systems
from sparsa.linalg.systems import Systems
from sparsa.ops.shape.triangles import diagonal_pattern
from sparsa.primitives.recurrences import Map, dot

# Multiply-adds of a factorization for each stored entry. Products alone take about as long as this many.
_AFFORDABLE = 5e4


def inverse_of(systems: Systems) -> Map | None:
    """The product with the inverse, or `None` unless the matrices are positive definite."""
    try:
        factors = cholesky_factors(systems)
    except torch.linalg.LinAlgError:
        return None

    def inverse(x: Tensor, out: Tensor | None = None) -> Tensor:
        y = factors.substitute(x.resolve_conj().contiguous())
        return y if out is None else out.copy_(y)

    return inverse


def is_affordable(systems: Systems) -> bool:
    """Whether to factor matrices of this pattern. That is done only on the CPU."""
    with contextlib.suppress(ResultTooLargeError):
        return systems.values.is_cpu and operation_count(systems) * systems.items <= _AFFORDABLE * systems.pattern.nnz
    return False


def _with_whole_diagonal(A: Systems) -> Systems:
    """`A` itself if it stores its diagonal, so that a shift keeps its pattern and with that its ordering."""
    if len(diagonal_places(A.pattern)[0]) == A.items * A.size:
        return A
    return as_systems(
        A.matrix + wrap(diagonal_pattern(A.pattern.grid, A.values), A.values.new_zeros(A.items * A.size)),
        A.values.dtype,
    )


def shifted(A: Systems, M: Systems | None, shifts: Tensor) -> Systems:
    """`A - shifts * M`, with a shift for each item."""
    if M is not None:
        return as_systems(A.matrix - M.matrix * shifts.reshape(*A.pattern.grid[:-2], 1, 1), A.values.dtype)
    pattern, values = _with_whole_diagonal(A)
    each_row = shifts.to(values.dtype).reshape(-1, 1).expand(-1, A.size).flatten()
    return Systems(pattern, values.index_add(0, diagonal_places(pattern)[0], each_row, alpha=-1))


class Problem:
    """`A x = λ M x`, where both are single Hermitian matrices, to a relative `tolerance`."""

    def __init__(self, A: Systems, M: Systems | None, tolerance: float) -> None:
        self.A, self.M, self.tolerance, self.like = A, M, tolerance, A.values
        self.matrix = on_one_item(product_of(A))
        self.mass: Linear = identity if M is None else on_one_item(product_of(M))

    @cached_property
    def is_affordable(self) -> bool:
        return is_affordable(self.shifted(0))

    def shifted(self, shift: float) -> Systems:
        return shifted(self.A, self.M, self.like.real.new_tensor(shift))

    @cached_property
    def quotients(self) -> Tensor:
        """The Rayleigh quotient of each unit vector. None is below the lowest eigenvalue."""
        return diagonal_of(self.A).real.flatten() / (1 if self.M is None else diagonal_of(self.M).real.flatten())

    @cached_property
    def _sizes(self) -> tuple[Tensor, Tensor | int]:
        return absolute_sums(self.A)[0], 1 if self.M is None else absolute_sums(self.M).max()

    def residuals(self, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`A x - λ M x` for each pair; its norm over that of `M x`; and in the same units, the size of its terms.

        A huge row counts only as far as `x` reaches it. A typical one, of size 1, always does.
        """
        weighted, (rows, of_M) = self.mass(vectors), self._sizes
        residuals = torch.addcmul(self.matrix(vectors), weighted, values, value=-1)
        of_residuals, of_vectors, of_terms = map(_norms, (residuals, vectors, rows * vectors))
        units = of_vectors if self.M is None else _norms(weighted)
        return residuals, of_residuals / units, (of_terms + (1 + values.abs() * of_M) * of_vectors) / units


def _norms(x: Tensor) -> Tensor:
    return dot(x[None], x[None]).real.flatten().sqrt()

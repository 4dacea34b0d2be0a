"""What every method of solving is given, and what it gives back.

A *method* is a function of `Systems` and `Options` that does the work which depends on the matrices alone, and returns
a `Solver`. It sees plain tensors only: shapes, broadcasting and derivatives are dealt with above it, once for all.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sparsa.entries import wrap
from sparsa.kernels.plans import Plans, plans_of
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import sampled, spmm
from sparsa.primitives.factoring import Structure, Traits, structure_of, traits
from sparsa.tensor import SparseTensor

ASYMMETRY = 16  # roundings by which an entry may differ from its mirror image, as assembly in another order leaves it


class Systems(NamedTuple):
    """A batch of square matrices. Vectors beside them are `(items, size, columns)`, with the batch flattened.

    Attributes:
        pattern: `(*batch, size, size)`, coalesced and without blocks.
        values: `(nnz,)` in float32, float64, complex64 or complex128.
    """

    pattern: Pattern
    values: Tensor

    @property
    def matrix(self) -> SparseTensor:
        return wrap(self.pattern, self.values)

    @property
    def size(self) -> int:
        return self.pattern.grid[-1]

    @property
    def items(self) -> int:
        return math.prod(self.pattern.grid[:-2])

    def _where(self, columns: int, transposed: bool) -> tuple:
        rows, cols = self.pattern.line_keys()
        return self.pattern.raw_coords, *((cols, rows) if transposed else (rows, cols)), (columns, 1, 0, 1, 1)

    def times(self, x: Tensor, adjoint: bool = False) -> Tensor:
        """`A @ x`, or `A.mH @ x`. Autocast does not lower it."""
        values = self.values.conj() if adjoint else self.values
        return spmm(values, x, *self._where(x.shape[-1], adjoint), tuple(x.shape))

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right.mH` at the stored entries."""
        return sampled(left, right.conj(), *self._where(left.shape[-1], False), (self.pattern.nnz,))

    def on_host(self) -> "Systems":
        """The same on the CPU. The pattern keeps its copy, and so the plans of that."""
        if self.values.is_cpu:
            return self
        return Systems(self.pattern.plans.kept(_host_pattern, self.pattern.view), self.values.cpu())

    @property
    def structure(self) -> Structure:
        """The rows as direct methods read them, for systems on the host."""
        coords, rows, cols, _ = self._where(1, False)
        return plans_of(coords).rows(rows, cols).kept(structure_of, self.items)

    def traits(self) -> Traits:
        """What the values show. Hermitian means to within rounding."""
        tolerance = ASYMMETRY * torch.finfo(self.values.dtype).eps
        if self.values.is_cpu:
            return traits(self.structure, self.values, self.size, tolerance)
        A = self.matrix
        diagonal = A.diagonal().to_dense()
        roots, pairs = diagonal.abs().sqrt(), A.abs() + A.abs().mT
        scales = pairs.with_values(torch.ones_like(pairs.values)) * roots[..., None] * roots[..., None, :]
        gaps = (A - A.conj().mT).abs()
        is_off = ~(gaps.values < tolerance * (pairs.values + scales.values)) & (gaps.values != 0)
        flags = gaps.with_values(is_off.int()).sum((-2, -1)).to_dense() > 0, ~(diagonal.real > 0), diagonal == 0
        found = torch.stack([flag.reshape(self.items, -1).any(1) for flag in flags]).tolist()
        return Traits(*[row.index(True) if True in row else None for row in found])

    def asymmetric_item(self) -> int | None:
        """The first matrix that is not Hermitian to within rounding, if any."""
        return self.traits().asymmetric

    def require_finite(self) -> None:
        """Refuse infinity and NaN. Methods call this once they have failed, to name the true cause."""
        if len(found := (~self.values.isfinite()).nonzero()):
            raise self.error(int(self.entry_items()[found[0, 0]]), "holds infinity or NaN")

    def entry_items(self) -> Tensor:
        """The item of each entry."""
        return self.pattern.plans.ids(self.pattern.key(range(self.pattern.sparse_dim - 2)))

    def require_hermitian(self, method: str) -> None:
        """Refuse matrices of which `method` would in effect read one triangle."""
        if (item := self.asymmetric_item()) is not None:
            self.require_finite()
            kind = "Hermitian" if self.values.is_complex() else "symmetric"
            raise self.error(item, f'is not {kind}, as "{method}" needs: store both triangles, or use "lu" or "gmres"')

    def error(self, item: int, cause: str) -> RuntimeError:
        """The error to raise for one of the `items`. `cause` continues "the matrix ..."."""
        index = tuple(map(int, np.unravel_index(item, self.pattern.grid[:-2])))
        which = f" of batch item {index[0] if len(index) == 1 else index}" if index else ""
        return torch.linalg.LinAlgError(f"the matrix{which} {cause}")


def _host_pattern(plans: Plans, view: tuple) -> Pattern:
    axes, grid, _ = view
    return trusted_pattern(plans.coords.cpu()[list(axes)], grid, increasing=True)


class Options(NamedTuple):
    """The settings of `solve`, as the user gave them. A method reads those that apply to it."""

    rtol: float | None = None
    maxiter: int | None = None
    preconditioner: object = "jacobi"


class Solver(Protocol):
    """A method that has been set up on some `Systems`. It serves a solve and all of its derivatives."""

    def solve(self, b: Tensor, adjoint: bool = False, x0: Tensor | None = None) -> Tensor:
        """A new `x` with `A @ x = b`, or `A.mH @ x = b`; or else `Systems.error`.

        `b` and the guess `x0` are contiguous and not empty, with the dtype and device of the values, and must not be
        written to. A column of `b` that is not finite, as under a loss scaler, gives one that is not, and no error.
        """


class Method(Protocol):
    def __call__(self, systems: Systems, options: Options) -> Solver: ...

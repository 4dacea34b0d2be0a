"""What the direct methods share: they work on the host in double precision, and no result of theirs goes unchecked."""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from sparsa.kernels.memory import as_dtype
from sparsa.linalg.systems import Systems
from sparsa.primitives.factoring import relative_residuals

# ‖r‖/‖b‖ past which a solution is refused. Rounding the exact one leaves up to eps times the condition number: 1e-3
# for a Poisson problem on 300² points in float32, and 1e-2 on 1000². A singular system leaves about 1.
RESIDUAL_BOUNDS = {torch.float32: 5e-2, torch.float64: 1e-4}
_REFINEMENTS = 3


def _widened(tensor: Tensor) -> Tensor:
    return as_dtype(tensor, torch.complex128 if tensor.is_complex() else torch.float64)


class Factors(ABC):
    """A factorization, which is the `Solver` of a direct method.

    Attributes:
        systems: The matrices, on the host in double precision.
        eps: The precision in which they were given.
        rtol: The bound on `‖r‖/‖b‖`, if not that of the dtype.
    """

    is_hermitian = False
    is_stable = True  # whether substitution alone leaves as small a residual as rounding allows

    def __init__(self, systems: Systems, rtol: float | None) -> None:
        pattern, values = systems.on_host()
        self.systems, self.eps, self.rtol = Systems(pattern, _widened(values)), torch.finfo(values.dtype).eps, rtol
        if pattern.nnz < systems.items * systems.size:  # found before anything of that size is allocated
            known = min(systems.items, pattern.nnz + 1)
            counts = torch.bincount(self.systems.entry_items().clamp(max=known), minlength=known)
            raise systems.error(int((counts < systems.size).nonzero()[0]), "is singular: it has an empty row")

    @abstractmethod
    def substitute(self, b: Tensor, adjoint: bool = False) -> Tensor:
        """`A⁻¹ b` or `A⁻ᴴ b` with no check, for a contiguous `b` of the same type and device as `self.systems`."""

    def solve(self, b: Tensor, adjoint: bool = False, x0: Tensor | None = None) -> Tensor:
        if b.is_complex() and not self.systems.values.is_complex():
            parts = self.solve(torch.view_as_real(b).flatten(2), adjoint)
            return torch.complex(parts[..., ::2], parts[..., 1::2])
        given, adjoint = _widened(b.cpu()), adjoint and not self.is_hermitian
        bound = RESIDUAL_BOUNDS[b.dtype.to_real()] if self.rtol is None else self.rtol
        goal = bound if self.is_stable or given.dtype != b.dtype else 0

        def measured(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            x = as_dtype(x, b.dtype)  # the residual is that of what the caller gets
            product = self.systems.times(_widened(x), adjoint)
            return x, product, relative_residuals(given, product)

        x, product, ratios = measured(self.substitute(given, adjoint))
        for _ in range(_REFINEMENTS):
            if ratios.max().item() <= goal:
                return x.to(b.device)
            refined = measured(x + self.substitute(given - product, adjoint))
            is_better = (ratios > goal) & (refined[2] < ratios)
            x, product, ratios = (new.where(is_better, old) for new, old in zip(refined, (x, product, ratios)))
            goal = bound
        if len(failed := (~(ratios <= bound)).nonzero()):
            self.systems.require_finite()
            item, _, column = failed[0].tolist()
            raise self.systems.error(
                item,
                f"is singular or too ill-conditioned for {b.dtype}: "
                f"‖b - A @ x‖/‖b‖ is {ratios[item, 0, column]:.1e} after refinement, above the bound of {bound:g}",
            )
        return x.to(b.device)


class SquareFactors(Factors):
    """Those that also give a determinant."""

    @abstractmethod
    def logdet(self) -> Tensor:
        """`(items,)`: NaN for a negative real determinant, and the principal value for a complex one."""

    def probed(self) -> Self:
        """These factors, unless rounding the values could make a matrix singular.

        A pivot can hide that: its error may come from rows far larger than its own. A solve then fails by its residual,
        but a determinant has none. So two solves find the vectors `x`, `y` that `A` shrinks most, with `yᴴ A x = 1`,
        and rounding the values can change that by `eps |y|ᵀ |A| |x|`, in whatever units they are.
        """
        pattern, values = systems = self.systems
        steps = torch.arange(systems.size, dtype=torch.float64, device="cpu")
        start = (steps.square() * 0.7548776662466927 % 1 + 0.1).to(values.dtype)  # irregular, and the same each time
        x = self.substitute(start.repeat(systems.items).view(systems.items, -1, 1))
        x = x / x.abs().amax(1, keepdim=True)
        y, x = self.substitute(x, adjoint=True).abs(), x.abs()
        change = (y * Systems(pattern, values.abs()).times(x)).sum((1, 2)) / x.square().sum((1, 2))
        if len(failed := (change * (self.eps + 2.0**-50) >= 1).nonzero()):
            raise systems.error(int(failed[0]), "is singular to within the rounding of its values")
        return self

    def inverse_entries(self) -> Tensor | None:
        """`A⁻ᴴ` at the stored entries, if there is a quicker way to it than a solve for each column."""
        return None

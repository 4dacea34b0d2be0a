"""Block Lanczos with thick restarts: the largest eigenvalues of an operator, each as often as it is repeated."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.memory import empty
from sparsa.linalg.eigen.subspaces import Linear, Pairs, extension, identity, orthonormal, project
from sparsa.linalg.randomness import fixed_random

_FIRST_BLOCK = 4  # a block finds as many copies of an eigenvalue as it has vectors
_TIED = 1e3  # tolerances between eigenvalues that might be copies of one


class Lanczos(NamedTuple):
    """The `count` largest eigenvalues of `operator`, which is self-adjoint under `mass` and acts on `size` rows.

    It wants residuals of `tolerance` times the eigenvalue. An inverse must be positive definite.
    """

    operator: Linear
    size: int
    count: int  # type: ignore[assignment]
    tolerance: float
    like: Tensor
    mass: Linear = identity
    is_inverse: bool = False

    def run(self, restarts: int) -> Pairs:
        """In falling order. If a block is filled by one eigenvalue, there may be more of it, and a wider one tries."""
        block = min(self.count, _FIRST_BLOCK)
        while (pairs := self._run(block, restarts)).has_converged and self._may_hide_copies(pairs.values, block):
            block = min(4 * block, self.count)
        return pairs

    def _limits(self, values: Tensor) -> Tensor:
        return self.tolerance * values.abs() + 2 * torch.finfo(values.dtype).eps * values.abs().max()

    def _may_hide_copies(self, values: Tensor, block: int) -> bool:
        """Copies of the last value do not matter, as there is no room for more."""
        ties = _TIED * self._limits(values)
        spans = values[: len(values) - block + 1] - values[block - 1 :]
        return bool(((spans <= ties[: len(spans)]) & (values - values[-1] > ties / _TIED)[block - 1 :]).any())

    def _run(self, block: int, restarts: int) -> Pairs:
        operator, size, count, _, like, mass, is_inverse = self
        capacity = min(max(3 * count, count + 14 * block, 32), size - block)
        basis, projected = (
            empty((capacity, size), like).T,
            torch.zeros(capacity, capacity, dtype=like.dtype, device="cpu"),
        )
        start = fixed_random(size, block, like)
        # An inverse may be huge in a few directions. Sorted out at once, they do not drown the others in rounding.
        basis[:, :block] = extension(operator(start) if is_inverse else start, basis[:, :0], mass, 1)
        known, coupled, steps, next_look = block, 0, 0, -(-2 * count // block)
        while True:
            w, last, steps = operator(basis[:, known - block : known]), slice(known - block, known), steps + 1
            near = project(w, basis[:, coupled:known], mass)  # all but rounding errors
            parts = project(w, basis[:, :known], mass)
            gram, is_full = (w.mH @ mass(w)).cpu(), known + block > capacity
            projected[:known, last] = parts
            projected[coupled:known, last] += near.cpu()
            if steps >= next_look or is_full:
                values, vectors = (x.flip(-1) for x in torch.linalg.eigh(projected[:known, :known], "U"))
                tails = vectors[last, :count]
                residuals = torch.linalg.vecdot(tails, gram @ tails, dim=0).abs().sqrt()
                excess = float((residuals / self._limits(values)[:count]).nan_to_num(0).max())
                if excess <= 1 or (is_full and not restarts):
                    found = basis[:, :known] @ vectors[:, :count].to(like.device)
                    if is_inverse:  # one more application, for free: it damps what `A` would magnify
                        found.addmm_(w, (tails / values[:count]).to(like.device))
                    return Pairs(values[:count], found, excess <= 1)
                next_look = steps + max(1, int(math.log10(excess) / 1.5))
            following, coupled = orthonormal(w, gram, parts, basis[:, :known], mass, 16 * steps), known - block
            if is_full:
                kept = min(count + (capacity - count) // 3, capacity - block)
                basis[:, :kept] = basis[:, :known] @ vectors[:, :kept].to(like.device)
                projected.zero_().diagonal()[:kept] = values[:kept]
                known, coupled, restarts = kept, 0, restarts - 1
            basis[:, known : known + block] = following
            known += block

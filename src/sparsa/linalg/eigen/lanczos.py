"""Block Lanczos with thick restarts: the largest eigenvalues of an operator, each as often as it is repeated."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.kernels.memory import empty
from sparsa.linalg.eigen.subspaces import Linear, Pairs, combined, extension, identity, orthonormal, project
from sparsa.linalg.randomness import fixed_random

_FIRST_BLOCK = 4  # a block finds as many copies of an eigenvalue as it has vectors
_TIED = 1e3  # tolerances between eigenvalues that might be copies of one


class Lanczos(NamedTuple):
    """The `count` largest eigenvalues of `operator`, which is self-adjoint under `mass` and acts on `size` rows.

    It wants residuals of `tolerance` times the eigenvalue. If the operator is the inverse of a positive definite
    matrix, `inverted_norm` is the size of a typical row of that, whose rounding limits what there is to resolve.
    """

    operator: Linear
    size: int
    count: int  # type: ignore[assignment]
    tolerance: float
    like: Tensor
    mass: Linear = identity
    inverted_norm: float = 0.0

    def run(self, restarts: int) -> Pairs:
        """In falling order. If a block is filled by one eigenvalue, there may be more of it, and a wider one tries."""
        block = min(self.count, _FIRST_BLOCK)
        while (pairs := self._run(block, max(3 * self.count, self.count + 14 * block, 32), restarts)) is None:
            block = min(4 * block, self.count)
        return pairs._replace(values=pairs.values[: self.count])

    def estimates(self) -> list[float]:
        """From a short run: lower bounds of the first and the last wanted values, and an upper bound of the least."""
        block = min(self.count, _FIRST_BLOCK)
        pairs = self._replace(tolerance=0.0)._run(block, 2 * self.count + 4 * block, 0)
        return [0.0] * 3 if pairs is None else pairs.values[[0, self.count - 1, -1]].tolist()

    def _judge(self, values: np.ndarray, tails: np.ndarray, gram: np.ndarray) -> tuple[float, bool]:
        """The worst residual over its limit; and whether a block's worth of converged values tie, short of the last.

        `tails` has the parts of the Ritz vectors in the last block, and `gram` the inner products of what follows it.
        """
        finfo, block = np.finfo(values.dtype), len(gram)
        rounding = finfo.eps * (2 * abs(values).max() + 8 * self.inverted_norm * values**2) + finfo.tiny
        limits = (self.tolerance * abs(values) + rounding)[: self.count]
        excesses = np.sqrt(abs((tails.conj() * (gram @ tails)).sum(0))) / limits
        found = values[: self.count][np.maximum.accumulate(excesses) <= 1]
        first, last = found[: max(len(found) - block + 1, 0)], found[block - 1 :]
        is_full = first - last <= _TIED * limits[: len(last)]
        return float(excesses.max()), bool((is_full & (last - values[self.count - 1] > limits[: len(last)])).any())

    def _run(self, block: int, capacity: int, restarts: int) -> Pairs | None:
        """The wanted vectors with all the values of a basis; or `None` if the block is too narrow."""
        operator, size, count, _, like, mass, inverted_norm = self
        is_inverse = inverted_norm > 0
        capacity = min(capacity, size - block)
        basis, start = empty((capacity + block, size), like).T, fixed_random(size, block, like)
        projected = torch.zeros(capacity, capacity, dtype=like.dtype, device="cpu")
        # An inverse may be huge in a few directions. Sorted out at once, they do not drown the others in rounding.
        basis[:, :block] = extension(operator(start) if is_inverse else start, basis[:, :0], mass, 1)
        known, coupled, steps, next_look = block, 0, 0, -(-count // block)
        while True:
            last, steps, is_full = slice(known - block, known), steps + 1, known + block > capacity
            w = basis[:, known : known + block].copy_(operator(basis[:, last]))
            near = project(w, basis[:, coupled:known], mass)  # all but rounding errors
            parts = project(w, before := basis[:, :known], mass).cpu()
            gram, projected[:known, last] = (w.mH @ mass(w)).cpu(), parts
            projected[coupled:known, last] += near.cpu()
            if steps >= next_look or is_full:
                values, vectors = (x.flip(-1) for x in torch.linalg.eigh(projected[:known, :known], "U"))
                excess, is_too_narrow = self._judge(values.numpy(), vectors[last, :count].numpy(), gram.numpy())
                if is_too_narrow and block < count:
                    return None
                if excess <= 1 or (is_full and not restarts):
                    # For an inverse, `w` gives one more application for free. It damps what `A` would magnify.
                    tails = vectors[last, :count] / values[:count] if is_inverse else vectors[:0, :count]
                    weights = torch.cat([vectors[:, :count], tails])
                    return Pairs(values, combined(basis[:, : len(weights)], weights), excess <= 1)
                next_look = steps + max(1, int(math.log10(excess) / 1.5))
            following, coupled = orthonormal(w, gram, parts, before, mass, 16 * steps), known - block
            if is_full:
                known, coupled, restarts = min(count + (capacity - count) // 3, capacity - block), 0, restarts - 1
                basis[:, :known] = combined(before, vectors[:, :known])
                projected.zero_().diagonal()[:known] = values[:known]
            basis[:, known : known + block] = following
            known += block

"""LU with partial pivoting, by SuperLU."""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import splu
from torch import Tensor

from sparsa.linalg.systems import Options, Solver, Systems


class _LU:
    def __init__(self, systems: Systems) -> None:
        pattern, count = systems.pattern.to("cpu"), systems.items * systems.size
        *batch, row, col = range(pattern.sparse_dim)
        at = [pattern.plans.ids(pattern.key([*batch, dim])).numpy() for dim in (row, col)]
        self.factors = splu(scipy.sparse.csc_array((systems.values.cpu().numpy(), at), (count, count)))

    def solve(self, b: Tensor, adjoint: bool = False, x0: Tensor | None = None) -> Tensor:
        x = self.factors.solve(b.cpu().flatten(0, 1).numpy(), "H" if adjoint else "N")
        return torch.from_numpy(np.ascontiguousarray(x).reshape(b.shape)).to(b.device)


def lu(systems: Systems, options: Options) -> Solver:
    return _LU(systems)

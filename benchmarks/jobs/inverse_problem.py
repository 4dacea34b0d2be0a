"""A conductivity field recovered through a Poisson solve. The scripts differ in who assembles and solves."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from conductivity import Experiment, Plate, generated, recover
from scipy.sparse.linalg import splu
from torch import Tensor

from benchmarks.jobs import OURS, Job

SIDE, STEPS = 200, 200
Data = tuple[Tensor, Tensor, Tensor]
Solve = Callable[[np.ndarray], np.ndarray]


def load() -> Data:
    torch.manual_seed(0)
    return generated(SIDE)[1:]


def fit(data: Data, make_plate: Callable[[int], Plate] = Plate) -> float:
    experiment = Experiment(make_plate(round(len(data[0]) ** 0.5)), *data)
    return 1 - ((recover(experiment, STEPS) - experiment.truth).norm() / experiment.truth.norm()).item()


class _ByHand(Plate):
    """Finds once where each term goes in a sorted matrix, which by symmetry is stored both by rows and by columns."""

    def prepare(self, rows: Tensor, cols: Tensor) -> None:
        self.size = self.side**2
        positions, self.slots = (rows * self.size + cols).unique(return_inverse=True)
        self.rows, self.cols = positions // self.size, positions % self.size

    def values(self, conductivity: Tensor) -> Tensor:
        return conductivity.new_zeros(len(self.rows)).index_add(0, self.slots, self.terms(conductivity))


class TorchSla(_ByHand):
    def potentials(self, conductivity: Tensor, currents: Tensor) -> Tensor:
        from torch_sla import spsolve

        return spsolve(self.values(conductivity), self.rows, self.cols, (self.size,) * 2, currents, "scipy", "lu")


class _Adjoint(torch.autograd.Function):
    """One factorization serves the solve and its gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, b: Tensor, plate: "SuperLU") -> Tensor:
        ctx.plate, ctx.solve = plate, plate.factor(values.detach().numpy())
        ctx.save_for_backward(x := torch.from_numpy(np.ascontiguousarray(ctx.solve(b.numpy()))))
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        y, (x,) = torch.from_numpy(np.ascontiguousarray(ctx.solve(grad.numpy()))), ctx.saved_tensors
        return -(y.index_select(0, ctx.plate.rows) * x.index_select(0, ctx.plate.cols)).sum(1), None, None


class SuperLU(_ByHand):
    def prepare(self, rows: Tensor, cols: Tensor) -> None:
        super().prepare(rows, cols)
        self.matrix = scipy.sparse.csc_array(
            (np.ones(len(self.rows)), (self.rows.int().numpy(), self.cols.int().numpy()))
        )

    def factor(self, values: np.ndarray) -> Solve:
        self.matrix.data = values
        return splu(self.matrix, "MMD_AT_PLUS_A", 0, relax=1, panel_size=2, options={"SymmetricMode": True}).solve

    def potentials(self, conductivity: Tensor, currents: Tensor) -> Tensor:
        return _Adjoint.apply(self.values(conductivity), currents, self)


class Cholmod(SuperLU):
    """The analysis is kept."""

    def prepare(self, rows: Tensor, cols: Tensor) -> None:
        import cvxopt.cholmod

        _ByHand.prepare(self, rows, cols)
        self.kept = (self.rows <= self.cols).nonzero()[:, 0].numpy()
        self.lower = cvxopt.spmatrix(1.0, self.cols.numpy()[self.kept], self.rows.numpy()[self.kept])
        self.symbolic = cvxopt.cholmod.symbolic(self.lower)

    def factor(self, values: np.ndarray) -> Solve:
        import cvxopt.cholmod

        self.lower.V = cvxopt.matrix(values[self.kept])
        cvxopt.cholmod.numeric(self.lower, self.symbolic)

        def solve(b: np.ndarray) -> np.ndarray:
            cvxopt.cholmod.solve(self.symbolic, x := cvxopt.matrix(b))
            return np.asarray(x)

        return solve


PEERS = {"torch-sla": TorchSla, "SciPy, adjoint by hand": SuperLU, "CHOLMOD, adjoint by hand": Cholmod}
SCRIPTS = {OURS: fit} | {name: partial(fit, make_plate=plate) for name, plate in PEERS.items()}
JOB = Job("A conductivity field through a Poisson solve", load, SCRIPTS, "fit", 0.005)

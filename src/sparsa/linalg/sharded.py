"""CG on a `ShardedTensor`. Each rank works on its own rows, and all reach the same verdicts from the same sums."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from sparsa.distributed import products
from sparsa.distributed.ranks import local_rows, sharded_by_row
from sparsa.distributed.tensor import ShardedPattern, ShardedTensor
from sparsa.linalg.iterative import cg
from sparsa.linalg.krylov.convergence import Failure, converge, converge_in_each_row, tolerance_for
from sparsa.linalg.krylov.cycles import Operator
from sparsa.linalg.krylov.operators import is_jacobi
from sparsa.linalg.randomness import fixed_random
from sparsa.linalg.shapes import working_dtype
from sparsa.linalg.systems import Options
from sparsa.tensor import SparseTensor

_ASYMMETRY = 64  # roundings of a row's sum of magnitudes


class _Solver:
    def __init__(self, pattern: ShardedPattern, values: Tensor, options: Options) -> None:
        self.pattern, self.plan, self.values, self.options = pattern, pattern._plan, values, options
        with self._in_full_precision():
            self._require_hermitian()
        sizes = SparseTensor(pattern.local, values).diagonal(self.plan.own.start).to_dense().abs()[None, :, None]
        mean = self._total(sizes.sum(1, keepdim=True)) / max(pattern.shape[0], 1)
        mean = mean.where(mean > 0, 1)
        self.jacobi = sizes.where(sizes > 0, mean).reciprocal()
        self.weights = self.jacobi if is_jacobi(options.preconditioner) else mean.reciprocal()

    def _in_full_precision(self) -> torch.autocast:
        return torch.autocast(self.values.device.type, enabled=False)

    def _total(self, sums: Tensor) -> Tensor:
        dist.all_reduce(sums, group=self.pattern.mesh.get_group())
        return sums

    def _require_hermitian(self) -> None:
        """An entry's mirror image may be on another rank, so the matrix and its adjoint meet on a random vector."""
        plan, values = self.plan, self.values
        x = fixed_random(plan.owned, 1, values, self.pattern.mesh.get_local_rank())
        difference = products.matmul(plan, values, x) - products.transposed_matmul(plan, values.conj_physical(), x)
        sizes = products.matmul(plan, values.abs(), torch.ones_like(x.real))
        if self._total((difference.abs() > _ASYMMETRY * torch.finfo(values.dtype).eps * sizes).sum()):
            kind = "Hermitian" if values.is_complex() else "symmetric"
            raise torch.linalg.LinAlgError(f'the matrix is not {kind}, as "cg" needs: store both triangles')

    def _product(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return products.matmul(self.plan, self.values, x[0])[None]  # steps with a `total` pass no `out`

    def solve(self, b: Tensor, x0: Tensor | None) -> Tensor:
        def error(failure: Failure) -> Exception:
            cause = failure.cause("cg", "it is singular, not finite or not positive definite")
            return torch.linalg.LinAlgError(f"the matrix {cause}")

        operator = Operator(self._product, self.weights, self._total)
        tolerance = tolerance_for(b.dtype, self.pattern.shape[0], self.options.rtol, self.options.maxiter)
        solve = partial(converge, cg.cycle, operator, tolerance=tolerance, error=error)
        with self._in_full_precision():
            x = solve(b[None], x0=None if x0 is None else x0[None])
            if self.options.rtol is None:
                x = converge_in_each_row(
                    solve, operator._replace(precondition=self.jacobi), b[None], x, tolerance, error
                )
        return x[0]


class _Solve(torch.autograd.Function):
    """The gradient of `linalg/gradient.py`, whose products here exchange rows."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, b: Tensor, x0: Tensor | None, solver: _Solver) -> Tensor:
        ctx.solver, x = solver, solver.solve(b, x0)
        ctx.save_for_backward(values, x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        values, x = ctx.saved_tensors
        y = _Solve.apply(values, grad, None, ctx.solver)
        return products.sampled(ctx.solver.plan, -y, x.conj()) if ctx.needs_input_grad[0] else None, y, None, None


def solve_sharded(A: object, b: Any, method: str, x0: Any, options: Options) -> DTensor:
    """`solve` for a sharded matrix. `b` and `x0` are `DTensor`s, and the solution is sharded by row."""
    if not isinstance(A, ShardedTensor):
        raise TypeError("of what is sharded, solve takes a ShardedTensor itself, not its pattern or its transpose")
    if method not in ("auto", "cg"):
        raise ValueError(f'a ShardedTensor is solved by "cg" alone, not {method!r}')
    if len(A.shape) != 2 or A.shape[0] != A.shape[1]:
        raise ValueError(f"solve needs a square matrix, not shape {tuple(A.shape)}")
    size, mesh = A.shape[0], A.pattern.mesh
    own = local_rows(b, "b", size, mesh)
    guess = None if x0 is None else local_rows(x0, "x0", size, mesh).detach()
    if own.ndim > 2 or (x0 is not None and x0.shape != b.shape):
        raise ValueError(f"b must have shape ({size},) or ({size}, K), and x0 the same; b has {tuple(b.shape)}")
    dtype = torch.promote_types(A.values.dtype, own.dtype)
    values, shape = A.values.to(working_dtype(dtype, "solve")), (len(own), own.shape[1:].numel())
    columns, guess = (
        own.to(values.dtype).reshape(shape),
        None if guess is None else guess.to(values.dtype).reshape(shape),
    )
    x = _Solve.apply(values, columns, guess, _Solver(A.pattern, values.detach(), options))
    return sharded_by_row(x.reshape(own.shape).to(dtype), size, b.device_mesh)

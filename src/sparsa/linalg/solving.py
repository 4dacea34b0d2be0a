"""`solve`: the way in to every method."""

import functools
import math
import numbers
from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.entries import Sharded
from sparsa.kernels.memory import as_dtype
from sparsa.linalg.gradient import Inverse
from sparsa.linalg.krylov.operators import is_jacobi
from sparsa.linalg.methods import METHODS
from sparsa.linalg.shapes import Columns, as_systems, check_square, dense_operand, map_solve, working_dtype
from sparsa.linalg.systems import Options, Solver, Systems
from sparsa.linalg.triangular import Triangular
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.operation import operation
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import untraced


def checked_options(rtol: float | None, maxiter: int | None, preconditioner: object) -> Options:
    """The settings of a solve, if they make sense."""
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 < rtol < math.inf):
        raise ValueError(f"rtol must be a positive number or None, not {rtol!r}")
    if maxiter is not None and not (isinstance(maxiter, numbers.Integral) and maxiter >= 0):
        raise ValueError(f"maxiter must be a whole number, at least 0, or None, not {maxiter!r}")
    is_jacobi(preconditioner)  # refused whichever method is chosen
    return Options(None if rtol is None else float(rtol), None if maxiter is None else int(maxiter), preconditioner)


def _guess(x0: object, columns: Columns, like: Tensor) -> Tensor:
    guess = dense_operand(x0, "x0", like.device).detach()
    try:
        guess = guess.expand(columns.solution_shape)
    except RuntimeError:
        raise ValueError(
            f"x0 of shape {tuple(guess.shape)} does not broadcast to the solution's {columns.solution_shape}"
        ) from None
    return columns.fold(as_dtype(guess, like.dtype))


@operation(map_solve)
@untraced
def solve(
    A: SparseTensor,
    b: Tensor,
    *,
    method: str = "auto",
    rtol: float | None = None,
    x0: Tensor | None = None,
    maxiter: int | None = None,
    preconditioner: object = "jacobi",
) -> Tensor:
    """The `x` with `A @ x = b`, as `torch.linalg.solve`. The gradient for `A` falls on its stored entries.

    A singular or unconverged system raises `torch.linalg.LinAlgError`, which names the batch item and the cause.

    Args:
        A: `(..., N, N)`, real or complex.
        b: `(..., N, K)`, whose batch broadcasts with that of `A`; or vectors, `(N,)` or of shape `A.shape[:-1]`.
        method: `"cholesky"` or `"lu"`, which are direct; `"cg"`, `"minres"`, `"bicgstab"` or `"gmres"`; or `"auto"`,
            which chooses by the matrix and its device.
        rtol: A bound on `‖b - A @ x‖ / ‖b‖` for each column, in the solve and in those of its gradient.
        x0: Where an iterative method starts. It broadcasts to the shape of `x`.
        maxiter: The most steps that an iterative method takes.
        preconditioner: For an iterative method: `"jacobi"` or `None`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 4]]))
        >>> sparsa.linalg.solve(A, torch.tensor([1.0, 10])).tolist()
        [1.0, 2.0]
    """
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
    options = checked_options(rtol, maxiter, preconditioner)
    if isinstance(A, Sharded):
        from sparsa.linalg.sharded import solve_sharded  # DTensor is slow to import

        return solve_sharded(A, b, method, x0, options)
    check_square(A, "solve")
    return _solved(A, b, functools.partial(METHODS[method], options=options), x0)


def _solved(A: SparseTensor, b: Tensor, set_up: Callable[[Systems], Solver], x0: Tensor | None = None) -> Tensor:
    b = dense_operand(b, "b", A.device)
    dtype = torch.promote_types(A.dtype, b.dtype)
    working, columns = working_dtype(dtype, "a solve"), Columns(A.shape, b)
    pattern, values = as_systems(A, working)
    guess = None if x0 is None else _guess(x0, columns, values)
    x = Inverse(pattern, set_up).times(values, columns.fold(as_dtype(b, working)), x0=guess)
    return as_dtype(columns.unfold(x), dtype)


@operation(map_solve)
@untraced
def solve_triangular(A: SparseTensor, b: Tensor, *, upper: bool) -> Tensor:
    """The `x` with `A.triu() @ x = b`, or `A.tril() @ x = b`, by substitution. As in torch, the rest is not read.

    A zero on the diagonal raises `torch.linalg.LinAlgError`, as does a result that rounding has ruined.

    Args:
        A: `(..., N, N)`.
        b: As for `solve`.
        upper: Which triangle to read.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 4]]))
        >>> sparsa.linalg.solve_triangular(A, torch.tensor([[1.0], [10]]), upper=False).tolist()
        [[1.0], [2.0]]
    """
    check_square(A, "solve_triangular")
    A = unblocked(A)
    return _solved(A.triu() if upper else A.tril(), b, functools.partial(Triangular, upper=bool(upper)))

"""`factor`, for many solves with one matrix, and `logdet`."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.kernels.memory import as_dtype
from sparsa.linalg.automatic import direct
from sparsa.linalg.cholesky import cholesky_factors
from sparsa.linalg.determinant import LogDeterminant
from sparsa.linalg.direct import SquareFactors
from sparsa.linalg.gradient import Inverse
from sparsa.linalg.lu import LUFactors
from sparsa.linalg.shapes import Columns, as_systems, check_square, dense_operand, working_dtype
from sparsa.linalg.systems import Systems
from sparsa.ops.mapping import on_matrix
from sparsa.ops.operation import operation
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import untraced

_METHODS: dict[str, Callable[[Systems], SquareFactors]] = {
    "auto": direct,
    "cholesky": cholesky_factors,
    "lu": LUFactors,
}


class Factorization:
    """What `factor` returns. Gradients reach the values that it was made from.

    Attributes:
        shape: That of the matrices.
        dtype: Theirs too.

    Examples:
        >>> F = sparsa.linalg.factor(2 * sparsa.eye(2))
        >>> F.solve(torch.ones(2)).tolist()
        [0.5, 0.5]
    """

    def __init__(self, A: SparseTensor, set_up: Callable[[Systems], SquareFactors]) -> None:
        systems = as_systems(A, working_dtype(A.dtype, "a factorization"))
        self.shape, self.dtype = A.shape, A.dtype
        self._values = systems.values.clone()
        self._inverse = Inverse(systems.pattern, lambda systems: set_up(systems).probed())
        self._inverse.times(self._values, self._values.new_empty(systems.items, systems.size, 0))  # factor now

    def __repr__(self) -> str:
        return f"Factorization(shape={tuple(self.shape)}, dtype={self.dtype})"

    @untraced
    def solve(self, b: Tensor) -> Tensor:
        """The `x` with `A @ x = b`, checked as in `sparsa.linalg.solve`.

        Args:
            b: `(..., N, K)`, `(N,)` or of shape `A.shape[:-1]`.

        Examples:
            >>> sparsa.linalg.factor(sparsa.eye(2)).solve(torch.ones(3, 2, 1)).shape
            torch.Size([3, 2, 1])
        """
        b = dense_operand(b, "b", self._values.device)
        dtype, columns = torch.promote_types(self.dtype, b.dtype), Columns(self.shape, b)
        working = working_dtype(dtype, "a solve")
        x = self._inverse.times(as_dtype(self._values, working), columns.fold(as_dtype(b, working)))
        return as_dtype(columns.unfold(x), dtype)

    @untraced
    def logdet(self) -> Tensor:
        """`log det A`, as in `sparsa.linalg.logdet`.

        Examples:
            >>> sparsa.linalg.factor(sparsa.eye(2)).logdet()
            tensor(0.)
        """
        return as_dtype(LogDeterminant.apply(self._values, self._inverse).view(self.shape[:-2]), self.dtype)


def _refuse_to_map(*_: object, **__: object) -> None:
    raise ValueError("sparsa.vmap cannot map factor: give it the whole batch, or map solve")


@operation(_refuse_to_map)
@untraced
def factor(A: SparseTensor, *, method: str = "auto") -> Factorization:
    """A factorization of the values as they are now, with `solve(b)` and `logdet()`.

    A singular matrix raises `torch.linalg.LinAlgError`, which names the batch item.

    Args:
        A: `(..., N, N)`.
        method: `"cholesky"`, `"lu"`, or `"auto"` for the first if `A` is Hermitian and positive definite.

    Examples:
        >>> F = sparsa.linalg.factor(sparsa.from_dense(torch.tensor([[1.0, 0], [2, 4]])))
        >>> F.solve(torch.tensor([1.0, 10])).tolist()
        [1.0, 2.0]
    """
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, _METHODS))}, not {method!r}")
    check_square(A, "factor")
    return Factorization(A, _METHODS[method])


@operation(on_matrix)
@untraced
def logdet(A: SparseTensor) -> Tensor:
    """`log det A` for each matrix, as `torch.logdet`: NaN where a real determinant is negative.

    A singular matrix raises `torch.linalg.LinAlgError`. The gradient falls on the stored entries, and no dense inverse
    is made: it costs about two factorizations if `A` is positive definite, and otherwise `N` solves.

    Args:
        A: `(..., N, N)`. The result is `(...)`.

    Examples:
        >>> sparsa.linalg.logdet(2 * sparsa.eye(3)).exp()
        tensor(8.)
    """
    check_square(A, "logdet")
    return Factorization(A, direct).logdet()

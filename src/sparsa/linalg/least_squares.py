"""`lstsq`, and its derivatives."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.memory import packed
from sparsa.linalg.implicit import each_gradient, one_by_one
from sparsa.linalg.pseudoinverse import pseudoinverse_times
from sparsa.linalg.rectangles import scaled, times
from sparsa.linalg.shapes import Columns, check_matrices, dense_operand, map_solve
from sparsa.linalg.systems import Systems
from sparsa.ops.operation import operation
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import untraced
from sparsa.torch_internals.tangents import outer_tangents


class _Pseudoinverse(NamedTuple):
    """That of the matrices on `pattern`, or of their adjoints. Their entries are exact to within `eps`."""

    pattern: Pattern
    eps: float
    adjoint: bool = False

    @property
    def mH(self) -> "_Pseudoinverse":
        return self._replace(adjoint=not self.adjoint)

    def times(self, values: Tensor, b: Tensor) -> Tensor:
        return each_gradient(lambda b: _LeastSquares.apply(values, b, _Boxed(self)), b)

    def matrix_times(self, values: Tensor, x: Tensor) -> Tensor:
        return times(Systems(self.pattern, values), x, self.adjoint)


class _Boxed:
    """`torch.func` would look inside a tuple."""

    def __init__(self, inverse: _Pseudoinverse) -> None:
        self.inverse = inverse


class _LeastSquares(torch.autograd.Function):
    """`x = A⁺ b`. Its derivatives, at constant rank, are Golub and Pereyra's; they take three more solves."""

    @staticmethod
    def forward(values: Tensor, b: Tensor, boxed: _Boxed) -> Tensor:
        (pattern, eps, adjoint), b = boxed.inverse, packed(b.detach())
        (systems := Systems(pattern, packed(values.detach()))).require_finite()
        if not (b.numel() and pattern.nnz):
            return b.new_zeros(len(b), pattern.grid[-2 if adjoint else -1], b.shape[2])
        return pseudoinverse_times(systems, b, adjoint, eps)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, x: Tensor) -> None:
        ctx.inverse = inputs[2].inverse
        ctx.save_for_backward(*inputs[:2], x)
        ctx.save_for_forward(*inputs[:2], x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        """With `u = A⁺ᴴ x̄`: `b̄ = u`, and `Ā = -u xᴴ + (b - A x)(A⁺ u)ᴴ + (A⁺ᴴ x)(x̄ - Aᴴ u)ᴴ`."""
        (values, b, x), inverse = ctx.saved_tensors, ctx.inverse
        if not ctx.needs_input_grad[0]:
            return None, inverse.mH.times(values, grad), None
        u, back = inverse.mH.times(values, torch.cat([grad, x], 2)).tensor_split(2, 2)
        left = torch.cat([-u, b - inverse.matrix_times(values, x), back], 2)
        right = torch.cat([x, inverse.times(values, u), grad - inverse.mH.matrix_times(values, u)], 2)
        return Systems(inverse.pattern, values).outer(*((right, left) if inverse.adjoint else (left, right))), u, None

    @staticmethod
    def jvp(ctx: Any, d_values: Tensor, d_b: Tensor, _: None) -> Tensor:
        """With `y = Ȧᴴ A⁺ᴴ x`: `ẋ = y + A⁺ (ḃ - Ȧ x - A y + A⁺ᴴ Ȧᴴ (b - A x))`."""
        inverse, adjoint = ctx.inverse, ctx.inverse.mH
        with outer_tangents(ctx.saved_tensors) as (values, b, x):
            tilt = adjoint.matrix_times(d_values, b - inverse.matrix_times(values, x))
            back, tilted = adjoint.times(values, torch.cat([x, tilt], 2)).tensor_split(2, 2)
            y = adjoint.matrix_times(d_values, back)
            moved = inverse.matrix_times(d_values, x) + inverse.matrix_times(values, y)
            return y + inverse.times(values, d_b - moved + tilted)

    @staticmethod
    def vmap(info: Any, dims: tuple, *inputs: Any) -> tuple:
        return one_by_one(_LeastSquares.apply, info.batch_size, dims, inputs)


@operation(map_solve)
@untraced
def lstsq(A: SparseTensor, b: Tensor) -> Tensor:
    """Of the `x` that minimize `‖A @ x - b‖`, the one of least norm: `pinv(A) @ b`. `A` may have any shape and rank.

    Args:
        A: `(..., N, M)`.
        b: `(..., N, K)`, whose batch broadcasts with that of `A`; or vectors, `(N,)` or of shape `A.shape[:-1]`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 1], [1, 1], [0, 0]]))
        >>> sparsa.linalg.lstsq(A, torch.tensor([1.0, 3, 5])).tolist()
        [1.0, 1.0]
    """
    check_matrices(A, "lstsq")
    b = dense_operand(b, "b", A.device)
    dtype, given = torch.promote_types(A.dtype, b.dtype), Columns((*A.shape[:-1], A.shape[-2]), b)
    systems, scales = scaled(A, dtype, "lstsq")
    inverse = _Pseudoinverse(systems.pattern, torch.finfo(torch.promote_types(dtype, torch.float32)).eps)
    x = inverse.times(systems.values, given.fold(b.to(systems.values.dtype))) / scales[:, None]
    given.shape = (*given.shape[:-2], A.shape[-1], given.shape[-1])  # the solution has a row for each column of `A`
    return given.unfold(x).to(dtype)

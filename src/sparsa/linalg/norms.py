"""`norm` and `trace`."""

import math
import numbers
from collections.abc import Callable, Sequence

from torch import Tensor

from sparsa.arguments import as_dims
from sparsa.entries import check_matrix, check_sparse
from sparsa.errors import SparseEfficiencyError
from sparsa.linalg.shapes import working_dtype
from sparsa.linalg.spectra import svd
from sparsa.ops.convert.storage import unblocked, without_repeats
from sparsa.ops.mapping import Axis, on_matrix, shifted
from sparsa.ops.operation import operation
from sparsa.tensor import SparseTensor

Order = float | str | None
Dims = int | Sequence[int] | None


def _power(sizes: Tensor, exponent: float) -> Tensor:
    """`sizes ** exponent`, where 0 gives 0 and has no slope."""
    return sizes if exponent == 1 else sizes.where(is_positive := sizes != 0, 1).pow(exponent) * is_positive


def _vector_norm(A: SparseTensor, order: float, dims: tuple[int, ...]) -> Tensor:
    """It keeps the dimensions."""

    def total(values: Tensor) -> Tensor:
        return A.with_values(values).sum(dims, keepdim=True)

    if order == 2:
        return _power(total((A.values.conj() * A.values).real), 0.5)
    sizes = A.values.abs()
    if math.isinf(order):
        return A.with_values(sizes).amax(dims, True) if order > 0 else A.with_values(sizes).amin(dims, True)
    if order == 0:
        return total(sizes != 0).to(sizes.dtype)
    norms = _power(total(_power(sizes, order)), 1 / order)
    return norms if order > 0 else norms * (total(sizes != 0) == math.prod([A.shape[dim] for dim in dims]))


def _matrix_norm(A: SparseTensor, order: float | str, dims: tuple[int, ...]) -> Tensor:
    """It keeps the dimensions."""
    shape = [1 if dim in dims else size for dim, size in enumerate(A.shape)]
    if order in (-2, "nuc"):
        raise SparseEfficiencyError(f"the norm of order {order!r} takes every singular value: use A.to_dense()")
    if order not in ("fro", 1, -1, 2, math.inf, -math.inf):
        raise ValueError(f'the order of a matrix norm must be "fro", 1, -1, 2, inf or -inf, not {order!r}')
    if isinstance(order, str) or 0 in (A.shape[dims[0]], A.shape[dims[1]]):
        return _vector_norm(A, 2, dims)
    if order == 2:
        matrices = A.with_dense_dim(0).permute(*(dim for dim in range(A.ndim) if dim not in dims), *dims)
        return svd(matrices, 1)[1].reshape(shape)
    summed, across = dims[::-1] if math.isinf(order) else dims
    sums = _vector_norm(A, 1, (summed,))
    return sums.amax(across, keepdim=True) if order > 0 else sums.amin(across, keepdim=True)


def _map_norm(
    axis: Axis, call: Callable, A: SparseTensor, ord: Order = None, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    return call(axis.whole_of(A), ord, shifted(dim, A.ndim, range(A.ndim)), keepdim)


@operation(_map_norm)
def norm(A: SparseTensor, ord: Order = None, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`torch.linalg.norm(A.to_dense(), ord, dim, keepdim)`, as a dense tensor.

    Args:
        ord: Over one dimension, any number `p` for `(Σ |a|ᵖ)^(1/p)`, with 0 and `±inf` as in torch. Over two, `"fro"`,
            2, `±1` or `±inf`. By default, the root of the sum of squares.
        dim: One dimension or two. By default all, of which there may be more only if `ord` is `None`.
        keepdim: Whether they stay, with size 1.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[3.0, 0], [-4, 0]]))
        >>> sparsa.linalg.norm(A).item(), sparsa.linalg.norm(A, 1, dim=1).tolist()
        (5.0, [3.0, 4.0])
    """
    check_sparse(A)
    dims, dtype = tuple(range(A.ndim)) if dim is None else as_dims(dim, A.ndim), A.dtype
    A = without_repeats(unblocked(A.to(working_dtype(dtype, "norm"))))
    if ord is not None and not isinstance(ord, (str, numbers.Real)):
        raise TypeError(f"ord must be a number, a name or None, not {ord!r}")
    if ord is None:
        norms = _vector_norm(A, 2, dims)
    elif len(dims) == 2:
        norms = _matrix_norm(A, ord, dims)
    elif len(dims) == 1 and not isinstance(ord, str):
        norms = _vector_norm(A, ord, dims)
    else:
        raise ValueError(
            f"a norm of order {ord!r} cannot be taken over dimensions {dims} of {tuple(A.shape)}: pass dim"
        )
    return (norms if keepdim else norms.squeeze(dims)).to(dtype.to_real())


@operation(on_matrix)
def trace(A: SparseTensor) -> Tensor:
    """`Σ A[..., i, i]` for each matrix, as a dense tensor of shape `(*batch, *dense_shape)`.

    Examples:
        >>> sparsa.linalg.trace(sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]])))
        tensor(4.)
    """
    check_sparse(A)
    check_matrix(A, "trace")
    return A.diagonal().sum(A.sparse_dim - 2)

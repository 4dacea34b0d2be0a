"""Replacing a diagonal of each matrix, and comparing it with its transpose."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcasts_to
from sparsa.entries import check_matrix
from sparsa.kernels.memory import require_room
from sparsa.kernels.plans import take
from sparsa.ops.arithmetic.pairing import combined, overlaid
from sparsa.ops.convert.storage import coalesce, unblocked
from sparsa.ops.mapping import Axis, of_rank
from sparsa.ops.operands import as_values_of, is_zero
from sparsa.ops.operation import operation
from sparsa.ops.shape.dimensions import matrix_transpose
from sparsa.ops.shape.joining import appended
from sparsa.ops.shape.triangles import diagonal_length, off_diagonal, on_diagonals
from sparsa.ops.structure import is_modest
from sparsa.pattern import Pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import IndexMap, arange, index_map
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _map_with_diagonal(axis: Axis, call: Callable, A: Any, values: Any, offset: int = 0) -> Any:
    check_matrix(A, "with_diagonal")
    if not isinstance(values, (int, float, complex)):
        values = of_rank(axis.whole_of(as_values_of(A, values), True), A.ndim)
    return call(axis.whole_of(A), values, offset)


@operation(_map_with_diagonal)
@untraced
def with_diagonal(A: SparseTensor, values: Tensor | SparseTensor | complex, offset: int = 0) -> SparseTensor:
    """`A` with `out[..., i, i + offset] = values[..., i]`, whatever was stored there, in the type of `A`.

    Each position of the diagonal is stored once; but the number 0 stores none. Other entries keep their repeats.

    Args:
        values: A number, or a tensor that broadcasts to `(*batch, length, *dense_shape)`.
        offset: Positive ones are above the main diagonal.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[0.0, 1], [2, 3]]))
        >>> A.with_diagonal([7, 8]).to_dense().tolist()
        [[7.0, 1.0], [2.0, 8.0]]
    """
    check_matrix(A, "with_diagonal")
    A, offset = unblocked(A), operator.index(offset)
    if is_zero(values):
        return off_diagonal(A, offset)
    grid, line = A.pattern.grid, as_values_of(A, values)
    shape = (*grid[:-2], diagonal_length(grid[-2], grid[-1], offset), *A.dense_shape)
    if not broadcasts_to(line.shape, shape):
        raise ValueError(f"values of shape {tuple(line.shape)} do not broadcast to the diagonal, of shape {shape}")
    require_room(f"a diagonal of shape {shape}", math.prod(shape) * line.itemsize, A.device)
    D = on_diagonals(grid, (offset,), line.expand(shape))
    return overlaid(coalesce(A), D) if A.pattern.is_increasing else appended(off_diagonal(A, offset), D)


def _mirror(pattern: Pattern) -> tuple[IndexMap | None]:
    """For a coalesced pattern that is its own transpose, the entry across the diagonal from each."""
    *batch, down, across = range(pattern.sparse_dim)
    if not (pattern.nnz and is_modest(math.prod(pattern.grid[:-1]), pattern.nnz)):
        return (None,)
    by_rows, by_cols = (pattern.plans.groups(pattern.key([*batch, dim])) for dim in (down, across))
    order, (rows, cols) = (
        arange(pattern.nnz, by_rows.indptr) if by_cols.order is None else by_cols.order,
        pattern.columns([down, across]),
    )
    is_mirrored = torch.equal(by_rows.indptr, by_cols.indptr) and torch.equal(take(rows, order), cols)
    return (index_map(order, pattern.nnz, distinct=True) if is_mirrored else None,)


@operation()
@untraced
def is_symmetric(A: SparseTensor, *, rtol: float = 0.0, atol: float = 0.0) -> bool:
    """Whether every matrix equals its transpose. A stored zero equals an unstored one, and NaN equals nothing.

    Args:
        rtol: With `atol`, the difference that `torch.allclose` would allow. By default, none.
        atol: Likewise.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.is_symmetric(), (A + A.T).is_symmetric()
        (False, True)
    """
    check_matrix(A, "is_symmetric")
    if A.pattern.shape[-2] != A.pattern.shape[-1]:
        return False
    agree = functools.partial(torch.isclose, rtol=rtol, atol=atol) if rtol or atol else torch.eq
    with torch.no_grad():
        A = coalesce(unblocked(A))
        if (mirror := A.pattern.derive(_mirror)[0]) is not None:
            return bool(agree(A.values, gather(A.values, *mirror)).all())
        return bool(combined(A, matrix_transpose(A), agree).values.all())

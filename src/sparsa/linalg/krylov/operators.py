"""Sparse matrices as the maps that iterative methods take."""

import torch
from torch import Tensor

from sparsa.kernels.memory import packed
from sparsa.linalg.systems import Systems
from sparsa.primitives.recurrences import Map, product_map


def product_of(systems: Systems, adjoint: bool = False, is_repeated: bool = True) -> Map:
    """`A @ x` or `A.mH @ x`, for plain tensors. The matrices need not be square."""
    pattern = systems.pattern
    *batch, row, col = range(pattern.sparse_dim)
    keys = pattern.key([*batch, row]), pattern.key([*batch, col])
    values = packed(systems.values.conj() if adjoint else systems.values)
    return product_map(pattern.plans.rows(*(keys[::-1] if adjoint else keys)), values, systems.items, is_repeated)


def absolute_sums(systems: Systems, adjoint: bool = False) -> Tensor:
    """The sum of the magnitudes in each row, or each column, as `(items, count, 1)`."""
    sizes = systems.values.abs()
    ones = sizes.new_ones(systems.items, systems.pattern.grid[-2 if adjoint else -1], 1)
    return product_of(systems._replace(values=sizes), adjoint, is_repeated=False)(ones)


def diagonal_of(systems: Systems) -> Tensor:
    """`(items, size, 1)`."""
    return systems.matrix.diagonal().to_dense().reshape(systems.items, -1, 1)


def is_jacobi(preconditioner: object) -> bool:
    """Whether the user's choice is "jacobi" rather than `None`."""
    if preconditioner is not None and not (isinstance(preconditioner, str) and preconditioner == "jacobi"):
        raise ValueError(f'preconditioner must be "jacobi" or None, not {preconditioner!r}')
    return preconditioner is not None


def inverted(sizes: Tensor) -> Tensor:
    """`1 / sizes`, where a zero counts as the largest of its item."""
    largest = sizes.abs().amax(1, keepdim=True)
    return sizes.where(sizes != 0, largest.where(largest != 0, 1)).reciprocal()


def weights_of(systems: Systems, preconditioner: object = "jacobi", is_positive: bool = True) -> Tensor:
    """A diagonal preconditioner. With `None` it is one number for each item, which only keeps the sums in range."""
    diagonal = diagonal_of(systems)
    diagonal = diagonal.abs() if is_positive else diagonal
    if not is_jacobi(preconditioner):
        return inverted(absolute_sums(systems).amax(1, keepdim=True)).expand(diagonal.shape).contiguous()
    return (
        diagonal.reciprocal()
        if diagonal.all()
        else inverted(torch.where(diagonal != 0, diagonal, absolute_sums(systems)))
    )

"""Sparse matrices as the maps that iterative methods take."""

import torch
from torch import Tensor

from sparsa.kernels.memory import packed
from sparsa.kernels.plans import Key, Plans
from sparsa.linalg.systems import Systems
from sparsa.pattern import Pattern
from sparsa.primitives.indices import true_positions
from sparsa.primitives.recurrences import Map, product_map
from sparsa.torch_internals import structural


def product_of(systems: Systems, adjoint: bool = False, is_repeated: bool = True) -> Map:
    """`A @ x` or `A.mH @ x`, for plain tensors. The matrices need not be square. See `product_map`."""
    pattern, keys = systems.pattern, systems.pattern.line_keys()
    values = packed(systems.values.conj() if adjoint else systems.values)
    return product_map(pattern.plans.rows(*(keys[::-1] if adjoint else keys)), values, systems.items, is_repeated)


def absolute_sums(systems: Systems, adjoint: bool = False) -> Tensor:
    """The sum of the magnitudes in each row, or each column, as `(items, count, 1)`."""
    sizes = systems.values.abs()
    ones = sizes.new_ones(systems.items, systems.pattern.grid[-2 if adjoint else -1], 1)
    return product_of(systems._replace(values=sizes), adjoint, is_repeated=False)(ones)


def _diagonal_places(plans: Plans, rows: Key, cols: Key) -> tuple[Tensor, Tensor]:
    entries = true_positions(plans.ids(rows) == plans.ids(cols)).long()
    return entries, plans.ids(rows)[entries].long()


@structural
def diagonal_places(pattern: Pattern) -> tuple[Tensor, Tensor]:
    """The entries on the diagonal of square matrices, and their rows, counted through the batch."""
    return pattern.plans.kept(_diagonal_places, *pattern.line_keys())


def diagonal_of(systems: Systems) -> Tensor:
    """`(items, size, 1)`."""
    (entries, rows), values, count = diagonal_places(systems.pattern), systems.values, systems.items * systems.size
    stored = values.index_select(0, entries)
    whole = stored if len(rows) == count else values.new_zeros(count).index_add(0, rows, stored)
    return whole.reshape(systems.items, systems.size, 1)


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

"""Validation of indices, as an operator so that a compiled graph can hold it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsa.kernels.backends import backend
from sparsa.kernels.memory import empty, index_dtype
from sparsa.primitives.wiring import constant


def _checked(indices: Tensor, shape: Sequence[int]) -> Tensor:
    coords = empty(indices.shape, indices, index_dtype(max(shape, default=0)))
    if not backend(indices).copy_checked(indices, shape, coords):
        wide = indices.long()
        entry, dim = ((wide < 0) | (wide >= wide.new_tensor(shape)[:, None])).T.nonzero()[0].tolist()
        raise IndexError(
            f"entry {entry} at {tuple(wide[:, entry].tolist())} is outside shape {tuple(shape)}: "
            f"index {int(wide[dim, entry])} in dimension {dim} must be at least 0 and less than {shape[dim]}"
        )
    return coords


checked_indices: Any = constant(
    "checked_indices(Tensor indices, SymInt[] shape) -> Tensor",
    _checked,
    lambda indices, shape: indices.new_empty(indices.shape, dtype=index_dtype(max(shape, default=0))),
)

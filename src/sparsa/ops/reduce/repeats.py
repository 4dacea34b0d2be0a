"""Entries that share a position."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparsa.ops.convert import storage
from sparsa.ops.mapping import on_whole
from sparsa.ops.operation import operation
from sparsa.ops.reduce.preparation import merged, reduction_name

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


@operation(on_whole)
def coalesce(A: SparseTensor, reduce: str = "sum") -> SparseTensor:
    """Sort the entries by their coordinates and merge repeats. Stored zeros stay.

    Args:
        reduce: "sum", which keeps the tensor's meaning; or "mean", "max", "min" or "prod". Ties share the gradient.

    Examples:
        >>> A = sparsa.from_coo([[1, 0, 1], [0, 0, 0]], [1.0, 2, 4])
        >>> A.coalesce().values.tolist(), A.coalesce("max").values.tolist()
        ([2.0, 5.0], [2.0, 4.0])
    """
    if reduce == "sum":
        return storage.coalesce(A)
    return merged(A, reduction_name(reduce, ["sum", "mean", "amax", "amin", "prod"]))


@operation()
def has_repeats(A: SparseTensor) -> bool:
    """Whether some position is stored more than once. The pattern remembers the answer.

    Examples:
        >>> sparsa.from_coo([[1, 0, 1], [0, 0, 0]]).has_repeats()
        True
    """
    return storage.has_repeats(A.pattern)

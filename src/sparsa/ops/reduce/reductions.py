"""Reductions: over all elements as torch's are, and over the stored entries alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

import torch
from torch import Tensor

from sparsa.ops.mapping import Axis, shifted
from sparsa.ops.operands import cast
from sparsa.ops.operation import operation, prepared
from sparsa.ops.reduce.preparation import Dims, prepare_reduction, reduced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

DType = torch.dtype | None


class _Bound(Protocol):
    @overload
    def __call__(
        self, dim: Dims = None, keepdim: bool = False, *, sparse: Literal[False] = False, dtype: DType = None
    ) -> Tensor: ...
    @overload
    def __call__(
        self, dim: Dims = None, keepdim: bool = False, *, sparse: Literal[True], dtype: DType = None
    ) -> SparseTensor: ...
    @overload
    def __call__(
        self, dim: Dims = None, keepdim: bool = False, *, sparse: bool, dtype: DType = None
    ) -> Tensor | SparseTensor: ...


class Reduction(Protocol):
    """`sum` and its like, to a type checker."""

    def __call__(self, A: SparseTensor, dim: Dims = None, *, sparse: bool = False, dtype: DType = None) -> Any: ...
    def __get__(self, A: object, owner: type | None = None) -> _Bound: ...


def map_reduction(axis: Axis, call: Callable, A: Any, dim: Dims = None, *args: Any, **kwargs: Any) -> Any:
    """The rule under `vmap` of a reduction over all elements."""
    whole = A.whole if A.ndim else A.whole.unsqueeze(1)
    return call(whole, shifted(dim, max(A.ndim, 1), range(max(A.ndim, 1))), *args, **kwargs)


def _define(name: str, what: str, example: str) -> Reduction:
    def reduction(
        A: SparseTensor, dim: Dims = None, keepdim: bool = False, *, sparse: bool = False, dtype: DType = None
    ) -> Any:
        if dtype is not None:
            return cast(reduction(cast(A, dtype), dim, keepdim, sparse=sparse), dtype)
        return prepared(prepare_reduction, (name, dim, keepdim, sparse), A)(A)

    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = f"""The {what} over `dim`, unstored zeros included: `A.to_dense().{name}(dim, keepdim)`.

    Args:
        dim: A dimension or several, sparse or dense. By default, all.
        keepdim: Whether they stay, with size 1.
        sparse: Whether the result is sparse. By default it is dense.
        dtype: The type to compute in.

    Examples:
        >>> sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]])).{name}(1)
        tensor({example})
    """
    return operation(map_reduction, [getattr(torch, name)])(reduction)  # type: ignore[return-value]


sum = _define("sum", "sum", "[1., 5.]")
mean = _define("mean", "mean", "[0.5000, 2.5000]")
prod = _define("prod", "product", "[0., 6.]")
amax = _define("amax", "maximum", "[1., 3.]")
amin = _define("amin", "minimum", "[0., 2.]")


def _map_reduce(axis: Axis, call: Callable, A: Any, name: str, dim: Dims = None, *args: Any, **kwargs: Any) -> Any:
    return call(A.whole, name, shifted(dim, A.ndim, range(A.sparse_dim)), *args, **kwargs)


@overload
def reduce(
    A: SparseTensor, name: str, dim: Dims = None, keepdim: bool = False, *, sparse: Literal[False] = False
) -> Tensor: ...
@overload
def reduce(
    A: SparseTensor, name: str, dim: Dims = None, keepdim: bool = False, *, sparse: Literal[True]
) -> SparseTensor: ...
@overload
def reduce(
    A: SparseTensor, name: str, dim: Dims = None, keepdim: bool = False, *, sparse: bool
) -> Tensor | SparseTensor: ...
@operation(_map_reduce)
def reduce(A: SparseTensor, name: str, dim: Dims = None, keepdim: bool = False, *, sparse: bool = False) -> Any:
    """A reduction of the stored entries over `dim`, by default all sparse dimensions. A repeat counts on its own.

    A group with no entries gives 0; but -1 for "argmax" and "argmin", and -inf for "logsumexp". Ties share the
    gradient evenly.

    Args:
        name: "sum", "mean", "prod", "max", "min", "logsumexp" or "count"; "var" or "std", which divide by the count
            itself; or "argmax" or "argmin", which give the lowest winning coordinate, row-major over several.
        dim: A dimension or several, sparse or dense.
        keepdim: Whether they stay, with size 1.
        sparse: Whether the result is sparse, and stores just the groups with entries. By default it is dense.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.reduce("min", 1).tolist()
        [1.0, 2.0]
    """
    return reduced(A, name, dim, keepdim, sparse, True)

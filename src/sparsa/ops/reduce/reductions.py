"""Reductions: over all elements as torch's are, and over the stored entries alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

import torch
from torch import Tensor

from sparsa.arguments import as_dims
from sparsa.entries import wrap
from sparsa.ops.arithmetic.entrywise import fills_in
from sparsa.ops.convert.storage import coalesce, has_repeats, unblocked
from sparsa.ops.mapping import Axis, shifted
from sparsa.ops.operands import cast, check_dense_result
from sparsa.ops.operation import operation, prepared
from sparsa.ops.reduce.groups import REDUCERS, Groups
from sparsa.ops.shape.dimensions import value_dim, with_shapes
from sparsa.ops.structure import by_position, occupied

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

Dims = int | Sequence[int] | None
DType = torch.dtype | None


_OTHER_NAMES = {
    "add": "sum",
    "max": "amax",
    "min": "amin",
    "smax": "amax",
    "smin": "amin",
    "smean": "mean",
    "sprod": "prod",
}


def reduction_name(name: Any, known: Sequence[str]) -> str:
    """The name of a reduction, as torch, PyG or DGL spell it."""
    standard = _OTHER_NAMES.get(name, name)
    if standard not in known:
        raise ValueError(f"unknown reduction {name!r}: expected one of {', '.join(n.removeprefix('a') for n in known)}")
    return standard


def _prepare(A: SparseTensor, *options: Any) -> Callable[[SparseTensor], Any]:
    name, dim, keepdim, sparse, stored_only = options
    split, full_shape, is_inexact = A.sparse_dim, A.shape, A.dtype.is_floating_point or A.dtype.is_complex
    dims: Sequence[int]
    if stored_only:
        name, dims = reduction_name(name, list(REDUCERS)), range(split) if dim is None else as_dims(dim, A.ndim)
    else:
        dims = (() if dim is None else as_dims(dim, max(A.ndim, 1))[: A.ndim]) or range(A.ndim)
    if name == "mean" and not is_inexact:
        raise TypeError(f"mean needs floating-point or complex values, not {A.dtype}: convert them with .to()")
    if A.blocksize is not None and (name != "sum" or sparse):
        return _after(unblocked, options)
    is_linear = name in ("sum", "mean") and (is_inexact or A.dtype == torch.int64)
    if not (stored_only or is_linear) and has_repeats(A.pattern):
        return _after(coalesce, options)
    if not (is_inexact or A.dtype == torch.int64 or name in ("amax", "amin")):
        return _after(lambda A: wrap(A.pattern, A.values.long()), options)
    kept = [dim for dim in range(split) if dim not in dims]
    shape = [1 if dim in dims else size for dim, size in enumerate(full_shape) if keepdim or dim not in dims]
    axes = [value_dim(A, dim) for dim in dims if dim >= split - (2 if A.blocksize else 0)]
    size, inner = None if stored_only else math.prod([full_shape[dim] for dim in dims]), A.values.shape[1:]
    if sparse:
        if name in ("mean", "prod") and size == 0:
            raise fills_in(f"the {name} over a dimension of size 0")

        def to_sparse(A: SparseTensor) -> SparseTensor:
            (pattern, ids), new_split = occupied(A.pattern, kept), split if keepdim else len(kept)
            result = wrap(pattern, REDUCERS[name](Groups(ids, axes, inner, size))(A.values))
            return with_shapes(result, shape[:new_split], shape[new_split:])

        return to_sparse
    check_dense_result(shape, "pass sparse=True", A)
    ids = by_position(A.pattern, kept)
    reduced = REDUCERS[name](Groups(ids, axes, inner, size))
    if A.blocksize is not None and split - 2 in kept and split - 1 in kept:
        grid, last = [A.pattern.grid[dim] for dim in kept], len(kept)
        return lambda A: reduced(A._values).unflatten(0, grid).transpose(last - 1, last).reshape(shape)
    if not axes and [ids.key[-1], *inner] == shape:
        return lambda A: reduced(A._values)
    return lambda A: reduced(A._values).reshape(shape)


def _after(change: Callable[[SparseTensor], SparseTensor], options: tuple) -> Callable[[SparseTensor], Any]:
    """The reduction of the tensor held in another way."""
    return lambda A: prepared(_prepare, options, changed := change(A))(changed)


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


def _map_reduction(axis: Axis, call: Callable, A: Any, dim: Dims = None, *args: Any, **kwargs: Any) -> Any:
    whole = A.whole if A.ndim else A.whole.unsqueeze(1)
    return call(whole, shifted(dim, max(A.ndim, 1), range(max(A.ndim, 1))), *args, **kwargs)


def _define(name: str, what: str, example: str) -> Reduction:
    def reduction(
        A: SparseTensor, dim: Dims = None, keepdim: bool = False, *, sparse: bool = False, dtype: DType = None
    ) -> Any:
        if dtype is not None:
            return cast(reduction(cast(A, dtype), dim, keepdim, sparse=sparse), dtype)
        return prepared(_prepare, (name, dim, keepdim, sparse, False), A)(A)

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
    return operation(_map_reduction, [getattr(torch, name)])(reduction)  # type: ignore[return-value]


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
    """The sum, mean, prod, max or min of the stored entries over `dim`, by default all sparse dimensions.

    A repeat counts on its own, and a group with no entries gives 0. Ties share the gradient evenly.

    Args:
        name: "sum", "mean", "prod", "max" or "min".
        dim: A dimension or several, sparse or dense.
        keepdim: Whether they stay, with size 1.
        sparse: Whether the result is sparse. By default it is dense.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.reduce("min", 1).tolist()
        [1.0, 2.0]
    """
    return prepared(_prepare, (name, dim, keepdim, sparse, True), A)(A)

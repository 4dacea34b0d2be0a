"""Torch's other reductions: winners, truth, counts and spread. Unstored zeros count."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

import torch
from torch import Tensor

from sparsa.arguments import as_dim
from sparsa.entries import Entries
from sparsa.ops.arithmetic import binary
from sparsa.ops.convert.storage import to_dense
from sparsa.ops.mapping import Axis, broadcasting
from sparsa.ops.operands import may_need_gradient
from sparsa.ops.operation import operation
from sparsa.ops.reduce.preparation import Dims, reduced
from sparsa.ops.reduce.reductions import map_reduction

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

_EXAMPLE = "sparsa.from_dense(torch.tensor([[-1.0, 0], [2, 3]]))"
_DIMS = "A dimension or several, sparse or dense. By default, all."
_SHARED = """keepdim: Whether what is reduced stays, with size 1.
        sparse: Whether the result is sparse. By default it is dense."""


class _Bound(Protocol):
    @overload
    def __call__(
        self, dim: Dims = None, keepdim: bool = False, *, sparse: Literal[False] = False, **options: float
    ) -> Tensor: ...
    @overload
    def __call__(
        self, dim: Dims = None, keepdim: bool = False, *, sparse: Literal[True], **options: float
    ) -> SparseTensor: ...


class Summary(Protocol):
    """`argmax`, `var` and their like, to a type checker."""

    def __get__(self, A: object, owner: type | None = None) -> _Bound: ...


def _named(function: Callable, name: str, rule: Callable, what: str, arguments: str, result: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""{what} Unstored zeros count, as in `A.to_dense().{name}(dim)`.

    Args:
        {arguments}
        {_SHARED}

    Examples:
        >>> {_EXAMPLE}.{name}(1){".values" * (name in ("max", "min"))}
        tensor({result})
    """
    return operation(rule, [getattr(torch, name)])(function)


def _define(name: str, what: str, result: str) -> Summary:
    def summary(A: SparseTensor, dim: Dims = None, keepdim: bool = False, *, sparse: bool = False) -> Any:
        if name in ("any", "all") and isinstance(dim, (tuple, list)) and not dim:  # for these torch reduces nothing
            return summary(A.unsqueeze(0), 0, sparse=sparse)
        return reduced(A, name, dim, keepdim, sparse)

    return _named(summary, name, map_reduction, what, f"dim: {_DIMS}", result)


def _define_place(name: str, what: str, result: str) -> Summary:
    def place(A: SparseTensor, dim: Dims = None, keepdim: bool = False, *, sparse: bool = False) -> Any:
        return reduced(A, name, dim, keepdim, sparse)

    what = f"The position of the first {what} element along `dim`, or of the first NaN."
    return _named(place, name, map_reduction, what, "dim: Sparse or dense. By default, that of `A.flatten()`.", result)


def _define_spread(name: str, what: str, result: str) -> Summary:
    def spread(
        A: SparseTensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *,
        correction: float | None = None, sparse: bool = False,
    ) -> Any:  # fmt: skip
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        if unbiased is not None and correction is not None:
            raise TypeError(f"{name} takes either unbiased or correction, not both")
        correction = float(unbiased is None or unbiased) if correction is None else correction
        return reduced(A, name, dim, keepdim, sparse, False, (correction,))

    def rule(axis: Axis, call: Callable, A: Any, dim: Dims = None, *args: Any, **kwargs: Any) -> Any:
        return map_reduction(axis, call, A, *((None, dim) if isinstance(dim, bool) else (dim,)), *args, **kwargs)

    arguments = f"""dim: {_DIMS}
        unbiased: `False` means `correction=0`.
        correction: What is taken off the count before dividing by it: 1 by default, where NumPy's `ddof` is 0."""
    return _named(spread, name, rule, what, arguments, result)


def _define_extreme(name: str, of_two: Callable, result: str) -> Callable[..., Any]:
    def extreme(
        A: SparseTensor, dim: Any = None, keepdim: bool = False, *, sparse: bool = False, other: Any = None
    ) -> Any:
        if other is not None and dim is not None:
            raise TypeError(f"{name} takes either dim or other, not both")
        if other is not None or isinstance(dim, (Entries, Tensor)):
            return of_two(A, dim if other is None else other)
        if dim is None:
            return reduced(A, f"a{name}", None, keepdim, sparse)
        return along(A, as_dim(dim, builtins.max(A.ndim, 1)), keepdim, sparse)

    def along(A: SparseTensor, *options: Any) -> Any:
        values = reduced(A, f"first_{name}" if may_need_gradient(A.values) else f"a{name}", *options)
        return getattr(torch.return_types, name)((values, reduced(A, f"arg{name}", *options)))

    def rule(axis: Axis, call: Callable, A: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(other := kwargs.get("other") if dim is None else dim, (Entries, Tensor)):
            return broadcasting(0, 0)(axis, of_two, A, other)
        whole = A.whole if A.ndim else A.whole.unsqueeze(1)
        if dim is None:
            return map_reduction(axis, getattr(type(whole), f"a{name}"), A, None, *args, **kwargs)
        return call(whole, as_dim(dim, whole.ndim - 1) + 1, *args, **kwargs)

    what = f"The {name}imum of all elements; or along `dim`, its `values` and first `indices`."
    arguments = f"""dim: Sparse or dense. A tensor here is `other`.
        other: Give `{name}imum(A, other)` instead."""
    return _named(extreme, name, rule, what, arguments, result)


any = _define("any", "Whether some element over `dim` is not zero.", "[True, True]")
all = _define("all", "Whether no element over `dim` is zero.", "[False,  True]")
count_nonzero = _define("count_nonzero", "How many elements over `dim` are not zero.", "[1, 2]")
argmax = _define_place("argmax", "greatest", "[1, 1]")
argmin = _define_place("argmin", "least", "[0, 0]")
var = _define_spread("var", "The variance over `dim`.", "[0.5000, 0.5000]")
std = _define_spread("std", "The standard deviation over `dim`.", "[0.7071, 0.7071]")
max = _define_extreme("max", binary.maximum, "[0., 3.]")
min = _define_extreme("min", binary.minimum, "[-1.,  2.]")


@operation()
def item(A: SparseTensor) -> int | float | complex:
    """The one element of `A`, as a Python number.

    Examples:
        >>> sparsa.eye(2)[:1, 1:].item()
        0.0
    """
    if math.prod(A.shape) != 1:
        raise ValueError(f"item needs a tensor of one element, not of shape {tuple(A.shape)}: index or reduce it first")
    return to_dense(A).item()

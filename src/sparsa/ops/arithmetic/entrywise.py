"""Functions of each element that keep zero at zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate

import torch
from torch import Tensor
from torch.nn import functional

from sparsa.entries import checked_values, wrap
from sparsa.errors import SparseEfficiencyError
from sparsa.ops.convert.storage import without_repeats
from sparsa.ops.mapping import with_numbers
from sparsa.ops.operation import operation
from sparsa.torch_internals import structural, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

LINEAR = "neg conj conj_physical real imag deg2rad rad2deg".split()
MAKE_FLOATS = "deg2rad rad2deg".split()  # repeats of integers wrap, and of bools saturate, before they become floats
KEEP_ZERO = """abs angle asin asinh atan atanh ceil erf erfinv expm1 floor frac isinf isnan log1p relu round sgn sign
    signbit sin sinh sqrt square tan tanh trunc""".split()
ACTIVATIONS = "celu elu gelu hardshrink hardswish leaky_relu mish relu6 selu silu softshrink softsign".split()
DEPEND_ON_ARGUMENTS = "clamp clamp_max clamp_min nan_to_num".split()
FILL = "acos cos cosh erfc exp exp2 isfinite log log10 log2 logical_not reciprocal rsqrt sigmoid".split()


def fills_in(what: str) -> SparseEfficiencyError:
    """The error for an operation that is not zero where nothing is stored."""
    return SparseEfficiencyError(
        f"{what} is not zero where nothing is stored, so it would fill the tensor in: apply it to A.to_dense(), "
        "or to the stored entries alone with A = A.coalesce(); A.with_values(f(A.values))"
    )


@structural
def check_keeps_zero(what: str, function: Callable[[Tensor], Tensor], like: Tensor, *arguments: object) -> None:
    """Refuse a function that is not zero at zero. Unless it has tensors among its `arguments`, no device is asked."""
    device = next((argument.device for argument in arguments if isinstance(argument, Tensor)), "cpu")
    if unwrapped(function(torch.zeros((), dtype=like.dtype, device=device))).any():
        raise fills_in(what)


def _nonlinear(A: SparseTensor, function: Callable[[Tensor], Tensor]) -> SparseTensor:
    A = without_repeats(A)
    return wrap(A.pattern, checked_values(A.pattern, function(A.values)))


@operation()
def apply(A: SparseTensor, function: Callable[[Tensor], Tensor]) -> SparseTensor:
    """`function` of each element, once repeats are merged. It must keep zero at zero.

    Args:
        function: Of a tensor of any shape.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.apply(lambda x: x * (x + 1)).values.tolist()
        [2.0, 6.0, 12.0]
    """
    check_keeps_zero(getattr(function, "__name__", "the function"), function, A.values)
    return _nonlinear(A, function)


def _doc(name: str, owner: str) -> str:
    arguments = {"clamp": "-1, 1", "clamp_max": "1", "clamp_min": "-1"}.get(name, "")
    return f"""`{owner}.{name}` of each element, with its other arguments. The shape stays, and zeros stay unstored.

    Examples:
        >>> sparsa.eye(3).{name}({arguments}).nnz
        3
    """


def _define(name: str) -> Callable[Concatenate[SparseTensor, ...], SparseTensor]:
    owner = functional if name in ACTIVATIONS or name == "relu" else torch
    dense = getattr(owner, name)

    def function(A: SparseTensor, *args: Any, **kwargs: Any) -> SparseTensor:
        if name in FILL:
            raise fills_in(name)
        if name in LINEAR and (A.dtype.is_floating_point or name not in MAKE_FLOATS):
            return wrap(A.pattern, dense(A.values))
        if name in DEPEND_ON_ARGUMENTS:
            if any(isinstance(bound, Tensor) and bound.ndim for bound in (*args, *kwargs.values())):
                raise TypeError(f"{name} takes numbers here: for a bound on each element, use maximum and minimum")
            check_keeps_zero(name, lambda zero: dense(zero, *args, **kwargs), A.values, *args, *kwargs.values())
        return _nonlinear(A, lambda values: dense(values, *args, **kwargs))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Refused: `{name}` would fill the tensor in." if name in FILL else _doc(name, owner.__name__)
    return operation(with_numbers, [getattr(module, name) for module in (torch, functional) if hasattr(module, name)])(
        function
    )


FUNCTIONS = {name: _define(name) for name in LINEAR + KEEP_ZERO + ACTIVATIONS + DEPEND_ON_ARGUMENTS + FILL}


@operation(with_numbers, [functional.dropout])
def dropout(A: SparseTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> SparseTensor:
    """Zero each stored value with probability `p`, and scale the rest. Like any scaling, it keeps the entries."""
    return wrap(A.pattern, functional.dropout(A.values, p)) if training else A

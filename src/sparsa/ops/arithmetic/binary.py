"""Arithmetic and comparisons between sparse tensors, dense tensors and numbers, with broadcasting."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcast, unexpanded
from sparsa.entries import Entries, check_dense, check_sparse
from sparsa.ops.arithmetic.entrywise import check_keeps_zero, fills_in
from sparsa.ops.arithmetic.pairing import combined, on_entries, on_first, on_intersection
from sparsa.ops.convert.storage import to_dense
from sparsa.ops.mapping import broadcasting
from sparsa.ops.operands import check_dense_result
from sparsa.ops.operation import operation, serving
from sparsa.torch_internals import untraced, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

NUMBERS = (int, float, complex, numbers.Number, torch.SymInt, torch.SymFloat)
_LARGE_SUM = 1 << 22  # elements; a broadcast sum is dense throughout, so it is refused sooner than a product


def check_operands(a: Any, b: Any) -> None:
    """Refuse anything but a sparse tensor beside another, a dense one or a number."""
    for operand in (a, b):
        if not isinstance(operand, (Entries, Tensor, *NUMBERS)):
            raise TypeError(f"expected a SparseTensor, a torch.Tensor or a number, not {type(operand).__name__}")
    check_sparse(a if isinstance(a, Entries) else b)


def sparse_first(a: Any, b: Any) -> tuple[SparseTensor, Any]:
    """The operands, with a sparse one first."""
    first: Any = a if isinstance(a, Entries) else b
    return first, b if first is a else a


def like_a_sum(a: Any, b: Any, function: Callable, symbol: str, is_linear: bool = True) -> Any:
    """A function that passes either operand through where the other is zero, and so is dense beside a dense one."""
    check_operands(a, b)
    if isinstance(a, Entries) and isinstance(b, Entries):
        return combined(a, b, function, is_linear=is_linear)
    A, other = sparse_first(a, b)
    if isinstance(other, Tensor) and (other.ndim or not A.ndim):
        check_dense(other, "the dense operand", A.device)
        check_dense_result(
            broadcast(A.shape, other.shape), f"write A.to_dense() {symbol} x", A, other, limit=_LARGE_SUM
        )
        return function(to_dense(A), other) if A is a else function(other, to_dense(A))
    if other != 0:
        raise fills_in(f"A {symbol} {other}")
    return on_entries(
        A, other, lambda values, zero: function(values, zero) if A is a else function(zero, values), is_linear
    )


@operation(broadcasting(0, 0), [torch.add, Tensor.add])
def add(a: Any, b: Any, *, alpha: float = 1) -> Any:
    """`a + alpha * b`: sparse for two sparse tensors, and dense beside a dense one.

    Args:
        a: A sparse tensor, a dense one or the number 0.
        b: Likewise; the shapes broadcast.
        alpha: A number.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> (A + A.T).to_dense().tolist()
        [[2.0, 2.0], [2.0, 6.0]]
    """
    return like_a_sum(a, b if alpha == 1 else b * alpha, operator.add, "+")


@operation(broadcasting(0, 0), [torch.sub, Tensor.sub])
def sub(a: Any, b: Any, *, alpha: float = 1) -> Any:
    """`a - alpha * b`: sparse for two sparse tensors, and dense beside a dense one.

    Args:
        a: A sparse tensor, a dense one or the number 0.
        b: Likewise; the shapes broadcast.
        alpha: A number.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> (A - A.T).to_dense().tolist()
        [[0.0, -2.0], [2.0, 0.0]]
    """
    if getattr(a, "dtype", None) == getattr(b, "dtype", None) == torch.bool:
        raise TypeError("bools cannot be subtracted: convert them with .long(), or compare them with != or >")
    return like_a_sum(a, b if alpha == 1 else b * alpha, operator.sub, "-")


@operation(broadcasting(0, 0), [torch.mul, Tensor.mul])
def mul(a: Any, b: Any) -> SparseTensor:
    """The product of each pair of elements. Scaling by a number or a dense tensor keeps the entries as they are.

    Args:
        a: A sparse tensor, a dense one or a number.
        b: Likewise; the shapes broadcast.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> (A * torch.tensor([1.0, 10])).to_dense().tolist()
        [[1.0, 0.0], [2.0, 30.0]]
    """
    check_operands(a, b)
    if not (isinstance(a, Entries) and isinstance(b, Entries)):
        return on_entries(*sparse_first(a, b), operator.mul, is_linear=True)
    return combined(a, b, operator.mul, on_intersection)


@operation(broadcasting(0, 0), [torch.div, Tensor.div])
def div(a: Any, b: Any) -> SparseTensor:
    """`a / b` on the entries of `a`. Where `a` stores nothing the result is zero, whatever `b` is.

    Args:
        a: A sparse tensor.
        b: A sparse tensor, a dense one or a number; the shapes broadcast.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> (A / 2).values.tolist()
        [0.5, 1.0, 1.5]
    """
    check_operands(a, b)
    if not isinstance(a, Entries):
        raise fills_in("division by a sparse tensor")
    if not isinstance(b, Entries):
        return on_entries(a, b, operator.truediv, is_linear=True)  # type: ignore[arg-type]
    return combined(a, b, operator.truediv, on_first)


@untraced
def _plain(tensor: Tensor) -> Tensor:
    return unexpanded(unwrapped(tensor))


def _keeping_zero(a: Any, b: Any, function: Callable, what: str) -> SparseTensor:
    """A non-linear function of two operands, if it is zero wherever the sparse ones store nothing."""
    check_operands(a, b)
    if isinstance(a, Entries) and isinstance(b, Entries):
        check_keeps_zero(what, lambda zero: function(zero, zero), a.values)
        return combined(a, b, function)
    A, other = sparse_first(a, b)
    ordered = function if A is a else lambda values, other: function(other, values)
    plain = _plain(other) if isinstance(other, Tensor) else other
    check_keeps_zero(what, lambda zero: ordered(zero, plain), A.values, plain)
    return on_entries(A, other, ordered)


@operation(broadcasting(0, 0), [torch.pow, Tensor.pow])
def pow(a: Any, b: Any) -> SparseTensor:
    """`a ** b` for positive exponents.

    Args:
        a: A sparse tensor.
        b: A number or a dense tensor; the shapes broadcast.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> (A**2).values.tolist()
        [1.0, 4.0, 9.0]
    """
    if isinstance(a, Entries) and isinstance(b, (int, float)) and b > 0:
        return on_entries(a, b, operator.pow)  # type: ignore[arg-type]
    return _keeping_zero(a, b, operator.pow, "a power with an exponent that is not positive")


def _define(name: str, function: Callable, what: str, example: str, result: str) -> Callable[[Any, Any], SparseTensor]:
    def binary(a: Any, b: Any) -> SparseTensor:
        return _keeping_zero(a, b, function, name)

    binary.__name__ = binary.__qualname__ = name
    binary.__doc__ = f"""{what} for each pair of elements, if that is zero where nothing is stored.

    Args:
        a: A sparse tensor, a dense one or a number.
        b: Likewise; the shapes broadcast.

    Examples:
        >>> sparsa.diag([-1.0, 0, 1]).{name}({example}).diagonal().to_dense().tolist()
        {result}
    """
    return operation(broadcasting(0, 0), [getattr(torch, name), getattr(Tensor, name)])(binary)


def _on_tensors(function: Callable) -> Callable:
    def on_tensors(*operands: Any) -> Tensor:
        dtypes = {float: torch.result_type(*operands)}  # a float would be rounded to the default type
        return function(*(x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtypes.get(type(x))) for x in operands))

    return on_tensors


maximum = _define("maximum", _on_tensors(torch.maximum), "`max(a, b)`", "0", "[0.0, 0.0, 1.0]")
minimum = _define("minimum", _on_tensors(torch.minimum), "`min(a, b)`", "0", "[-1.0, 0.0, 0.0]")
eq = _define("eq", operator.eq, "`a == b`", "1", "[False, False, True]")
ne = _define("ne", operator.ne, "`a != b`", "0", "[True, False, True]")
lt = _define("lt", operator.lt, "`a < b`", "0", "[True, False, False]")
le = _define("le", operator.le, "`a <= b`", "-1", "[True, False, False]")
gt = _define("gt", operator.gt, "`a > b`", "0", "[False, False, True]")
ge = _define("ge", operator.ge, "`a >= b`", "1", "[False, False, True]")
serving(Tensor.add_)(lambda x, A, **options: x.add_(to_dense(A), **options))
serving(Tensor.sub_)(lambda x, A, **options: x.sub_(to_dense(A), **options))

"""Arithmetic and comparisons between sparse tensors, dense tensors and numbers, with broadcasting."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import Entries, check_dense, check_sparse, operation, wrap
from sparsa.kernels.backends import backend
from sparsa.kernels.memory import index_dtype
from sparsa.kernels.plans import take
from sparsa.kernels.records import INCREASING
from sparsa.ops.arithmetic.dense_at_entries import values_at
from sparsa.ops.arithmetic.entrywise import check_keeps_zero, fills_in
from sparsa.ops.convert.storage import alike, coalesce, to_dense, without_repeats
from sparsa.ops.multiply.sparse_contraction import contract_sparse
from sparsa.ops.operands import check_dense_result, promoted
from sparsa.ops.shape.dimensions import expand, with_shapes
from sparsa.ops.structure import IndexMap, arange, index_map, numbered, selected, true_positions
from sparsa.pattern import Pattern, key_of, trusted_pattern
from sparsa.primitives import gather, merged_sum, segment_sum
from sparsa.torch_internals import untraced, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

NUMBERS = (int, float, complex, numbers.Number, torch.SymInt, torch.SymFloat)
_SIGNS: dict[Callable, int] = {operator.add: 1, operator.sub: -1}
_LARGE_SUM = 1 << 22  # elements; a broadcast sum is dense throughout, so it is refused sooner than a product


def _merged(a: Pattern, b: Pattern) -> tuple[Tensor, Tensor, Tensor]:
    """The union of two coalesced patterns, and the places of their entries in it."""
    columns = [pattern.columns().contiguous() for pattern in (a, b)]
    *strides, count = key_of(range(len(a.grid)), a.grid, range(len(a.grid)))
    if count >= 2**63:
        distinct, (a_slots, b_slots) = numbered(columns, a.grid)
        return distinct, a_slots, b_slots
    kernels = backend(a.raw_coords)
    return kernels.merge(*[kernels.linear(coords, strides, index_dtype(count)) for coords in columns], *columns)


def _union(a: Pattern, b: Pattern) -> tuple[Pattern, IndexMap, IndexMap]:
    coords, *slots = _merged(a, b)
    a_slots, b_slots = (index_map(places, coords.shape[1], True, INCREASING) for places in slots)
    return trusted_pattern(coords, a.grid, a.block, increasing=True), a_slots, b_slots


def _intersection(a: Pattern, b: Pattern) -> tuple[Pattern, IndexMap, IndexMap]:
    union, a_slots, b_slots = _merged(a, b)
    partners = a_slots.new_full((union.shape[1],), -1)
    if b.nnz:
        backend(partners).move(arange(b.nnz, partners).to(partners.dtype), None, partners, b_slots, 1)
    partners = take(partners, a_slots)
    shared = true_positions(partners >= 0)
    return *selected(a, shared), index_map(take(partners, shared), b.nnz, distinct=True)


def _are_alike(A: SparseTensor, B: SparseTensor) -> bool:
    first, second = ((X.pattern.grid, X._pattern.block, X._values.shape[1:], X.dtype, X.device) for X in (A, B))
    return first == second


def _of_one_rank(A: SparseTensor, B: SparseTensor) -> list[SparseTensor]:
    check_sparse(A, B)
    rank = len(broadcast(A.shape, B.shape))
    return alike([with_shapes(X, (*[1] * (rank - X.ndim), *X.pattern.shape), X.dense_shape) for X in promoted(A, B)])


def _of_one_shape(A: SparseTensor, B: SparseTensor) -> list[SparseTensor]:
    if _are_alike(A, B):
        return [A, B]
    A, B = _of_one_rank(A, B)
    if A.pattern.shape == B.pattern.shape:
        return [A, B]
    shape = broadcast(A.pattern.shape, B.pattern.shape)
    return alike([expand(X, *shape, *X.dense_shape) for X in (A, B)])


@untraced
def _on_union(A: SparseTensor, B: SparseTensor, function: Callable) -> SparseTensor:
    A, B = map(coalesce, _of_one_shape(A, B))
    pattern, a_slots, b_slots = A.pattern.derive(_union, others=[B.pattern])
    if function in _SIGNS and A._values.shape[1:] == B._values.shape[1:] and A.dtype != torch.bool:
        return wrap(
            pattern, merged_sum(A._values, B._values, a_slots.coords, b_slots.coords, a_slots.key, _SIGNS[function])
        )
    return wrap(pattern, function(segment_sum(A.values, *a_slots), segment_sum(B.values, *b_slots)))


@untraced
def _on_intersection(A: SparseTensor, B: SparseTensor, function: Callable) -> SparseTensor:
    A, B = (A, B) if _are_alike(A, B) else _of_one_rank(A, B)
    if A._pattern.grid != B._pattern.grid:
        return _broadcast_product(A, B)
    A, B = coalesce(A), coalesce(B)
    pattern, from_a, from_b = A.pattern.derive(_intersection, others=[B.pattern])
    return wrap(pattern, function(gather(A.values, *from_a), gather(B.values, *from_b)))


@untraced
def _on_first(A: SparseTensor, B: SparseTensor, function: Callable) -> SparseTensor:
    A, B = map(coalesce, _of_one_shape(A, B))
    _, a_slots, b_slots = A.pattern.derive(_union, others=[B.pattern])
    return wrap(A.pattern, function(A.values, gather(segment_sum(B.values, *b_slots), *a_slots)))


def _combined(A: Any, B: Any, function: Callable, where: Callable = _on_union, is_linear: bool = False) -> SparseTensor:
    """`function` of two sparse tensors. If they share a pattern, no index is touched."""
    if not (A.pattern.is_same(B.pattern) and A.dense_dim == B.dense_dim):
        return where(A, B, function)
    broadcast(A.dense_shape, B.dense_shape)
    A, B = (A, B) if A.dtype == B.dtype and is_linear else promoted(without_repeats(A), without_repeats(B))
    return wrap(A.pattern, function(A.values, B.values))


def _on_entries(A: SparseTensor, other: Any, function: Callable, is_linear: bool = False) -> SparseTensor:
    """`function(value, other)` on each entry, for a number or a dense tensor."""
    is_scalar = not isinstance(other, Tensor) or other.ndim == 0
    if isinstance(other, Tensor) and not (is_scalar and other.is_cpu):
        check_dense(other, "the dense operand", A.device)
    if not is_linear or A.dtype.itemsize == 1:  # repeats of the smallest types overflow before they are promoted
        A = without_repeats(A)
    if is_scalar:
        return wrap(A.pattern, function(A.values, other))
    shape = broadcast(A.shape, other.shape)
    if shape != tuple(A.shape):
        A = expand(A, shape)
    return wrap(A.pattern, function(A.values, values_at(A.pattern, other[(None,) * (len(shape) - other.ndim)])))


def _check_operands(a: Any, b: Any) -> None:
    for operand in (a, b):
        if not isinstance(operand, (Entries, Tensor, *NUMBERS)):
            raise TypeError(f"expected a SparseTensor, a torch.Tensor or a number, not {type(operand).__name__}")
    check_sparse(a if isinstance(a, Entries) else b)


def _sparse_first(a: Any, b: Any) -> tuple[SparseTensor, Any]:
    first: Any = a if isinstance(a, Entries) else b
    return first, b if first is a else a


def _linear(a: Any, b: Any, function: Callable, symbol: str) -> Any:
    _check_operands(a, b)
    if isinstance(a, Entries) and isinstance(b, Entries):
        return _combined(a, b, function, is_linear=True)
    A, other = _sparse_first(a, b)
    if isinstance(other, Tensor) and (other.ndim or not A.ndim):
        check_dense(other, "the dense operand", A.device)
        check_dense_result(
            broadcast(A.shape, other.shape), f"write A.to_dense() {symbol} x", A, other, limit=_LARGE_SUM
        )
        return function(to_dense(A), other) if A is a else function(other, to_dense(A))
    if other != 0:
        raise fills_in(f"A {symbol} {other}")
    return _on_entries(
        A, other, lambda values, zero: function(values, zero) if A is a else function(zero, values), True
    )


@operation
def add(a: Any, b: Any, *, alpha: float = 1) -> Any:
    """`a + alpha * b`: sparse for two sparse tensors, and dense beside a dense one."""
    return _linear(a, b if alpha == 1 else b * alpha, operator.add, "+")


@operation
def sub(a: Any, b: Any, *, alpha: float = 1) -> Any:
    """`a - alpha * b`: sparse for two sparse tensors, and dense beside a dense one."""
    if getattr(a, "dtype", None) == getattr(b, "dtype", None) == torch.bool:
        raise TypeError("bools cannot be subtracted: convert them with .long(), or compare them with != or >")
    return _linear(a, b if alpha == 1 else b * alpha, operator.sub, "-")


@operation
def mul(a: Any, b: Any) -> SparseTensor:
    """The product of each pair of elements. Scaling by a number or a dense tensor keeps the entries as they are."""
    _check_operands(a, b)
    if not (isinstance(a, Entries) and isinstance(b, Entries)):
        return _on_entries(*_sparse_first(a, b), operator.mul, is_linear=True)
    return _combined(a, b, operator.mul, _on_intersection)


def _broadcast_product(A: SparseTensor, B: SparseTensor) -> SparseTensor:
    """A contraction over nothing, which pairs the entries up without expanding either operand."""
    shape = broadcast(A.pattern.shape, B.pattern.shape)
    labels = [
        tuple([d if X.shape[d] == shape[d] else (side, d) for d in range(len(shape))]) for side, X in enumerate((A, B))
    ]
    return contract_sparse(A, labels[0], B, labels[1], tuple(range(len(shape))))


@operation
def div(a: Any, b: Any) -> SparseTensor:
    """`a / b` on the entries of `a`. Where `a` stores nothing the result is zero, whatever `b` is."""
    _check_operands(a, b)
    if not isinstance(a, Entries):
        raise fills_in("division by a sparse tensor")
    if not isinstance(b, Entries):
        return _on_entries(a, b, operator.truediv, is_linear=True)  # type: ignore[arg-type]
    return _combined(a, b, operator.truediv, _on_first)


def _keeping_zero(a: Any, b: Any, function: Callable, what: str) -> SparseTensor:
    """A non-linear function of two operands, if it is zero wherever the sparse ones store nothing."""
    _check_operands(a, b)
    if isinstance(a, Entries) and isinstance(b, Entries):
        check_keeps_zero(what, lambda zero: function(zero, zero), a.values)
        return _combined(a, b, function)
    A, other = _sparse_first(a, b)
    ordered = function if A is a else lambda values, other: function(other, values)
    plain = untraced(unwrapped)(other) if isinstance(other, Tensor) else other
    check_keeps_zero(what, lambda zero: ordered(zero, plain), A.values)
    return _on_entries(A, other, ordered)


@operation
def pow(a: Any, b: Any) -> SparseTensor:
    """`a ** b` for positive exponents."""
    if isinstance(a, Entries) and isinstance(b, (int, float)) and b > 0:
        return _on_entries(a, b, operator.pow)  # type: ignore[arg-type]
    return _keeping_zero(a, b, operator.pow, "a power with an exponent that is not positive")


def _define(name: str, function: Callable, doc: str) -> Callable[[Any, Any], SparseTensor]:
    def binary(a: Any, b: Any) -> SparseTensor:
        return _keeping_zero(a, b, function, name)

    binary.__name__, binary.__qualname__, binary.__doc__ = name, name, doc
    return operation(binary)


def _on_tensors(function: Callable) -> Callable:
    return lambda a, b: function(*(x if isinstance(x, Tensor) else torch.tensor(x) for x in (a, b)))


maximum = _define("maximum", _on_tensors(torch.maximum), "The greater of each pair of elements.")
minimum = _define("minimum", _on_tensors(torch.minimum), "The lesser of each pair of elements.")
COMPARISONS = {
    name: _define(name, getattr(operator, name), "A comparison, if it is false where nothing is stored.")
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

"""Arithmetic and comparisons between sparse tensors, dense tensors and numbers, with broadcasting."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcast, unexpanded
from sparsa.entries import Entries, check_dense, check_sparse, wrap
from sparsa.kernels.compressed import Union
from sparsa.kernels.plans import take
from sparsa.kernels.records import INCREASING
from sparsa.ops.arithmetic.dense_at_entries import values_at
from sparsa.ops.arithmetic.entrywise import check_keeps_zero, fills_in
from sparsa.ops.convert.storage import alike, coalesce, to_dense, without_repeats
from sparsa.ops.mapping import broadcasting
from sparsa.ops.multiply.sparse_contraction import contract_sparse
from sparsa.ops.operands import check_dense_result, overflows_easily, promoted
from sparsa.ops.operation import operation, prepared, serving
from sparsa.ops.shape.dimensions import expand, with_shapes
from sparsa.ops.structure import selected
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather, segment_sum
from sparsa.primitives.indices import (
    IndexMap,
    arange,
    index_map,
    maps_into,
    merge,
    merged_sum,
    numbered,
    scattered,
    true_positions,
)
from sparsa.torch_internals import untraced, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

NUMBERS = (int, float, complex, numbers.Number, torch.SymInt, torch.SymFloat)
_SIGNS: dict[Callable, int] = {operator.add: 1, operator.sub: -1}
_LARGE_SUM = 1 << 22  # elements; a broadcast sum is dense throughout, so it is refused sooner than a product


def _union(a: Pattern, b: Pattern) -> tuple[Pattern | int, Union]:
    """The union of two coalesced patterns, or the number of the one that holds the other: a loop then makes no more."""
    coords, union = merge(a.columns(), b.columns(), a.grid)
    sizes = [a.nnz, b.nnz]
    if coords.shape[1] in sizes:
        return sizes.index(coords.shape[1]), union
    return trusted_pattern(coords, a.grid, a.block, increasing=True), union


def _sorted_union(a: Pattern, b: Pattern) -> tuple[Pattern, IndexMap, IndexMap]:
    """The union of any two patterns, in one sort, and the places of their entries in it."""
    coords, slots = numbered([a.columns(), b.columns()], a.grid)
    a_slots, b_slots = (index_map(ids, coords.shape[1], distinct=p.is_increasing) for ids, p in zip(slots, (a, b)))
    return trusted_pattern(coords, a.grid, a.block, increasing=True), a_slots, b_slots


def _intersection(a: Pattern, b: Pattern) -> tuple[Pattern, IndexMap, IndexMap]:
    if not (a.nnz and b.nnz):
        shared = in_b = arange(0, a.raw_coords)
    else:
        coords, union = merge(a.columns(), b.columns(), a.grid)
        a_slots, b_slots = union.slots()
        partners = a_slots.new_full((coords.shape[1],), -1)
        partners = take(scattered(arange(b.nnz, partners).to(partners.dtype), b_slots, partners), a_slots)
        in_b = take(partners, shared := true_positions(partners >= 0))
    return *selected(a, shared), index_map(in_b, b.nnz, INCREASING)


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
    A, B = _of_one_shape(A, B)
    if not (A._pattern.is_increasing and B._pattern.is_increasing and A.nnz and B.nnz):
        pattern, a_slots, b_slots = A.pattern.derive(_sorted_union, others=[B.pattern])
    else:
        A, B = coalesce(A), coalesce(B)
        found, union = A._pattern.derive(_union, others=[B._pattern])
        pattern = (A, B)[found]._pattern if isinstance(found, int) else found
        if function in _SIGNS and A._values.shape[1:] == B._values.shape[1:] and A.dtype != torch.bool:
            return wrap(pattern, merged_sum(A._values, B._values, union, (A.nnz, B.nnz, pattern.nnz), _SIGNS[function]))
        a_slots, b_slots = maps_into(union, pattern.nnz)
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
    _, from_a, from_b = A.pattern.derive(_intersection, others=[B.pattern])
    return wrap(A.pattern, function(A.values, segment_sum(gather(B.values, *from_b), *from_a)))


def _combined(A: Any, B: Any, function: Callable, where: Callable = _on_union, is_linear: bool = False) -> SparseTensor:
    """`function` of two sparse tensors. If they share a pattern, no index is touched."""
    if not (A.pattern.is_same(B.pattern) and A.dense_dim == B.dense_dim):
        return where(A, B, function)
    broadcast(A.dense_shape, B.dense_shape)
    A, B = (A, B) if A.dtype == B.dtype and is_linear else promoted(without_repeats(A), without_repeats(B))
    return wrap(A.pattern, function(A.values, B.values))


def _prepare_scaling(A: SparseTensor, other: Tensor) -> tuple[tuple[int, ...] | None, tuple[int, ...]]:
    """The shape that `A` must be expanded to, if any, and that of `other` in as many dimensions."""
    check_dense(other, "the dense operand", A.device)
    shape = broadcast(A.shape, other.shape)
    return None if shape == tuple(A.shape) else shape, (*[1] * (len(shape) - other.ndim), *other.shape)


def _on_entries(A: SparseTensor, other: Any, function: Callable, is_linear: bool = False) -> SparseTensor:
    """`function(value, other)` on each entry, for a number or a dense tensor."""
    if not is_linear or overflows_easily(A.dtype):
        A = without_repeats(A)
    if not isinstance(other, Tensor) or other.ndim == 0:
        if isinstance(other, Tensor) and not other.is_cpu:
            check_dense(other, "the dense operand", A.device)
        return wrap(A.pattern, function(A.values, other))
    shape, other_shape = prepared(_prepare_scaling, (), A, other)
    A = A if shape is None else expand(A, shape)
    return wrap(A._pattern, function(A._values, values_at(A._pattern, other, other_shape)))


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
    return _linear(a, b if alpha == 1 else b * alpha, operator.add, "+")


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
    return _linear(a, b if alpha == 1 else b * alpha, operator.sub, "-")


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
    _check_operands(a, b)
    if not isinstance(a, Entries):
        raise fills_in("division by a sparse tensor")
    if not isinstance(b, Entries):
        return _on_entries(a, b, operator.truediv, is_linear=True)  # type: ignore[arg-type]
    return _combined(a, b, operator.truediv, _on_first)


@untraced
def _plain(tensor: Tensor) -> Tensor:
    return unexpanded(unwrapped(tensor))


def _keeping_zero(a: Any, b: Any, function: Callable, what: str) -> SparseTensor:
    """A non-linear function of two operands, if it is zero wherever the sparse ones store nothing."""
    _check_operands(a, b)
    if isinstance(a, Entries) and isinstance(b, Entries):
        check_keeps_zero(what, lambda zero: function(zero, zero), a.values)
        return _combined(a, b, function)
    A, other = _sparse_first(a, b)
    ordered = function if A is a else lambda values, other: function(other, values)
    plain = _plain(other) if isinstance(other, Tensor) else other
    check_keeps_zero(what, lambda zero: ordered(zero, plain), A.values, plain)
    return _on_entries(A, other, ordered)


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
        return _on_entries(a, b, operator.pow)  # type: ignore[arg-type]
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

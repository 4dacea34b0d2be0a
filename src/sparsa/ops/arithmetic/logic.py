"""`&`, `|` and `^`, and choosing each element by a condition."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import Entries, check_dense, check_device, wrap
from sparsa.ops.arithmetic.binary import NUMBERS, add, check_operands, like_a_sum, mul, sparse_first
from sparsa.ops.arithmetic.entrywise import fills_in
from sparsa.ops.arithmetic.pairing import combined, on_entries, on_first, on_intersection
from sparsa.ops.convert.dense import from_dense
from sparsa.ops.convert.storage import to_dense
from sparsa.ops.mapping import broadcasting
from sparsa.ops.operands import as_values_of, cast, check_dense_result, is_zero
from sparsa.ops.operation import operation, serving
from sparsa.ops.shape.choosing import nonzero
from sparsa.ops.shape.dimensions import expand

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _check_bits(a: Any, b: Any, symbol: str) -> None:
    check_operands(a, b)
    if (dtype := _common_type(a, b)).is_floating_point or dtype.is_complex:
        raise TypeError(
            f"{symbol} needs bools or integers, not {dtype}: compare first, as in (A != 0) {symbol} (B != 0)"
        )


def _common_type(a: Any, b: Any) -> torch.dtype:
    """What torch would promote to, which depends on whether each has dimensions."""
    a, b = (torch.empty([0] * min(x.ndim, 1), dtype=x.dtype) if isinstance(x, Entries) else x for x in (a, b))
    return torch.result_type(a, b)


def _within(A: Any, other: Any) -> SparseTensor:
    """`A` where `other` stores an entry too. The product broadcasts them, and expands neither."""
    return mul(A, wrap(other.pattern, torch.ones_like(other.values, dtype=torch.bool)))


@operation(broadcasting(0, 0), [torch.bitwise_and, Tensor.bitwise_and, Tensor.__and__])
def bitwise_and(a: Any, b: Any) -> SparseTensor:
    """`a & b` for bools or integers, where all sparse operands store an entry."""
    _check_bits(a, b, "&")
    if not (isinstance(a, Entries) and isinstance(b, Entries)):
        return on_entries(*sparse_first(a, b), operator.and_)
    if a.shape != b.shape and not a.dtype == b.dtype == torch.bool:  # for bools, `&` is itself a product
        a, b = _within(a, b), _within(b, a)
    return combined(a, b, operator.and_, on_intersection)


@operation(broadcasting(0, 0), [torch.bitwise_or, Tensor.bitwise_or, Tensor.__or__])
def bitwise_or(a: Any, b: Any) -> Any:
    """`a | b` for bools or integers: sparse for two sparse tensors, and dense beside a dense one."""
    _check_bits(a, b, "|")
    return like_a_sum(a, b, operator.or_, "|", is_linear=False)


@operation(broadcasting(0, 0), [torch.bitwise_xor, Tensor.bitwise_xor, Tensor.__xor__])
def bitwise_xor(a: Any, b: Any) -> Any:
    """`a ^ b` for bools or integers: sparse for two sparse tensors, and dense beside a dense one."""
    _check_bits(a, b, "^")
    return like_a_sum(a, b, operator.xor, "^", is_linear=False)


def _on_truth(function: Callable) -> Callable:
    return operation(broadcasting(0, 0))(lambda a, b: function(a.bool(), b.bool()))


for _logical, _bitwise in {"and": bitwise_and, "or": bitwise_or, "xor": bitwise_xor}.items():
    serving(getattr(torch, f"logical_{_logical}"), getattr(Tensor, f"logical_{_logical}"))(_on_truth(_bitwise))


def _side(x: Any, condition: Any, holds: bool, dtype: torch.dtype, dense_dim: int) -> SparseTensor:
    """`x` where `condition` is `holds`, and zero elsewhere. If a sparse one is not to hold, `x` is sparse too."""

    def passed(values: Any, truth: Tensor) -> Tensor:
        values = values.to(dtype) if isinstance(values, Tensor) else truth.new_full((), values, dtype=dtype)
        zero = values.new_zeros(())
        return torch.where(truth.bool(), values, zero) if holds else torch.where(truth.bool(), zero, values)

    if not isinstance(x, Entries):
        if isinstance(condition, Tensor):
            condition = from_dense(condition if holds else ~condition, dense_dim=min(dense_dim, condition.ndim))
            return _side(x, condition, True, dtype, dense_dim)
        return on_entries(condition, x, lambda truth, values: passed(values, truth))
    A: Any = x
    A = cast(A, dtype)
    if isinstance(condition, Tensor):
        return on_entries(A, condition, passed, is_linear=True)
    if condition.shape != A.shape:
        condition = _within(condition, A)
    return combined(A, condition, passed, on_first)


def _check_choice(condition: Any, a: Any, b: Any) -> None:
    if not isinstance(condition, (Entries, Tensor)) or condition.dtype != torch.bool:
        kind = getattr(condition, "dtype", type(condition).__name__)
        raise TypeError(f"the condition must be a tensor of bools, not {kind}: compare first, as in A != 0")
    device = next(x.device for x in (condition, a, b) if isinstance(x, Entries))
    for x in (condition, a, b):
        if not isinstance(x, (Entries, Tensor, *NUMBERS)):
            raise TypeError(f"expected a SparseTensor, a torch.Tensor or a number, not {type(x).__name__}")
        if isinstance(x, Tensor):
            check_dense(x, "a dense operand", device if x.ndim else None)
        elif isinstance(x, Entries):
            check_device(device, x.device)


def _is_dense(x: object) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0


@operation(broadcasting(0, 0, 0))
def _chosen(condition: Any, a: Any, b: Any) -> Any:
    _check_choice(condition, a, b)
    operands, dtype, is_sparse = (condition, a, b), _common_type(a, b), isinstance(condition, Entries)
    tensors = [x for x in operands if isinstance(x, (Entries, Tensor))]
    shape = broadcast(*[x.shape for x in tensors])
    if _is_dense(b) or (_is_dense(a) and not is_sparse):
        check_dense_result(shape, "call torch.where on A.to_dense()", *tensors)
        return torch.where(*[to_dense(x) if isinstance(x, Entries) else x for x in operands])  # type: ignore[arg-type, call-overload]
    if is_sparse and not isinstance(b, Entries):
        if b != 0:
            raise fills_in(f"where(condition, a, {b})")
        b = 0
    dense_dim = max([x.dense_dim for x in operands if isinstance(x, Entries)])
    wanted = [(x, holds) for x, holds in ((a, True), (b, False)) if not is_zero(x)] or [(a, True)]
    first, *rest = (_side(x, condition, holds, dtype, dense_dim) for x, holds in wanted)
    result = add(first, rest[0]) if rest else first
    return result if result.shape == shape else expand(result, shape)


@serving(torch.where)
def _torch_where(condition: Any, input: Any = None, other: Any = None) -> Any:
    return nonzero(condition, as_tuple=True) if input is None and other is None else _chosen(condition, input, other)


@serving(Tensor.where)
def where(A: SparseTensor, condition: SparseTensor | Tensor, other: SparseTensor | Tensor | complex) -> Any:
    """`A` where `condition` holds and `other` elsewhere; also `torch.where(condition, A, other)`.

    The result is sparse, unless a dense tensor is taken where nothing is stored. Entries that lose become stored zeros.

    Args:
        condition: Bools, sparse or dense. All three shapes broadcast.
        other: A sparse tensor, a dense one or a number, which beside a sparse condition must be 0.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.where(A > 1, -A).to_dense().tolist()
        [[-1.0, 0.0], [2.0, 3.0]]
    """
    return _chosen(condition, A, other)


@serving(torch.masked_fill, Tensor.masked_fill)
def masked_fill(A: SparseTensor, mask: SparseTensor | Tensor, value: Tensor | complex) -> SparseTensor:
    """`A` with `value` wherever `mask` holds, stored or not, in the type of `A`. The number 0 adds no entries.

    Args:
        mask: Bools, sparse or dense; the shapes broadcast.
        value: A number, or a tensor with no dimensions.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.masked_fill(A > 1, -1).to_dense().tolist()
        [[1.0, 0.0], [-1.0, -1.0]]
    """
    if not isinstance(value, NUMBERS) and getattr(value, "ndim", None) != 0:
        raise TypeError("masked_fill takes one number as its value: for a tensor, use torch.where(mask, value, A)")
    return _chosen(mask, False if is_zero(value) else as_values_of(A, value), A)

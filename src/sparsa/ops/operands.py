"""What operations ask of their operands: types that agree, and results that fit."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from sparsa.arguments import as_tensor, holds_tensors
from sparsa.entries import VALUE_DTYPES, Entries, check_device, wrap
from sparsa.errors import SparseEfficiencyError
from sparsa.kernels.memory import require_room
from sparsa.ops.convert.storage import without_repeats
from sparsa.torch_internals import (
    any_autocast,
    autocast_dtype,
    in_dual_level,
    in_transform,
    may_be_differentiated_later,
    under_vmap,
)

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

R = TypeVar("R")
Operand = TypeVar("Operand", Tensor, "SparseTensor")

LARGE_RESULT = 1 << 28  # elements; a smaller dense result is never refused
_ITEM_BYTES = 2048  # the objects of an empty sparse tensor


def overflows_easily(dtype: torch.dtype) -> bool:
    """Whether repeats of this type must be added before they are promoted, to wrap round as in `to_dense`."""
    return dtype.itemsize == 1 or dtype == torch.int16


def _keeps_sums(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether converting repeats and then adding them gives what adding and then converting does."""
    is_inexact = target.is_floating_point or target.is_complex
    return (is_inexact and not overflows_easily(source)) or (source == torch.int32 and target == torch.int64)


def cast(operand: Operand, dtype: torch.dtype) -> Operand:
    """`operand` with values of `dtype`."""
    if operand.dtype == dtype:
        return operand
    if dtype not in VALUE_DTYPES:
        raise TypeError(f"{dtype!r} is not a dtype that a sparse tensor can hold")
    if isinstance(operand, Tensor):
        return operand.to(dtype)
    merged = operand if _keeps_sums(operand.dtype, dtype) else without_repeats(operand)
    return wrap(merged.pattern, merged.values.to(dtype))


def is_zero(operand: object) -> bool:
    """Whether `operand` is the number 0, rather than another number or a tensor."""
    return isinstance(operand, numbers.Number) and operand == 0


def check_ordered(dtype: torch.dtype) -> None:
    """Refuse values that cannot be compared."""
    if dtype.is_complex:
        raise TypeError("complex numbers have no order: take abs() or real first")


def check_storable(dtype: torch.dtype, A: SparseTensor | Tensor) -> None:
    """Refuse to drop the imaginary part of a value."""
    if dtype.is_complex and not A.dtype.is_complex:
        raise TypeError(f"a complex value cannot be stored as {A.dtype}: convert the tensor with .to() first")


def as_values_of(A: SparseTensor | Tensor, data: object) -> Tensor:
    """Numbers, or a tensor, as a dense tensor of the type of `A` and on its device."""
    given = as_tensor(data, "the value")
    check_storable(given.dtype, A)
    if not (hasattr(data, "dtype") or holds_tensors(data)):  # Python's floats must not pass through the default type
        given = torch.tensor(data, dtype=A.dtype)
    if isinstance(data, (Tensor, Entries)) and given.ndim:
        check_device(A.device, given.device)
    return given.to(A.device, A.dtype, non_blocking=given.is_cpu)


def promoted(*operands: Any) -> list[Any]:
    """The operands in their common type."""
    dtype = operands[0].dtype
    for operand in operands[1:]:
        dtype = dtype if operand.dtype == dtype else torch.promote_types(dtype, operand.dtype)
    return [cast(operand, dtype) for operand in operands]


def product_dtype(*operands: Entries | Tensor) -> torch.dtype:
    """The type of a product, which autocast lowers as it does for `torch.matmul`."""
    dtypes = [operand.dtype for operand in operands]
    if any_autocast() and (lower := autocast_dtype(operands[0].device)):
        dtypes = [lower if dtype.is_floating_point and dtype.itemsize <= 4 else dtype for dtype in dtypes]
    result = dtypes[0]
    for dtype in dtypes:
        result = result if dtype == result else torch.promote_types(result, dtype)
    return result


def needs_cast(*operands: Entries | Tensor) -> bool:
    """Whether `for_product` would change an operand."""
    return [operand.dtype for operand in operands].count(product_dtype(*operands)) < len(operands)


def for_product(*operands: Any) -> Sequence[Any]:
    """The operands in the type of their product."""
    dtype = product_dtype(*operands)
    return [cast(operand, dtype) for operand in operands]


def may_need_gradient(*tensors: Tensor) -> bool:
    """Whether anything could ask for a derivative of a function of `tensors`."""
    if in_dual_level() or may_be_differentiated_later() or (in_transform() and torch.compiler.is_compiling()):
        return True
    if in_transform():
        inner = [under_vmap(tensor) for tensor in tensors]
        return any([tensor is None or tensor.requires_grad for tensor in inner])
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


def require_items(count: int, bytes_each: int = 0) -> None:
    """Refuse to make more separate tensors than memory could hold, before the loop that would make them."""
    require_room(f"a list of {count:,} separate tensors", count * (_ITEM_BYTES + bytes_each), torch.device("cpu"))


def stored_count(operand: Any) -> int:
    """The number of elements that an operand holds in memory."""
    return (operand.values if isinstance(operand, Entries) else operand).numel()


def check_dense_result(shape: Sequence[int], mend: str, *operands: Any, limit: int = LARGE_RESULT) -> None:
    """Refuse a dense result that is far larger than its operands."""
    count = math.prod(shape)
    if count > limit and count > 64 * sum([stored_count(operand) for operand in operands]):
        raise SparseEfficiencyError(f"a dense result of shape {tuple(shape)} is far larger than its operands: {mend}")


def cached_on_shapes(function: Callable[..., R]) -> Callable[..., R]:
    """Remember the results of a pure function of shapes, except for the symbolic ones of a trace."""
    remembered = functools.lru_cache(1024)(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> R:
        if not torch.compiler.is_compiling():
            try:
                return remembered(*arguments)
            except TypeError:
                pass
        return function(*arguments)

    return call

"""Reductions: over all elements as torch's are, and over the stored entries alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa import primitives
from sparsa.arguments import as_dim, as_dims
from sparsa.entries import operation, wrap
from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import accumulator
from sparsa.kernels.plans import plans_of
from sparsa.ops.arithmetic.entrywise import fills_in
from sparsa.ops.convert.storage import in_blocks_of, unblocked, without_repeats
from sparsa.ops.operands import cast, check_dense_result, may_need_gradient
from sparsa.ops.shape.dimensions import value_dim, with_shapes
from sparsa.ops.structure import IndexMap, arange, by_position, groups, index_map, occupied, true_positions
from sparsa.primitives import gather, segment_count, segment_extreme, segment_sum
from sparsa.torch_internals import structural, untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

Dims = int | Sequence[int] | None


class _Groups:
    """The elements that a reduction combines: the entries with one id, and some axes of their values."""

    def __init__(self, ids: IndexMap, axes: list[int], values: Tensor, size: int | None) -> None:
        self.ids, self.axes, self.values = ids, axes, values
        self.each = math.prod([values.shape[axis] for axis in axes])
        self.size = size  # of a group, unstored elements included; `None` if only stored ones count

    def total(self, values: Tensor) -> Tensor:
        if not self.axes:
            return segment_sum(values, *self.ids)
        return segment_sum(values.sum(self.axes, keepdim=True, dtype=accumulator(values.dtype)), *self.ids).to(
            values.dtype
        )

    def stored(self) -> Tensor:
        return segment_count(*self.ids).view(self.ids.key[-1], *[1] * (self.values.ndim - 1)) * self.each

    def has_unstored(self) -> Tensor:
        return self.stored() < min(self.size or 0, 2**63 - 1)


def _sum(groups: _Groups) -> Tensor:
    return groups.total(groups.values)


def _mean(groups: _Groups) -> Tensor:
    values = groups.values
    count = groups.stored().clamp(min=1) if groups.size is None else float(groups.size)
    return (groups.total(values.to(accumulator(values.dtype))) / count).to(values.dtype)


def _extreme(groups: _Groups, is_max: bool) -> Tensor:
    values = groups.values
    if values.is_complex():
        raise TypeError("complex numbers have no order: take abs() or real first")
    if groups.size == 0 or groups.each == 0:
        raise IndexError("there is no maximum or minimum over a dimension of size 0")
    plain = values.detach()
    inner = plain if not groups.axes else plain.amax(groups.axes, True) if is_max else plain.amin(groups.axes, True)
    best = segment_extreme(inner, *groups.ids, is_max, min((groups.size or 0) // groups.each, 2**62))
    if not (values.is_floating_point() and may_need_gradient(values)):
        return best
    # Ties share the gradient evenly, as in torch; so do the unstored zeros, which pass theirs to no one.
    wide, ties = accumulator(values.dtype), plain == gather(best, *groups.ids)
    count = groups.total(ties.to(wide))
    if groups.size is not None:
        count = count + (best == 0) * (float(groups.size) - groups.stored().to(wide))
    change = torch.where(ties, values - plain.nan_to_num(0, 0, 0), 0).to(wide)
    return best + (groups.total(change) / count.clamp(min=1)).to(values.dtype)


def _padded_groups(rows: Rows) -> tuple[IndexMap, list[tuple[int, int]], IndexMap]:
    """Groups of like length, padded to a power of two: each slot's entry or `nnz`, the shapes, and each group's id."""
    entries, shapes, ids = [], [], []
    for length in (1 << bits for bits in range(rows.longest.bit_length() + 1)):
        members, steps = (
            true_positions((rows.lengths <= length) & (rows.lengths > length // 2)),
            arange(length, rows.indptr),
        )
        slots = (rows.indptr[members, None] + steps).clamp(max=max(rows.nnz - 1, 0))
        found = (slots if rows.order is None else rows.order[slots]).masked_fill(
            steps >= rows.lengths[members, None], rows.nnz
        )
        entries.append(found.flatten())
        shapes.append((len(members), length))
        ids.append(members)
    return index_map(torch.cat(entries), rows.nnz + 1), shapes, index_map(torch.cat(ids), rows.count, distinct=True)


@structural
def _by_length(ids: IndexMap) -> tuple[IndexMap, list[tuple[int, int]], IndexMap]:
    return plans_of(ids.coords).groups(ids.key).kept(_padded_groups)


@untraced
def _prod(groups: _Groups) -> Tensor:
    values, (entries, shapes, members) = groups.values, _by_length(groups.ids)
    for axis in groups.axes:
        values = values.prod(axis, keepdim=True, dtype=values.dtype)
    padded = gather(torch.cat([values, values.new_ones(1, *values.shape[1:])]), *entries)
    parts = zip(padded.split([count * length for count, length in shapes]), shapes)
    result = segment_sum(
        torch.cat([part.unflatten(0, shape).prod(1, dtype=values.dtype) for part, shape in parts]), *members
    )
    if groups.size is None:
        return result
    return result.masked_fill(groups.has_unstored(), 0) if groups.size else result.clone().fill_(1)


_REDUCTIONS: dict[str, Callable[[_Groups], Tensor]] = {
    "sum": _sum,
    "mean": _mean,
    "prod": _prod,
    "amax": lambda groups: _extreme(groups, True),
    "amin": lambda groups: _extreme(groups, False),
}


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


def _reduce(A: SparseTensor, name: str, dims: Sequence[int], keepdim: bool, sparse: bool, stored_only: bool) -> Any:
    is_inexact = A.dtype.is_floating_point or A.dtype.is_complex
    if name == "mean" and not is_inexact:
        raise TypeError(f"mean needs floating-point or complex values, not {A.dtype}: convert them with .to()")
    split, full_shape = A.sparse_dim, A.shape
    if A.blocksize is not None and (name != "sum" or sparse):
        A = unblocked(A)
    if not stored_only and (name not in ("sum", "mean") or (not is_inexact and A.dtype.itemsize < 8)):
        A = without_repeats(A)
    values = A.values if is_inexact or name in ("amax", "amin") else A.values.long()
    kept = [dim for dim in range(split) if dim not in dims]
    shape = [1 if dim in dims else size for dim, size in enumerate(full_shape) if keepdim or dim not in dims]
    if sparse:
        if name in ("mean", "prod") and not stored_only and 0 in [full_shape[dim] for dim in dims]:
            raise fills_in(f"the {name} over a dimension of size 0")
        pattern, ids = occupied(A.pattern, kept)
    else:
        check_dense_result(shape, "pass sparse=True", A)
        ids = by_position(A.pattern, kept)
    axes = [value_dim(A, dim) for dim in dims if dim >= split - (2 if A.blocksize else 0)]
    result = _REDUCTIONS[name](
        _Groups(ids, axes, values, None if stored_only else math.prod([full_shape[d] for d in dims]))
    )
    if sparse:
        new_split = split if keepdim else len(kept)
        return with_shapes(wrap(pattern, result), shape[:new_split], shape[new_split:])
    if A.blocksize is not None and split - 2 in kept and split - 1 in kept:
        result = result.reshape(*[A.pattern.grid[dim] for dim in kept], *result.shape[1:]).transpose(
            len(kept) - 1, len(kept)
        )
    return result if list(result.shape) == shape else result.reshape(shape)


def _define(name: str, what: str) -> Callable[..., Any]:
    def reduction(
        A: SparseTensor,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        sparse: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Any:
        dims = () if dim is None else as_dims(dim, max(A.ndim, 1))[: A.ndim]
        result = _reduce(A if dtype is None else cast(A, dtype), name, dims or range(A.ndim), keepdim, sparse, False)
        return result if dtype is None else cast(result, dtype)

    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = f"The {what} over `dim`, unstored zeros included. The result is dense unless `sparse=True`."
    return operation(reduction)


REDUCTIONS = {
    name: _define(name, what)
    for name, what in {"sum": "sum", "mean": "mean", "prod": "product", "amax": "maximum", "amin": "minimum"}.items()
}


@operation
def reduce(A: SparseTensor, name: str, dim: Dims = None, keepdim: bool = False, *, sparse: bool = False) -> Any:
    """The sum, mean, prod, max or min of the stored entries over `dim`, by default all sparse dimensions.

    A repeat counts on its own, and a group with no entries gives 0. Ties share the gradient evenly.
    """
    dims = range(A.sparse_dim) if dim is None else as_dims(dim, A.ndim)
    return _reduce(A, reduction_name(name, list(_REDUCTIONS)), dims, keepdim, sparse, True)


@operation
def softmax(A: SparseTensor, dim: int | None = None, dtype: torch.dtype | None = None) -> SparseTensor:
    """The softmax of the stored entries along `dim`, by default the last sparse one, for each channel.

    A repeat counts on its own. Along a sparse dimension, `-inf` gets weight 0 even if its row has no other score.
    """
    A = A if dtype is None else wrap(A.pattern, cast(A.values, dtype))
    if not A.dtype.is_floating_point:
        raise TypeError(f"softmax needs floating-point values, not {A.dtype}: convert them with .to()")
    dim = as_dim(A.sparse_dim - 1 if dim is None else dim, A.ndim)
    if dim >= A.sparse_dim:
        return wrap(A.pattern, A.values.softmax(value_dim(A, dim)))
    plain = unblocked(A) if dim >= A.sparse_dim - 2 else A
    weights = primitives.softmax(plain.values, *groups(plain.pattern, [d for d in range(A.sparse_dim) if d != dim]))
    return wrap(A.pattern, weights) if plain is A else in_blocks_of(A.pattern, weights)

"""Pairing the entries of a sparse tensor with those of another operand, for a function of each pair."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import check_dense, check_sparse, wrap
from sparsa.kernels.compressed import Union
from sparsa.kernels.plans import take
from sparsa.kernels.records import INCREASING
from sparsa.ops.arithmetic.dense_at_entries import values_at
from sparsa.ops.convert.storage import alike, coalesce, without_repeats
from sparsa.ops.multiply.sparse_contraction import contract_sparse
from sparsa.ops.operands import overflows_easily, promoted
from sparsa.ops.operation import prepared
from sparsa.ops.shape.dimensions import expand, with_shapes
from sparsa.ops.structure import selected
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather, is_untracked, segment_sum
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
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

_SIGNS: dict[Callable, int] = {operator.add: 1, operator.sub: -1}


def _union(a: Pattern, b: Pattern) -> tuple[Pattern | int, Union]:
    """The union of two coalesced patterns, or the number of the one that holds the other: a loop then makes no more."""
    coords, union = merge(a.columns(), b.columns(), a.grid)
    sizes = [a.nnz, b.nnz]
    if coords.shape[1] in sizes:
        return sizes.index(coords.shape[1]), union
    return trusted_pattern(coords, a.grid, a.block, increasing=True), union


def _merged(A: SparseTensor, B: SparseTensor) -> tuple[Pattern, Union]:
    found, union = A._pattern.derive(_union, others=[B._pattern])
    return (A, B)[found]._pattern if isinstance(found, int) else found, union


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
def on_union(A: SparseTensor, B: SparseTensor, function: Callable) -> SparseTensor:
    """`function` where either stores an entry."""
    A, B = _of_one_shape(A, B)
    if not (A._pattern.is_increasing and B._pattern.is_increasing and A.nnz and B.nnz):
        pattern, a_slots, b_slots = A.pattern.derive(_sorted_union, others=[B.pattern])
    else:
        A, B = coalesce(A), coalesce(B)
        pattern, union = _merged(A, B)
        if function in _SIGNS and A._values.shape[1:] == B._values.shape[1:] and A.dtype != torch.bool:
            return wrap(pattern, merged_sum(A._values, B._values, union, (A.nnz, B.nnz, pattern.nnz), _SIGNS[function]))
        a_slots, b_slots = maps_into(union, pattern.nnz)
    return wrap(pattern, function(segment_sum(A.values, *a_slots), segment_sum(B.values, *b_slots)))


@untraced
def on_intersection(A: SparseTensor, B: SparseTensor, function: Callable) -> SparseTensor:
    """`function` where both store an entry. If their sparse shapes differ, it must be a product."""
    A, B = (A, B) if _are_alike(A, B) else _of_one_rank(A, B)
    if A._pattern.grid != B._pattern.grid:
        return _broadcast_product(A, B)
    A, B = coalesce(A), coalesce(B)
    pattern, from_a, from_b = A.pattern.derive(_intersection, others=[B.pattern])
    return wrap(pattern, function(gather(A.values, *from_a), gather(B.values, *from_b)))


@untraced
def on_first(A: SparseTensor, B: SparseTensor, function: Callable) -> SparseTensor:
    """`function` where `A` stores an entry."""
    A, B = map(coalesce, _of_one_shape(A, B))
    _, from_a, from_b = A.pattern.derive(_intersection, others=[B.pattern])
    return wrap(A.pattern, function(A.values, segment_sum(gather(B.values, *from_b), *from_a)))


def combined(A: Any, B: Any, function: Callable, where: Callable = on_union, is_linear: bool = False) -> SparseTensor:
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


def on_entries(A: SparseTensor, other: Any, function: Callable, is_linear: bool = False) -> SparseTensor:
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


def _broadcast_product(A: SparseTensor, B: SparseTensor) -> SparseTensor:
    """A contraction over nothing, which pairs the entries up without expanding either operand."""
    shape = broadcast(A.pattern.shape, B.pattern.shape)
    labels = [
        tuple([d if X.shape[d] == shape[d] else (side, d) for d in range(len(shape))]) for side, X in enumerate((A, B))
    ]
    return contract_sparse(A, labels[0], B, labels[1], tuple(range(len(shape))))


@untraced
def overlaid(A: SparseTensor, B: SparseTensor) -> SparseTensor:
    """`B` where it stores an entry, and `A` elsewhere. Both are coalesced and alike, and so is the result."""
    if not (A.nnz and B.nnz):
        return wrap((B if B.nnz else A).pattern, torch.cat([A.values, B.values]))
    pattern, union = _merged(A, B)
    a_slots, b_slots = maps_into(union, pattern.nnz)
    values = segment_sum(A._values, *a_slots)
    put = values.index_put_ if is_untracked(values, B._values) else values.index_put
    return wrap(pattern, put((b_slots.coords[0],), B._values))

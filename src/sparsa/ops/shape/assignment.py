"""`A[key] = value`. The object takes a new pattern and new values, so what was built on the old ones stays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcasts_to, unexpanded
from sparsa.entries import Entries, check_sparse, wrap
from sparsa.errors import warn_slow
from sparsa.ops.arithmetic.pairing import overlaid
from sparsa.ops.convert.dense import from_dense
from sparsa.ops.convert.storage import coalesce, unblocked, with_blocksize, with_dense_dim
from sparsa.ops.mapping import Axis
from sparsa.ops.operands import as_values_of, cast, check_storable, is_zero
from sparsa.ops.operation import operation
from sparsa.ops.shape.dimensions import expand, reshape
from sparsa.ops.shape.indexing import at_items, normalised
from sparsa.ops.shape.joining import appended
from sparsa.ops.shape.targets import Target
from sparsa.ops.structure import selected
from sparsa.pattern import Pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import IndexMap, arange, true_positions
from sparsa.torch_internals import forward_ad, structural, transform_level, untraced, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

_LARGE, _LOOP = 10_000, 10  # entries, and single assignments, from which on one assignment of all is far quicker


class _LeafError(ValueError, RuntimeError):
    """Torch raises the second for the same mistake."""


def _target(key: object, shape: torch.Size, device: torch.device) -> Target:
    return Target(normalised(key, shape, device), shape)


def _fitted(given: torch.Size, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a value, in as many dimensions as the selection has."""
    extra = len(given) - len(shape)
    sizes = (1,) * -extra + tuple(given[max(extra, 0) :])
    if not broadcasts_to(sizes, shape) or math.prod(given[: max(extra, 0)]) != 1:
        raise ValueError(f"a value of shape {tuple(given)} does not broadcast to the selection, of shape {shape}")
    return sizes


def _is_differentiated(x: Tensor) -> bool:
    return x.requires_grad or transform_level(x) >= 0 or forward_ad.unpack_dual(x).tangent is not None


def _entries_of(value: Any, A: SparseTensor, shape: tuple[int, ...]) -> SparseTensor:
    """What a value stores, as a tensor of `shape` that is held as `A` is."""
    if isinstance(value, Entries):
        check_sparse(A, value)
        check_storable(value.dtype, A)
        V = unblocked(cast(value, A.dtype))  # type: ignore[type-var, arg-type]
        return expand(with_dense_dim(reshape(V, _fitted(V.shape, shape)), A.dense_dim), shape)
    x, split = as_values_of(A, value), len(shape) - A.dense_dim
    x = x.reshape(_fitted(x.shape, shape))
    if not _is_differentiated(x):
        return expand(from_dense(unexpanded(x), dense_dim=A.dense_dim), shape)
    everywhere = from_dense(torch.ones(x.shape[:split], dtype=torch.bool, device=x.device)).pattern
    return expand(wrap(everywhere, x.reshape(everywhere.nnz, *x.shape[split:])), shape)


@structural
def _all_but(pattern: Pattern, positions: Tensor) -> tuple[Pattern, IndexMap]:
    stays = torch.ones(pattern.nnz, dtype=torch.bool, device=pattern.device)
    return selected(pattern, true_positions(stays.index_fill_(0, unwrapped(positions).long(), False)))


def _without(A: SparseTensor, target: Target) -> SparseTensor:
    """The entries that are not selected. Indexing finds the others, on a tensor whose values number them."""
    items = target.items[: len(target.items) - A.dense_dim]
    inside = at_items(wrap(A.pattern, arange(A.nnz, A.values)), A.pattern.grid, items).values
    if not len(inside):
        return wrap(A.pattern, A.values.clone())
    pattern, staying = _all_but(A.pattern, inside)
    return wrap(pattern, gather(A.values, *staying))


def _replaced(A: SparseTensor, target: Target, value: Any) -> SparseTensor:
    """The assignment, for single entries whose dense dimensions the key takes whole."""
    is_sorted = A.pattern.is_increasing
    A = coalesce(A) if is_sorted else A
    if is_zero(value) or not (V := _entries_of(value, A, target.shape)).nnz:
        return _without(A, target)
    covers = V.nnz == math.prod(V.pattern.grid) and (V.pattern.is_increasing or not isinstance(value, Entries))
    pattern, chosen = target.placed(V.pattern)
    new = coalesce(wrap(pattern, V.values if chosen is None else gather(V.values, *chosen)))
    if not is_sorted:
        return appended(_without(A, target), new)
    return overlaid(A if covers else _without(A, target), new)


def _map_assigned(axis: Axis, call: Callable, A: Any, key: Any, value: Any) -> Any:
    if getattr(A, "axis", None) is not axis:
        raise ValueError("under vmap, a mapped sparse value can only be assigned into a tensor that is mapped too")
    target = _target(key, A.shape, A.device)
    if not is_zero(value):
        value = value if isinstance(value, Entries) else as_values_of(A, value)
        value = axis.whole_of(value.reshape(_fitted(value.shape, target.shape)), True)
        if target.are_apart:  # such index tensors come even before the batch
            count = len(target.picked)
            value = value.permute(*range(1, count + 1), 0, *range(count + 1, value.ndim))
    return call(A.whole, (slice(None), *(key if isinstance(key, tuple) else (key,))), value)


@operation(_map_assigned)
def assigned(A: SparseTensor, key: Any, value: Any) -> SparseTensor:
    """`A` with `value` at `key`, in the same type, blocks and dense dimensions."""
    target, whole = _target(key, A.shape, A.device), 0
    while whole < A.dense_dim and _is_whole(target.items[-1 - whole], A.shape[-1 - whole]):
        whole += 1
    result = _replaced(with_dense_dim(unblocked(A), whole), target, value)
    return with_blocksize(with_dense_dim(result, A.dense_dim), A.blocksize)


def _is_whole(item: object, size: int) -> bool:
    return isinstance(item, range) and item == range(size)


def _warn_of_loops(A: SparseTensor, key: object) -> None:
    items = key if isinstance(key, tuple) else (key,)
    if all([not isinstance(item, (list, tuple, range)) and getattr(item, "ndim", 0) == 0 for item in items]):
        A._assignments += 1
        if A._assignments >= _LOOP and A._values.numel() >= _LARGE:
            warn_slow(
                "each assignment copies the whole sparse tensor, so a loop of them is slow: assign all at once with "
                "A[rows, cols] = values, or build the tensor with sparsa.from_coo, which adds up repeats"
            )


@untraced
def setitem(A: SparseTensor, key: Any, value: Any) -> None:
    """`A[key] = value`. `A` gets a new pattern and new values, so tensors built on the old ones do not change.

    The number 0 removes entries. A dense value stores its non-zeros, or every position if it requires a gradient, and
    a sparse value its entries. Where a key names a position twice, the last wins. The other entries keep their repeats.

    Args:
        key: Whatever indexing takes.
        value: A number, or a dense or sparse tensor that broadcasts to `A[key]`. It takes the type of `A`.

    Examples:
        >>> A = sparsa.eye(2)
        >>> A[0] = torch.tensor([0.0, 5])
        >>> A.indices.tolist(), A.values.tolist()
        ([[0, 1], [1, 1]], [5.0, 1.0])
    """
    old, is_recording = A._values, torch.is_grad_enabled()
    if isinstance(old, torch.nn.Parameter):
        raise _LeafError(
            "an assignment gives the tensor new values, which the parameter's module and optimizer would not see: "
            "assign into A.clone(), write to A.values in place, or move entries with SparseParameter.rewire"
        )
    if old.requires_grad and old.is_leaf and is_recording:
        raise _LeafError("cannot assign into a tensor whose values are a leaf that requires grad: use A.clone()")
    if isinstance(value, (Tensor, Entries)) and not is_recording:
        value = value.detach()  # type: ignore[union-attr]
    with torch.set_grad_enabled(is_recording or not old.is_leaf):  # as in torch, the other entries keep their history
        result = assigned(A, key, value)
    if old.requires_grad and old.is_leaf:
        result._values = result._values.detach().requires_grad_()
    _warn_of_loops(A, key)
    vars(A).update(vars(result))


def copy_(A: SparseTensor, source: SparseTensor) -> SparseTensor:
    """Take the entries of `source`, as loading a module's buffer does. With an equal pattern, `values` stays.

    Args:
        source: Of the same shape.

    Examples:
        >>> sparsa.eye(2).copy_(sparsa.diag([2.0, 3])).values.tolist()
        [2.0, 3.0]
    """
    check_sparse(source)
    if source.shape != A.shape:
        raise ValueError(f"cannot copy shape {tuple(source.shape)} into shape {tuple(A.shape)}")
    source = source.to(A.device, A.dtype)
    if source.pattern == A.pattern:
        A.values.copy_(source.values)
    else:
        A._pattern, A._values = source.pattern, source.values.clone()
    return A

"""One contraction for any two operands, and `dot_general` on top of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import as_integers, broadcast
from sparsa.entries import Entries, check_dense, check_device, pattern_of, wrap
from sparsa.ops.arithmetic.dense_at_entries import broadcast_pattern
from sparsa.ops.convert.storage import coalesce, coalesced_pattern, in_blocks_of, unblocked_pattern, with_dense_dim
from sparsa.ops.mapping import Axis, of_rank
from sparsa.ops.multiply.dense_contraction import Labelling, Labels, contract, contract_to_hybrid, sample
from sparsa.ops.multiply.sparse_contraction import contract_sparse
from sparsa.ops.operands import cached_on_shapes, for_product
from sparsa.ops.operation import operation
from sparsa.ops.shape.dimensions import expand, permute
from sparsa.pattern import Pattern

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def product_operands(a: Any, b: Any) -> Sequence[Any]:
    """Two sparse or dense operands, checked, in the type of their product."""
    for name, operand in (("the first operand", a), ("the second operand", b)):
        if not isinstance(operand, Entries):
            check_dense(operand, name)
    check_device(a.device, b.device)
    return for_product(a, b)


def in_order(A: SparseTensor, labels: Labels, wanted: Labels) -> SparseTensor:
    """`A` with its labelled dimensions in the order `wanted`."""
    return A if labels == wanted else permute(A, [labels.index(label) for label in wanted])


def mask_pattern(mask: SparseTensor | Pattern, shape: Sequence[int], device: torch.device) -> Pattern:
    """The pattern of a mask, broadcast to `shape`."""
    pattern = pattern_of(mask)
    check_device(device, pattern.device)
    if broadcast(pattern.shape, shape) != tuple(shape):
        raise ValueError(f"a mask of sparse shape {tuple(pattern.shape)} does not fit a result of shape {tuple(shape)}")
    return broadcast_pattern(pattern, tuple(shape))


def _multiplied_out(factors: list[Tensor], kept: int) -> Tensor:
    """The product of broadcast factors, summed over all but the first `kept` dimensions, in parts of bounded size."""
    shape = broadcast(*(x.shape for x in factors))
    if math.prod(shape) <= 1 << 24:
        terms = functools.reduce(torch.mul, factors)
        return terms.reshape(*shape[:kept], math.prod(shape[kept:])).sum(-1, dtype=terms.dtype)
    dim = shape.index(max(shape))
    halves = zip(*(x.chunk(2, dim) if x.shape[dim] > 1 else (x, x) for x in factors))
    first, second = (_multiplied_out(list(half), kept) for half in halves)
    return torch.cat([first, second], dim) if dim < kept else first + second


def dense_einsum(out_labels: Labels, *operands: tuple[Tensor, Labels]) -> Tensor:
    """`torch.einsum` with labels of any kind."""
    names = list(dict.fromkeys([*out_labels, *[label for _, labels in operands for label in labels]]))
    if len(operands) > 1 and not any([x.is_cpu or x.is_floating_point() or x.is_complex() for x, _ in operands]):
        # torch's way ends in `bmm`, which CUDA lacks for integers.
        lined_up = [
            dense_einsum(tuple([name for name in names if name in labels]), (x, labels))[
                tuple([slice(None) if name in labels else None for name in names])
            ]
            for x, labels in operands
        ]
        return _multiplied_out(lined_up, len(out_labels))
    parts = [part for x, labels in operands for part in (x, [names.index(label) for label in labels])]
    return torch.einsum(*parts, [names.index(label) for label in out_labels])


def _on_mask(a: Any, b: Any, labels: Labelling, mask: SparseTensor | Pattern) -> SparseTensor:
    """`Σ a * b` on the pattern of `mask`. `b` is sparse only if `a` is."""
    a_labels, b_labels, out_labels = labels
    sizes = dict(zip(a_labels + b_labels, (*a.shape, *b.shape)))
    shape = [sizes[label] for label in out_labels]
    if isinstance(mask, Entries) and mask.dense_dim:
        mask = expand(mask, broadcast(mask.shape, shape))
        return wrap(mask.pattern, _on_mask(a, b, labels, with_dense_dim(mask, 0)).values.reshape(mask.values.shape))
    pattern = mask_pattern(mask, shape, a.device)
    if isinstance(b, Entries):
        return contract_sparse(with_dense_dim(a, 0), a_labels, with_dense_dim(b, 0), b_labels, out_labels, pattern)  # type: ignore[arg-type]
    if not isinstance(a, Entries):
        return in_blocks_of(pattern, sample(unblocked_pattern(pattern), out_labels, a, a_labels, b, b_labels))
    result, positions = contract_any(a, b, labels, sparse=True), coalesced_pattern(unblocked_pattern(pattern))
    ones = wrap(positions, result.values.new_ones(positions.nnz))
    return contract_sparse(ones, out_labels, result, out_labels, out_labels, pattern)


def contract_any(a: Any, b: Any, labels: Labelling, sparse: bool = False, mask: Any = None) -> Any:
    """`Σ a * b`: sparse if both operands are, if `sparse` is set, or on the pattern of `mask`; else dense."""
    a_labels, b_labels, out_labels = labels
    if isinstance(b, Entries) and not isinstance(a, Entries):
        a, a_labels, b, b_labels = b, b_labels, a, a_labels
    if mask is not None:
        return _on_mask(a, b, (a_labels, b_labels, out_labels), mask)
    if isinstance(b, Entries):
        return contract_sparse(with_dense_dim(a, 0), a_labels, with_dense_dim(b, 0), b_labels, out_labels)  # type: ignore[arg-type]
    if not isinstance(a, Entries):
        if sparse:
            raise ValueError("sparse=True needs a sparse operand or a mask: convert the result with from_dense")
        return dense_einsum(out_labels, (a, a_labels), (b, b_labels))
    if not sparse:
        return contract(a, a_labels, b, b_labels, out_labels)  # type: ignore[arg-type]
    hybrid, found = contract_to_hybrid(a, a_labels, b, b_labels, out_labels)  # type: ignore[arg-type]
    return coalesce(in_order(with_dense_dim(hybrid, 0), found, out_labels))


def _map_labelled(axis: Axis, call: Callable, a: Any, b: Any, labels: Labelling, sparse: bool, mask: Any) -> Any:
    a, b, batch = axis.whole_of(a, mask is None), axis.whole_of(b, True), ("mapped", axis.level)
    a_labels, b_labels = ((batch if len(x) == axis.size else (batch, n), *labels[n]) for n, x in enumerate((a, b)))
    mask = None if mask is None else of_rank(axis.whole_of(mask, True), 1 + len(labels[2]))
    return call(a, b, (a_labels, b_labels, (batch, *labels[2])), sparse, mask)


@operation(_map_labelled)
def _labelled_product(a: Any, b: Any, labels: Labelling, sparse: bool, mask: Any) -> Any:
    """`contract_any` on unchecked operands, in a form that `vmap` can nest."""
    a, b = product_operands(a, b)
    return contract_any(a, b, labels, sparse, mask)


def map_product(axis: Axis, a: Any, b: Any, labels: Labelling, sparse: bool, mask: Any = None) -> Any:
    """The rule under `vmap` for a product with these labels."""
    return _map_labelled(axis, _labelled_product, a, b, labels, sparse, mask)


def parse_dimension_numbers(dimension_numbers: Any, a_ndim: int, b_ndim: int) -> list[list[int]]:
    """The contracted dimensions of each operand, then the batch dimensions of each, checked."""
    try:
        (contract_a, contract_b), (batch_a, batch_b) = dimension_numbers
    except (TypeError, ValueError):
        raise ValueError(
            f"dimension_numbers must be ((contract_a, contract_b), (batch_a, batch_b)), not {dimension_numbers!r}"
        ) from None
    parts = [list(as_integers(part, "dimension numbers")) for part in (contract_a, contract_b, batch_a, batch_b)]
    for side, (name, ndim) in enumerate((("first", a_ndim), ("second", b_ndim))):
        seen = []
        for part in parts[side::2]:
            for position, axis in enumerate(part):
                if not -ndim <= axis < ndim:
                    raise IndexError(f"axis {axis} is out of range for the {name} operand, which has {ndim} dimensions")
                part[position] = axis % ndim
                if part[position] in seen:
                    raise ValueError(f"axis {axis} of the {name} operand appears twice in the dimension numbers")
                seen.append(part[position])
    for kind, first, second in (("contracted", *parts[:2]), ("batch", *parts[2:])):
        if len(first) != len(second):
            raise ValueError(f"the operands need equally many {kind} axes, not {tuple(first)} and {tuple(second)}")
    return parts


@cached_on_shapes
def dot_general_labels(
    a_shape: Sequence[int], b_shape: Sequence[int], dimension_numbers: Any
) -> tuple[Labels, Labels, Labels]:
    """The labels of the operands and the result of `dot_general`."""
    contract_a, contract_b, batch_a, batch_b = parse_dimension_numbers(dimension_numbers, len(a_shape), len(b_shape))
    partners = dict(zip(contract_b + batch_b, contract_a + batch_a))
    for second, first in partners.items():
        if a_shape[first] != b_shape[second]:
            raise ValueError(
                f"axis {first} of shape {tuple(a_shape)} is paired with axis {second} of shape {tuple(b_shape)}, "
                f"but their sizes are {a_shape[first]} and {b_shape[second]}"
            )
    b_labels = tuple([partners.get(axis, len(a_shape) + axis) for axis in range(len(b_shape))])
    free = [axis for axis in range(len(a_shape)) if axis not in contract_a + batch_a]
    return (
        tuple(range(len(a_shape))),
        b_labels,
        (*batch_a, *free, *[label for label in b_labels if label >= len(a_shape)]),
    )


def _map_dot_general(
    axis: Axis, call: Callable, a: Any, b: Any, dimension_numbers: Any, *, sparse: bool = False, mask: Any = None
) -> Any:
    return map_product(axis, a, b, dot_general_labels(a.shape, b.shape, dimension_numbers), sparse, mask)


@operation(_map_dot_general)
def dot_general(a: Any, b: Any, dimension_numbers: Any, *, sparse: bool = False, mask: Any = None) -> Any:
    """Contract any dimensions of two operands, as `jax.lax.dot_general` does.

    The result has the batch dimensions, then the free ones of `a`, then those of `b`.

    Args:
        a: Sparse or dense.
        b: Sparse or dense.
        dimension_numbers: `((contract_a, contract_b), (batch_a, batch_b))`.
        sparse: Give a sparse result beside a dense operand too.
        mask: Compute the result at its entries alone, on its pattern.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.dot_general(A, torch.tensor([1.0, 10]), (((0,), (0,)), ((), ()))).tolist()
        [21.0, 30.0]
    """
    a, b = product_operands(a, b)
    return contract_any(a, b, dot_general_labels(a.shape, b.shape, dimension_numbers), sparse, mask)

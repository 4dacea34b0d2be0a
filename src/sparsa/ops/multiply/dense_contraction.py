"""Contractions with dense operands, lowered onto the two product primitives.

Dimensions carry labels, as in `einsum`: those with one label are matched, and those missing from the result are
summed. What depends on shapes alone is worked out once, as a recipe.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sparsa import primitives
from sparsa.entries import check_dense, wrap
from sparsa.kernels.layers import is_layer
from sparsa.kernels.plans import Key
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.operands import cached_on_shapes, check_dense_result, for_product, needs_cast
from sparsa.ops.operation import prepared
from sparsa.ops.structure import occupied
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import bound
from sparsa.primitives.indices import key_of
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

Labels = tuple[Hashable, ...]
Labelling = tuple[Labels, Labels, Labels]  # of two operands and the result
_SPARSE_RESULT = "pass sparse=True to matmul or dot_general"


class Arrangement(NamedTuple):
    """How to bring an operand into the order a kernel reads: split it, sum some dimensions, and permute the rest."""

    shape: tuple[int, ...] | None
    summed: tuple[int, ...]
    order: tuple[int, ...] | None

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.shape is None else x.reshape(self.shape)
        x = x.sum(self.summed, dtype=x.dtype) if self.summed else x
        return x if self.order is None else x.permute(self.order)


def _arrangement(labels: Sequence, wanted: Sequence, shape: tuple[int, ...] | None = None) -> Arrangement | None:
    remaining = [label for label in labels if label in wanted]
    order = [remaining.index(label) for label in wanted]
    summed = tuple([dim for dim, label in enumerate(labels) if label not in wanted])
    if shape is None and not summed and order == sorted(order):
        return None
    return Arrangement(shape, summed, None if order == sorted(order) else tuple(order))


class _Layout:
    """The labels and sizes of a sparse operand, with the inside of its blocks as two more dense dimensions."""

    def __init__(self, view: tuple, dense_shape: Sequence[int], labels: Labels) -> None:
        axes, grid, block = view
        self.axes, self.grid, self.sparse = axes, grid, list(labels[: len(grid)])
        self.inside = {} if block is None else {label: ("inside", label) for label in self.sparse[-2:]}
        self.dense = [*self.inside.values(), *labels[len(grid) :]]
        self.sizes = dict(zip(self.sparse + self.dense, (*grid, *(block or ()), *dense_shape)))

    def split(self, labels: Labels) -> list:
        """`labels` with each blocked one followed by that of its inside."""
        return [
            part for label in labels for part in ((label, self.inside[label]) if label in self.inside else (label,))
        ]

    def add(self, labels: Labels, shape: Sequence[int]) -> tuple[list, tuple[int, ...] | None]:
        """Take in a dense operand: its split labels, and its split shape if that differs."""
        self.sizes.update({label: size for label, size in zip(labels, shape) if label not in self.sizes})
        split = self.split(labels)
        return split, None if len(split) == len(labels) else self.shape(split)

    def shape(self, labels: Sequence) -> tuple[int, ...]:
        return tuple([self.sizes[label] for label in labels])

    def key(self, labels: Sequence) -> Key:
        return key_of(self.axes, self.grid, [self.sparse.index(label) for label in labels])  # type: ignore[arg-type]

    def roles(self, left: list, right: list) -> tuple[list, list, tuple[int, ...], Key, Key, list]:
        """For `Σ values * left * right`: the order of each dense factor, the sizes, the keys, and the values' order."""
        channels = [label for label in self.dense if label in left and label in right]
        height, depth = ([d for d in self.dense if d in side and d not in channels] for side in (left, right))
        features = [label for label in right if label in left and label not in self.sparse + self.dense]
        trailing = bool(channels and features) and right.index(features[0]) < right.index(channels[0])
        inner = features + channels if trailing else channels + features
        rows, cols = ([label for label in side if label in self.sparse] for side in (left, right))
        width, channel_count, *block = (math.prod(self.shape(part)) for part in (features, channels, height, depth))
        dims = width, channel_count, int(trailing), *block
        return (
            rows + height + inner,
            cols + depth + inner,
            dims,
            self.key(rows),
            self.key(cols),
            height + depth + channels,
        )


class Product(NamedTuple):
    """The recipe for a sparse operand times a dense one."""

    values: Arrangement | None
    x: Arrangement | None
    arguments: tuple
    result: Arrangement | None
    shape: tuple[int, ...]


@cached_on_shapes
def _product_recipe(view: tuple, dense_shape: Sequence[int], x_shape: Sequence[int], labels: Labelling) -> Product:
    """How to compute `out = Σ A * x`."""
    a_labels, x_labels, out_labels = labels
    layout = _Layout(view, dense_shape, a_labels)
    (x_split, x_view), out_split = layout.add(x_labels, x_shape), layout.split(out_labels)
    out_order, x_order, dims, rows, cols, value_order = layout.roles(out_split, x_split)
    shape = tuple([math.prod(layout.shape(layout.split((label,)))) for label in out_labels])
    values, result = _arrangement(["entry", *layout.dense], ["entry", *value_order]), _arrangement(out_order, out_split)
    arguments = rows, cols, dims, shape if result is None else layout.shape(out_order)
    x = _arrangement(x_split, x_order, x_view if x_order != x_split else None)
    return Product(values, x, arguments, result, shape)


def suits_layer(A: SparseTensor) -> bool:
    """Whether `A` is a plain matrix that multiplies tokens by features best as they lie, with no transposes.

    A trace may not know the sizes, so there the primitive decides as it runs.
    """
    if A.ndim != 2 or A.sparse_dim != 2 or A.blocksize or not A.values.is_cpu:
        return False
    return torch.compiler.is_compiling() or is_layer(A.nnz, *A.shape)


def prepare_layer(A: SparseTensor, x: Tensor, kept: int, has_bias: bool = False) -> Callable[..., Tensor]:
    """Prepare the product that turns the last dimension of `x` into dimension `kept` of `A`, and may add a bias."""
    pattern = A.pattern
    check_dense_result((*x.shape[:-1], A.shape[kept]), _SPARSE_RESULT, A, x)
    primitive = primitives.linear_with_bias if has_bias else primitives.linear
    product = bound(primitive, pattern.raw_coords, pattern.key([kept]), pattern.key([1 - kept]))
    return lambda A, *dense: product(A._values, *dense)


def _kept_by_layer(a_labels: Labels, x_labels: Labels, out_labels: Labels) -> int | None:
    """The dimension of a matrix that takes the place of the last of `x`, if that is all that the labels say."""
    if len(x_labels) < 2 or x_labels[:-1] != out_labels[:-1] or x_labels[-1] == out_labels[-1]:
        return None
    kept: dict[Labels, int] = {(out_labels[-1], x_labels[-1]): 0, (x_labels[-1], out_labels[-1]): 1}
    return kept.get(tuple(a_labels))


def prepare_product(
    A: SparseTensor, x: Tensor, label: Callable[..., Labelling], *options: Any
) -> Callable[..., Tensor]:
    """Prepare `Σ A * x` as a dense tensor. `label(A, x, *options)` checks the shapes and labels the dimensions."""
    check_dense(x, "the dense operand", A.device)

    def promoting(A: SparseTensor, x: Tensor) -> Tensor:
        A, x = for_product(A, x)
        return prepared(prepare_product, (label, *options), A, x)(A, x)

    if needs_cast(A, x):
        return promoting
    labels = label(A, x, *options)
    if (kept := _kept_by_layer(*labels)) is not None and suits_layer(A):
        return prepare_layer(A, x, kept)
    values_first, x_first, arguments, result, shape = _product_recipe(A.pattern.view, A.dense_shape, x.shape, labels)
    check_dense_result(shape, _SPARSE_RESULT, A, x)
    product = bound(primitives.spmm, A.pattern.raw_coords, *arguments)

    def run(A: SparseTensor, x: Tensor) -> Tensor:
        out = product(
            A._values if values_first is None else values_first(A._values), x if x_first is None else x_first(x)
        )
        return out if result is None else primitives.contiguous(result(out)).view(shape)

    return run


def _as_given(A: SparseTensor, x: Tensor, *labels: Labels) -> tuple[Labels, ...]:
    return labels


def contract(A: SparseTensor, a_labels: Labels, x: Tensor, x_labels: Labels, out_labels: Labels) -> Tensor:
    """`Σ A * x`, as a dense tensor."""
    return prepared(prepare_product, (_as_given, a_labels, x_labels, out_labels), A, x)(A, x)


def _by_occupied(pattern: Pattern, kept: tuple[int, ...], matched: tuple[int, ...]) -> tuple[Pattern, Pattern]:
    outer, ranks = occupied(pattern, kept)
    coords = torch.cat([ranks.coords, pattern.columns(matched)])
    return outer, trusted_pattern(coords, (outer.nnz, *(pattern.grid[dim] for dim in matched)))


@untraced
def contract_to_hybrid(
    A: SparseTensor, a_labels: Labels, x: Tensor, x_labels: Labels, out_labels: Labels
) -> tuple[SparseTensor, Labels]:
    """`Σ A * x` at the positions that `A` occupies, and its labels: the sparse ones of `A`, then the dense ones."""
    A, sparse = unblocked(A), a_labels[: A.sparse_dim]
    kept, matched = ([label for label in labels if label in sparse] for labels in (out_labels, x_labels))
    outer, inner = A.pattern.derive(_by_occupied, tuple(map(sparse.index, kept)), tuple(map(sparse.index, matched)))
    dense = [label for label in out_labels if label not in sparse]
    values = contract(
        wrap(inner, A.values), ("occupied", *matched, *a_labels[len(sparse) :]), x, x_labels, ("occupied", *dense)
    )
    return wrap(outer, values), (*kept, *dense)


@cached_on_shapes
def _sample_recipe(view: tuple, x_shape: Sequence[int], y_shape: Sequence[int], labels: Labelling) -> tuple[Any, ...]:
    (x_labels, y_labels), layout = labels[:2], _Layout(view, (), labels[2])
    (x_split, x_view), (y_split, y_view) = layout.add(x_labels, x_shape), layout.add(y_labels, y_shape)
    x_order, y_order, dims, rows, cols, value_order = layout.roles(x_split, y_split)
    present = [label for label in layout.dense if label in value_order]
    shape = tuple([layout.sizes[label] if label in present else 1 for label in layout.dense])
    x, y = (_arrangement(*parts) for parts in ((x_split, x_order, x_view), (y_split, y_order, y_view)))
    return (
        x,
        y,
        (rows, cols, dims),
        layout.shape(value_order),
        _arrangement(["entry", *value_order], ["entry", *present]),
        shape,
    )


def prepare_sample(pattern: Pattern, x: Tensor, y: Tensor, *labels: Labels) -> Callable[[Tensor, Tensor], Tensor]:
    """Prepare `Σ x * y` at each entry, as values. Labels past the pattern's are dense; unknown ones get size 1."""
    left, right, arguments, computed, result, inner = _sample_recipe(pattern.view, x.shape, y.shape, labels)
    shape = (pattern.nnz, *inner)
    sampled = bound(
        primitives.sampled, pattern.raw_coords, *arguments, shape if result is None else (shape[0], *computed)
    )

    def run(x: Tensor, y: Tensor) -> Tensor:
        values = sampled(x if left is None else left(x), y if right is None else right(y))
        return values if result is None else result(values).reshape(shape)

    return run


def sample(pattern: Pattern, labels: Labels, x: Tensor, x_labels: Labels, y: Tensor, y_labels: Labels) -> Tensor:
    """`Σ x * y` at each entry of `pattern`, as values."""
    return prepared(prepare_sample, (x_labels, y_labels, labels), pattern, x, y)(x, y)

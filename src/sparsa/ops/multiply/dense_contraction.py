"""Contractions with dense operands, lowered onto the two product primitives.

Dimensions carry labels, as in `einsum`: those with one label are matched, and those missing from the result are
summed. What depends on shapes alone is worked out once, as a recipe.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sparsa import primitives
from sparsa.arguments import Blocksize
from sparsa.entries import wrap
from sparsa.kernels.plans import Key
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.operands import LARGE_RESULT, cached_on_shapes, check_dense_result
from sparsa.ops.structure import occupied
from sparsa.pattern import Pattern, key_of, trusted_pattern
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

Labels = tuple[Hashable, ...]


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

    def __init__(
        self, axes: Labels, grid: Sequence[int], block: Blocksize, dense_shape: Sequence[int], labels: Labels
    ) -> None:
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
    is_large: bool


def product_recipe(
    axes: Labels, grid: Sequence[int], block: Blocksize, dense_shape: Sequence[int], x_shape: Sequence[int],
    a_labels: Labels, x_labels: Labels, out_labels: Labels,
) -> Product:  # fmt: skip
    """How to compute `out = Σ A * x`."""
    layout = _Layout(axes, grid, block, dense_shape, a_labels)
    (x_split, x_view), out_split = layout.add(x_labels, x_shape), layout.split(out_labels)
    out_order, x_order, dims, rows, cols, value_order = layout.roles(out_split, x_split)
    shape = tuple([math.prod(layout.shape(layout.split((label,)))) for label in out_labels])
    values, result = _arrangement(["entry", *layout.dense], ["entry", *value_order]), _arrangement(out_order, out_split)
    arguments = rows, cols, dims, shape if result is None else layout.shape(out_order)
    x = _arrangement(x_split, x_order, x_view if x_order != x_split else None)
    return Product(values, x, arguments, result, shape, math.prod(shape) > LARGE_RESULT)


def run_product(recipe: Product, A: SparseTensor, x: Tensor) -> Tensor:
    """Follow a recipe."""
    values = A._values
    if recipe.is_large:
        check_dense_result(recipe.shape, "pass sparse=True to matmul or dot_general", A, x)
    values, x = values if recipe.values is None else recipe.values(values), x if recipe.x is None else recipe.x(x)
    out = primitives.spmm(values, x, A._pattern.raw_coords, *recipe.arguments)
    return out if recipe.result is None else primitives.contiguous(recipe.result(out)).view(recipe.shape)


_cached_product_recipe = cached_on_shapes(product_recipe)


def contract(A: SparseTensor, a_labels: Labels, x: Tensor, x_labels: Labels, out_labels: Labels) -> Tensor:
    """`Σ A * x`, as a dense tensor."""
    pattern = A.pattern
    view = pattern.axes, pattern.grid, pattern.block
    return run_product(_cached_product_recipe(*view, A.dense_shape, x.shape, a_labels, x_labels, out_labels), A, x)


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
def _sample_recipe(
    axes: Labels, grid: Sequence[int], block: Blocksize, labels: Labels,
    x_shape: Sequence[int], x_labels: Labels, y_shape: Sequence[int], y_labels: Labels,
) -> tuple[Any, ...]:  # fmt: skip
    layout = _Layout(axes, grid, block, (), labels)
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


def sample(pattern: Pattern, labels: Labels, x: Tensor, x_labels: Labels, y: Tensor, y_labels: Labels) -> Tensor:
    """`Σ x * y` at each entry of `pattern`, as values. Labels past the pattern's are dense; unknown ones get size 1."""
    view = pattern.axes, pattern.grid, pattern.block
    left, right, arguments, computed, result, shape = _sample_recipe(
        *view, labels, x.shape, x_labels, y.shape, y_labels
    )
    x, y = x if left is None else left(x), y if right is None else right(y)
    if result is None:
        return primitives.sampled(x, y, pattern.raw_coords, *arguments, (pattern.nnz, *shape))
    return result(primitives.sampled(x, y, pattern.raw_coords, *arguments, (pattern.nnz, *computed))).reshape(
        pattern.nnz, *shape
    )

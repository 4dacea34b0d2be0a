"""Contractions of two sparse operands: a symbolic step that is kept for the pair of patterns, then a numeric one.

Every contraction is one block-diagonal matrix product. Its rows are the batch and the free dimensions of `A`, its
columns the batch and those of `B`, and in the middle are the batch and the contracted dimensions.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import wrap
from sparsa.kernels.memory import empty, index_dtype, require_room
from sparsa.kernels.plans import Key, plans_of, take
from sparsa.ops.convert.storage import (
    coalesce,
    coalesced_pattern,
    from_coalesced,
    in_blocks_of,
    unblocked,
    unblocked_pattern,
)
from sparsa.ops.multiply.dense_contraction import Labels
from sparsa.ops.shape.dimensions import permute
from sparsa.ops.structure import is_modest
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather, segment_sum, spgemm
from sparsa.primitives.indices import IndexMap, index_map, numbered, product_pattern, ranked, unravel
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


class _Factor(NamedTuple):
    """A pattern as a coalesced matrix: its own coordinates under two keys, or new ones and each entry's place there."""

    rows: Key
    cols: Key
    pattern: Pattern | None = None
    places: IndexMap | None = None

    def coords(self, own: Pattern) -> Tensor:
        return (own if self.pattern is None else self.pattern).raw_coords

    def values(self, own: Tensor) -> Tensor:
        return own if self.places is None else segment_sum(own, *self.places)


def _factors(patterns: list[Pattern], labels: list[Labels], spaces: list[list]) -> tuple[list[_Factor], list]:
    """`A`, `B` and the mask as matrices over the row, middle and column spaces; and each space's table, if any."""
    sides = [(0, 1), (1, 2), (0, 2)][: len(patterns)]
    sizes = {label: size for pattern, names in zip(patterns, labels) for label, size in zip(names, pattern.grid)}
    dims = [[[names.index(label) for label in spaces[space]] for space in side] for names, side in zip(labels, sides)]
    batch = [label for label in spaces[0] if label in spaces[2]]
    nnz = sum(pattern.nnz for pattern in patterns)
    is_plain = all(
        len(space) <= len(batch) + 1 and is_modest(math.prod([sizes[label] for label in space]), nnz)
        for space in spaces
    )
    is_plain &= all(p.is_increasing and len({*d[0], *d[1]}) == p.sparse_dim for p, d in zip(patterns, dims))
    if is_plain:
        own = [_Factor(pattern.key(rows), pattern.key(cols)) for pattern, (rows, cols) in zip(patterns, dims)]
        return own, [None] * 3
    tables = []
    ids: dict[tuple[int, int], Tensor] = {}
    for space, names in enumerate(spaces):
        users = [(n, side.index(space)) for n, side in enumerate(sides) if space in side]
        table, ranks = numbered(
            [patterns[n].columns(dims[n][axis]) for n, axis in users], [sizes[label] for label in names]
        )
        tables.append(table)
        ids.update(zip(users, ranks))
    factors = []
    for n, side in enumerate(sides):
        grid = [tables[space].shape[1] for space in side]
        coords, places = ranked(torch.stack([ids[n, 0], ids[n, 1]]), grid)
        matrix = trusted_pattern(coords, grid, increasing=True)
        factors.append(_Factor(matrix.key([0]), matrix.key([1]), matrix, index_map(places, matrix.nnz)))
    return factors, tables


def _spaces(a_labels: Labels, b_labels: Labels, out_labels: Labels) -> list[list]:
    batch = [label for label in out_labels if label in a_labels and label in b_labels]
    rows, cols = (
        [label for label in out_labels if label in own and label not in batch] for own in (a_labels, b_labels)
    )
    return [
        batch + rows,
        batch + [label for label in a_labels if label in b_labels and label not in batch],
        batch + cols,
    ]


def _masked_plan(a: Pattern, b: Pattern, mask: Pattern, *labels: Labels) -> list[_Factor]:
    return _factors([a, b, mask], list(labels), _spaces(*labels))[0]


def _product_pattern(a: Pattern, b: Pattern, left: _Factor, right: _Factor) -> Pattern:
    grid = left.rows[-1], right.cols[-1]

    def allocate(nnz: int) -> Tensor:
        require_room(f"a product with {nnz:,} entries", 12 * nnz, a.device)
        return empty((2, nnz), a.raw_coords, index_dtype(max(grid)))

    if not (a.nnz and b.nnz):
        return trusted_pattern(allocate(0), grid, increasing=True)
    rows = [plans_of(factor.coords(own)).rows(factor.rows, factor.cols) for factor, own in ((left, a), (right, b))]
    coords, indptr = product_pattern(rows[0], rows[1], allocate)
    product = trusted_pattern(coords, grid, increasing=True)
    product.plans.know_row_pointers(product.key([0]), indptr)
    return product


def _full_plan(a: Pattern, b: Pattern, *labels: Labels) -> tuple[Pattern, list[_Factor], list]:
    """The pattern of the result, the three factors, and the result's labels."""
    spaces = _spaces(*labels)
    (left, right), tables = _factors([a, b], list(labels[:2]), spaces)
    product = _product_pattern(a, b, left, right)
    sizes = dict(zip(labels[0] + labels[1], a.grid + b.grid))
    names = spaces[0] + [label for label in spaces[2] if label not in spaces[0]]
    result = product
    if tables[0] is not None or list(map(len, spaces[::2])) != [1, 1] or len(names) != 2:
        grid = [sizes[label] for label in names]
        coords = empty((len(grid), product.nnz), product.raw_coords, index_dtype(max(grid, default=0)))
        # The columns go first, as their copy of the batch lands where the rows' coordinates belong.
        parts = coords[len(grid) - len(spaces[2]) :], coords[: len(spaces[0])]
        for part, ids, space, table in zip(parts, product.raw_coords.unbind()[::-1], spaces[::-2], tables[::-2]):
            if table is None:
                unravel(ids, [sizes[label] for label in space], part)
            else:
                part.copy_(take(table, ids))
        result = trusted_pattern(coords, grid, increasing=True)
    return (
        result,
        [left, right, _Factor(product.key([0]), product.key([1]), None if result is product else product)],
        names,
    )


@untraced
def contract_sparse(
    A: SparseTensor,
    a_labels: Labels,
    B: SparseTensor,
    b_labels: Labels,
    out_labels: Labels,
    mask: Pattern | None = None,
) -> SparseTensor:
    """`Σ A * B` over labelled sparse dimensions, coalesced; or with `mask`, on that pattern.

    Dense dimensions are channels: they broadcast, and each gets a product of its own.
    """
    A, B = (X if X.pattern.is_increasing else coalesce(X) for X in (unblocked(A), unblocked(B)))
    if mask is None:
        pattern, factors, names = A.pattern.derive(_full_plan, a_labels, b_labels, out_labels, others=[B.pattern])
    else:
        entries, names = unblocked_pattern(mask), list(out_labels)
        pattern = entries if entries.is_increasing else coalesced_pattern(entries)
        factors = A.pattern.derive(_masked_plan, a_labels, b_labels, out_labels, others=[B.pattern, pattern])
    left, right, target = factors
    a, b = left.values(A.values), right.values(B.values)
    if a.shape[1:] != b.shape[1:]:
        channels = broadcast(a.shape[1:], b.shape[1:])
        a, b = (x[(slice(None),) + (None,) * (len(channels) + 1 - x.ndim)].expand(len(x), *channels) for x in (a, b))
    coords = left.coords(A.pattern), right.coords(B.pattern), target.coords(pattern)
    values = spgemm(a, b, *coords, *left[:2], *right[:2], *target[:2], mask is None)
    values = values if target.places is None else gather(values, *target.places)
    if mask is not None:
        return in_blocks_of(mask, values if pattern is entries else from_coalesced(entries, values))
    result = wrap(pattern, values)
    if names != list(out_labels):
        result = coalesce(permute(result, [*map(names.index, out_labels), *range(len(names), result.ndim)]))
    return result

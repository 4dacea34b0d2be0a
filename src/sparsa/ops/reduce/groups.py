"""The arithmetic of each reduction, as a function of the values that is prepared for their groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import accumulator, as_dtype
from sparsa.kernels.plans import plans_of
from sparsa.ops.operands import check_ordered, may_need_gradient
from sparsa.primitives import bound, gather, segment_count, segment_extreme, segment_sum
from sparsa.primitives.indices import IndexMap, arange, index_map, true_positions
from sparsa.primitives.ties import tied
from sparsa.torch_internals import require_data, structural, untraced

Reducer = Callable[[Tensor], Tensor]


class Groups:
    """The elements that a reduction combines: the entries with one id, and some `axes` of their values.

    `inner` is the shape of an entry's value. `size` is that of a group with its unstored elements, or `None` if only
    stored ones count. The coordinates keep a reducer, so it may hold the functions here but not `ids`.
    """

    def __init__(self, ids: IndexMap, axes: list[int], inner: Sequence[int], size: int | None) -> None:
        self.ids, self.axes, self.size, self.each = ids, axes, size, math.prod([inner[axis - 1] for axis in axes])
        add, count, each = bound(segment_sum, *ids), bound(segment_count, *ids), self.each
        shape = (ids.key[-1], *[1] * len(inner))

        def over_axes(values: Tensor) -> Tensor:
            return add(values.sum(axes, keepdim=True, dtype=accumulator(values.dtype))).to(values.dtype)

        self.at_entries: Reducer = bound(gather, *ids)
        self.total: Reducer = over_axes if axes else add
        self.stored: Callable[[], Tensor] = lambda: count().view(shape) if each == 1 else count().view(shape) * each

    def require_elements(self) -> None:
        """Refuse groups that can have no greatest element."""
        if self.size == 0 or self.each == 0:
            raise IndexError("there is no maximum or minimum over a dimension of size 0")


def averaging(groups: Groups) -> Reducer:
    """The mean of each group."""
    total, stored, size = groups.total, groups.stored, groups.size

    def mean(values: Tensor) -> Tensor:
        count = stored().clamp(min=1) if size is None else float(size)
        return as_dtype(total(as_dtype(values, accumulator(values.dtype))) / count, values.dtype)

    return mean


def comparing(groups: Groups, is_max: bool) -> Reducer:
    """The greatest or least element of each group."""
    stored, size, axes = groups.stored, groups.size, groups.axes
    groups.require_elements()
    best_of = bound(segment_extreme, *groups.ids, is_max, min((size or 0) // groups.each, 2**62))
    ties_of = tied(*groups.ids)

    def extreme(values: Tensor) -> Tensor:
        check_ordered(values.dtype)
        plain = values.detach()
        best = best_of(plain if not axes else plain.amax(axes, True) if is_max else plain.amin(axes, True))
        if not (values.is_floating_point() and may_need_gradient(values)):
            return best
        # Ties share the gradient evenly, as in torch; so do the unstored zeros, which pass theirs to no one.
        count, change = ties_of(values, best)
        if size is not None:
            count = count + (best == 0) * (float(size) - stored().to(count.dtype))
        return best + (change / count.clamp(min=1)).to(values.dtype)

    return extreme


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
    require_data(ids.coords)
    return plans_of(ids.coords).groups(ids.key).kept(_padded_groups)


def _halving_product(x: Tensor, dim: int) -> Tensor:
    """`x.prod(dim, keepdim=True)`. Torch's own gradient of that waits for the device, to look for zeros."""
    if not (x.requires_grad and x.shape[dim]):
        return x.prod(dim, keepdim=True, dtype=x.dtype)
    wide = x.to(accumulator(x.dtype))
    while half := wide.shape[dim] // 2:
        first, second, *odd = wide.split(half, dim)
        wide = torch.cat([first * second, *odd], dim) if odd else first * second
    return wide.to(x.dtype)


def multiplying(groups: Groups) -> Reducer:
    """The product of each group."""
    (entries, shapes, members), stored, size, axes = _by_length(groups.ids), groups.stored, groups.size, groups.axes

    @untraced
    def prod(values: Tensor) -> Tensor:
        for axis in axes:
            values = _halving_product(values, axis)
        padded = gather(torch.cat([values, values.new_ones(1, *values.shape[1:])]), *entries)
        parts = zip(padded.split([count * length for count, length in shapes]), shapes)
        products = [_halving_product(part.unflatten(0, shape), 1)[:, 0] for part, shape in parts]
        result = segment_sum(torch.cat(products), *members)
        if size is None:
            return result
        return result.masked_fill(stored() < min(size, 2**63 - 1), 0) if size else result.clone().fill_(1)

    return prod

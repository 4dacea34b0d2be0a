"""The positions that a key selects, seen from the selection: where each element of `A[key]` lies in `A`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparsa.arguments import simplest
from sparsa.kernels.memory import empty, index_dtype
from sparsa.kernels.plans import take
from sparsa.ops.shape.indexing import Item
from sparsa.ops.shape.picking import in_range, without_copies
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives.indices import IndexMap, arange, index_map, linear_ids, ranked, rows_of, true_positions
from sparsa.torch_internals import structural


def _varying(array: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(array.shape) if size != 1]


def _read(array: Tensor, columns: Tensor) -> Tensor:
    """`array` at coordinates in the shape that it broadcasts to."""
    if not (axes := _varying(array)):
        return array.flatten().expand(columns.shape[1])
    ids = columns[axes[0]] if len(axes) == 1 else linear_ids(rows_of(columns, axes), [array.shape[a] for a in axes])
    return take(array.flatten(), ids)


class Target:
    """A normalised index into a tensor of some `sizes`.

    Attributes:
        items: The index, with its tensors checked and of one rank, and each of size 1 where it was expanded.
        shape: That of the selection.
        picked: The dimensions of the selection that the index tensors give.
        are_apart: Whether the index tensors are not adjacent, so that their dimensions come first.
    """

    @structural
    def __init__(self, items: Sequence[Item], sizes: Sequence[int]) -> None:
        self.items, self.sizes = list(items), tuple(sizes)
        dims = dict(zip([n for n, item in enumerate(items) if item is not None], range(len(sizes))))
        arrays = {n: (item, dims[n]) for n, item in enumerate(items) if isinstance(item, Tensor)}
        arrays, picks = without_copies(arrays) if arrays else ({}, ())
        for n, (array, dim) in arrays.items():
            self.items[n] = in_range((array, dim), sizes[dim])
        left = [item for item in items if not isinstance(item, int)]
        places = [place for place, item in enumerate(left) if isinstance(item, Tensor)]
        self.are_apart = bool(places) and places[-1] - places[0] >= len(places)
        first = places[0] if places and not self.are_apart else 0
        others = [1 if item is None else len(item) for item in left if not isinstance(item, Tensor)]
        self.shape, self.picked = (*others[:first], *picks, *others[first:]), range(first, first + len(picks))

    def _linked(self) -> list[list[tuple[Tensor, int]]]:
        """The index tensors and the sizes that they index, in groups that vary along separate axes."""
        items = [item for item in self.items if item is not None]
        groups: list[tuple[set[int], list[tuple[Tensor, int]]]] = []
        for array, size in zip(items, self.sizes):
            if isinstance(array, Tensor) and (axes := set(_varying(array))):
                near, groups = [g for g in groups if g[0] & axes], [g for g in groups if not g[0] & axes]
                groups.append((axes.union(*[g[0] for g in near]), [(array, size), *[x for g in near for x in g[1]]]))
        return [members for _, members in groups]

    def _last_writers(self, columns: Tensor) -> Iterator[Tensor]:
        """Masks that together say which coordinates of the index tensors are the last to name their position.

        Each group is searched on its own, so that the broadcast of an outer index is never spelled out.
        """
        constant = set(range(len(self.picked)))
        for group in self._linked():
            arrays = torch.broadcast_tensors(*[array for array, _ in group])
            constant -= set(_varying(arrays[0]))
            distinct, ranks = ranked(torch.stack(arrays).flatten(1), [size for _, size in group])
            if distinct.shape[1] < len(ranks):
                turns = arange(len(ranks), ranks)
                last = turns.new_zeros(distinct.shape[1]).scatter_reduce_(0, ranks.long(), turns, "amax")
                yield _read((take(last, ranks) == turns).view(arrays[0].shape), columns)
        for axis in constant:
            if (size := self.shape[self.picked[axis]]) > 1:
                yield columns[axis] == size - 1

    @structural
    def placed(self, pattern: Pattern) -> tuple[Pattern, IndexMap | None]:
        """Where the entries of a pattern on the selection go, and which do, if later ones overwrite some."""
        columns, chosen = pattern.columns(), None
        if masks := list(self._last_writers(columns[self.picked.start : self.picked.stop])):
            chosen = true_positions(torch.stack(masks).all(0))
            columns = take(columns, chosen)
        picks = columns[self.picked.start : self.picked.stop]
        others = iter([dim for dim in range(pattern.sparse_dim) if dim not in self.picked])
        grid = self.sizes[: len(self.sizes) - len(self.shape) + pattern.sparse_dim]
        coords, dim = empty((len(grid), columns.shape[1]), columns, index_dtype(max(grid, default=0))), 0
        for item in self.items[: len(self.items) - len(self.sizes) + len(grid)]:
            if item is None:
                next(others)
                continue
            if isinstance(item, range):
                coords[dim], steps = columns[next(others)], simplest(item)
                if (steps.start, steps.step) != (0, 1):
                    coords[dim].mul_(steps.step).add_(steps.start)
            else:
                coords[dim] = item if isinstance(item, int) else _read(item, picks)
            dim += 1
        return trusted_pattern(coords, grid), None if chosen is None else index_map(chosen, pattern.nnz, distinct=True)

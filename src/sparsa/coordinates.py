"""`Coordinates`: all that operations use of a pattern. `Pattern` adds what users see."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Self, TypeVar

import torch
from torch import Tensor

from sparsa.arguments import Blocksize
from sparsa.kernels.keeping import Result, cache
from sparsa.kernels.plans import Key, Plans, attach, plans_of
from sparsa.primitives.indices import key_of
from sparsa.torch_internals import require_data, structural

T = TypeVar("T")


class Coordinates(Result):
    """A view of a tensor of coordinates. Its names are sparsa's own, and may change in any release.

    Attributes:
        raw_coords: `(dims, nnz)` integers, which are never written to. Their plans hang on this tensor.
        axes: Row `axes[d]` holds dimension `d`, so a transpose shares its coordinates and their plans.
        grid: The shape, counted in blocks.
        block: The height and width of a block, or `None`.
        is_increasing: Whether the columns of `raw_coords` are known to be sorted, with no repeats.
        view: What tells this apart from other views of the same coordinates.
    """

    def hold(
        self, coords: Tensor, axes: tuple[int, ...], grid: tuple[int, ...], block: Blocksize, is_increasing: bool
    ) -> Self:
        """Set the attributes of a new object."""
        self.raw_coords, self.is_increasing = coords, is_increasing
        self.axes, self.grid, self.block = self.view = axes, grid, block
        return self

    @property
    def sparse_dim(self) -> int:
        """The number of dimensions."""
        return len(self.axes)

    @property
    def nnz(self) -> int:
        """The number of entries, or of blocks, repeats included."""
        return self.raw_coords.shape[1]

    @property
    def device(self) -> torch.device:
        """Where the indices are."""
        return self.raw_coords.device

    @property
    def plans(self) -> Plans:
        """The row pointers and the like that the coordinates keep."""
        return plans_of(self.raw_coords)

    @property
    def is_in_order(self) -> bool:
        """Whether row `d` of the coordinates holds dimension `d`."""
        return self.axes == tuple(range(len(self.axes)))

    def columns(self, dims: Iterable[int] | None = None) -> Tensor:
        """The coordinates in the given dimensions, which must not be written to."""
        if dims is None and self.is_in_order:
            return self.raw_coords
        axes = list(self.axes) if dims is None else [self.axes[dim] for dim in dims]
        first = axes[0] if axes else 0
        if axes == list(range(first, first + len(axes))):
            return self.raw_coords[first : first + len(axes)]
        return torch.stack([self.raw_coords[axis] for axis in axes])

    def key(self, dims: Iterable[int]) -> Key:
        """The key that numbers entries by their coordinates in `dims`."""
        return key_of(self.axes, self.grid, dims)

    def line_keys(self) -> tuple[Key, Key]:
        """The keys of each entry's row and of its column, both counted through the batch."""
        *batch, row, col = range(len(self.axes))
        return key_of(self.axes, self.grid, [*batch, row]), key_of(self.axes, self.grid, [*batch, col])

    def is_same(self, other: Coordinates) -> bool:
        """Whether both are one pattern, without reading the indices."""
        return self.raw_coords is other.raw_coords and self.view == other.view

    def permuted(self, dims: Sequence[int]) -> Self:
        """A view with the dimensions in the order `dims`."""
        block = self.block
        if block is not None and dims[-1] < dims[-2]:
            block = block[1], block[0]
        axes, grid = tuple([self.axes[dim] for dim in dims]), tuple([self.grid[dim] for dim in dims])
        return object.__new__(type(self)).hold(self.raw_coords, axes, grid, block, self.is_increasing)

    @structural
    def moved(self, move: Callable[[Tensor], Tensor]) -> Self:
        """The same view of `move(raw_coords)`, which is a copy in other memory or the same tensor."""
        if (coords := move(self.raw_coords)) is self.raw_coords:
            return self
        return object.__new__(type(self)).hold(attach(coords, self.plans.order), *self.view, self.is_increasing)

    @structural
    def derive(self, build: Callable[..., T], *arguments: Hashable, others: Sequence[Coordinates] = ()) -> T:
        """`build(self, *others, *arguments)`, kept within the cache's budget while all these patterns live.

        It must not refer to any of them. A pattern that users get must be the whole result, or come first in a tuple.
        """
        coords, plans = self.raw_coords, self.plans
        if type(coords) is not Tensor or coords.is_meta:
            require_data(coords)
        owners, key = [plans], [build, arguments, self.view]
        for other in others:
            owners.append(other.plans)
            key.append(other.view)
        derived = cache.get(owners, tuple(key), build, self, *others, *arguments)
        if coords.is_cuda and torch.cuda.is_current_stream_capturing():
            plans.know(derived, build, id(derived))  # a captured graph points into it, so it stays while `self` does
        return derived

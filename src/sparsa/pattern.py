"""`Pattern`: where the entries of a sparse tensor are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsa.arguments import Blocksize, as_blocksize, as_indices, as_shape
from sparsa.kernels.backends import backend
from sparsa.kernels.memory import as_dtype, index_dtype
from sparsa.kernels.plans import Key, Plans, attach, plans_of
from sparsa.kernels.records import INCREASING
from sparsa.primitives import checked_indices
from sparsa.torch_internals import structural, unwrapped
from sparsa.versions import FORMAT_VERSION, saved_fields

T = TypeVar("T")


class Pattern:
    """An immutable list of coordinates over a sparse shape. What is derived from it is built on first need and kept.

    Args:
        indices: `(sparse_dim, nnz)` integers, in any order and with any repeats. They are checked and copied.
        shape: The sparse shape, in elements. By default, the smallest that holds the indices.
        blocksize: `(r, c)` if the last two indices address blocks.
    """

    # Row `axes[d]` of `raw_coords` holds dimension `d`, so a transpose shares its coordinates and their plans.
    raw_coords: Tensor
    axes: tuple[int, ...]
    grid: tuple[int, ...]  # the shape, counted in blocks
    block: Blocksize
    is_increasing: bool  # the columns of `raw_coords` are sorted, with no repeats

    def __init__(
        self, indices: Any, shape: Sequence[int] | None = None, blocksize: Sequence[int] | None = None
    ) -> None:
        indices, block = as_indices(indices, "indices"), as_blocksize(blocksize)
        if indices.ndim != 2:
            raise ValueError(f"indices must have shape (sparse_dim, nnz), not {tuple(indices.shape)}")
        grid = smallest_shape(indices) if shape is None else grid_of(as_shape(shape), block)
        if len(grid) != len(indices) or (block and len(grid) < 2):
            raise ValueError(f"indices of shape {tuple(indices.shape)} do not fit the sparse shape {shape or grid}")
        if torch.compiler.is_compiling():  # the compiler owns this buffer, so it cannot keep plans
            self._set(checked_indices(indices, grid), tuple(range(len(grid))), grid, block, False)
        else:
            self.__dict__.update(_validated(indices, grid, block).__dict__)

    def _set(
        self, coords: Tensor, axes: tuple[int, ...], grid: Sequence[int], block: Blocksize, increasing: bool
    ) -> Pattern:
        self.raw_coords, self.axes, self.grid, self.block = coords, axes, tuple(grid), block
        self.is_increasing = increasing
        return self

    @property
    def shape(self) -> torch.Size:
        """The sparse shape, in elements."""
        return torch.Size(shape_of(self.grid, self.block))

    @property
    def blocksize(self) -> Blocksize:
        """The height and width of a block, or `None`."""
        return self.block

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
    def indices(self) -> Tensor:
        """A copy of the coordinates, `(sparse_dim, nnz)` in int64."""
        return self.columns().to(torch.int64, copy=True)

    @property
    def is_coalesced(self) -> bool:
        """Whether the entries are known to be sorted, with no repeats."""
        return self.is_increasing and (self._is_in_order() or self.nnz < 2)

    def to(self, device: torch.device | str | int) -> Pattern:
        """The same pattern on `device`."""
        return self if torch.device(device) == self.device else _moved(self, device)

    def pinned(self) -> Pattern:
        return self._holding(attach(self.raw_coords.pin_memory(), self.is_increasing))

    def _holding(self, coords: Tensor) -> Pattern:
        """The same pattern on a copy of its coordinates."""
        return object.__new__(Pattern)._set(coords, self.axes, self.grid, self.block, self.is_increasing)

    def _is_in_order(self) -> bool:
        return self.axes == tuple(range(len(self.axes)))

    def columns(self, dims: Iterable[int] | None = None) -> Tensor:
        """The coordinates in the given dimensions, which must not be written to."""
        if dims is None and self._is_in_order():
            return self.raw_coords
        axes = list(self.axes) if dims is None else [self.axes[dim] for dim in dims]
        first = axes[0] if axes else 0
        if axes == list(range(first, first + len(axes))):
            return self.raw_coords[first : first + len(axes)]
        return torch.stack([self.raw_coords[axis] for axis in axes])

    def key(self, dims: Iterable[int]) -> Key:
        """The key that numbers entries by their coordinates in `dims`."""
        return key_of(self.axes, self.grid, dims)

    def permuted(self, dims: Sequence[int]) -> Pattern:
        block = self.block
        if block is not None and dims[-1] < dims[-2]:
            block = block[1], block[0]
        axes, grid = tuple([self.axes[dim] for dim in dims]), [self.grid[dim] for dim in dims]
        return object.__new__(Pattern)._set(self.raw_coords, axes, grid, block, self.is_increasing)

    @property
    def plans(self) -> Plans:
        return plans_of(self.raw_coords)

    @structural
    def derive(self, build: Callable[..., T], *arguments: Any, others: Sequence[Pattern] = ()) -> T:
        """`build(self, *others, *arguments)`, kept while all these patterns live. It must not refer to any of them."""
        views = tuple([(pattern.axes, pattern.grid, pattern.block) for pattern in (self, *others)])
        kept = self.plans.kept_with(tuple([other.plans for other in others]), _slot, build, views, arguments)
        if not kept:
            kept.append(build(self, *others, *arguments))
        return kept[0]

    def is_same(self, other: Pattern) -> bool:
        """Whether both are one pattern, without reading the indices."""
        same_view = self.axes == other.axes and self.grid == other.grid and self.block == other.block
        return self.raw_coords is other.raw_coords and same_view

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pattern):
            return NotImplemented
        return self.is_same(other) or _have_equal_indices(self, other)

    def __hash__(self) -> int:
        return hash((self.grid, self.block, self.nnz))

    def __repr__(self) -> str:
        block = f", blocksize={self.block}" if self.block else ""
        return f"Pattern(shape={tuple(self.shape)}, nnz={self.nnz}{block}, device='{self.device}')"

    def __deepcopy__(self, memo: dict) -> Pattern:
        return self

    def __getstate__(self) -> dict[str, Any]:
        indices = self.columns().clone()
        return {"version": FORMAT_VERSION, "indices": indices, "shape": tuple(self.shape), "blocksize": self.block}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Pattern.__init__(self, *saved_fields(state, "indices", "shape", "blocksize"))


Pattern.__module__ = "sparsa"  # saved files name the class by this path


def _slot(*_: Any) -> list:
    return []


def trusted_pattern(
    coords: Tensor, grid: Sequence[int], blocksize: Blocksize = None, increasing: bool | None = None
) -> Pattern:
    """A pattern that takes over coordinates known to be in range. Call it from a `structural` function."""
    coords = as_dtype(coords, index_dtype(max(grid, default=0))).contiguous()
    if increasing is None:
        increasing = backend(coords).ordering(coords) == INCREASING
    coords = attach(coords.detach(), increasing)
    return object.__new__(Pattern)._set(coords, tuple(range(len(grid))), grid, blocksize, increasing)


@structural
def _validated(indices: Tensor, grid: tuple[int, ...], blocksize: Blocksize) -> Pattern:
    return trusted_pattern(checked_indices(unwrapped(indices), grid), grid, blocksize)


@structural
def _moved(pattern: Pattern, device: Any) -> Pattern:
    coords = pattern.raw_coords.to(device)
    return pattern if coords is pattern.raw_coords else pattern._holding(attach(coords, pattern.is_increasing))


@structural
def _have_equal_indices(a: Pattern, b: Pattern) -> bool:
    is_alike = (a.grid, a.block, a.nnz, a.device) == (b.grid, b.block, b.nnz, b.device)
    return is_alike and torch.equal(a.columns(), b.columns())


@structural
def smallest_shape(indices: Tensor) -> tuple[int, ...]:
    """The smallest shape that holds `indices`."""
    indices = unwrapped(indices)
    return tuple(max(top + 1, 0) for top in indices.amax(1).tolist()) if indices.numel() else (0,) * len(indices)


def key_of(axes: Sequence[int], grid: Sequence[int], dims: Iterable[int]) -> Key:
    """The key that numbers entries by their coordinates in `dims`, in row-major order."""
    strides, count = [0] * len(axes), 1
    for dim in reversed(list(dims)):
        strides[axes[dim]] = count
        count = count * grid[dim]
    return (*strides, count)


def shape_of(grid: Sequence[int], blocksize: Blocksize) -> tuple[int, ...]:
    """A shape in elements, from one in blocks."""
    return tuple(grid) if blocksize is None else (*grid[:-2], grid[-2] * blocksize[0], grid[-1] * blocksize[1])


def grid_of(shape: Sequence[int], blocksize: Blocksize) -> tuple[int, ...]:
    """A shape in blocks, from one in elements."""
    if blocksize is None:
        return tuple(shape)
    if len(shape) < 2 or shape[-2] % blocksize[0] or shape[-1] % blocksize[1]:
        raise ValueError(f"blocksize {blocksize} must divide the last two sparse dimensions of {tuple(shape)}")
    return (*shape[:-2], shape[-2] // blocksize[0], shape[-1] // blocksize[1])

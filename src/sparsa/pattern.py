"""`Pattern`: where the entries of a sparse tensor are."""

from __future__ import annotations

import multiprocessing.context
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.arguments import Blocksize, as_blocksize, as_indices, as_shape
from sparsa.coordinates import Coordinates
from sparsa.kernels.memory import as_dtype, index_dtype
from sparsa.kernels.plans import attach, plans_of
from sparsa.kernels.records import INCREASING
from sparsa.primitives.indices import checked_indices, known_ordering, validated
from sparsa.torch_internals import has_no_data, structural, unwrapped
from sparsa.versions import FORMAT_VERSION, saved_fields


class Pattern(Coordinates):
    """An immutable list of coordinates over a sparse shape. What is derived from it is built on first need and kept.

    Args:
        indices: `(sparse_dim, nnz)` integers, in any order and with any repeats. They are checked and copied.
        shape: The sparse shape, in elements. By default, the smallest that holds the indices.
        blocksize: `(r, c)` if the last two indices address blocks.

    Examples:
        >>> sparsa.Pattern([[0, 1], [2, 0]])
        Pattern(shape=(2, 3), nnz=2, device='cpu')
    """

    def __init__(
        self, indices: Any, shape: Sequence[int] | None = None, blocksize: Sequence[int] | None = None
    ) -> None:
        indices, block = as_indices(indices, "indices"), as_blocksize(blocksize)
        if indices.ndim != 2:
            raise ValueError(f"indices must have shape (sparse_dim, nnz), not {tuple(indices.shape)}")
        grid = smallest_shape(indices) if shape is None else grid_of(as_shape(shape), block)
        if len(grid) != indices.shape[0] or (block and len(grid) < 2):
            raise ValueError(f"indices of shape {tuple(indices.shape)} do not fit the sparse shape {shape or grid}")
        is_symbolic = torch.compiler.is_compiling() or has_no_data(indices)
        coords = checked_indices(indices, grid) if is_symbolic else _validated(indices, grid)
        self.hold(
            coords, tuple(range(len(grid))), grid, block, not is_symbolic and plans_of(coords).order == INCREASING
        )

    @property
    def shape(self) -> torch.Size:
        """The sparse shape, in elements."""
        return torch.Size(shape_of(self.grid, self.block))

    @property
    def blocksize(self) -> Blocksize:
        """The height and width of a block, or `None`."""
        return self.block

    @property
    def indices(self) -> Tensor:
        """A copy of the coordinates, `(sparse_dim, nnz)` in int64."""
        return self.columns().to(torch.int64, copy=True)

    @property
    def is_coalesced(self) -> bool:
        """Whether the entries are known to be sorted, with no repeats."""
        return self.is_increasing and (self.is_in_order or self.nnz < 2)

    def to(self, device: torch.device | str | int) -> Pattern:
        """The same pattern on `device`."""
        return self if torch.device(device) == self.device else self.moved(lambda coords: coords.to(device))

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
        indices = copy_to_pickle(self.columns())
        return {"version": FORMAT_VERSION, "indices": indices, "shape": tuple(self.shape), "blocksize": self.block}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Pattern.__init__(self, *saved_fields(state, "indices", "shape", "blocksize"))


Pattern.__module__ = "sparsa"  # saved files name the class by this path


def copy_to_pickle(tensor: Tensor) -> Tensor:
    """A copy that a process being spawned can still open: it gets the shared memory only after pickling is over."""
    copy, process = tensor.detach().clone(), multiprocessing.context.get_spawning_popen()
    if process is not None:
        vars(process).setdefault("sparsa_copies", []).append(copy)
    return copy


def trusted_pattern(
    coords: Tensor, grid: Sequence[int], blocksize: Blocksize = None, increasing: bool | None = None
) -> Pattern:
    """A pattern that takes over coordinates known to be in range. Call it from a `structural` function.

    `increasing` says whether they are known to be sorted with no repeats; by default they are read to find out,
    unless that would wait for a device.
    """
    coords = as_dtype(coords, index_dtype(max(grid, default=0))).contiguous().detach()
    order = known_ordering(coords) if increasing is None else INCREASING if increasing else None
    axes = tuple(range(len(grid)))
    return object.__new__(Pattern).hold(attach(coords, order), axes, tuple(grid), blocksize, order == INCREASING)


@structural
def _validated(indices: Tensor, grid: tuple[int, ...]) -> Tensor:
    return validated(unwrapped(indices), grid)


@structural
def _have_equal_indices(a: Pattern, b: Pattern) -> bool:
    is_alike = (a.grid, a.block, a.nnz, a.device) == (b.grid, b.block, b.nnz, b.device)
    return is_alike and torch.equal(a.columns(), b.columns())


@structural
def smallest_shape(indices: Tensor) -> tuple[int, ...]:
    """The smallest shape that holds `indices`."""
    indices = unwrapped(indices)
    return tuple(max(top + 1, 0) for top in indices.amax(1).tolist()) if indices.numel() else (0,) * len(indices)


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

"""A picture of where the entries are."""

import math
from typing import Any

import torch
from torch import Tensor

from sparsa.entries import pattern_of
from sparsa.errors import require_extra
from sparsa.pattern import Pattern
from sparsa.primitives.indices import linear_ids
from sparsa.tensor import SparseTensor

_CHUNK = 1 << 20


def _counts(pattern: Pattern, items: int, cells: tuple[int, int]) -> Tensor:
    """The number of entries in each cell of each of the first items."""
    grid = (*[1] * (2 - pattern.sparse_dim), *pattern.grid)
    total = items * math.prod(cells)
    counts = torch.zeros(total + 1, dtype=torch.int64, device=pattern.device)
    for start in range(0, pattern.nnz, _CHUNK):
        columns = pattern.raw_coords[:, start : start + _CHUNK][list(pattern.axes)]
        columns = torch.cat([columns.new_zeros(len(grid) - len(columns), columns.shape[1]), columns])
        cell = linear_ids(columns[:-2], grid[:-2]).long().clamp_(max=items)
        for along, size, count in zip(columns[-2:], grid[-2:], cells):
            cell = cell * count + (
                along if count == size else (along.double() * (count / size)).long().clamp_(max=count - 1)
            )
        counts += torch.bincount(cell.clamp_(max=total), minlength=total + 1)
    return counts[:-1].view(items, *cells).cpu()


def spy(A: SparseTensor | Pattern, *, max_items: int = 16, resolution: int = 300) -> Any:
    """A matplotlib figure of the stored entries, with the first `max_items` of a batch side by side.

    A matrix larger than `resolution` is cut into that many cells a side, shaded by the entries in each.

    Args:
        A: A sparse tensor or a `Pattern`.
        max_items: The most items of a batch to show.
        resolution: The most cells a side.

    Examples:
        >>> sparsa.spy(sparsa.eye(3)).get_suptitle()
        '3 × 3, 3 entries'
    """
    require_extra("matplotlib", "plot", "spy")
    from matplotlib import colors, pyplot

    pattern = pattern_of(A)
    *batch, rows, cols = (*[1] * (2 - pattern.sparse_dim), *pattern.shape)
    items = max(min(math.prod(batch), max_items), 1)
    across, side = min(items, 4), resolution if items == 1 else max(resolution // 2, 1)
    height, width = (max(min(size, side), 1) for size in (1, 1, *pattern.grid)[-2:])
    counts, down, inches = _counts(pattern, items, (height, width)), -(-items // across), 6 if items == 1 else 3
    figure, axes = pyplot.subplots(
        down, across, figsize=(inches * across + 1, inches * down), squeeze=False, layout="constrained"
    )
    most = int(counts.max())
    shades = colors.LinearSegmentedColormap.from_list(
        "entries", ["#74a9cf", "#02254a"] if most > 1 else ["#02254a"] * 2
    )
    style = {"cmap": shades, "norm": colors.LogNorm(1, max(most, 2)), "interpolation": "nearest"}
    is_squarish = max(rows, cols) <= 8 * min(rows, cols)
    extent = -0.5, max(cols, 1) - 0.5, max(rows, 1) - 0.5, -0.5
    for item, axis in enumerate(axes.flat):
        if item >= items:
            axis.set_visible(False)
            continue
        image = axis.imshow(counts[item].numpy(), extent=extent, aspect="equal" if is_squarish else "auto", **style)
        axis.locator_params(integer=True, nbins=5)
        if batch and 0 not in batch:
            index = ", ".join(str(item // math.prod(batch[dim + 1 :]) % size) for dim, size in enumerate(batch))
            axis.set_title(f"[{index}]: {int(counts[item].sum()):,}", fontsize="medium")
    what = "blocks" if pattern.blocksize else "entries"
    if most > 1:
        figure.colorbar(image, ax=axes, label=f"{what} in a cell", shrink=0.7)
    shown = f"; the first {items} items" * (items < math.prod(batch))
    figure.suptitle(f"{' × '.join(f'{size:,}' for size in A.shape)}, {pattern.nnz:,} {what}{shown}")
    return figure

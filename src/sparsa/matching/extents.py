"""Which part of each item of a padded batch is in use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.arguments import as_indices, broadcast

Count = int | Sequence[int] | Tensor  # of nodes: one for all items, or one for each


class Extents(NamedTuple):
    """A batch of `height × width` matrices. Of item `n`, the first `rows[n]` rows and `cols[n]` columns count."""

    height: int
    width: int
    rows: list[int]
    cols: list[int]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The padded shape, with one batch dimension."""
        return len(self.rows), self.height, self.width

    def transposed(self) -> "Extents":
        """The extents of `x.mT`."""
        return Extents(self.width, self.height, self.cols, self.rows)

    def of(self, items: list[int]) -> "Extents":
        """The extents of `x[items]`."""
        return self._replace(rows=[self.rows[n] for n in items], cols=[self.cols[n] for n in items])

    def padding(self, device: torch.device) -> Tensor | None:
        """True where a position does not count, or `None` if all do."""
        if {*self.rows} <= {self.height} and {*self.cols} <= {self.width}:
            return None
        past_rows, past_cols = (
            torch.arange(size, device=device) >= torch.tensor(counts, device=device)[:, None]
            for size, counts in ((self.height, self.rows), (self.width, self.cols))
        )
        return past_rows[:, :, None] | past_cols[:, None]


def filled(x: Tensor, padding: Tensor | None, value: float) -> Tensor:
    """`x` with `value` in its padding."""
    return x if padding is None else x.masked_fill(padding, value)


def counts_of(count: Count, batch: Sequence[int], name: str) -> list[int]:
    """A number of nodes for each item."""
    if isinstance(count, int):
        counts = [count] * math.prod(batch)
    else:
        given = as_indices(count, name)
        if broadcast(given.shape, batch) != tuple(batch):
            raise ValueError(f"{name} of shape {tuple(given.shape)} does not fit the batch shape {tuple(batch)}")
        counts = given.expand(tuple(batch)).flatten().tolist()
    if min(counts, default=0) < 0:
        raise ValueError(f"{name} counts nodes, so it cannot be {min(counts)}")
    return counts


def extents_of(shape: Sequence[int], n1: Count | None, n2: Count | None) -> Extents:
    """The extents within `(..., height, width)`."""
    *batch, height, width = shape
    rows = counts_of(height if n1 is None else n1, batch, "n1")
    cols = counts_of(width if n2 is None else n2, batch, "n2")
    for name, counts, size in (("n1", rows, height), ("n2", cols, width)):
        if max(counts, default=0) > size:
            raise ValueError(f"{name} is {max(counts)}, but shape {tuple(shape)} has room for {size} nodes")
    return Extents(height, width, rows, cols)

"""Entries grouped by row: the one layout that kernels read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.keeping import Keeper


class Rows(Keeper):
    """Compressed rows. Row `i` owns the slots `indptr[i]:indptr[i + 1]`.

    Slot `s` holds entry `order[s]`, which reads row `cols[s]` of a dense operand. `None` stands for the identity.
    """

    def __init__(self, indptr: Tensor, order: Tensor | None, cols: Tensor | None, nnz: int, col_count: int) -> None:
        self._kept = {}
        self.indptr, self.order, self.cols = indptr, order, cols
        self.count, self.nnz, self.col_count = indptr.shape[0] - 1, nnz, col_count
        self.owners: Tensor | None = None  # the row of each slot, where that is known for free

    def with_cols(self, cols: Tensor | None, col_count: int) -> Rows:
        """The same grouping, reading other rows."""
        rows = Rows(self.indptr, self.order, cols, self.nnz, col_count)
        rows.owners = self.owners
        return rows

    @property
    def lengths(self) -> Tensor:
        """The number of slots in each row."""
        return self.kept(_lengths)

    @property
    def longest(self) -> int:
        """The number of slots in the longest row."""
        return self.fact("longest", lambda: int(self.indptr.diff().max()) if self.count else 0)

    def row_of_slot(self) -> Tensor:
        """The row that owns each slot."""
        return self.kept(_owners) if self.owners is None else self.owners


def _lengths(rows: Rows) -> Tensor:
    return rows.indptr.diff()


def _owners(rows: Rows) -> Tensor:
    return torch.repeat_interleave(rows.lengths, output_size=rows.nnz)


class Union(Keeper, ABC):
    """How two sorted sets of coordinates lie in their union."""

    @abstractmethod
    def slots(self) -> tuple[Tensor, Tensor]:
        """The place in the union of each entry of the first set, and of the second."""

    @abstractmethod
    def add(self, a: Tensor, b: Tensor, sign: int, out: Tensor) -> None:
        """`out = a + sign * b`, where the values of each set are laid out on the union among zeros."""


class Matrix(NamedTuple):
    """A coalesced matrix whose rows and columns are grouped when asked for."""

    rows: Callable[[], Rows]
    cols: Callable[[], Rows]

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


class Pieces(NamedTuple):
    """Rows cut to a bounded length, so that sums stay accurate and spread over threads.

    A piece with `targets[p] >= 0` is that whole row of the result. Any other is row `~targets[p]` of a scratch
    array, which `rest` sums onto the result in turn.
    """

    rows: Rows
    targets: Tensor | None
    rest: Pieces | None = None
    parents: Tensor | None = None  # the row of the result that each scratch row belongs to
    owners: Tensor | None = None  # the row that each piece was cut from


def cut(rows: Rows, limit: int, targets: Tensor | None = None) -> Pieces:
    """Cut each row that is longer than `limit` into pieces of that length."""
    if rows.nnz <= limit or rows.longest <= limit:
        return Pieces(rows.with_cols(rows.cols, rows.col_count), targets)  # a copy, as `rows` may keep this
    indptr = rows.indptr
    parts = ((rows.lengths.long() + limit - 1) // limit).clamp_(min=1)
    owner = torch.repeat_interleave(parts)
    rank = torch.arange(len(owner), device=indptr.device) - (parts.cumsum(0) - parts)[owner]
    starts = torch.cat([indptr[owner] + rank * limit, indptr[-1:]]).to(indptr.dtype)
    is_part = parts[owner] > 1
    final = torch.arange(rows.count, device=indptr.device) if targets is None else targets
    where = torch.where(is_part, -is_part.cumsum(0), final[owner])
    long_rows = (parts > 1).nonzero()[:, 0]
    ends = torch.cat([parts.new_zeros(1), parts[long_rows].cumsum(0)]).to(indptr.dtype)
    scratch = Rows(ends, None, None, int(ends[-1]), int(ends[-1]))
    rest = cut(scratch, limit, final[long_rows])
    return Pieces(
        Rows(starts, rows.order, rows.cols, rows.nnz, rows.col_count), where, rest, final[owner[is_part]], owner
    )

"""Rows cut into pieces of bounded length, so that no program outlasts the others and long sums stay accurate.

How many pieces there are is known only on the device, and reading it would wait. So each array has the size of the
worst case, and the pieces that are left over have length -1.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import accumulator, empty, index_dtype

# Partial results lie side by side and are few, so long runs of them are cheap, and save launches.
_PARTS_IN_A_PIECE = 1024


class Schedule(NamedTuple):
    """Pieces, with those of like length together, as a program takes as long as its longest.

    Piece `p` is `lengths[p]` slots of row `owners[p]`, from `starts[p]`. Its result is row `targets[p]` of the output;
    but the first `parts` pieces are of cut rows, and go to row `~targets[p]` of a scratch array, which `rest` reduces.
    """

    starts: Tensor
    lengths: Tensor
    targets: Tensor
    owners: Tensor
    count: int  # type: ignore[assignment]
    parts: int = 0
    rest: Schedule | None = None

    @property
    def arguments(self) -> dict[str, Tensor | int]:
        """What every kernel over pieces takes, by name."""
        return {"starts": self.starts, "lengths": self.lengths, "targets": self.targets, "count": self.count}

    def scratch(self, width: int, like: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
        """Room for the partial results of cut rows, if there can be any."""
        return empty((self.parts, width), like, dtype or accumulator(like.dtype)) if self.parts else None


def longest_first(starts: Tensor, lengths: Tensor, targets: Tensor | None = None) -> Schedule:
    """One piece for each row. Its result goes to `targets[row]`, where `None` is the identity."""
    lengths, rows = lengths.sort(descending=True, stable=True)
    rows = rows.to(index_dtype(len(rows)))
    return Schedule(starts[rows], lengths, rows if targets is None else targets[rows], rows, len(rows))


def cut(whole: Schedule, limit: int | Tensor, multiples: int) -> Schedule:
    """Cut rows, which come longest first, to `limit`. All of them together hold at most `multiples` times that."""
    long_rows = min(whole.count, multiples)
    parts, lengths = multiples + long_rows, whole.lengths[:long_rows].long()
    shares = torch.where(lengths > limit, (lengths + limit - 1) // limit, 0)
    ends, part = shares.cumsum(0), torch.arange(parts, device=lengths.device)
    firsts, row = ends - shares, torch.searchsorted(ends, part, right=True).clamp_(max=long_rows - 1)
    size = ((lengths + shares - 1) // shares.clamp(min=1))[row]  # even parts, so that neighbours take equally long
    offset = (part - firsts[row]) * size
    part_lengths = torch.where(part < ends[-1], torch.minimum(lengths[row] - offset, size), -1)

    targets, owners = whole.targets[:long_rows], whole.owners[:long_rows]
    rest = Schedule(firsts, torch.where(shares > 0, shares, -1), targets, owners, long_rows)
    pairs = (
        (whole.starts[row] + offset, whole.starts),
        (part_lengths, torch.where(whole.lengths > limit, -1, whole.lengths)),
        (~part, whole.targets),
        (owners[row], whole.owners),
    )
    starts, lengths, targets, owners = (torch.cat([first.to(second.dtype), second]) for first, second in pairs)
    rest = _bounded(rest, _PARTS_IN_A_PIECE, parts, multiples + 1)
    return Schedule(starts, lengths, targets, owners, parts + whole.count, parts, rest)


def _bounded(whole: Schedule, limit: int, total: int, longest: int) -> Schedule:
    return whole if longest <= limit else cut(whole, limit, total // limit)


def _schedule(rows: Rows) -> Schedule:
    limit = 64 if rows.nnz < 2_000_000 else 128  # shorter where there is little work to spread
    return _bounded(longest_first(rows.indptr, rows.indptr.diff()), limit, rows.nnz, rows.nnz)


def schedule(rows: Rows) -> Schedule:
    """The kept schedule of `rows`."""
    return rows.kept(_schedule)

"""Rows cut to a bounded length, so that sums stay accurate and spread over threads."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import Kernel, words
from sparsa.kernels.memory import empty, index_dtype


class Pieces(NamedTuple):
    """A piece with `targets[p] >= 0` is that whole row of the result.

    Any other is row `~targets[p]` of a scratch array, which `rest` sums onto the result in turn.
    """

    rows: Rows
    targets: Tensor | None
    rest: Pieces | None = None
    owners: Tensor | None = None  # the row that each piece was cut from


class _Cuts(NamedTuple):
    """For each piece its first slot, target and owner; for each long row its first scratch row and its target."""

    starts: Any
    targets: Any
    owners: Any
    long_starts: Any
    long_targets: Any


def _count(_: int, indptr: Any, count: int, limit: int, found: Any) -> None:
    """The rows that are too long, and their pieces."""
    for row in range(count):
        length = indptr[row + 1] - indptr[row]
        if length > limit:
            found[0] += 1
            found[1] += (length + limit - 1) // limit


def _cut(_: int, indptr: Any, count: int, limit: int, targets: Any, out: _Cuts) -> None:
    piece = long_row = part = 0
    for row in range(count):
        start, end = indptr[row], indptr[row + 1]
        if end - start <= limit:
            out.starts[piece], out.targets[piece], out.owners[piece] = start, through(targets, row), row
            piece += 1
            continue
        out.long_starts[long_row], out.long_targets[long_row] = part, through(targets, row)
        long_row += 1
        for slot in range(start, end, limit):
            out.starts[piece], out.targets[piece], out.owners[piece] = slot, ~part, row
            piece, part = piece + 1, part + 1
    out.starts[piece], out.long_starts[long_row] = indptr[count], part


_count_kernel, _cut_kernel = Kernel(_count), Kernel(_cut)


def cut(rows: Rows, limit: int, targets: Tensor | None = None) -> Pieces:
    """Cut each row that is longer than `limit` into pieces of that length."""
    indptr, found = rows.indptr, words(2)
    if rows.nnz > limit:
        _count_kernel(1, indptr, rows.count, limit, found)
    long_rows, parts = found
    if not long_rows:
        return Pieces(rows.with_cols(rows.cols, rows.col_count), targets)  # a copy, as `rows` may keep this
    count = rows.count - long_rows + parts
    dtype = index_dtype(count) if targets is None else targets.dtype
    cuts = _Cuts(
        empty((count + 1,), indptr),
        empty((count,), indptr, dtype),
        empty((count,), indptr, dtype),
        empty((long_rows + 1,), indptr),
        empty((long_rows,), indptr, dtype),
    )
    _cut_kernel(1, indptr, rows.count, limit, targets, cuts)
    rest = cut(Rows(cuts.long_starts, None, None, parts, parts), limit, cuts.long_targets)
    return Pieces(Rows(cuts.starts, rows.order, rows.cols, rows.nnz, rows.col_count), cuts.targets, rest, cuts.owners)

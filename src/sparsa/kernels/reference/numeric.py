"""Products and reductions, in plain torch. Temporaries are bounded by working on chunks of entries."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.compressed import Matrix, Rows
from sparsa.kernels.memory import accumulator, widened
from sparsa.kernels.records import Launch, Sizes, Types
from sparsa.kernels.reference.structure import CHUNK_ELEMENTS, ProductTerms


def interleaves(dtype: torch.dtype, channels: int) -> bool:
    """Whether trailing channels are read in place."""
    return True


def _chunks(rows: Rows, width: int) -> Iterator[tuple[Tensor, Any, Any]]:
    """The row, the column and the entry of a run of slots."""
    step = max(CHUNK_ELEMENTS // width, 1)
    for start in range(0, rows.nnz, step):
        slots = slice(start, start + step)
        cols, entries = (slots if table is None else table[slots] for table in (rows.cols, rows.order))
        yield rows.row_of_slot()[slots], cols, entries


def _sums_like(out: Tensor) -> Tensor:
    """Sums are taken one term at a time, so they get double precision where the device has it."""
    dtype = accumulator(out.dtype)
    if dtype != torch.int64 and out.device.type != "mps":
        dtype = torch.promote_types(dtype, torch.float64)
    return torch.zeros_like(out, dtype=dtype)


def _add_at(sums: Tensor, index: Tensor, terms: Tensor) -> None:
    # Each of these is free of floating-point atomics on its device.
    if sums.is_cpu:
        sums.index_add_(0, index, terms.to(sums.dtype))
    else:
        sums.index_put_((index,), terms.to(sums.dtype), accumulate=True)


def _by_channel(x: Tensor, sizes: Sizes) -> Tensor:
    """`x` as `(rows, channels, width)`."""
    return x.view(-1, sizes.width, sizes.channels).mT if sizes.trailing else x.view(-1, sizes.channels, sizes.width)


def _spmm(rows: Rows, sizes: Sizes, values: Tensor | None, x: Tensor, out: Tensor) -> None:
    x, out = _by_channel(x, sizes), _by_channel(out, sizes)
    sums = _sums_like(out)
    for owners, cols, entries in _chunks(rows, sizes.width * sizes.channels):
        terms = widened(x[cols])
        _add_at(sums, owners, terms if values is None else terms * values.view(rows.nnz, -1, 1)[entries])
    out.copy_(sums)


def spmm(rows: Rows, sizes: Sizes, types: Types) -> Launch:
    """`out[i] = Σ values[e] * x[col(e)]` over the entries of row `i`, from `(values, x, out)`. No values means ones."""
    return partial(_spmm, rows, sizes, None) if types.values is None else partial(_spmm, rows, sizes)


def _sampled(rows: Rows, sizes: Sizes, a: Tensor, b: Tensor, out: Tensor) -> None:
    a, b = _by_channel(a, sizes), _by_channel(b, sizes)
    for owners, cols, entries in _chunks(rows, sizes.width * sizes.channels):
        out.view(rows.nnz, -1)[entries] = (widened(a[owners]) * b[cols]).sum(-1).to(out.dtype)


def sampled(rows: Rows, sizes: Sizes, types: Types) -> Launch:
    """`out[e] = a[row(e)] · b[col(e)]` for each channel, from `(a, b, out)`."""
    return partial(_sampled, rows, sizes)


def spmm_and_sampled(rows: Rows, sizes: Sizes, dtype: torch.dtype) -> Launch | None:
    """`spmm` of `(values, x)` and `sampled` of `(a, x)` in one pass, from `(values, x, a, out, dots)`; if that pays."""
    return None


def sum_by_id(ids: Tensor, count: int, is_sorted: bool, dtype: torch.dtype) -> Launch | None:
    """`out[i] = Σ values[e]` where `ids[e] == i`, for single real numbers; if that beats grouping the entries."""
    return None


def extreme_by_id(ids: Tensor, count: int, is_max: bool, full: int, dtype: torch.dtype) -> Launch | None:
    """Likewise for the greatest or least. With no values, or under `full` of them, 0 is among them."""
    return None


def softmax(rows: Rows, width: int, dtype: torch.dtype) -> Launch:
    """The softmax of each row's scores, for each channel, from `(scores, out)`. `out` has the accumulator type."""

    def launch(scores: Tensor, out: Tensor) -> None:
        scores, out, slots = (
            scores.view(-1, width),
            out.view(-1, width),
            slice(None) if rows.order is None else rows.order,
        )
        _extreme(rows, True, None, scores, per_row := out.new_empty(rows.count, width))
        out[slots] = (scores[slots] - per_row.clamp_(min=torch.finfo(out.dtype).min)[rows.row_of_slot()]).exp()
        _spmm(rows, Sizes(width), None, out, per_row)
        out[slots] = out[slots] / per_row.masked_fill_(per_row == 0, 1)[rows.row_of_slot()]

    return launch


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product that every device has for every type."""
    return (widened(a)[..., None] * b[..., None, :, :]).sum(-2)


def block_spmm(rows: Rows, values: Tensor, x: Tensor, out: Tensor) -> None:
    """`out[h, i] = Σ values[h, e] @ x[h, col(e)]` over the entries of row `i`."""
    sums = _sums_like(out.transpose(0, 1))
    for owners, cols, entries in _chunks(rows, values[:, 0].numel() * x.shape[-1]):
        _add_at(sums, owners, _matmul(values[:, entries], x[:, cols]).transpose(0, 1))
    out.copy_(sums.transpose(0, 1))


def block_sampled(rows: Rows, a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out[h, e] = a[h, row(e)] @ b[h, col(e)].T`."""
    for owners, cols, entries in _chunks(rows, out[:, 0].numel() * a.shape[-1]):
        out[:, entries] = _matmul(a[:, owners], b[:, cols].mT).to(out.dtype)


def extreme(rows: Rows, width: int, is_max: bool, types: Types) -> Launch:
    """The greatest or least `values[e] * x[col(e)]` of each row, and the first entry that gives it, or -1."""
    return partial(_extreme, rows, is_max, None) if types.values is None else partial(_extreme, rows, is_max)


def _extreme(
    rows: Rows, is_max: bool, values: Tensor | None, x: Tensor, out: Tensor, winners: Tensor | None = None
) -> None:
    out = out.view(rows.count, -1)
    x, numbers = x.view(-1, out.shape[1]), torch.arange(rows.nnz, device=x.device)

    def terms() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for owners, cols, entries in _chunks(rows, out.shape[1]):
            term = widened(x[cols]) if values is None else widened(x[cols]) * values.view(-1, 1)[entries]
            yield owners.long()[:, None].expand_as(term), term, numbers[entries, None]

    best = torch.zeros_like(out, dtype=accumulator(out.dtype))
    for owners, term, _ in terms():  # start each row from any of its terms
        best.scatter_(0, owners, term)
    for owners, term, _ in terms():
        best.scatter_reduce_(0, owners, term, "amax" if is_max else "amin")
    out.copy_(best)
    if winners is not None:
        first = torch.full_like(out, rows.nnz, dtype=torch.int64)
        for owners, term, entries in terms():
            wins = (term == best.gather(0, owners)) | (term != term)
            first.scatter_reduce_(0, owners, torch.where(wins, entries, rows.nnz), "amin")
        winners.view_as(out).copy_(first.masked_fill_(first == rows.nnz, -1))


def spgemm(a: Matrix, b: Matrix, c: Matrix, operands: tuple, is_complete: bool) -> None:
    """The values of `a @ b` at the entries of `c`, by channel. A complete `c` holds every entry of the product."""
    a_rows, b_rows, c_rows = all_rows = a.rows(), b.rows(), c.rows()
    a_values, b_values, out = (values.view(rows.nnz, -1) for values, rows in zip(operands, all_rows))
    a_values, b_values = (v if r.order is None else v[r.order] for v, r in ((a_values, a_rows), (b_values, b_rows)))
    wanted, sums = c_rows.row_of_slot().long() * c_rows.col_count + c_rows.cols, _sums_like(out)  # type: ignore[operator]
    for a_slots, b_slots, keys in ProductTerms(a_rows, b_rows, out.shape[1]):
        slots = torch.searchsorted(wanted, keys).clamp_(max=c_rows.nnz - 1)
        hit = (wanted[slots] == keys)[:, None]
        _add_at(sums, slots, torch.where(hit, a_values[a_slots] * b_values[b_slots], 0))
    out[slice(None) if c_rows.order is None else c_rows.order] = sums.to(out.dtype)

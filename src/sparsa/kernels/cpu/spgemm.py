"""Sparse × sparse: the pattern of a product, and its values on a given pattern."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Matrix, Rows
from sparsa.kernels.cpu.bits import count_bits, trailing_zeros
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import stack_zeros, through
from sparsa.kernels.cpu.runtime import WORKER, Compressed, Kernel, Static, compressed, put, share_rows, task_count
from sparsa.kernels.cpu.schedule import CHUNK
from sparsa.kernels.cpu.simd import fma, load, size, store
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.cpu.tiles import Tiling, locate, tiling
from sparsa.kernels.keeping import cache
from sparsa.kernels.memory import empty, index_dtype, zeros


class _Masks(NamedTuple):
    """Row `i` has the columns `64 * words[n] + bit` for each bit of `masks[n]`, with `n` in `starts[i]:ends[i]`."""

    starts: Any
    ends: Any
    words: Any
    masks: Any


class _Scratch(NamedTuple):
    """`span` zeros for each thread, which a row leaves as it found them."""

    data: Any
    span: int
    worker: Any = WORKER


class _Listing(NamedTuple):
    """The product's row pointers; and its coordinates, or `None` while the rows are only counted."""

    indptr: Any
    rows: Any
    cols: Any


class _Valued(NamedTuple):
    """Compressed rows and their values."""

    rows: Compressed
    values: Any


class _Product(NamedTuple):
    """The operands and the result. `choice` is whether `c` is a mask, or else whether rows of equal length count."""

    a: _Valued
    b: _Valued
    c: _Valued
    choice: Any


def _row_work(task: int, tasks: int, a: Compressed, b_ptr: Any, work: Any) -> None:
    count, a_ptr, a_cols, _ = a
    first, last = share_rows(task, tasks, a_ptr, count)
    for row in range(first, last):
        total = 0
        for slot in range(a_ptr[row], a_ptr[row + 1]):
            total += b_ptr[a_cols[slot] + 1] - b_ptr[a_cols[slot]]
        work[row + 1] = total


def _pack_rows(task: int, tasks: int, rows: Compressed, out: _Masks) -> None:
    count, cols, (indptr, ends, words, masks) = rows.count, rows.cols, out
    first, last = share_rows(task, tasks, indptr, count)
    for row in range(first, last):
        end, word, mask = indptr[row], -1, 0
        for slot in range(indptr[row], indptr[row + 1]):
            is_new = cols[slot] >> 6 != word
            end, word, mask = end + is_new, cols[slot] >> 6, mask & (is_new - 1) | 1 << (cols[slot] & 63)
            words[end - 1], masks[end - 1] = word, mask
        ends[row] = end


def _symbolic(task: int, tasks: int, work: Any, a: Compressed, b: _Masks, scratch: _Scratch, out: _Listing) -> None:
    count, a_ptr, a_cols, span = a.count, a.indptr, a.cols, scratch.span // 2
    (b_ptr, b_ends, b_words, b_masks), (indptr, rows, cols) = b, out
    # A bit for each column, a bit for each word of those, and so once more: columns come out sorted at no cost.
    low = scratch.data + scratch.worker * scratch.span
    middle = low + span
    high = middle + (span >> 6) + 1
    first, last = share_rows(task, tasks, work, count)
    for row in range(first, last):
        least, greatest = span, -1
        for slot in range(a_ptr[row], a_ptr[row + 1]):
            start, end = b_ptr[a_cols[slot]], b_ends[a_cols[slot]]
            if start < end:
                least, greatest = min(least, b_words[start]), max(greatest, b_words[end - 1])
            for item in range(start, end):
                word = b_words[item]
                low[word] |= b_masks[item]
                middle[word >> 6] |= 1 << (word & 63)
                if span > 4096:
                    high[word >> 12] |= 1 << (word >> 6 & 63)
        slot = 0 if cols is None else indptr[row]
        for top in range(least >> 12, (greatest >> 12) + 1):
            groups = high[top] if span > 4096 else ~(-2 << (greatest >> 6)) & -1 << (least >> 6)
            high[top] = 0
            while groups:
                group = top << 6 | trailing_zeros(groups)
                groups &= groups - 1
                slot = _drain(low, middle, group, slot, cols)
        if rows is None:
            indptr[row + 1] = slot
        else:
            for item in range(indptr[row], slot):
                put(rows, item, row)


@helper
def _drain(low: Any, middle: Any, group: int, slot: int, cols: Any) -> int:
    """Clear the bits of 4,096 columns, and count or list them."""
    words, middle[group] = middle[group], 0
    while words:
        word = group << 6 | trailing_zeros(words)
        words &= words - 1
        bits, low[word] = low[word], 0
        if cols is None:
            slot += count_bits(bits)
        else:
            while bits:
                cols[slot] = word << 6 | trailing_zeros(bits)
                bits &= bits - 1
                slot += 1
    return slot


_work_kernel, _pack_kernel, _symbolic_kernel = Kernel(_row_work), Kernel(_pack_rows), Kernel(_symbolic)


def product_work(a: Rows, b: Rows) -> Tensor:
    """The number of multiplications in `a @ b` before each row, and in all."""
    work, tasks = zeros((a.count + 1,), a.indptr, torch.int64), task_count(4 * a.nnz)
    _work_kernel(tasks, tasks, compressed(a), b.indptr, work)
    return work.cumsum_(0)


def _packed_rows(rows: Rows) -> _Masks:
    """Each row's columns as bit masks, 64 to a word."""
    ends, words = empty((rows.count,), rows.indptr), empty((rows.nnz,), rows.indptr, index_dtype(rows.col_count))
    masks, tasks = empty((rows.nnz,), ends, torch.int64), task_count(4 * rows.nnz)
    _pack_kernel(tasks, tasks, compressed(rows), out := _Masks(rows.indptr, ends, words, masks))
    return out


def product_pattern(a: Rows, b: Rows, allocate: Any) -> tuple[Tensor, Tensor]:
    """The sorted coordinates of `a @ b`, in `allocate(nnz)`, and its row pointers."""
    work, span = product_work(a, b), (b.col_count >> 6) + 8
    tasks = min(task_count(int(work[-1]) + 8 * a.count), 1024)
    bitmaps, indptr = zeros((thread_count(tasks), 2 * span), work), zeros((a.count + 1,), work)
    operands = work, compressed(a), _packed_rows(b), _Scratch(bitmaps, 2 * span)
    _symbolic_kernel(tasks, tasks, *operands, _Listing(indptr, None, None))
    coords = allocate(int(indptr.cumsum_(0)[-1]))
    _symbolic_kernel(tasks, tasks, *operands, _Listing(indptr, coords[0], coords[1]))
    return coords, indptr.to(index_dtype(coords.shape[1]))


def _accumulate(task: int, tasks: int, work: Any, product: _Product, scratch: _Scratch, shape: Tiling) -> None:
    ((_, a_ptr, a_cols, a_order), a), ((_, b_ptr, b_cols, b_order), b) = product.a, product.b
    ((row_count, c_ptr, c_cols, c_order), out), is_masked = product.c, product.choice
    zero, _, width, tiles, last = shape
    _, offset, count = locate(task // tasks, tiles, last, width, size(zero))
    sums, a, b, out = scratch.data + scratch.worker * scratch.span, a + offset, b + offset, out + offset
    first, stop = share_rows(task % tasks, tasks, work, row_count)
    for row in range(first, stop):
        start, end, c_start, c_end = a_ptr[row], a_ptr[row + 1], c_ptr[row], c_ptr[row + 1]
        if c_start == c_end:
            continue
        for slot in range(c_start, c_end if is_masked else c_start):
            store(sums, c_cols[slot] * size(zero), zero, count)
        for chunk in range(start, max(end, start + 1), CHUNK):
            for slot in range(chunk, min(chunk + CHUNK, end)):
                weight, middle = load(a, through(a_order, slot) * width, zero, count), a_cols[slot]
                for item in range(b_ptr[middle], b_ptr[middle + 1]):
                    at, term = b_cols[item] * size(zero), load(b, through(b_order, item) * width, zero, count)
                    store(sums, at, fma(weight, term, load(sums, at, zero, count)), count)
            for slot in range(c_start, c_end):
                at, target = c_cols[slot] * size(zero), through(c_order, slot) * width
                total = load(sums, at, zero, count)
                store(out, target, total if chunk == start else total + load(out, target, zero, count), count)
                store(sums, at, zero, count)


def _intersect(task: int, tasks: int, product: _Product, tables: _Scratch, shape: Tiling) -> None:
    ((_, a_ptr, a_cols, a_order), a), ((_, b_ptr, b_cols, b_order), b) = product.a, product.b
    ((row_count, c_ptr, c_cols, c_order), out), takes_ties = product.c, product.choice
    zero: Any
    zero, _, width, tiles, last = shape
    _, offset, count = locate(task // tasks, tiles, last, width, size(zero))
    slots, hits, a, b = tables.data + tables.worker * tables.span, stack_zeros(CHUNK), a + offset, b + offset
    first, stop = share_rows(task % tasks, tasks, c_ptr, row_count)
    for row in range(first, stop):
        start, end = a_ptr[row], a_ptr[row + 1]
        for slot in range(start, end):
            slots[a_cols[slot]] = slot + 1
        for target in range(c_ptr[row], c_ptr[row + 1]):
            b_start, b_end, total = b_ptr[c_cols[target]], b_ptr[c_cols[target] + 1], zero
            if b_end - b_start >= end - start + takes_ties:
                continue
            for chunk in range(b_start, b_end, CHUNK):
                found, part = 0, zero
                for item in range(chunk, min(chunk + CHUNK, b_end)):
                    hits[found] = item
                    found += slots[b_cols[item]] != 0
                for hit in range(found):
                    weight = load(a, through(a_order, slots[b_cols[hits[hit]]] - 1) * width, zero, count)
                    part = fma(weight, load(b, through(b_order, hits[hit]) * width, zero, count), part)
                total = total + part
            store(out, through(c_order, target) * width + offset, total, count)
        for slot in range(start, end):
            slots[a_cols[slot]] = 0


_accumulate_kernel, _intersect_kernel = Kernel(_accumulate), Kernel(_intersect)


def _product(matrices: tuple[Rows, ...], operands: tuple, choice: Any, most: int) -> tuple[_Product, Tiling]:
    a, b, c = map(_Valued, map(compressed, matrices), operands)
    shape = tiling(c.values.dtype, c.values.numel() // matrices[2].nnz, most=most)
    return _Product(a, b, c, choice), shape._replace(width=Static(1)) if shape.width == 1 else shape  # type: ignore[arg-type]


def _accumulate_rows(a: Rows, b: Rows, c: Rows, operands: tuple, work: Tensor, is_masked: bool) -> None:
    """Add up whole rows of `b` in a dense scratch row, and read it at the columns of `c`."""
    product, shape = _product((a, b, c), operands, Static(is_masked), most=1)
    tasks, span = min(task_count(int(work[-1]) + c.nnz), 1024), (c.col_count + 16) * shape.tile.lanes
    scratch = _Scratch(zeros((thread_count(tasks * shape.tiles), span), product.c.values), span)
    _accumulate_kernel(tasks * shape.tiles, tasks, work, product, scratch, shape)


def _intersect_rows(a: Rows, b: Rows, c: Rows, operands: tuple, takes_ties: bool) -> None:
    """`out[i, j] = a[i] · b[j]` for the entries of `c` whose row of `b` is the shorter one."""
    product, shape = _product((a, b, c), operands, int(takes_ties), most=4)
    tasks, span = min(task_count(32 * c.nnz + a.nnz), 1024), a.col_count + 16
    tables = _Scratch(zeros((thread_count(tasks * shape.tiles), span), a.indptr), span)
    _intersect_kernel(tasks * shape.tiles, tasks, product, tables, shape)


def _choose(c: Rows, a: Rows, b: Rows, is_complete: bool) -> Tensor | None:
    """The work before each row if adding up rows is the cheaper method."""
    work = product_work(a, b)
    if is_complete:
        return work
    shorter = torch.minimum(a.lengths[c.row_of_slot()], torch.bincount(b.cols, minlength=c.col_count)[c.cols])  # type: ignore[arg-type]
    return work if work[-1] <= shorter.sum() + 16 * c.nnz else None


def spgemm(a: Matrix, b: Matrix, c: Matrix, operands: tuple, is_complete: bool) -> None:
    """The values of `a @ b` at the entries of `c`, by channel. A complete `c` holds every entry of the product."""
    a_values, b_values, out = operands
    a_rows, b_rows, c_rows = a.rows(), b.rows(), c.rows()
    work = cache.get((a_rows, b_rows, c_rows), (_choose, is_complete), _choose, c_rows, a_rows, b_rows, is_complete)
    if work is not None:
        _accumulate_rows(a_rows, b_rows, c_rows, operands, work, not is_complete)
    else:
        _intersect_rows(a_rows, b.cols(), c_rows, operands, takes_ties=True)
        _intersect_rows(b.cols(), a_rows, c.cols(), (b_values, a_values, out), takes_ties=False)

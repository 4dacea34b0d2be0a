"""The values of sparse × sparse on a given pattern. Each entry intersects a row with a column, with no atomics."""

import torch
import triton
import triton.language as tl

from sparsa.kernels.compressed import Matrix, Rows
from sparsa.kernels.gpu.runtime import kernel, launch, load_pieces, padded, split_grid, store_pieces, through, tiles
from sparsa.kernels.gpu.schedule import Schedule, cut, longest_first
from sparsa.kernels.gpu.spmm import summing_parts
from sparsa.kernels.keeping import cache
from sparsa.kernels.streams import is_capturing

_SHORT_WALK = 64
_ENOUGH_PIECES = 1 << 17  # to fill the largest card


@triton.jit
def _either(first: tl.tensor, second: tl.tensor, takes_first: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(takes_first, through(first, slot, mask & takes_first), through(second, slot, mask & ~takes_first))


@kernel
def _spgemm(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, scratch: tl.tensor, starts: tl.tensor, lengths: tl.tensor,
    targets: tl.tensor, owners: tl.tensor, count: tl.tensor, c_rows: tl.tensor, c_cols: tl.tensor, a_ptr: tl.tensor,
    a_cols: tl.tensor, a_order: tl.tensor, b_ptr: tl.tensor, b_cols: tl.tensor, b_order: tl.tensor, width: tl.tensor,
    PIECES: tl.constexpr, CHANNELS: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    first, tile = split_grid(count, PIECES)
    piece, channel = first + tl.arange(0, PIECES), tile * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    skipped, length = load_pieces(starts, lengths, piece, count)
    live = length >= 0
    slot = through(owners, piece, live)
    row, col = through(c_rows, slot, live), through(c_cols, slot, live)
    a_start, a_end = through(a_ptr, row, live), through(a_ptr, row + 1, live)
    b_start, b_end = through(b_ptr, col, live), through(b_ptr, col + 1, live)
    # Walk the shorter list, and search the longer one.
    walks_a = a_end - a_start <= b_end - b_start
    start = tl.where(walks_a, a_start, b_start) + skipped
    low, end = tl.where(walks_a, b_start, a_start), tl.where(walks_a, b_end, a_end)
    total = tl.zeros((PIECES, CHANNELS), SUM)
    for step in range(0, tl.max(length)):
        walking = step < length
        wanted, high = _either(a_cols, b_cols, walks_a, start + step, walking), tl.where(walking, end, low)
        while tl.max(high - low) > 0:
            searching, middle = low < high, (low + high) // 2
            is_before = _either(b_cols, a_cols, walks_a, middle, searching) < wanted
            low, high = tl.where(searching & is_before, middle + 1, low), tl.where(searching & ~is_before, middle, high)
        hit = walking & (low < end)
        hit &= _either(b_cols, a_cols, walks_a, low, hit) == wanted
        a_entry = through(a_order, tl.where(walks_a, start + step, low), hit)
        b_entry = through(b_order, tl.where(walks_a, low, start + step), hit)
        mask = hit[:, None] & (channel < width)
        factor = tl.load(a + a_entry[:, None] * width + channel, mask, 0)
        total += factor * tl.load(b + b_entry[:, None] * width + channel, mask, 0)
    target = through(targets, piece, live)[:, None]
    store_pieces(out, scratch, target, width, channel, total, live[:, None] & (channel < width))


def walks(target: Rows, left: Rows, right: Rows) -> Schedule:
    """Each entry's walk along the shorter of its row and its column. Those that would hold up the rest are cut."""
    lengths = torch.minimum(left.lengths[target.row_of_slot()], right.lengths[target.cols])
    whole = longest_first(lengths.new_zeros(1).expand(target.nnz), lengths, target.order)
    longest = min(left.nnz, right.nnz, left.col_count)
    if longest <= _SHORT_WALK:
        return whole
    multiples = min((left.nnz + right.nnz) // 8, target.nnz * longest // _SHORT_WALK, _ENOUGH_PIECES)
    return cut(whole, (lengths.sum() // multiples + 1).clamp(min=_SHORT_WALK), multiples)


def spgemm(a: Matrix, b: Matrix, c: Matrix, operands: tuple, is_complete: bool) -> None:
    """The values of `a @ b` at the entries of `c`, for each channel."""
    a_values, b_values, out = operands
    left, right, target = a.rows(), b.cols(), c.rows()
    pieces, width = cache.get((target, left, right), walks, walks, target, left, right), out.numel() // target.nnz
    if is_capturing():
        target.know(pieces, walks, id(pieces))  # the graph points into it, so it must outlast the cache
    channels, scratch = padded(width, most=16), pieces.scratch(width, out)
    launch(
        _spgemm, tiles(pieces.count, 32) * tiles(width, channels), out.device,
        a_values, b_values, out, scratch, **pieces.arguments, owners=pieces.owners, c_rows=target.row_of_slot(),
        c_cols=target.cols, a_ptr=left.indptr, a_cols=left.cols, a_order=left.order, b_ptr=right.indptr,
        b_cols=right.cols, b_order=right.order, width=width, PIECES=32, CHANNELS=channels, num_warps=1,
        SUM=tl.float64 if out.is_floating_point() else tl.int64,  # the searches hide its cost
    )  # fmt: skip
    summing_parts(pieces, width, out.dtype)(scratch, out)

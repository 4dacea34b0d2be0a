"""The values of sparse × sparse on a given pattern. Each entry intersects a row with a column, with no atomics."""

import triton
import triton.language as tl

from sparsa.kernels.compressed import Matrix
from sparsa.kernels.gpu.runtime import launch, padded, through


@triton.jit
def _either(first: tl.tensor, second: tl.tensor, takes_first: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(takes_first, through(first, slot, mask & takes_first), through(second, slot, mask & ~takes_first))


@triton.jit
def _spgemm(
    owners: tl.tensor, c_cols: tl.tensor, c_order: tl.tensor, nnz: tl.tensor, a_ptr: tl.tensor, a_cols: tl.tensor,
    a_order: tl.tensor, a: tl.tensor, b_ptr: tl.tensor, b_cols: tl.tensor, b_order: tl.tensor, b: tl.tensor,
    out: tl.tensor, width: tl.tensor, ENTRIES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(nnz, ENTRIES)
    slot = (tl.program_id(0) % blocks).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    channel = (tl.program_id(0) // blocks).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    live = slot < nnz
    row, col = through(owners, slot, live), through(c_cols, slot, live)
    a_start, a_end = through(a_ptr, row, live), through(a_ptr, row + 1, live)
    b_start, b_end = through(b_ptr, col, live), through(b_ptr, col + 1, live)
    # Walk the shorter list, and search the longer one.
    walks_a = a_end - a_start <= b_end - b_start
    start, length = tl.where(walks_a, a_start, b_start), tl.minimum(a_end - a_start, b_end - b_start)
    low, end = tl.where(walks_a, b_start, a_start), tl.where(walks_a, b_end, a_end)
    total = tl.zeros((ENTRIES, CHANNELS), tl.float64)  # the searches hide its cost, and long sums stay accurate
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
        total += tl.load(a + a_entry[:, None] * width + channel, mask, 0) * tl.load(
            b + b_entry[:, None] * width + channel, mask, 0
        )
    place = through(c_order, slot, live)[:, None] * width + channel
    tl.store(out + place, total.to(out.dtype.element_ty), live[:, None] & (channel < width))


def spgemm(a: Matrix, b: Matrix, c: Matrix, operands: tuple, is_complete: bool) -> None:
    """The values of `a @ b` at the entries of `c`, for each channel."""
    a_values, b_values, out = operands
    left, right, target = a.rows(), b.cols(), c.rows()
    width = out.numel() // target.nnz
    channels = padded(width, most=16)
    launch(
        _spgemm, triton.cdiv(target.nnz, 32) * triton.cdiv(width, channels), out.device,
        target.row_of_slot(), target.cols, target.order, target.nnz, left.indptr, left.cols, left.order, a_values,
        right.indptr, right.cols, right.order, b_values, out, width, ENTRIES=32, CHANNELS=channels, num_warps=1,
    )  # fmt: skip

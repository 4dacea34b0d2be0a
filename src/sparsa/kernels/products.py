"""Products on any device: fetch the plan, lay the operands out, allocate, launch."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from sparsa.kernels.backends import backend
from sparsa.kernels.memory import accumulator, as_dtype, empty, index_dtype, packed, require_fit, zeros
from sparsa.kernels.plans import Key, plans_of
from sparsa.kernels.records import UNSORTED, Sizes


def _channel_major(x: Tensor, height: int, sizes: Sizes) -> Tensor:
    """A view of a dense operand as `(channels, rows, height, width)`."""
    if sizes.trailing:
        return x.reshape(-1, height, sizes.width, sizes.channels).permute(3, 0, 1, 2)
    return x.reshape(-1, height, sizes.channels, sizes.width).permute(2, 0, 1, 3)


def _blocks(values: Tensor, sizes: Sizes) -> Tensor:
    """A view of values as `(channels, nnz, height, depth)`."""
    return values.reshape(-1, sizes.height, sizes.depth, sizes.channels).permute(3, 0, 1, 2)


def _write_through(view: Tensor, kernel: Callable[[Tensor], None]) -> None:
    """Let `kernel` write a strided view, by way of a contiguous copy if it must."""
    target = view if view.is_contiguous() else empty(view.shape, view)
    kernel(target)
    if target is not view:
        view.copy_(target)


def _swap_channels(x: Tensor, sizes: Sizes) -> Tensor:
    return x.reshape(-1, sizes.width, sizes.channels).mT


class _Product(NamedTuple):
    """The sizes of a product, and the number of elements in the values, the rows' operand and the columns' one."""

    sizes: Sizes
    counts: tuple[int, int, int]
    is_blocked: bool


@functools.lru_cache(1024)
def _product(nnz: int, row_count: int, col_count: int, dims: tuple[int, ...]) -> _Product:
    width, channels, _, height, depth = sizes = Sizes(*dims)
    counts = (
        nnz * height * depth * channels,
        row_count * height * channels * width,
        col_count * depth * channels * width,
    )
    return _Product(sizes, counts, height * depth > 1)


def _checked(coords: Tensor, values: Tensor, left: Tensor, right: Tensor, rows: Key, cols: Key, dims: Any) -> _Product:
    product = _product(coords.shape[1], rows[-1], cols[-1], dims)
    counts = values.numel(), left.numel(), right.numel()
    if counts != product.counts or not values.device == left.device == right.device == coords.device:
        require_fit(coords, *zip((values, left, right), product.counts))
    return product


def spmm(
    values: Tensor, x: Tensor, coords: Tensor, rows: Key, cols: Key, dims: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """`out[rows(e), r] = Σ values[e, r, c] * x[cols(e), c]`, for each channel and feature of `Sizes(*dims)`."""
    out, kernels = empty(shape, x), backend(x)
    sizes, counts, is_blocked = _checked(coords, values, out, x, rows, cols, dims)
    if 0 in counts:
        return out.zero_()
    plan, contiguous = plans_of(coords).rows(rows, cols), kernels.contiguous
    if is_blocked:
        operands = contiguous(_blocks(values, sizes)), contiguous(_channel_major(x, sizes.depth, sizes))
        _write_through(_channel_major(out, sizes.height, sizes), partial(kernels.block_spmm, plan, *operands))
    elif sizes.trailing and not kernels.interleaves(x.dtype, sizes.channels):
        operands = packed(values), contiguous(_swap_channels(x, sizes))
        _write_through(_swap_channels(out, sizes), partial(kernels.spmm, plan, *operands, sizes=Sizes(*dims[:2])))
    else:
        kernels.spmm(plan, packed(values), contiguous(x), out, sizes)
    return out


def sampled(
    a: Tensor, b: Tensor, coords: Tensor, rows: Key, cols: Key, dims: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """`out[e, r, c] = a[rows(e), r] · b[cols(e), c]`, for each channel of `Sizes(*dims)`."""
    out, kernels = empty(shape, a), backend(a)
    sizes, counts, is_blocked = _checked(coords, out, a, b, rows, cols, dims)
    if 0 in counts:
        return out.zero_()
    plans, contiguous = plans_of(coords), kernels.contiguous
    if is_blocked:
        operands = contiguous(_channel_major(a, sizes.height, sizes)), contiguous(_channel_major(b, sizes.depth, sizes))
        _write_through(_blocks(out, sizes), partial(kernels.block_sampled, plans.rows(rows, cols), *operands))
        return out
    if sizes.trailing and not kernels.interleaves(a.dtype, sizes.channels):
        a, b, sizes = _swap_channels(a, sizes), _swap_channels(b, sizes), Sizes(*dims[:2])
    if plans.ordering(rows) == UNSORTED and plans.ordering(cols) != UNSORTED:
        a, b, rows, cols = b, a, cols, rows
    kernels.sampled(plans.rows(rows, cols), contiguous(a), contiguous(b), out, sizes)
    return out


def spgemm(
    a: Tensor, b: Tensor, a_coords: Tensor, b_coords: Tensor, c_coords: Tensor,
    a_rows: Key, a_cols: Key, b_rows: Key, b_cols: Key, c_rows: Key, c_cols: Key, is_complete: bool,
) -> Tensor:  # fmt: skip
    """`out[e] = (a @ b)[c_rows(e), c_cols(e)]` for each channel. All three patterns are coalesced."""
    shape, dtype = (c_coords.shape[1], *a.shape[1:]), accumulator(a.dtype)
    require_fit(c_coords, *((v, c.shape[1] * math.prod(shape[1:])) for v, c in ((a, a_coords), (b, b_coords))))
    if not (a.numel() and b.numel() and shape[0]):
        return zeros(shape, a)
    out = empty(shape, a, dtype)
    backend(a).spgemm(
        plans_of(a_coords).matrix(a_rows, a_cols),
        plans_of(b_coords).matrix(b_rows, b_cols),
        plans_of(c_coords).matrix(c_rows, c_cols),
        (packed(as_dtype(a, dtype)), packed(as_dtype(b, dtype)), out),
        is_complete,
    )
    return as_dtype(out, a.dtype)


def spmm_extreme(
    values: Tensor,
    x: Tensor,
    coords: Tensor,
    rows: Key,
    cols: Key,
    shape: Sequence[int],
    is_max: bool,
    wants_winners: bool,
) -> tuple[Tensor, Tensor]:
    """The greatest or least `values[e] * x[cols(e)]` of each row, and the first entry that gives it, or -1."""
    out, kernels = empty(shape, x), backend(x)
    _checked(coords, values, out, x, rows, cols, (shape[-1],))
    winners = empty(shape if wants_winners else (0,), x, index_dtype(coords.shape[1]))
    if not (out.numel() and values.numel()):
        return out.zero_(), winners.fill_(-1)
    plan = plans_of(coords).rows(rows, cols)
    kernels.extreme(plan, packed(values), kernels.contiguous(x), out, winners if wants_winners else None, is_max)
    return out, winners


def contiguous(x: Tensor) -> Tensor:
    """A contiguous copy of `x`."""
    return x.clone() if x.is_contiguous() else backend(x).contiguous(x)

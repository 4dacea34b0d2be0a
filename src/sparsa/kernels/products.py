"""Products on any device. Each function checks its operands, fetches the plan and binds the launch.

It returns the product as a function of operands like these, which only lays them out, allocates and launches.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.backends import index_kernels, product_kernels
from sparsa.kernels.launching import Run, returning
from sparsa.kernels.memory import accumulator, allocator, as_dtype, empty, index_dtype, packed, require_fit, zeros
from sparsa.kernels.plans import Key, plans_of
from sparsa.kernels.records import UNSORTED, Sizes, Types

Shape = Sequence[int]


def _channel_major(x: Tensor, height: int, sizes: Sizes) -> Tensor:
    """A view of a dense operand as `(channels, rows, height, width)`."""
    if sizes.trailing:
        return x.reshape(-1, height, sizes.width, sizes.channels).permute(3, 0, 1, 2)
    return x.reshape(-1, height, sizes.channels, sizes.width).permute(2, 0, 1, 3)


def _blocks(values: Tensor, sizes: Sizes) -> Tensor:
    """A view of values as `(channels, nnz, height, depth)`."""
    return values.reshape(-1, sizes.height, sizes.depth, sizes.channels).permute(3, 0, 1, 2)


def _swap_channels(x: Tensor, sizes: Sizes) -> Tensor:
    return x.reshape(-1, sizes.width, sizes.channels).mT


def _through_views(launch: Callable[..., None], views: Callable[..., Sequence[Tensor]]) -> Callable[..., None]:
    """A launch on strided views of its two operands and its result, by way of contiguous copies where it must."""

    def through(*tensors: Tensor) -> None:
        first, second, out = views(*tensors)
        target, contiguous = out if out.is_contiguous() else empty(out.shape, out), index_kernels(out).contiguous
        launch(contiguous(first), contiguous(second), target)
        if target is not out:
            out.copy_(target)

    return through


def _counts(coords: Tensor, rows: Key, cols: Key, sizes: Sizes) -> tuple[int, int, int]:
    """The number of elements in the values, in the rows' operand and in the columns' one."""
    width, channels, _, height, depth = sizes
    return (
        coords.shape[1] * height * depth * channels,
        rows[-1] * height * channels * width,
        cols[-1] * depth * channels * width,
    )


def _require_result(shape: Shape, count: int) -> None:
    if math.prod(shape) != count:
        raise ValueError(f"a result of shape {tuple(shape)} should have {count} elements")


def spmm(values: Tensor, x: Tensor, coords: Tensor, rows: Key, cols: Key, dims: Shape, shape: Shape) -> Run:
    """`out[rows(e), r] = Σ values[e, r, c] * x[cols(e), c]`, for each channel and feature of `Sizes(*dims)`."""
    sizes, kernels, allocate = Sizes(*dims), product_kernels(x), allocator(shape, x)
    counts = _counts(coords, rows, cols, sizes)
    require_fit(coords, (values, counts[0]), (x, counts[2]))
    _require_result(shape, counts[1])
    if 0 in counts:
        return lambda values, x: allocate().zero_()
    plan, types = plans_of(coords).rows(rows, cols), Types(values.dtype, x.dtype, x.dtype)
    if sizes.height * sizes.depth > 1:
        launch = _through_views(
            partial(kernels.block_spmm, plan),
            lambda values, x, out: (
                _blocks(values, sizes),
                _channel_major(x, sizes.depth, sizes),
                _channel_major(out, sizes.height, sizes),
            ),
        )
    elif sizes.trailing and not kernels.interleaves(x.dtype, sizes.channels):
        launch = _through_views(
            kernels.spmm(plan, Sizes(*dims[:2]), types),
            lambda values, x, out: (values, _swap_channels(x, sizes), _swap_channels(out, sizes)),
        )
    else:
        return returning(kernels.spmm(plan, sizes, types), allocate, values, x)
    return returning(launch, allocate)


def sampled(a: Tensor, b: Tensor, coords: Tensor, rows: Key, cols: Key, dims: Shape, shape: Shape) -> Run:
    """`out[e, r, c] = a[rows(e), r] · b[cols(e), c]`, for each channel of `Sizes(*dims)`."""
    sizes, kernels, allocate = Sizes(*dims), product_kernels(a), allocator(shape, a)
    counts = _counts(coords, rows, cols, sizes)
    require_fit(coords, (a, counts[1]), (b, counts[2]))
    _require_result(shape, counts[0])
    if 0 in counts:
        return lambda a, b: allocate().zero_()
    plans = plans_of(coords)
    if sizes.height * sizes.depth > 1:
        launch = _through_views(
            partial(kernels.block_sampled, plans.rows(rows, cols)),
            lambda a, b, out: (
                _channel_major(a, sizes.height, sizes),
                _channel_major(b, sizes.depth, sizes),
                _blocks(out, sizes),
            ),
        )
        return returning(launch, allocate)
    if plans.ordering(rows) == UNSORTED and plans.ordering(cols) != UNSORTED:
        by_columns = sampled(b, a, coords, cols, rows, dims, shape)
        return lambda a, b: by_columns(b, a)
    plan, types = plans.rows(rows, cols), Types(a.dtype, b.dtype, a.dtype)
    if sizes.trailing and not kernels.interleaves(a.dtype, sizes.channels):
        launch = _through_views(
            kernels.sampled(plan, Sizes(*dims[:2]), types),
            lambda a, b, out: (_swap_channels(a, sizes), _swap_channels(b, sizes), out),
        )
        return returning(launch, allocate)
    return returning(kernels.sampled(plan, sizes, types), allocate, a, b)


def spmm_gradients(grad: Tensor, values: Tensor, x: Tensor, coords: Tensor, *where: Any) -> Callable[..., tuple]:
    """Both gradients of `spmm` on single entries, in one pass over them where a kernel gains by it."""
    rows, cols, dims, _ = where
    counts, launch = _counts(coords, rows, cols, Sizes(*dims)), None
    require_fit(coords, *zip((values, grad, x), counts))
    if 0 not in counts and values.dtype == x.dtype == grad.dtype:
        launch = product_kernels(x).spmm_and_sampled(plans_of(coords).rows(cols, rows), Sizes(*dims), x.dtype)
    contiguous = index_kernels(x).contiguous
    if launch is None:
        like = grad.new_empty(grad.shape)  # both read the gradient, so it is packed once
        of_values = sampled(like, x, coords, rows, cols, dims, values.shape)
        of_x = spmm(values, like, coords, cols, rows, dims, x.shape)
        return lambda grad, values, x: (of_values(grad := contiguous(grad), x), of_x(values, grad))
    for_values, for_x = allocator(values.shape, x), allocator(x.shape, x)

    def run(grad: Tensor, values: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        launch(contiguous(values), contiguous(grad), contiguous(x), x_grad := for_x(), values_grad := for_values())
        return values_grad, x_grad

    return run


def spgemm(a: Tensor, b: Tensor, a_coords: Tensor, b_coords: Tensor, c_coords: Tensor, *rest: Any) -> Run:
    """`out[e] = (a @ b)[c_rows(e), c_cols(e)]` for each channel. All three patterns are coalesced.

    `rest` has the keys of the rows and the columns of each, and then whether `c` holds every entry of the product.
    """
    shape, dtype = (c_coords.shape[1], *a.shape[1:]), accumulator(a.dtype)
    require_fit(c_coords, *((v, c.shape[1] * math.prod(shape[1:])) for v, c in ((a, a_coords), (b, b_coords))))
    if not (a.numel() and b.numel() and shape[0]):
        return lambda a, b: zeros(shape, a)
    sides = zip((a_coords, b_coords, c_coords), rest[0:6:2], rest[1:6:2])
    left, right, target = (plans_of(coords).matrix(rows, cols) for coords, rows, cols in sides)

    def run(a: Tensor, b: Tensor) -> Tensor:
        operands = packed(as_dtype(a, dtype)), packed(as_dtype(b, dtype)), empty(shape, a, dtype)
        product_kernels(a).spgemm(left, right, target, operands, bool(rest[6]))
        return as_dtype(operands[2], a.dtype)

    return run


def spmm_extreme(
    values: Tensor, x: Tensor, coords: Tensor, rows: Key, cols: Key, shape: Shape, *choices: bool
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The greatest or least `values[e] * x[cols(e)]` of each row, and the first entry that gives it, or -1.

    `choices` are whether it is the greatest, and whether the entries are wanted.
    """
    (is_max, wants_winners), counts = choices, _counts(coords, rows, cols, Sizes(shape[-1]))
    require_fit(coords, (values, counts[0]), (x, counts[2]))
    _require_result(shape, counts[1])
    numbers: torch.dtype = index_dtype(coords.shape[1])
    for_out, for_winners = allocator(shape, x), allocator(shape if wants_winners else (0,), x, numbers)
    if 0 in counts:
        return lambda values, x: (for_out().zero_(), for_winners().fill_(-1))
    types = Types(values.dtype, x.dtype, x.dtype, numbers if wants_winners else None)
    launch = product_kernels(x).extreme(plans_of(coords).rows(rows, cols), shape[-1], is_max, types)
    contiguous = index_kernels(x).contiguous

    def run(values: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        results = for_out(), for_winners()
        launch(packed(values), contiguous(x), *results[: 1 + wants_winners])
        return results

    return run


def contiguous(x: Tensor) -> Run:
    """A contiguous copy of `x`."""
    return Tensor.clone if x.is_contiguous() else index_kernels(x).contiguous

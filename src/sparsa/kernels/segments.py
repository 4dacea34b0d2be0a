"""Moving values between entries and the groups they belong to, on any device. Each function prepares a call."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.kernels.backends import index_kernels, product_kernels
from sparsa.kernels.compressed import Rows
from sparsa.kernels.launching import Run, returning
from sparsa.kernels.memory import accumulator, allocator, as_dtype, index_dtype, require_fit
from sparsa.kernels.plans import Key, Plans, plans_of
from sparsa.kernels.records import INCREASING, UNSORTED, Launch, Sizes, Types


def gather(x: Tensor, coords: Tensor, key: Key) -> Run:
    """`out[e] = x[key(e)]`."""
    _, *inner = x.shape
    allocate, width = allocator((coords.shape[1], *inner), x), math.prod(inner)
    require_fit(coords, (x, key[-1] * width))
    if not coords.shape[1] * width:
        return lambda x: allocate()
    return returning(index_kernels(x).move(plans_of(coords).ids(key), None, width, x.dtype), allocate, x)


def _occupied(plans: Plans, key: Key) -> tuple[Tensor, Rows]:
    """The ids in use, and the entries grouped by those alone."""
    ids, kernels = plans.ids(key), index_kernels(plans.coords)
    used, order, ranks = kernels.sort(ids[None], key[-1:])
    ranks = torch.arange(len(ids), device=ids.device, dtype=index_dtype(len(ids))) if ranks is None else ranks
    return used[0], Rows(kernels.group(ranks, used.shape[1], True).indptr, order, order, len(ids), len(ids))


def _width(values: Tensor, coords: Tensor) -> int:
    """How many numbers each entry holds."""
    width = math.prod(values.shape[1:])
    require_fit(coords, (values, coords.shape[1] * width))
    return width


def _reduce(values: Tensor, plans: Plans, key: Key, bind: Callable[[Rows], Launch]) -> Run:
    """A kernel over groups, with no row pointers for a result that is mostly empty."""
    (nnz, *inner), count, kernels = values.shape, key[-1], index_kernels(values)
    allocate, width = allocator((count, *inner), values), math.prod(inner)
    if not nnz * width:
        return lambda values: allocate().zero_()
    if plans.ordering(key) == INCREASING:
        return returning(kernels.place(plans.ids(key), count, width, values.dtype), allocate, values)
    if plans.is_injective(key):
        move = kernels.move(None, plans.ids(key), width, values.dtype)
        return returning(move, allocate if nnz == count else lambda: allocate().zero_(), values)
    if count <= 4 * nnz:
        return returning(bind(plans.groups(key)), allocate, values)
    targets, rows = plans.kept(_occupied, key)
    reduce = returning(bind(rows), allocator((rows.count, *inner), values), values)
    spread = returning(kernels.place(targets, count, width, values.dtype), allocate)
    return lambda values: spread(reduce(values))


def segment_sum(values: Tensor, coords: Tensor, key: Key) -> Run:
    """`out[i] = Σ values[e]` where `key(e) == i`."""
    width, kernels, plans = _width(values, coords), product_kernels(values), plans_of(coords)
    (nnz, *inner), dtype = values.shape, values.dtype
    if width == 1 and 0 < key[-1] <= 4 * nnz and values.is_floating_point():
        is_sorted = plans.ordering(key) != UNSORTED
        suits = (2 * key[-1] > nnz or not is_sorted) and not plans.is_injective(key)
        if suits and (launch := kernels.sum_by_id(plans.ids(key), key[-1], is_sorted, dtype)):
            return returning(launch, allocator((key[-1], *inner), values), values)
    return _reduce(values, plans, key, lambda rows: kernels.spmm(rows, Sizes(width), Types(None, dtype, dtype)))


def segment_count(coords: Tensor, key: Key) -> Run:
    """The number of entries in each group."""
    counts = plans_of(coords).counts(key)
    return lambda: counts.to(torch.int64, copy=True)


def _may_be_full(plans: Plans, key: Key, full: int) -> bool:
    nnz = plans.coords.shape[1]
    return full <= nnz and (plans.kept(_occupied, key)[1] if key[-1] > 4 * nnz else plans.groups(key)).longest >= full


def segment_extreme(values: Tensor, coords: Tensor, key: Key, is_max: bool, full: int) -> Run:
    """The greatest or least value of each group, or 0 for an empty one. One of under `full` entries holds a 0 too."""
    width, kernels, plans, dtype = _width(values, coords), product_kernels(values), plans_of(coords), values.dtype
    (nnz, *inner), count = values.shape, key[-1]
    is_scattered = width == 1 and 0 < count <= nnz and values.is_floating_point() and plans.ordering(key) == UNSORTED
    if is_scattered and (launch := kernels.extreme_by_id(plans.ids(key), count, is_max, full, dtype)):
        return returning(launch, allocator((count, *inner), values), values)
    of_stored = _reduce(
        values, plans, key, lambda rows: kernels.extreme(rows, width, is_max, Types(None, dtype, dtype))
    )
    if not (full and values.numel()) or (is_max and not dtype.is_signed):
        return of_stored
    if dtype != torch.bool and not _may_be_full(plans, key, full):
        with_zero = Tensor.clamp_min_ if is_max else Tensor.clamp_max_
        return lambda values: with_zero(of_stored(values), 0)
    lengths = plans.groups(key).lengths.view(-1, *[1] * (values.ndim - 1))

    def run(values: Tensor) -> Tensor:
        out = of_stored(values)
        return out.masked_fill_((lengths < min(full, len(values) + 1)) & (out < 0 if is_max else out > 0), 0)

    return run


def softmax(scores: Tensor, coords: Tensor, key: Key) -> Run:
    """The softmax within each group, or zeros where every score is -inf."""
    width, dtype = _width(scores, coords), scores.dtype
    if not scores.numel():
        return torch.empty_like
    launch = product_kernels(scores).softmax(plans_of(coords).groups(key), width, dtype)
    run = returning(launch, allocator(scores.shape, scores, accumulator(dtype)), scores)
    return run if accumulator(dtype) == dtype else lambda scores: as_dtype(run(scores), dtype)

"""Moving values between entries and the groups they belong to, on any device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.kernels.backends import backend
from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import accumulator, as_dtype, empty, index_dtype, require_fit, zeros
from sparsa.kernels.plans import Key, Plans, plans_of
from sparsa.kernels.records import INCREASING, UNSORTED, Sizes


def gather(x: Tensor, coords: Tensor, key: Key) -> Tensor:
    """`out[e] = x[key(e)]`."""
    _, *inner = x.shape
    out, kernels, width = empty((coords.shape[1], *inner), x), backend(x), math.prod(inner)
    require_fit(coords, (x, key[-1] * width))
    if out.numel():
        kernels.move(kernels.contiguous(x), plans_of(coords).ids(key), out, None, width)
    return out


def _occupied(plans: Plans, key: Key) -> tuple[Tensor, Rows]:
    """The ids in use, and the entries grouped by those alone."""
    ids = plans.ids(key)
    used, order, ranks = backend(ids).sort(ids[None], key[-1:])
    ranks = torch.arange(len(ids), device=ids.device, dtype=index_dtype(len(ids))) if ranks is None else ranks
    return used[0], Rows(backend(ids).group(ranks, used.shape[1], True).indptr, order, order, len(ids), len(ids))


def _per_entry(values: Tensor, coords: Tensor) -> Tensor:
    if values.shape[0] != coords.shape[1] or values.device != coords.device:
        require_fit(coords, (values, coords.shape[1] * math.prod(values.shape[1:])))
    return backend(values).contiguous(values)


def _reduce(values: Tensor, plans: Plans, key: Key, kernel: Callable[[Rows, Tensor], None]) -> Tensor:
    """Apply a kernel over groups, with no row pointers for a result that is mostly empty."""
    (nnz, *inner), kernels = values.shape, backend(values)
    if not values.numel():
        return zeros((key[-1], *inner), values)
    out, is_increasing = empty((key[-1], *inner), values), plans.ordering(key) == INCREASING
    if is_increasing or plans.is_injective(key):
        targets = plans.ids(key)
    elif key[-1] > 4 * nnz:
        (targets, rows), is_increasing = plans.kept(_occupied, key), True
        kernel(rows, values := empty((rows.count, *inner), values))
    else:
        kernel(plans.groups(key), out)
        return out
    if is_increasing and hasattr(kernels, "place"):
        kernels.place(out, targets, values)
    else:
        kernels.move(values, None, out if len(targets) == key[-1] else out.zero_(), targets, math.prod(inner))
    return out


def segment_sum(values: Tensor, coords: Tensor, key: Key) -> Tensor:
    """`out[i] = Σ values[e]` where `key(e) == i`."""
    values, kernels, plans = _per_entry(values, coords), backend(values), plans_of(coords)
    nnz, *inner = values.shape
    width = math.prod(inner)
    if width == 1 and 0 < key[-1] <= 4 * nnz and values.is_floating_point() and hasattr(kernels, "scatter_add"):
        is_sorted = plans.ordering(key) != UNSORTED  # these two kernels need no plan
        if (2 * key[-1] > nnz or not is_sorted) and not plans.is_injective(key):
            out = empty((key[-1], *inner), values)
            (kernels.sum_sorted if is_sorted else kernels.scatter_add)(plans.ids(key), values, out)
            return out
    return _reduce(values, plans, key, lambda rows, out: kernels.spmm(rows, None, values, out, Sizes(width)))


def merged_sum(a: Tensor, b: Tensor, a_coords: Tensor, b_coords: Tensor, key: Key, sign: int) -> Tensor:
    """`segment_sum(a) + sign * segment_sum(b)`, where both have increasing ids."""
    a, b, out = _per_entry(a, a_coords), _per_entry(b, b_coords), empty((key[-1], *a.shape[1:]), a)
    if out.numel():
        backend(a).place(out, plans_of(a_coords).ids(key), a, (plans_of(b_coords).ids(key), b, sign))
    return out


def segment_count(coords: Tensor, key: Key) -> Tensor:
    """The number of entries in each group."""
    return plans_of(coords).groups(key).lengths.to(torch.int64, copy=True)


def _fullest(plans: Plans, key: Key) -> int:
    return (plans.kept(_occupied, key)[1] if key[-1] > 4 * plans.coords.shape[1] else plans.groups(key)).longest


def segment_extreme(values: Tensor, coords: Tensor, key: Key, is_max: bool, full: int) -> Tensor:
    """The greatest or least value of each group, or 0 for an empty one. One of under `full` entries holds a 0 too."""
    values, kernels, plans = _per_entry(values, coords), backend(values), plans_of(coords)
    out = _reduce(values, plans, key, lambda rows, out: kernels.extreme(rows, None, values, out, None, is_max))
    if not (full and values.numel()) or (is_max and not out.dtype.is_signed):
        return out
    if plans.kept(_fullest, key) < full and out.dtype != torch.bool:
        return out.clamp_min_(0) if is_max else out.clamp_max_(0)
    has_zero = (plans.groups(key).lengths < min(full, len(values) + 1)).view(-1, *[1] * (out.ndim - 1))
    return out.masked_fill_(has_zero & (out < 0 if is_max else out > 0), 0)


def softmax(scores: Tensor, coords: Tensor, key: Key) -> Tensor:
    """The softmax within each group, or zeros where every score is -inf."""
    out = empty(scores.shape, scores, accumulator(scores.dtype))
    if out.numel():
        backend(scores).softmax(plans_of(coords).groups(key), _per_entry(scores, coords), out)
    return as_dtype(out, scores.dtype)

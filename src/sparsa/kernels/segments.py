"""Moving values between entries and the groups they belong to, on any device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.kernels.backends import backend
from sparsa.kernels.memory import accumulator, empty, index_dtype, require_fit, zeros
from sparsa.kernels.plans import Key, Plans, plans_of
from sparsa.kernels.rows import UNSORTED, Rows, Sizes


def gather(x: Tensor, coords: Tensor, key: Key) -> Tensor:
    """`out[e] = x[key(e)]`."""
    out, kernels = empty((coords.shape[1], *x.shape[1:]), x), backend(x)
    require_fit(coords, (x, key[-1] * math.prod(x.shape[1:])))
    if out.numel():
        kernels.move(kernels.contiguous(x), plans_of(coords).ids(key), out, None, math.prod(x.shape[1:]))
    return out


def _occupied(plans: Plans, key: Key) -> tuple[Tensor, Rows]:
    """The ids in use, and the entries grouped by those alone."""
    ids = plans.ids(key)
    used, order, ranks = backend(ids).sort(ids[None], key[-1:])
    ranks = torch.arange(len(ids), device=ids.device, dtype=index_dtype(len(ids))) if ranks is None else ranks
    return used[0], Rows(backend(ids).group(ranks, used.shape[1], True).indptr, order, order, len(ids), len(ids))


def _per_entry(values: Tensor, coords: Tensor) -> Tensor:
    require_fit(coords, (values, coords.shape[1] * math.prod(values.shape[1:])))
    return backend(values).contiguous(values)


def _reduce(values: Tensor, plans: Plans, key: Key, kernel: Callable[[Rows, Tensor], None]) -> Tensor:
    """Apply a kernel over groups, with no row pointers for a result that is mostly empty."""
    shape, targets = (key[-1], *values.shape[1:]), None
    if not values.numel():
        return zeros(shape, values)
    if plans.is_injective(key):
        targets = plans.ids(key)
    elif key[-1] > 4 * len(values):
        targets, rows = plans.kept(_occupied, key)
        kernel(rows, values := empty((rows.count, *shape[1:]), values))
    out = empty(shape, values)
    if targets is None:
        kernel(plans.groups(key), out)
    else:
        backend(values).move(values, None, out if len(targets) == len(out) else out.zero_(), targets, math.prod(shape[1:]))
    return out


def segment_sum(values: Tensor, coords: Tensor, key: Key) -> Tensor:
    """`out[i] = Σ values[e]` where `key(e) == i`."""
    plans, kernels, width = plans_of(coords), backend(values), math.prod(values.shape[1:])
    values = _per_entry(values, coords)
    could_scatter = hasattr(kernels, "scatter_add") and width == 1 and values.is_floating_point()
    if could_scatter and 0 < key[-1] <= 4 * len(values) and not plans.is_injective(key) and plans.ordering(key) == UNSORTED:
        kernels.scatter_add(plans.ids(key), values, out := empty((key[-1], *values.shape[1:]), values))
        return out
    return _reduce(values, plans, key, lambda rows, out: kernels.spmm(rows, None, values, out, Sizes(width)))


def segment_extreme(values: Tensor, coords: Tensor, key: Key, is_max: bool) -> Tensor:
    """The greatest or least value of each group, or 0 for an empty one."""
    values, kernels = _per_entry(values, coords), backend(values)
    return _reduce(values, plans_of(coords), key, lambda rows, out: kernels.extreme(rows, None, values, out, None, is_max))


def softmax(scores: Tensor, coords: Tensor, key: Key) -> Tensor:
    """The softmax within each group, or zeros where every score is -inf."""
    out = empty(scores.shape, scores, accumulator(scores.dtype))
    if out.numel():
        backend(scores).softmax(plans_of(coords).groups(key), _per_entry(scores, coords), out)
    return out.to(scores.dtype)

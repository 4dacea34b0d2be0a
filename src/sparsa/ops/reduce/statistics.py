"""The arithmetic of counts, variances and sums of exponentials, prepared for some groups."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.kernels.memory import accumulator, as_dtype
from sparsa.ops.reduce.groups import Groups, Reducer, averaging, comparing
from sparsa.primitives import is_untracked
from sparsa.primitives.indices import count_nonzero

_REAL_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def counting(groups: Groups) -> Reducer:
    """How many elements each group stores."""
    stored, axes = groups.stored, groups.axes

    def count(values: Tensor) -> Tensor:
        inner = [1 if axis in axes else values.shape[axis] for axis in range(1, values.ndim)]
        return stored().expand(-1, *inner).contiguous() if inner else stored()

    return count


def _has_no_zero(values: Tensor) -> bool:
    """It is the usual case, and far quicker to tell than to count by group."""
    flat = values.detach().reshape(1, -1)
    return not flat.numel() or count_nonzero(flat).item() == flat.numel()


def counting_nonzero(groups: Groups) -> Reducer:
    """How many elements of each group are not zero."""
    total, count_stored = groups.total, counting(groups)
    dtype = torch.float32 if (groups.size or 0) <= 2**24 else torch.int64  # sums of floats need no sorted entries

    def count(values: Tensor) -> Tensor:
        if values.is_cpu and is_untracked(values.detach()) and _has_no_zero(values):
            return count_stored(values)
        return total(values.bool().to(dtype)).long()

    return count


def _as_truth(answers: Tensor, values: Tensor) -> Tensor:
    return answers.to(torch.uint8) if values.dtype == torch.uint8 else answers  # as torch does


def finding_any(groups: Groups) -> Reducer:
    """Whether some element of each group is not zero."""
    count = counting_nonzero(groups)
    return lambda values: _as_truth(count(values).bool(), values)


def finding_all(groups: Groups) -> Reducer:
    """Whether no element of each group is zero."""
    count, size = counting_nonzero(groups), min(groups.size or 0, 2**63 - 1)
    return lambda values: _as_truth(count(values) == size, values)


def _squared(x: Tensor) -> Tensor:
    return x.real.square() + x.imag.square() if x.is_complex() else x * x


def spreading(groups: Groups, correction: float = 0, is_root: bool = False) -> Reducer:
    """The variance of each group, or its root. It takes the mean off first, as a difference of sums would cancel."""
    mean_of, at_entries, total, stored, size = (
        averaging(groups),
        groups.at_entries,
        groups.total,
        groups.stored,
        groups.size,
    )

    def spread(values: Tensor) -> Tensor:
        wide = as_dtype(values, accumulator(values.dtype))
        if is_root and values.is_cpu:  # as in torch, where the root may fit a type that the variance does not
            wide = as_dtype(wide, torch.promote_types(wide.dtype, torch.float64))
        mean = mean_of(wide)
        squares = total(_squared(wide - at_entries(mean)))
        if size is None:
            variance = squares / stored().clamp(min=1)
        else:
            unstored = (size - stored()) if size < 2**63 else float(size)
            off_zero = mean * (unstored != 0)  # in a full group, a square that overflows must not count
            variance = (squares + _squared(off_zero) * unstored) / float(max(size - correction, 0))
        if is_root:  # the gradient at zero is zero, as in torch
            is_flat = variance == 0
            variance = variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)
        return as_dtype(variance, _REAL_PARTS.get(values.dtype, values.dtype))

    return spread


def _exponentials(groups: Groups) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
    """From values: each group's top, each value less that, and the sum of the exponentials of those."""
    top_of, at_entries, total = comparing(groups, True), groups.at_entries, groups.total

    def parts(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        wide = as_dtype(values, accumulator(values.dtype))
        top = top_of(wide.detach()).nan_to_num(0, 0, 0)
        lowered = wide - at_entries(top)
        return top, lowered, total(lowered.exp())

    return parts


def adding_exponentials(groups: Groups) -> Reducer:
    """`log Σ exp` of each group, or -inf for an empty one."""
    parts = _exponentials(groups)

    def logsumexp(values: Tensor) -> Tensor:
        top, _, totals = parts(values)
        is_empty = totals == 0
        return as_dtype((totals.masked_fill(is_empty, 1).log() + top).masked_fill(is_empty, -math.inf), values.dtype)

    return logsumexp


def normalising_exponentials(groups: Groups) -> Reducer:
    """Each value less the `log Σ exp` of its group."""
    parts, at_entries = _exponentials(groups), groups.at_entries

    def log_softmax(values: Tensor) -> Tensor:
        _, lowered, totals = parts(values)
        return as_dtype(lowered - at_entries(totals.masked_fill(totals == 0, 1).log()), values.dtype)

    return log_softmax

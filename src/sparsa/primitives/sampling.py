"""Random entries of rows, and the neighbourhoods that they span, on any device. None of it has a derivative."""

import torch
from torch import Tensor

from sparsa.kernels.backends import sampling_kernels
from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import as_dtype, packed, require_fit
from sparsa.kernels.sampling import Draw, Found, Hops, refuse_outside
from sparsa.torch_internals import is_lazy_zero, require_data, unwrapped

MOST_DRAWS = 1 << 31  # from one row with replacement, so that no count of draws overflows


def as_weights(values: Tensor, rows: Rows) -> Tensor:
    """`values` as the weights of the entries of `rows`. They are checked as they are read."""
    if values.ndim != 1 or values.is_complex():
        raise TypeError(
            f"weighted sampling needs one real number for each entry, not {values.dtype} of shape "
            f"{tuple(values.shape)}: pass A.with_values(weights)"
        )
    require_data(values := unwrapped(values).detach())
    require_fit(rows.indptr, (values, rows.nnz))
    return packed(values) if values.is_neg() or is_lazy_zero(values) else values


def _possible(count: int, rows: Rows, how: Draw) -> int:
    if how.replace and count > MOST_DRAWS:
        raise ValueError(f"{count:,} draws with replacement from each row are too many: the most is {MOST_DRAWS:,}")
    return count if how.replace else min(count, rows.nnz)


def drawn_entries(rows: Rows, count: int, how: Draw) -> Tensor:
    """`count` entries of every row, row after row."""
    return sampling_kernels(rows.indptr).draw(rows, _possible(count, rows, how), how)


def neighbourhood(rows: Rows, seeds: Tensor, hops: Hops, how: Draw) -> Found:
    """The sample of a square matrix that grows from `seeds`, a vector of integers on its device."""
    hops = Hops([_possible(fanout, rows, how) for fanout in hops.fanouts], hops.ending, hops.copies)
    found = sampling_kernels(seeds).neighbourhood(rows, packed(as_dtype(seeds, torch.int64)), hops, how)
    if found is None:
        refuse_outside(seeds, rows.count)
    return found  # type: ignore[return-value]

"""Random entries of rows, and the neighbourhoods that they span, on any device. None of it has a derivative."""

from torch import Tensor

from sparsa.kernels.backends import sampling_kernels
from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import packed, require_fit
from sparsa.kernels.sampling import Draw, Hops, Sampler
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


def sampler(rows: Rows, count: int, hops: Hops, like: Draw) -> Sampler:
    """Prepare to grow samples of a square matrix from `count` seeds, which must be packed int64 on its device."""
    hops = hops._replace(fanouts=tuple([_possible(fanout, rows, like) for fanout in hops.fanouts]))
    return sampling_kernels(rows.indptr).sampler(rows, count, hops, like)

"""Plain torch kernels: the oracle for the others, and the fallback for other devices. They define the interface."""

from sparsa.kernels.reference.numeric import (
    block_sampled,
    block_spmm,
    extreme,
    interleaves,
    sampled,
    spgemm,
    spmm,
)
from sparsa.kernels.reference.structure import (
    contiguous,
    copy_checked,
    count_nonzero,
    expand_ranges,
    group,
    linear,
    merge,
    move,
    narrow,
    nonzero,
    ordering,
    pick,
    product_pattern,
    shift_ranges,
    sort,
    unravel,
)

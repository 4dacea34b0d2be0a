"""Triton kernels for real values. Work on indices uses torch's own sort and scan."""

from sparsa.kernels.gpu.block_attention import block_attention, block_attention_backward, fuses_blocks
from sparsa.kernels.gpu.blocks import block_sampled, block_spmm
from sparsa.kernels.gpu.sampled import sampled
from sparsa.kernels.gpu.segments import extreme, softmax
from sparsa.kernels.gpu.spgemm import spgemm
from sparsa.kernels.gpu.spmm import spmm
from sparsa.kernels.reference import (
    append_checked,
    contiguous,
    copy_checked,
    copy_pointers,
    count_by_id,
    count_nonzero,
    expand_ranges,
    extreme_by_id,
    fill_ranges,
    group,
    interleaves,
    known_ordering,
    linear,
    merge,
    move,
    narrow,
    nonzero,
    ordering,
    pick,
    place,
    product_pattern,
    shift_ranges,
    sort,
    spmm_and_sampled,
    sum_by_id,
    unravel,
)

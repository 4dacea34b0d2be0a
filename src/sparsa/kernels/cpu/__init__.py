"""Numba kernels."""

from sparsa.kernels.cpu.block_attention import block_attention, block_attention_backward, fuses_blocks
from sparsa.kernels.cpu.blocks import block_sampled, block_spmm
from sparsa.kernels.cpu.by_id import count_by_id, extreme_by_id, sum_by_id
from sparsa.kernels.cpu.compressed import append_checked, copy_pointers
from sparsa.kernels.cpu.coordinates import copy_checked, known_ordering, linear, ordering, unravel
from sparsa.kernels.cpu.gradients import spmm_and_sampled
from sparsa.kernels.cpu.merging import merge
from sparsa.kernels.cpu.moves import contiguous, expand_ranges, fill_ranges, move, place, shift_ranges
from sparsa.kernels.cpu.nonzero import count_nonzero, nonzero
from sparsa.kernels.cpu.sampled import sampled
from sparsa.kernels.cpu.segments import extreme, softmax
from sparsa.kernels.cpu.selection import narrow, pick
from sparsa.kernels.cpu.sorting import group, sort
from sparsa.kernels.cpu.spgemm import product_pattern, spgemm
from sparsa.kernels.cpu.spmm import spmm
from sparsa.kernels.cpu.tiles import interleaves

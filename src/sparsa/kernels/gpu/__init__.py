"""Triton kernels for real floating-point values. Work on indices uses torch's own sort and scan."""

from sparsa.kernels.gpu.attention import attention, attention_backward
from sparsa.kernels.gpu.block_attention import block_attention, block_attention_backward, fuses_blocks
from sparsa.kernels.gpu.blocks import block_sampled, block_spmm
from sparsa.kernels.gpu.sampled import sampled
from sparsa.kernels.gpu.segments import extreme, softmax
from sparsa.kernels.gpu.spgemm import spgemm
from sparsa.kernels.gpu.spmm import spmm
from sparsa.kernels.reference import contiguous, count_nonzero, interleaves, move, nonzero

"""The Triton kernels as bound launches."""

from functools import partial

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.gpu.sampled import sampled as _sampled
from sparsa.kernels.gpu.segments import extreme as _extreme
from sparsa.kernels.gpu.segments import softmax as _softmax
from sparsa.kernels.gpu.spmm import spmm as _spmm
from sparsa.kernels.records import Launch, Sizes, Types


def spmm(rows: Rows, sizes: Sizes, types: Types) -> Launch:
    return partial(_spmm, rows, *[None] * (types.values is None), sizes=sizes)


def sampled(rows: Rows, sizes: Sizes, types: Types) -> Launch:
    return partial(_sampled, rows, sizes=sizes)


def extreme(rows: Rows, width: int, is_max: bool, types: Types) -> Launch:
    def launch(values: Tensor | None, x: Tensor, out: Tensor, winners: Tensor | None = None) -> None:
        _extreme(rows, values, x, out, winners, is_max)

    return partial(launch, None) if types.values is None else launch


def softmax(rows: Rows, width: int, dtype: torch.dtype) -> Launch:
    return partial(_softmax, rows)

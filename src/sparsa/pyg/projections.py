"""Linear layers without their trailing rows of zeros, which are most of a sampled batch's dense work.

A sample lists its nodes hop by hop. Those of the last hop receive nothing, so their aggregate is zero. The loss reads
the seeds alone, so each layer's gradient is zero from some row on.
"""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.memory import empty
from sparsa.primitives import is_untracked
from sparsa.primitives.indices import count_nonzero
from sparsa.torch_internals import is_transformed

_ROWS_AT_ONCE = 2048  # searched from the end


def _leading_rows(x: Tensor) -> int:
    """How many rows it takes to hold all that is not zero."""
    stop, step = len(x), 1
    while stop:
        start = max(stop - step, 0)
        if len(used := count_nonzero(x[start:stop]).nonzero()):
            return start + int(used[-1]) + 1
        stop, step = start, _ROWS_AT_ONCE
    return 0


def _product(x: Tensor, rows: int, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix + bias`, where `x` is zero past `rows`."""
    out = empty((len(x), matrix.shape[1]), x)
    torch.mm(x[:rows], matrix, out=out[:rows]) if bias is None else torch.addmm(bias, x[:rows], matrix, out=out[:rows])
    out[rows:].zero_() if bias is None else out[rows:].copy_(bias)
    return out


class Projection(torch.autograd.Function):
    """`x @ weight.T + bias` for a matrix `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.rows = _leading_rows(x)
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return _product(x, ctx.rows, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), needs_bias = ctx.saved_tensors, ctx.needs_input_grad[2]
        if torch.is_grad_enabled() or is_transformed(grad) or not is_untracked(grad):  # a zero may have a derivative
            rows, both, of_x = len(grad), len(grad), None if weight is None else grad @ weight
        else:
            rows = _leading_rows(grad)
            both, of_x = min(rows, ctx.rows), None if weight is None else _product(grad, rows, weight)
        return of_x, None if x is None else grad[:both].T @ x[:both], grad[:rows].sum(0) if needs_bias else None

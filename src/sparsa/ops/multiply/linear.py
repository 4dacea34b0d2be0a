"""`torch.nn.functional.linear` with a sparse operand."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.entries import Entries, check_dense
from sparsa.ops.multiply.dense_contraction import prepare_layer, suits_layer
from sparsa.ops.multiply.products import matmul
from sparsa.ops.operands import for_product, needs_cast, product_dtype
from sparsa.ops.operation import lifters, prepared, serving
from sparsa.torch_internals import jit_trace

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _in_two_steps(weight: Any, input: Any, bias: Tensor | None = None) -> Any:
    out = matmul(input, weight.mT if weight.ndim > 1 else weight)
    return out if bias is None else out + (bias.to(out.dtype) if torch.is_autocast_enabled(out.device.type) else bias)


def _promoting(*operands: Any) -> Tensor:
    weight, x, *biases = for_product(*operands)
    return _linear(x, weight, *biases)


def _prepare(weight: SparseTensor, x: Tensor, *biases: Tensor) -> Callable[..., Tensor]:
    if not suits_layer(weight) or x.shape[-1:] != weight.shape[1:]:
        return _in_two_steps
    check_dense(x, "the dense operand", weight.device)
    for bias in biases:
        check_dense(bias, "bias", weight.device)
        if bias.shape != weight.shape[:1] or product_dtype(weight, x, bias) != product_dtype(weight, x):
            return _in_two_steps
    return _promoting if needs_cast(weight, x, *biases) else prepare_layer(weight, x, 0, has_bias=len(biases) > 0)


def _prepare_without_bias(weight: SparseTensor, x: Tensor) -> Callable[..., Tensor]:
    """A name of its own, as the calls that are kept under one name have one number of operands."""
    return _prepare(weight, x)


@serving(torch.nn.functional.linear)
def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Any:
    if isinstance(weight, Entries) and isinstance(input, Tensor) and not (lifters or jit_trace()):
        if bias is None:
            return prepared(_prepare_without_bias, (), weight, input)(weight, input)
        if isinstance(bias, Tensor):
            return prepared(_prepare, (), weight, input, bias)(weight, input, bias)
    return _in_two_steps(weight, input, bias)

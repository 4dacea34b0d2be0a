"""Sinkhorn's iteration, on any device."""

import math
from collections.abc import Callable

from torch import Tensor

from sparsa.kernels.backends import matching_kernels
from sparsa.kernels.launching import Run, returning
from sparsa.kernels.memory import allocator, packed, require_fit


def shifts_shape(logits: Tensor, steps: int) -> tuple[int, int, int]:
    """The shape that holds what each step takes from each column, and then from each row."""
    items, rows, cols = logits.shape
    return items, steps, cols + rows


def balance(logits: Tensor, weights: Tensor, steps: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Prepare `reference.matching.balanced`, for operands that are both float32 or float64, and not empty."""
    require_fit(logits, (weights, logits.shape[0] * logits.shape[1]))
    launch = matching_kernels(logits).balance(logits.shape, steps, logits.dtype)
    new_out, new_shifts = allocator(logits.shape, logits), allocator(shifts_shape(logits, steps), logits)

    def run(logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        launch(packed(logits), packed(weights), out := new_out(), shifts := new_shifts())
        return out, shifts

    return run


def balance_gradient(grad: Tensor, logits: Tensor, shifts: Tensor, weights: Tensor) -> Run:
    """Prepare the gradient of `balance`, from its two results and its weights."""
    (items, rows, _), steps = logits.shape, shifts.shape[1]
    require_fit(
        logits, (grad, logits.numel()), (shifts, math.prod(shifts_shape(logits, steps))), (weights, items * rows)
    )
    launch = matching_kernels(logits).balance_gradient(logits.shape, steps, logits.dtype)
    return returning(launch, allocator(logits.shape, logits), grad, logits, shifts, weights)

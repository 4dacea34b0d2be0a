"""Sinkhorn's iteration, on any device."""

from collections.abc import Callable

from torch import Tensor

from sparsa.kernels.backends import matching_kernels
from sparsa.kernels.memory import allocator, packed, require_fit


def shifts_shape(logits: Tensor, steps: int) -> tuple[int, int, int]:
    """The shape that holds what each step takes from each column, and then from each row."""
    items, rows, cols = logits.shape
    return items, steps, cols + rows


def balance(logits: Tensor, weights: Tensor, steps: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Prepare `reference.matching.balanced`, for float32 or float64 logits that are not empty."""
    require_fit(logits, (weights, logits.shape[0] * logits.shape[1]))
    launch = matching_kernels(logits).balance(logits.shape, steps, logits.dtype)
    new_out, new_shifts = allocator(logits.shape, logits), allocator(shifts_shape(logits, steps), logits)

    def run(logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        launch(packed(logits), packed(weights.to(logits.dtype)), out := new_out(), shifts := new_shifts())
        return out, shifts

    return run

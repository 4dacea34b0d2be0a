"""The dense scores that matching takes and gives."""

import torch
from torch import Tensor

from sparsa.arguments import as_tensor
from sparsa.entries import check_dense


def as_scores(scores: Tensor, name: str, device: torch.device | None = None) -> Tensor:
    """A checked matrix, or a batch of them."""
    scores = as_tensor(scores, name)
    check_dense(scores, name, device)
    if scores.ndim < 2:
        raise ValueError(f"{name} must have shape (..., rows, columns), not {tuple(scores.shape)}")
    return scores


def result_dtype(dtype: torch.dtype, name: str) -> torch.dtype:
    """The type of the scores that come from an operand of type `dtype`."""
    if dtype.is_complex:
        raise TypeError(f"{name} must be real to be maximised, not {dtype}: take its .real or .abs()")
    return dtype if dtype.is_floating_point else torch.get_default_dtype()

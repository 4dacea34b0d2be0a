"""Exact linear assignment, by SciPy."""

import math

import numpy as np
import torch
from torch import Tensor

from sparsa.matching.extents import Count, extents_of
from sparsa.matching.scores import as_scores, result_dtype
from sparsa.torch_internals import untraced, unwrapped


def assign(scores: np.ndarray, out: np.ndarray, item: int) -> None:
    """Put a 1 in `out` for each pair of the best assignment of one matrix."""
    from scipy.optimize import linear_sum_assignment

    if scores.dtype == np.int64 and scores.size:  # SciPy rounds them to float64
        if int(scores.max()) - int(scores.min()) > 2**53:
            raise ValueError(f"the scores of item {item} are too far apart to compare exactly: convert them to floats")
        scores = scores - scores.min()
    try:
        out[linear_sum_assignment(scores, maximize=True)] = 1
    except ValueError:
        if not (scores < math.inf).all():
            raise ValueError(f"the scores of item {item} hold NaN or +inf: only -inf may be infinite") from None
        raise ValueError(
            f"item {item} has no full matching: -inf forbids too many pairs to match {min(scores.shape)} nodes. "
            "Give such pairs a low finite score, or add a column for each node that may stay unmatched"
        ) from None


def on_host(x: Tensor) -> np.ndarray:
    """The numbers of a real tensor, in a type that NumPy has."""
    x = unwrapped(x.detach())
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


@untraced
def hungarian(scores: Tensor, n1: Count | None = None, n2: Count | None = None) -> Tensor:
    """The matrix `X` of 0 and 1 that maximises `(scores * X).sum()`, and matches each node of the shorter side once.

    SciPy finds it, on the CPU. It has the shape, type and device of `scores`, and no gradient. If no such matrix
    exists, the error names the item.

    Args:
        scores: `(..., n1, n2)`. `-inf` forbids a pair.
        n1: How many rows count, in all items or in each. The rest are padding, and give zeros.
        n2: Likewise for the columns.

    Examples:
        >>> sparsa.matching.hungarian(torch.tensor([[1, 5, 0], [2, 9, 7]])).tolist()
        [[0, 1, 0], [0, 0, 1]]
    """
    scores = as_scores(scores, "scores")
    result_dtype(scores.dtype, "scores")
    extents, array = extents_of(scores.shape, n1, n2), on_host(scores)
    out = np.zeros(array.shape, array.dtype)
    for item, (given, found) in enumerate(zip(array.reshape(extents.shape), out.reshape(extents.shape))):
        assign(given[: extents.rows[item], : extents.cols[item]], found, item)
    return torch.from_numpy(out).to(scores)

"""Sparse tensors from dense ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from sparsa.arguments import Blocksize, as_blocksize
from sparsa.entries import check_dense, wrap
from sparsa.ops.convert.storage import block_lines
from sparsa.ops.operation import operation
from sparsa.ops.structure import by_position
from sparsa.pattern import Pattern, grid_of, trusted_pattern
from sparsa.primitives import contiguous, gather
from sparsa.primitives.indices import nonzero
from sparsa.torch_internals import structural, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


@structural
def _nonzero(x: Tensor, split: int, block: Blocksize) -> Pattern:
    x, grid, (height, width) = unwrapped(x), grid_of(x.shape[:split], block), block or (1, 1)
    if x.numel():
        coords = nonzero(x, grid or (1,), height, width * math.prod(x.shape[split:]))[:split]
    else:
        coords = x.new_empty(split, 0)
    return trusted_pattern(coords, grid, block, increasing=True)


@operation()
def from_dense(x: Tensor, *, dense_dim: int = 0, blocksize: Sequence[int] | None = None) -> SparseTensor:
    """The entries, or blocks, of `x` in which any element is not zero (NaN counts), coalesced.

    Args:
        x: Any shape, which the result has too.
        dense_dim: How many of the last dimensions stay dense.
        blocksize: `(r, c)`, which must divide the last two sparse dimensions.

    Examples:
        >>> sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]])).indices.tolist()
        [[0, 1, 1], [0, 0, 1]]
    """
    check_dense(x, "x")
    if not isinstance(dense_dim, int) or not 0 <= dense_dim <= x.ndim:
        raise ValueError(f"dense_dim must be from 0 to {x.ndim} for shape {tuple(x.shape)}, not {dense_dim!r}")
    x, split, block = contiguous(x), x.ndim - dense_dim, as_blocksize(blocksize)
    pattern = _nonzero(x, split, block)
    at = by_position(pattern, range(split)) if block is None else block_lines(pattern)
    values = gather(x.reshape(at.key[-1], *(block or ())[1:], *x.shape[split:]), *at)
    return wrap(pattern, values if block is None else values.view(pattern.nnz, *block, *x.shape[split:]))

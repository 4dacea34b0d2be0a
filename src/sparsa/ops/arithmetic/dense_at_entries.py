"""Dense data read at the positions of a pattern."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import Entries, check_dense, operation, pattern_of, wrap
from sparsa.kernels.backends import backend
from sparsa.ops.convert.storage import coalesced_pattern, has_repeats
from sparsa.ops.operands import may_need_gradient, promoted
from sparsa.ops.shape.dimensions import check_matrix, expand
from sparsa.ops.structure import by_position
from sparsa.pattern import Pattern
from sparsa.primitives import gather, is_untracked
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def values_at(pattern: Pattern, D: Tensor) -> Tensor:
    """`D`, whose leading dimensions broadcast against the sparse shape, at each entry; or once for all of them."""
    split, block = pattern.sparse_dim, pattern.block
    if 0 in D.stride()[:split] and not may_need_gradient(D):  # an expanded tensor may be far too large to copy
        D = D[tuple([slice(None if stride else 1) for stride in D.stride()[:split]])]
    if block is not None:  # the same on the grid of blocks, with the inside of a block as dense dimensions
        rows, cols = (
            (1, 1) if D.shape[d] == 1 else (pattern.grid[d], block[d - split]) for d in (split - 2, split - 1)
        )
        D = D.reshape(*D.shape[: split - 2], *rows, *cols, *D.shape[split:]).transpose(split - 1, split)
    dims = [dim for dim in range(split) if D.shape[dim] != 1]
    at = by_position(pattern, dims)
    rows_of_d = D.reshape(at.key[-1], *D.shape[split:])
    return gather(rows_of_d, *at) if dims else rows_of_d


def broadcast_pattern(pattern: Pattern, shape: tuple[int, ...]) -> Pattern:
    """`pattern` with its entries repeated to fill `shape`."""
    if tuple(pattern.shape) == shape:
        return pattern
    return expand(without_values(pattern), *shape, 0).pattern


def without_values(pattern: Pattern) -> SparseTensor:
    """A tensor on `pattern` with a dense dimension of size 0, so that operations on it move indices alone."""
    return wrap(pattern, pattern.raw_coords.new_empty(pattern.nnz, *(pattern.block or ()), 0))


def _holding(pattern: Pattern, values: Tensor, dense_shape: Sequence[int]) -> SparseTensor:
    """The tensor with what `values_at` gave, which may be one value for all entries, in memory of its own."""
    shape = (pattern.nnz, *(pattern.block or ()), *dense_shape)
    return wrap(pattern, values if values.shape == shape and pattern.nnz != 1 else values.expand(shape).clone())


@operation
def extract(A: SparseTensor | Pattern, D: Tensor) -> SparseTensor:
    """`D` at the positions of `A`, each held once.

    `D` starts with the sparse shape of `A`, and the rest of it is dense; or else it broadcasts against `A`.
    """
    pattern = pattern_of(A)
    check_dense(D, "D", pattern.device)
    pattern = coalesced_pattern(pattern) if has_repeats(pattern) else pattern
    if D.shape[: pattern.sparse_dim] != pattern.shape:
        shape = broadcast(A.shape, D.shape)
        split = len(shape) - (A.dense_dim if isinstance(A, Entries) else 0)
        pattern, D = broadcast_pattern(pattern, shape[:split]), D[(None,) * (len(shape) - D.ndim)]
        D = D.expand(*D.shape[:split], *shape[split:])
    return _holding(pattern, values_at(pattern, D), D.shape[pattern.sparse_dim :])


@operation
def outer_sum(A: SparseTensor | Pattern, u: Tensor, v: Tensor) -> SparseTensor:
    """`u[..., i] + v[..., j]` on each entry `(i, j)` of `A`, for each channel: GAT's additive score.

    `u` is `(*batch, N, *channels)` and `v` is `(*batch, M, *channels)`; a batch size of 1 broadcasts.
    """
    pattern = pattern_of(A)
    check_matrix(pattern, "outer_sum")
    split, (*batch, rows, cols) = pattern.sparse_dim, pattern.shape
    check_dense(u, "u", pattern.device)
    check_dense(v, "v", pattern.device)
    for name, x, size in (("u", u, rows), ("v", v, cols)):
        if (
            x.ndim < split - 1
            or x.shape[split - 2] != size
            or any(have not in (1, want) for have, want in zip(x.shape, batch))
        ):
            raise ValueError(f"{name} must have shape {(*batch, size)} and then any channels, not {tuple(x.shape)}")
    if split == 2 and pattern.block is None and u.shape[1:] == v.shape[1:] and u.stride(0) and v.stride(0):
        # The common case, by a short way.
        return wrap(pattern, gather(u, *by_position(pattern, [0])) + gather(v, *by_position(pattern, [1])))
    channels = broadcast(u.shape[split - 1 :], v.shape[split - 1 :])
    u, v = (x[(slice(None),) * (split - 1) + (None,) * (len(channels) + split - 1 - x.ndim)] for x in promoted(u, v))
    values = values_at(pattern, u.unsqueeze(split - 1)) + values_at(pattern, v.unsqueeze(split - 2))
    return _holding(pattern, values, channels)


def count_stored(D: Tensor, *, batch_dim: int = 0, dense_dim: int = 0) -> Tensor:
    """How many entries `from_dense` would store for each item of the first `batch_dim` dimensions."""
    check_dense(D, "D")
    if batch_dim < 0 or dense_dim < 0 or batch_dim + dense_dim > D.ndim:
        raise ValueError(f"batch_dim={batch_dim} and dense_dim={dense_dim} do not fit shape {tuple(D.shape)}")
    stored = D.flatten(-dense_dim).any(-1) if dense_dim else D
    items = stored.detach().reshape(math.prod(D.shape[:batch_dim]), math.prod(stored.shape[batch_dim:]))
    counts = untraced(backend(D).count_nonzero)(items) if is_untracked(items) else torch.count_nonzero(items, 1)
    return counts.view(D.shape[:batch_dim])

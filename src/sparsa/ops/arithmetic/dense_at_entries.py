"""Dense data read at the positions of a pattern."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import Entries, check_dense, check_matrix, pattern_of, without_values, wrap
from sparsa.kernels.memory import require_room
from sparsa.ops.convert.storage import coalesced_pattern, has_repeats
from sparsa.ops.mapping import Axis, broadcasting
from sparsa.ops.operands import LARGE_RESULT, may_need_gradient
from sparsa.ops.operation import operation, prepared
from sparsa.ops.shape.dimensions import expand
from sparsa.ops.structure import by_position
from sparsa.pattern import Pattern
from sparsa.primitives import bound, gather
from sparsa.primitives.indices import count_nonzero

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _prepare_values_at(pattern: Pattern, D: Tensor, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    split, block = pattern.sparse_dim, pattern.block
    inner, lay_out = shape[split:], None
    if block is not None:  # the same on the grid of blocks, with the inside of a block as dense dimensions
        rows, cols = ((1, 1) if shape[d] == 1 else (pattern.grid[d], block[d - split]) for d in (split - 2, split - 1))
        lay_out = (*shape[: split - 2], *rows, *cols, *inner)
        shape, inner = (*shape[: split - 2], rows[0], cols[0]), (rows[1], cols[1], *inner)
    at = by_position(pattern, dims := [dim for dim in range(split) if shape[dim] != 1])
    fetch, flat = bound(gather, *at) if dims else lambda rows: rows, (at.key[-1], *inner)
    if lay_out is not None:
        return lambda D: fetch(D.reshape(lay_out).transpose(split - 1, split).reshape(flat))
    return fetch if tuple(D.shape) == flat else lambda D: fetch(D.reshape(flat))


def values_at(pattern: Pattern, D: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`D` at each entry, or once for all of them.

    `shape` is that of `D` with more sizes of 1, so that its leading dimensions broadcast against the sparse shape.
    """
    if 0 in D.stride() and not may_need_gradient(D):  # an expanded tensor may be far too large to copy
        D = D.view(shape)
        D = D[tuple([slice(None if stride else 1) for stride in D.stride()[: pattern.sparse_dim]])]
        shape = tuple(D.shape)
    elif 0 in D.stride() and D.numel() > LARGE_RESULT:
        what = "the gradient of an expanded tensor (pass it unexpanded, and it is broadcast)"
        require_room(what, D.numel() * D.element_size(), D.device)
    return prepared(_prepare_values_at, (shape,), pattern, D)(D)


def broadcast_pattern(pattern: Pattern, shape: tuple[int, ...]) -> Pattern:
    """`pattern` with its entries repeated to fill `shape`."""
    if tuple(pattern.shape) == shape:
        return pattern
    return expand(without_values(pattern), *shape, 0).pattern


def _holding(pattern: Pattern, values: Tensor, dense_shape: Sequence[int]) -> SparseTensor:
    """The tensor with what `values_at` gave, which may be one value for all entries, in memory of its own."""
    shape = (pattern.nnz, *(pattern.block or ()), *dense_shape)
    return wrap(pattern, values if values.shape == shape and pattern.nnz != 1 else values.expand(shape).clone())


def _map_extract(axis: Axis, call: Callable, A: Any, D: Tensor) -> Any:
    sparse_shape = A.pattern.shape if isinstance(A, Entries) else A.shape
    if D.shape[: len(sparse_shape)] == sparse_shape:
        return call(axis.whole_of(A), axis.whole_of(D))
    return broadcasting(0, 0)(axis, call, A, D)


@operation(_map_extract)
def extract(A: SparseTensor | Pattern, D: Tensor) -> SparseTensor:
    """`D` at the positions of `A`, each held once: `out[i] = D[i]` where `A` stores `i`.

    Args:
        A: A sparse tensor or a `Pattern`; its values are not read.
        D: It starts with the sparse shape of `A`, and the rest of it is dense; or else it broadcasts against `A`.

    Examples:
        >>> sparsa.extract(sparsa.eye(2), torch.tensor([[1.0, 2], [3, 4]])).values.tolist()
        [1.0, 4.0]
    """
    pattern = pattern_of(A)
    check_dense(D, "D", pattern.device)
    pattern = coalesced_pattern(pattern) if has_repeats(pattern) else pattern
    if D.shape[: pattern.sparse_dim] != pattern.shape:
        shape = broadcast(A.shape, D.shape)
        split = len(shape) - (A.dense_dim if isinstance(A, Entries) else 0)
        pattern, D = broadcast_pattern(pattern, shape[:split]), D[(None,) * (len(shape) - D.ndim)]
        D = D.expand(*D.shape[:split], *shape[split:])
    return _holding(pattern, values_at(pattern, D, tuple(D.shape)), D.shape[pattern.sparse_dim :])


def _prepare_outer_sum(pattern: Pattern, u: Tensor, v: Tensor) -> tuple[tuple[int, ...], ...]:
    """The shapes of `u` and `v` beside the pattern, and the channels of the result."""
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
    channels = broadcast(u.shape[split - 1 :], v.shape[split - 1 :])
    u_channels, v_channels = ((*[1] * (len(channels) + split - 1 - x.ndim), *x.shape[split - 1 :]) for x in (u, v))
    return (*u.shape[: split - 1], 1, *u_channels), (*v.shape[: split - 2], 1, cols, *v_channels), channels


@operation(lambda axis, call, A, u, v: call(axis.whole_of(A), axis.whole_of(u, True), axis.whole_of(v, True)))
def outer_sum(A: SparseTensor | Pattern, u: Tensor, v: Tensor) -> SparseTensor:
    """`u[..., i] + v[..., j]` on each entry `(i, j)` of `A`, for each channel: GAT's additive score.

    Args:
        A: `(*batch, N, M)`, a sparse tensor or a `Pattern`; its values are not read.
        u: `(*batch, N, *channels)`. A batch size of 1 broadcasts.
        v: `(*batch, M, *channels)`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.outer_sum(A, torch.tensor([1.0, 2]), torch.tensor([10.0, 20])).values.tolist()
        [11.0, 12.0, 22.0]
    """
    pattern = pattern_of(A)
    u_shape, v_shape, channels = prepared(_prepare_outer_sum, (), pattern, u, v)
    return _holding(pattern, values_at(pattern, u, u_shape) + values_at(pattern, v, v_shape), channels)


@operation()
def count_stored(D: Tensor, *, batch_dim: int = 0, dense_dim: int = 0) -> Tensor:
    """How many entries `from_dense` would store for each item of the first `batch_dim` dimensions.

    Args:
        D: A dense tensor.
        batch_dim: The result has the shape `D.shape[:batch_dim]`.
        dense_dim: How many of the last dimensions make up one entry.

    Examples:
        >>> sparsa.count_stored(torch.tensor([[1.0, 0], [2, 3]]), batch_dim=1).tolist()
        [1, 2]
    """
    check_dense(D, "D")
    if batch_dim < 0 or dense_dim < 0 or batch_dim + dense_dim > D.ndim:
        raise ValueError(f"batch_dim={batch_dim} and dense_dim={dense_dim} do not fit shape {tuple(D.shape)}")
    stored = D.flatten(-dense_dim).any(-1) if dense_dim else D
    items = stored.detach().reshape(math.prod(D.shape[:batch_dim]), math.prod(stored.shape[batch_dim:]))
    counts = count_nonzero(items)
    return counts.view(D.shape[:batch_dim])

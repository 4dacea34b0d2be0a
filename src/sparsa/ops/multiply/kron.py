"""The Kronecker product and sum."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsa.arguments import as_shape, broadcast
from sparsa.entries import check_matrix, check_sparse, check_square, wrap
from sparsa.kernels.memory import empty, index_dtype, require_room
from sparsa.kernels.plans import plans_of, take
from sparsa.ops.arithmetic.binary import add
from sparsa.ops.convert.storage import coalesce, unblocked
from sparsa.ops.mapping import broadcasting
from sparsa.ops.operands import promoted
from sparsa.ops.operation import operation
from sparsa.ops.shape.dimensions import expand
from sparsa.ops.structure import occupied
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import IndexMap, arange, expand_ranges, index_map, numbered, unravel
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _occupied_rows(pattern: Pattern) -> tuple[Tensor, Tensor, Tensor]:
    """The batch coordinates of each row with entries, where they start, and how many there are."""
    rows, ids = occupied(pattern, range(pattern.sparse_dim - 1))
    groups = plans_of(ids.coords).groups(ids.key)
    return rows.raw_coords[:-1], groups.indptr[:-1], groups.lengths


def _pairs(a: Pattern, b: Pattern) -> tuple[Pattern, IndexMap, IndexMap]:
    """Pairs of entries come out sorted: for each row of `a`, each row of `b`, each entry of one, each of the other."""
    grid = as_shape((*a.grid[:-2], a.grid[-2] * b.grid[-2], a.grid[-1] * b.grid[-1]))
    (a_batch, a_starts, a_lengths), (b_batch, b_starts, b_lengths) = _occupied_rows(a), _occupied_rows(b)
    _, (a_items, b_items) = numbered([a_batch, b_batch], grid[:-2])
    first, last = (
        torch.searchsorted(b_items, a_items, right=right, out_int32=b_starts.itemsize == 4) for right in (False, True)
    )
    a_rows, b_rows = expand_ranges(first, last - first)
    owners, a_entries = expand_ranges(take(a_starts, a_rows), take(a_lengths, a_rows))
    b_rows = take(b_rows, owners)
    del a_rows, owners
    owners, b_entries = expand_ranges(take(b_starts, b_rows), take(b_lengths, b_rows))
    a_entries = take(a_entries, owners)
    del b_rows, owners
    coords = empty((len(grid), len(a_entries)), a_entries, index_dtype(max(grid)))
    for dim in range(len(grid)):
        coords[dim] = take(a.columns([dim])[0], a_entries)
        if dim >= len(grid) - 2:
            coords[dim].mul_(b.grid[dim]).add_(take(b.columns([dim])[0], b_entries))
    return trusted_pattern(coords, grid, increasing=True), index_map(a_entries, a.nnz), index_map(b_entries, b.nnz)


@operation(broadcasting(2, 2), [torch.kron])
@untraced
def kron(A: SparseTensor, B: SparseTensor) -> SparseTensor:
    """The Kronecker product, coalesced: `out[..., i * P + k, j * Q + l] = A[..., i, j] * B[..., k, l]`.

    Args:
        A: `(..., N, M)`.
        B: `(..., P, Q)`. Batch and dense dimensions broadcast.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.kron(A, A).nnz
        9
    """
    check_sparse(A, B)
    check_matrix(A, "kron")
    check_matrix(B, "kron")
    batch, dense = broadcast(A.pattern.shape[:-2], B.pattern.shape[:-2]), broadcast(A.dense_shape, B.dense_shape)
    A, B = (coalesce(expand(unblocked(X), *batch, *X.shape[X.sparse_dim - 2 :])) for X in promoted(A, B))
    pattern, from_a, from_b = A.pattern.derive(_pairs, others=[B.pattern])
    a, b = (X.values[(slice(None),) + (None,) * (len(dense) - X.dense_dim)] for X in (A, B))
    return wrap(pattern, gather(a, *from_a) * gather(b, *from_b))


def _beside_identity(pattern: Pattern, size: int, is_inner: bool) -> tuple[Pattern, IndexMap]:
    """The pattern of `kron(eye(size), A)` if `is_inner`, or else of `kron(A, eye(size))`; and its entries in `A`."""
    *batch, rows, _ = pattern.grid
    grid = as_shape((*batch, rows * size, rows * size))
    if not pattern.nnz * size:
        nowhere = trusted_pattern(pattern.raw_coords[:, :0], grid, increasing=True)
        return nowhere, index_map(arange(0, pattern.raw_coords), pattern.nnz)
    require_room(f"the rows of a Kronecker sum of shape {grid}", 24 * math.prod(grid[:-1]), pattern.device)
    groups, wide = pattern.plans.groups(pattern.key(range(len(grid) - 1))), index_dtype(max(grid))
    own, other = ((-1, 1, rows), (size, 1)) if is_inner else ((-1, rows, 1), (1, size))
    copies = arange(size, groups.indptr).to(wide).view(other) * (rows if is_inner else 1)
    by_row = torch.broadcast_tensors(groups.indptr[:-1].view(own), groups.lengths.view(own), copies)
    starts, lengths, shifts = (x.flatten() for x in by_row)
    owners, entries = expand_ranges(starts, lengths)
    coords = empty((len(grid), len(entries)), entries, wide)
    unravel(owners, grid[:-1], coords[:-1])
    cols = pattern.columns([-1])[0].to(wide) * (1 if is_inner else size)
    torch.add(take(cols, entries), take(shifts, owners), out=coords[-1])
    return trusted_pattern(coords, grid, increasing=True), index_map(entries, pattern.nnz)


def _term(A: SparseTensor, other: SparseTensor, is_inner: bool) -> SparseTensor:
    """One of the two terms of a Kronecker sum, with as many dense dimensions as the other."""
    A = coalesce(unblocked(A))
    pattern, entries = A.pattern.derive(_beside_identity, other.pattern.shape[-1], is_inner)
    return wrap(pattern, gather(A.values, *entries)[(slice(None),) + (None,) * (other.dense_dim - A.dense_dim)])


@operation(broadcasting(2, 2))
@untraced
def kronsum(A: SparseTensor, B: SparseTensor) -> SparseTensor:
    """The Kronecker sum `kron(eye(M), A) + kron(B, eye(N))`, coalesced, as SciPy's.

    Args:
        A: `(..., N, N)`.
        B: `(..., M, M)`. Batch and dense dimensions broadcast.

    Examples:
        >>> sparsa.kronsum(sparsa.diag([1.0, 2]), sparsa.diag([10.0, 20])).values.tolist()
        [11.0, 12.0, 21.0, 22.0]
    """
    check_sparse(A, B)
    for X in (A, B):
        check_square(X, "kronsum")
    broadcast(A.pattern.shape[:-2], B.pattern.shape[:-2])
    A, B = promoted(A, B)
    return add(_term(A, B, is_inner=True), _term(B, A, is_inner=False))

"""Splitting a matrix over ranks."""

from typing import Any

import torch
from torch import Tensor

from sparsa.distributed.exchange import deliver
from sparsa.distributed.ranks import (
    Group,
    from_each_rank,
    mesh_of,
    own_rows,
    process_group,
    require_agreement,
    rows_per_rank,
    sharded_by_row,
)
from sparsa.distributed.tensor import ShardedPattern, ShardedTensor, from_entries
from sparsa.entries import check_dense, pattern_of
from sparsa.ops.convert.storage import unblocked, unblocked_pattern
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor


def _check(A: Any, group: Group, is_whole: bool) -> None:
    """The ranks compare notes first, so that a fault on one of them is raised on all."""
    description = f"a {type(A).__name__}"
    if isinstance(A, (SparseTensor, Tensor)):
        shape = ", ".join(str(size) if dim or is_whole else "rows" for dim, size in enumerate(A.shape))
        split = f" with {A.sparse_dim} sparse dimensions" if isinstance(A, SparseTensor) else ""
        description = f"a {A.dtype} tensor of shape ({shape}){split} on {A.device.type}"
    require_agreement(description, group)
    if not isinstance(A, SparseTensor):
        check_dense(A, "what is sharded, unless it is a SparseTensor,")
    if A.sparse_dim != 2 if isinstance(A, SparseTensor) else A.ndim == 0:
        raise ValueError(f"only a matrix has rows to shard, not {description}: join a batch with block_diag")


def _from_own_rows(A: Any, rows: int, group: Group) -> Any:
    mesh = mesh_of(group, A.device.type)
    if isinstance(A, Tensor):
        return sharded_by_row(A, rows, mesh)
    A = unblocked(A)
    return ShardedTensor(ShardedPattern(A.pattern, rows, mesh), A.values)


def shard(A: Any, group: Group = None) -> Any:
    """Keep a copy of this rank's rows of a matrix that every rank holds.

    A `SparseTensor` gives a `ShardedTensor`, and a dense tensor gives a `DTensor`. `group` is a process group or a
    one-dimensional `DeviceMesh`; by default, all ranks.
    """
    _check(A, group, is_whole=True)
    return _from_own_rows(A[own_rows(len(A), group)].clone(), len(A), group)


def from_local(rows: Any, group: Group = None) -> Any:
    """Join each rank's rows, over all the columns, in the order of the ranks. No rank holds the whole matrix.

    Ranks may bring any number of rows. If each brings those of `own_rows`, nothing is moved or copied.
    """
    _check(rows, group, is_whole=False)
    counts, rank = from_each_rank(len(rows), group), process_group(group).rank()
    total, first, mesh = sum(counts), sum(counts[:rank]), mesh_of(group, rows.device.type)
    each = rows_per_rank(total, len(counts))
    if counts == [len(range(total)[n * each : (n + 1) * each]) for n in range(len(counts))]:
        return _from_own_rows(rows, total, mesh)
    if isinstance(rows, Tensor):
        numbers = torch.arange(first, first + len(rows), device=rows.device)
        return sharded_by_row(deliver(numbers, total, mesh, rows)[0], total, mesh)
    rows = unblocked(rows)
    indices = rows.indices
    indices[0] += first
    return from_entries(indices.T, rows.values, (total, rows.shape[1]), mesh)


def balanced_order(A: SparseTensor | Pattern | Tensor, ranks: int) -> Tensor:
    """An order of the rows that evens out the entries per rank: shard `A[order][:, order]` and `X[order]`.

    `A` may also be the number of entries in each row. The order suits skewed graphs. It scatters neighbours, so a mesh
    is better left as it is.
    """
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    if not isinstance(A, Tensor):
        pattern = unblocked_pattern(pattern_of(A))
        A = torch.bincount(pattern.columns()[0], minlength=pattern.shape[0])
    places, each = torch.arange(len(A), device=A.device), rows_per_rank(len(A), ranks)
    owners, turns = places // each, places % each
    # Rows are dealt out longest first, back and forth along the ranks.
    dealt = owners[(turns * ranks + torch.where(turns % 2 == 0, owners, ranks - 1 - owners)).argsort()]
    return torch.empty_like(dealt).scatter_(0, A.argsort(descending=True, stable=True), dealt).argsort(stable=True)

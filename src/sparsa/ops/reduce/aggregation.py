"""Aggregating features over neighbours, and over the nodes of each graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa import primitives
from sparsa.arguments import as_indices, broadcast
from sparsa.entries import Entries, check_dense, check_matrix, check_sparse, wrap
from sparsa.kernels.memory import accumulator, as_dtype, empty, index_dtype
from sparsa.kernels.records import OUTSIDE
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.mapping import with_columns
from sparsa.ops.multiply.products import cached_labels, matmul, refuse_hybrid
from sparsa.ops.operands import check_dense_result, for_product, may_need_gradient, needs_cast, require_items
from sparsa.ops.operation import operation, prepared, serving
from sparsa.ops.reduce.preparation import reduction_name
from sparsa.ops.shape.dimensions import expand
from sparsa.ops.structure import by_position
from sparsa.pattern import Pattern, shape_of, trusted_pattern
from sparsa.primitives import bound, gather, is_untracked, segment_count
from sparsa.primitives.indices import copy_checked, fill_ranges, offsets_of
from sparsa.torch_internals import structural, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _pick(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows[i, f], f]`. Each spelling has a backward pass without floating-point atomics on its device."""
    return x.gather(0, rows) if x.is_cpu else x[rows, torch.arange(x.shape[1], device=x.device)]


def _prepare_extreme(A: SparseTensor, X: Tensor, is_max: bool) -> Callable[[SparseTensor, Tensor], Tensor]:
    if A.dtype.is_complex:
        raise TypeError("complex numbers have no order, so reduce must be 'sum' or 'mean'")
    pattern, last = A.pattern, A.sparse_dim - 1
    shared = [dim for dim in range(last - 1) if dim > last - X.ndim and X.shape[dim - last - 1] != 1]
    shape, coords = (*pattern.grid[:-1], X.shape[-1]), pattern.raw_coords
    rows, cols = pattern.key(range(last)), pattern.key([*shared, last])
    check_dense_result(shape, "select the rows you need first", A, X)
    if not pattern.nnz:
        nothing = bound(primitives.spmm, coords, rows, cols, (shape[-1], 1, 0, 1, 1), shape)
        return lambda A, X: nothing(A.values, X)
    plain, with_winners = (
        bound(primitives.spmm_extreme, coords, rows, cols, (rows[-1], shape[-1]), is_max, wants_winners)
        for wants_winners in (False, True)
    )
    at_entries = bound(gather, coords, cols)

    def run(A: SparseTensor, X: Tensor) -> Tensor:
        values, X = A._values, X.flatten(0, -2)
        if not may_need_gradient(values, X):
            out = plain(values.detach(), X.detach())[0]
        else:
            winners = with_winners(values.detach(), X.detach())[1]
            entries = winners.long().clamp(min=0)
            sources = at_entries(torch.arange(cols[-1], device=X.device))[entries]
            values = _pick(values[:, None], entries.view(-1, 1)).view_as(entries)
            out = values.masked_fill(winners < 0, 0) * _pick(X, sources).masked_fill(winners < 0, 0)
        return out if len(shape) == 2 else out.reshape(shape)

    return run


def _prepare_mean(A: SparseTensor, X: Tensor) -> Callable[[SparseTensor, Tensor], Tensor]:
    if not (A.dtype.is_floating_point or A.dtype.is_complex):
        raise TypeError(f"mean needs floating-point or complex operands, not {A.dtype}: convert them with .to()")

    def in_float32(A: SparseTensor, X: Tensor) -> Tensor:
        with torch.autocast(A.device.type, enabled=False):
            return spmm(wrap(A.pattern, A.values.float()), X.float(), "mean").half()

    if A.dtype == torch.float16:  # neither the sum nor one over the count need fit in it
        return in_float32
    count, shape = bound(segment_count, *by_position(A.pattern, range(A.sparse_dim - 1))), (*A.pattern.grid[:-1], 1)

    def run(A: SparseTensor, X: Tensor) -> Tensor:
        total = matmul(A, X)
        counts = count().clamp(min=1).to(accumulator(total.dtype)).view(shape)
        return total.div_(counts) if is_untracked(total) else as_dtype(total / counts, total.dtype)

    return run


def _prepare(A: SparseTensor, X: Tensor, reduce: str) -> Callable[[SparseTensor, Tensor], Tensor]:
    check_sparse(A)
    check_dense(X, "X", A.device)
    refuse_hybrid("spmm", "bspmm", A)
    name = reduction_name(reduce, ["sum", "mean", "amax", "amin"])
    if name == "sum":
        return matmul
    check_matrix(A, f"spmm with reduce={reduce!r}")
    cached_labels(A.shape, X.shape)

    def promoting(A: SparseTensor, X: Tensor) -> Tensor:
        values, X = for_product(A.values, X)  # the values alone, as a repeat is a parallel edge
        return spmm(unblocked(wrap(A.pattern, values)), X, name)

    if needs_cast(A, X) or A.blocksize is not None:
        return promoting
    if X.ndim == 1:
        return lambda A, X: spmm(A, X[:, None], name)[..., 0]
    if name == "mean":
        return _prepare_mean(A, X)
    if (batch := broadcast(A.shape[:-2], X.shape[:-2])) != tuple(A.shape[:-2]):
        return lambda A, X: spmm(expand(A, *batch, *A.shape[-2:]), X, name)
    return _prepare_extreme(A, X, name == "amax")


@operation(with_columns(has_channels=False))
def spmm(A: SparseTensor, X: Tensor, reduce: str = "sum") -> Tensor:
    """The sum, mean, max or min of `A[i, j] * X[j]` over the stored entries of each row; 0 for an empty row.

    A repeat is a parallel edge. Of entries that tie for the max or min, the first in `A.values` takes the gradient.

    Args:
        A: `(..., N, M)`.
        X: `(..., M, F)` or `(M,)`. The result is `(..., N, F)` or `(..., N)`.
        reduce: "sum", "mean", "max" or "min".

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.spmm(A, torch.tensor([1.0, 10]), "max").tolist()
        [1.0, 30.0]
    """
    return prepared(_prepare, (reduce,), A, X)(A, X)


serving(torch.sparse.mm)(lambda A, X, *reduce: spmm(A, X, *reduce) if reduce else matmul(A, X))


@structural
def _membership(sizes: Any, nodes: int, device: torch.device) -> Pattern:
    if not isinstance(sizes, Tensor):
        require_items(operator.length_hint(sizes))
        sizes = [
            shape_of(item.pattern.grid, item.blocksize)[-2] if isinstance(item, Entries) else item for item in sizes
        ]
    sizes = unwrapped(as_indices(sizes, "sizes")).long()  # checked where they are, so a list makes no device wait
    if sizes.ndim != 1 or copy_checked(sizes[None], [nodes + 1], empty((1, len(sizes)), sizes)) == OUTSIDE:
        raise ValueError(f"sizes must be a list of graphs, or of node counts from 0 to the {nodes} rows of X")
    pointers = offsets_of(sizes)
    if (total := int(pointers[-1])) != nodes:
        raise ValueError(
            f"the graphs have {total} nodes in all, but X has {nodes} rows: "
            "pass the size of each graph, such as batch.bincount()"
        )
    pointers = pointers.to(device, non_blocking=pointers.is_cpu and device.type != "cpu")
    coords = empty((2, nodes), pointers, index_dtype(max(len(sizes), nodes)))
    fill_ranges(pointers, coords[0])
    torch.arange(nodes, out=coords[1])
    pattern = trusted_pattern(coords, (len(sizes), nodes), increasing=True)
    pattern.plans.know_row_pointers(pattern.key([0]), as_dtype(pointers, index_dtype(nodes)))
    return pattern


@operation()
def pool(X: Tensor, sizes: Sequence[int] | Sequence[SparseTensor] | Tensor, reduce: str = "mean") -> Tensor:
    """The sum, mean, max or min of the node features over each graph of a `block_diag` batch: `(graphs, F)`.

    Args:
        X: `(nodes, F)`, a graph after another.
        sizes: The number of nodes in each graph, or the graphs themselves.
        reduce: "sum", "mean", "max" or "min".

    Examples:
        >>> sparsa.pool(torch.tensor([[1.0], [2], [4]]), [1, 2]).tolist()
        [[1.0], [3.0]]
    """
    check_dense(X, "X")
    if X.ndim == 0:
        raise ValueError("X needs a row for each node, but is a scalar")
    pattern = _membership(sizes, X.shape[-min(X.ndim, 2)], X.device)
    return spmm(wrap(pattern, X.new_ones(pattern.nnz)), X, reduce)

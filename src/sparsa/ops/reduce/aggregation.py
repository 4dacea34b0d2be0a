"""Aggregating features over neighbours, and over the nodes of each graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa import primitives
from sparsa.arguments import as_indices, broadcast
from sparsa.entries import Entries, check_dense, check_sparse, operation, wrap
from sparsa.kernels.backends import backend
from sparsa.kernels.memory import accumulator, as_dtype, empty, index_dtype
from sparsa.kernels.plans import Key
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.multiply.products import cached_labels, matmul, refuse_hybrid
from sparsa.ops.operands import cached_on_shapes, check_dense_result, for_product, may_need_gradient
from sparsa.ops.reduce.reductions import reduction_name
from sparsa.ops.shape.dimensions import check_matrix, expand
from sparsa.ops.structure import by_position, offsets_of
from sparsa.pattern import Pattern, key_of, shape_of, trusted_pattern
from sparsa.primitives import gather, is_untracked, segment_count
from sparsa.torch_internals import structural, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def _pick(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows[i, f], f]`. Each spelling has a backward pass without floating-point atomics on its device."""
    return x.gather(0, rows) if x.is_cpu else x[rows, torch.arange(x.shape[1], device=x.device)]


@cached_on_shapes
def _extreme_recipe(axes: tuple, grid: tuple, x_shape: Sequence[int]) -> tuple[tuple[int, ...], Key, Key]:
    batch, last = len(grid) - 2, len(grid) - 1
    shared = [dim for dim in range(batch) if dim >= len(grid) - len(x_shape) and x_shape[dim - len(grid)] != 1]
    return (*grid[:-1], x_shape[-1]), key_of(axes, grid, range(last)), key_of(axes, grid, [*shared, last])


def _extreme(A: SparseTensor, X: Tensor, is_max: bool) -> Tensor:
    if A.dtype.is_complex:
        raise TypeError("complex numbers have no order, so reduce must be 'sum' or 'mean'")
    if X.ndim > 2:
        A = expand(A, *broadcast(A.shape[:-2], X.shape[:-2]), *A.shape[-2:])
    pattern = A._pattern
    shape, rows, cols = _extreme_recipe(pattern.axes, pattern.grid, X.shape)
    check_dense_result(shape, "select the rows you need first", A, X)
    X, where = X.flatten(0, -2), (pattern.raw_coords, rows, cols, (rows[-1], shape[-1]))
    if not pattern.nnz:
        return primitives.spmm(A.values, X, *where[:3], (shape[-1], 1, 0, 1, 1), shape)
    wants_winners = may_need_gradient(A._values, X)
    out, winners = primitives.spmm_extreme(A._values.detach(), X.detach(), *where, is_max, wants_winners)
    if wants_winners:
        entries = winners.long().clamp(min=0)
        sources = gather(torch.arange(cols[-1], device=X.device), pattern.raw_coords, cols)[entries]
        values = _pick(A.values[:, None], entries.view(-1, 1)).view_as(entries)
        out = values.masked_fill(winners < 0, 0) * _pick(X, sources).masked_fill(winners < 0, 0)
    return out if len(shape) == 2 else out.reshape(shape)


def _mean(A: SparseTensor, X: Tensor) -> Tensor:
    if not (A.dtype.is_floating_point or A.dtype.is_complex):
        raise TypeError(f"mean needs floating-point or complex operands, not {A.dtype}: convert them with .to()")
    rows = by_position(A.pattern, range(A.sparse_dim - 1))
    if A.dtype == torch.float16:  # neither the sum nor one over the count need fit in it
        with torch.autocast(A.device.type, enabled=False):
            return _mean(wrap(A.pattern, A.values.float()), X.float()).half()
    total = matmul(A, X)
    counts = segment_count(*rows).clamp(min=1).to(accumulator(total.dtype)).view(*A._pattern.grid[:-1], 1)
    return total.div_(counts) if is_untracked(total) else as_dtype(total / counts, total.dtype)


@operation
def spmm(A: SparseTensor, X: Tensor, reduce: str = "sum") -> Tensor:
    """The sum, mean, max or min of `A[i, j] * X[j]` over the stored entries of each row; 0 for an empty row.

    A repeat is a parallel edge. Of entries that tie for the max or min, the first in `A.values` takes the gradient.
    """
    check_sparse(A)
    check_dense(X, "X", A.device)
    refuse_hybrid("spmm", "bspmm", A)
    name = reduction_name(reduce, ["sum", "mean", "amax", "amin"])
    if name == "sum":
        return matmul(A, X)
    check_matrix(A, f"spmm with reduce={reduce!r}")
    cached_labels(A.shape, X.shape)
    values, columns = for_product(A.values, X[:, None] if X.ndim == 1 else X)
    A = unblocked(wrap(A.pattern, values))
    out = _mean(A, columns) if name == "mean" else _extreme(A, columns, name == "amax")
    return out[..., 0] if X.ndim == 1 else out


@structural
def _membership(sizes: Any, nodes: int, device: torch.device) -> Pattern:
    if not isinstance(sizes, Tensor):
        sizes = [
            shape_of(item.pattern.grid, item.blocksize)[-2] if isinstance(item, Entries) else item for item in sizes
        ]
    sizes = unwrapped(as_indices(sizes, "sizes")).to(device, torch.int64)
    if sizes.ndim != 1 or not backend(sizes).copy_checked(sizes[None], [nodes + 1], empty((1, len(sizes)), sizes)):
        raise ValueError(f"sizes must be a list of graphs, or of node counts from 0 to the {nodes} rows of X")
    pointers = offsets_of(sizes)
    if (total := int(pointers[-1])) != nodes:
        raise ValueError(
            f"the graphs have {total} nodes in all, but X has {nodes} rows: "
            "pass the size of each graph, such as batch.bincount()"
        )
    coords = empty((2, nodes), pointers, index_dtype(max(len(sizes), nodes)))
    backend(pointers).expand_ranges(None, pointers, coords[0])
    torch.arange(nodes, out=coords[1])
    pattern = trusted_pattern(coords, (len(sizes), nodes), increasing=True)
    pattern.plans.know_row_pointers(pattern.key([0]), as_dtype(pointers, index_dtype(nodes)))
    return pattern


def pool(X: Tensor, sizes: Sequence[int] | Sequence[SparseTensor] | Tensor, reduce: str = "mean") -> Tensor:
    """The sum, mean, max or min of the node features `X (nodes, F)` over each graph of a `block_diag` batch.

    `sizes` holds the number of nodes in each graph, or the graphs themselves.
    """
    check_dense(X, "X")
    if X.ndim == 0:
        raise ValueError("X needs a row for each node, but is a scalar")
    pattern = _membership(sizes, X.shape[-min(X.ndim, 2)], X.device)
    return spmm(wrap(pattern, X.new_ones(pattern.nnz)), X, reduce)

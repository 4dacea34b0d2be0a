"""Ways out: compressed arrays, torch.sparse, SciPy, JAX and text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.entries import check_matrix, wrap
from sparsa.errors import require_extra
from sparsa.kernels.memory import accumulator, empty
from sparsa.ops.convert.storage import coalesce, unblocked, with_blocksize
from sparsa.ops.operands import check_dense_result, require_items
from sparsa.ops.operation import operation
from sparsa.ops.shape.dimensions import matrix_transpose
from sparsa.ops.shape.splitting import unbind
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives.indices import linear_ids, unravel
from sparsa.torch_internals import structural, untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


@structural
def _compressed(pattern: Pattern, narrowest: torch.dtype) -> list[Tensor]:
    arrays = (
        pattern.plans.groups(pattern.key(range(pattern.sparse_dim - 1))).indptr,
        pattern.raw_coords[pattern.axes[-1]],
    )
    dtype = torch.int64 if torch.int64 in (array.dtype for array in arrays) else narrowest
    return [empty(array.shape, array, dtype).copy_(array) for array in arrays]


def _check_compressible(A: SparseTensor) -> None:
    check_matrix(A, "a compressed layout")
    check_dense_result(A.pattern.grid[:-1], "row pointers need that much; use A.indices and A.values", A)


@operation()
def csr(A: SparseTensor) -> tuple[Tensor, Tensor, Tensor]:
    """`(indptr, indices, values)` with sorted, unique columns. A batch has one flat `indptr` over `batch × rows`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> [array.tolist() for array in A.csr()]
        [[0, 1, 3], [0, 0, 1], [1.0, 2.0, 3.0]]
    """
    _check_compressible(A)
    A = coalesce(A)
    indptr, indices = _compressed(A.pattern, torch.int64)
    return indptr, indices, A.values


@operation()
def csc(A: SparseTensor) -> tuple[Tensor, Tensor, Tensor]:
    """`(indptr, indices, values)` by columns; see `csr`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> [array.tolist() for array in A.csc()]
        [[0, 2, 3], [0, 1, 1], [1.0, 2.0, 3.0]]
    """
    indptr, indices, values = csr(matrix_transpose(A))
    return indptr, indices, values if A.blocksize is None else values.transpose(1, 2)


def _padded(pattern: Pattern) -> Pattern:
    """A coalesced batch, followed by the first free positions that give its items equally many entries."""
    batch, matrix = pattern.grid[:-2], pattern.grid[-2:]
    items = linear_ids(pattern.columns(range(len(batch))), batch).long()
    counts = torch.bincount(items, minlength=math.prod(batch))
    most = int(counts.max())
    rows, cols = pattern.columns([-2, -1]).long()
    is_early = rows <= most // max(matrix[1], 1)
    positions = (rows[is_early] * matrix[1] + cols[is_early]).clamp(max=most)
    is_free = torch.ones(len(counts), most + 1, dtype=torch.bool, device=items.device)
    is_free[items[is_early], positions] = False
    item, position = (is_free & (is_free.cumsum(1) <= (most - counts)[:, None])).nonzero().T
    padding = torch.cat([unravel(item, batch), unravel(position, matrix)])
    return trusted_pattern(torch.cat([pattern.columns(), padding], 1), pattern.grid, pattern.block)


def _batched_csr(A: SparseTensor) -> tuple[Tensor, Tensor, Tensor]:
    """torch's form of `csr`, in which batch dimensions lead each array."""
    *batch, rows, _ = A.pattern.grid
    items = math.prod(batch)
    if items > 1:
        _check_compressible(A)
        A = coalesce(A)
        pattern = A.pattern.derive(_padded)
        A = wrap(pattern, torch.cat([A.values, A.values.new_zeros(pattern.nnz - A.nnz, *A.values.shape[1:])]))
    indptr, indices, values = csr(A)
    each = len(indices) // max(items, 1)
    if batch:
        starts = indptr[:-1].view(items, rows) - each * torch.arange(items, device=indptr.device)[:, None]
        indptr = torch.cat([starts, starts.new_full((items, 1), each)], 1)
    return indptr.view(*batch, rows + 1), indices.view(*batch, each), values.reshape(*batch, each, *values.shape[1:])


@operation()
@untraced
def to_torch(
    A: SparseTensor, layout: torch.layout = torch.sparse_coo, blocksize: Sequence[int] | None = None
) -> Tensor:
    """A torch.sparse tensor. In a compressed layout, the shorter items of a batch are padded with stored zeros.

    Args:
        layout: One of torch's five sparse layouts.
        blocksize: For BSR and BSC; by default that of `A`.

    Examples:
        >>> sparsa.eye(2).to_torch(torch.sparse_csr).crow_indices().tolist()
        [0, 1, 2]
    """
    is_blocked, by_columns = (
        layout in (torch.sparse_bsr, torch.sparse_bsc),
        layout in (torch.sparse_csc, torch.sparse_bsc),
    )
    if not (is_blocked or by_columns or layout in (torch.sparse_coo, torch.sparse_csr)):
        raise ValueError(
            f"layout must be one of torch's five sparse layouts, not {layout}: for a dense tensor use to_dense()"
        )
    if is_blocked != (blocksize is not None or (is_blocked and A.blocksize is not None)):
        raise ValueError(f"{layout} needs a blocksize" if is_blocked else f"{layout} takes no blocksize")
    if layout == torch.sparse_coo:
        A = unblocked(A)
        return torch.sparse_coo_tensor(
            A.indices, A.values, A.shape, is_coalesced=A.is_coalesced, check_invariants=False
        )
    check_matrix(A, str(layout))
    A = with_blocksize(A, (A.blocksize if blocksize is None else blocksize) if is_blocked else None)
    indptr, indices, values = _batched_csr(matrix_transpose(A) if by_columns else A)
    if by_columns and is_blocked:
        values = values.transpose(indices.ndim, indices.ndim + 1)
    arrays = indptr, indices, values.contiguous()
    return torch.sparse_compressed_tensor(*arrays, A.shape, layout=layout, device=A.device, check_invariants=False)


def as_numpy(values: Tensor) -> Any:
    """A NumPy copy of `values`. Half types, which SciPy lacks, become float32."""
    dtype = accumulator(values.dtype) if values.is_floating_point() else values.dtype
    return values.detach().to("cpu", dtype, copy=True).numpy(force=True)


@operation()
@untraced
def to_scipy(A: SparseTensor) -> Any:
    """A SciPy `csr_array`; a `bsr_array` for blocks, a `coo_array` for a vector, and a list for a batch.

    Examples:
        >>> sparsa.eye(2).to_scipy().indptr.tolist()
        [0, 1, 2]
    """
    import scipy.sparse

    if A.dense_dim or not A.sparse_dim:
        raise ValueError(
            f"SciPy cannot hold a hybrid or a scalar of shape {tuple(A.shape)}: take one channel, as in A[..., 0]"
        )
    if A.sparse_dim > 2:
        require_items(math.prod(A.shape[:-2]), 4 * A.shape[-2])
        return [to_scipy(item) for item in unbind(A)]
    if A.sparse_dim == 1:
        return scipy.sparse.coo_array((as_numpy(A.values), tuple(as_numpy(A.indices))), shape=A.shape)
    _check_compressible(A)
    A = coalesce(A)
    (indptr, indices), values = (x.numpy(force=True) for x in _compressed(A.pattern, torch.int32)), as_numpy(A.values)
    return (scipy.sparse.bsr_array if A.blocksize else scipy.sparse.csr_array)((values, indices, indptr), shape=A.shape)


@operation()
@untraced
def to_jax(A: SparseTensor) -> Any:
    """A JAX `BCOO`. Batch dimensions are among its sparse ones, so a ragged batch needs no padding.

    Examples:
        >>> sparsa.eye(2).to_jax().nse
        2
    """
    require_extra("jax", "jax", "to_jax")
    import jax
    from jax.experimental.sparse import BCOO

    A = unblocked(A)
    if max(A.shape, default=0) >= 2**31 and not jax.config.read("jax_enable_x64"):
        raise ValueError(f"shape {tuple(A.shape)} needs 64-bit indices: set jax_enable_x64")
    values = jax.numpy.asarray(as_numpy(A.values))
    values = (
        values.astype(str(A.dtype).removeprefix("torch.")) if A.dtype in (torch.float16, torch.bfloat16) else values
    )
    parts = values, jax.numpy.asarray(as_numpy(A.indices.T))
    return BCOO(parts, shape=tuple(A.shape), indices_sorted=A.is_coalesced, unique_indices=A.is_coalesced)


def as_text(A: SparseTensor) -> str:
    """The facts of `A`, its indices and its values."""
    if not A._fits:
        return f"SparseTensor({A._pattern}, values={A._values!r})"
    facts = [f"shape={tuple(A.shape)}", f"nnz={A.nnz}", f"dtype={A.dtype}"]
    optional = {"dense_dim": A.dense_dim, "blocksize": A.blocksize, "requires_grad": A.requires_grad}
    facts += [f"{name}={value}" for name, value in optional.items() if value]
    facts += [f"device='{A.device}'"] * (A.device.type != "cpu")
    arrays = {"indices": A.pattern.columns(), "values": A.values.detach()}
    lines = [f"  {name}=" + str(array).replace("\n", "\n" + " " * (len(name) + 3)) for name, array in arrays.items()]
    return f"SparseTensor({', '.join(facts)},\n" + ",\n".join(lines) + ")"

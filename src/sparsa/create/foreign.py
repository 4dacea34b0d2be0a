"""Sparse tensors from torch.sparse, SciPy and JAX."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.arguments import as_tensor
from sparsa.create.arrays import from_coo, from_csc, from_csr
from sparsa.ops.shape.joining import stack
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import coo_parts, untraced


@untraced
def from_torch(tensor: Tensor) -> SparseTensor:
    """A torch.sparse tensor of any layout, batched or hybrid. Gradients flow back to it.

    Args:
        tensor: In COO, CSR, CSC, BSR or BSC. The result has its shape.

    Examples:
        >>> sparsa.from_torch(torch.eye(2).to_sparse_csr()).nnz
        2
    """
    if not isinstance(tensor, Tensor) or tensor.layout == torch.strided:
        raise TypeError(f"expected a torch.sparse tensor, not a dense {type(tensor).__name__}: use from_dense")
    if tensor.layout == torch.sparse_coo:
        A = from_coo(*coo_parts(tensor), tensor.shape)  # validates the indices before torch reads them
        if tensor.requires_grad:  # torch differentiates only the values of a coalesced tensor
            tensor = tensor.coalesce()
            return from_coo(tensor.indices(), tensor.values(), tensor.shape)
        return A
    by_rows, values = tensor.layout in (torch.sparse_csr, torch.sparse_bsr), tensor.values()
    indptr, indices = (
        (tensor.crow_indices(), tensor.col_indices()) if by_rows else (tensor.ccol_indices(), tensor.row_indices())
    )
    block = values.shape[indices.ndim :][:2] if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    return (from_csr if by_rows else from_csc)(indptr, indices, values, tensor.shape, blocksize=block)


def copied_values(data: np.ndarray) -> Tensor:
    """A tensor of its own. Unsigned types that torch cannot compute in become int64."""
    if data.dtype.kind == "u" and data.itemsize > 1:
        if data.size and data.max() >= 2**63:
            raise ValueError(f"the value {data.max()} does not fit int64: convert the values to floating point")
        data = data.astype(np.int64)
    return as_tensor(data.copy(), "the values")


@untraced
def from_scipy(matrix: Any) -> SparseTensor:
    """A SciPy sparse matrix or array. A list of them is a batch, padded to the largest shape.

    Args:
        matrix: In any format, or a list of them. The values are copied.

    Examples:
        >>> import scipy.sparse
        >>> sparsa.from_scipy([scipy.sparse.eye(2), scipy.sparse.eye(3)]).shape
        torch.Size([2, 3, 3])
    """
    if isinstance(matrix, (list, tuple)):
        return stack([from_scipy(item) for item in matrix], pad=True)
    if not hasattr(matrix, "tocoo"):
        raise TypeError(f"expected a SciPy sparse matrix or a list of them, not {type(matrix).__name__}")
    if matrix.format in ("csr", "csc", "bsr") and matrix.ndim == 2:
        count, build = matrix.indptr[-1], from_csc if matrix.format == "csc" else from_csr
        arrays = matrix.indptr, matrix.indices[:count], copied_values(matrix.data[:count])
        return build(*arrays, matrix.shape, blocksize=getattr(matrix, "blocksize", None))
    entries = matrix.tocoo()
    return from_coo(np.stack(entries.coords), copied_values(entries.data), entries.shape)


@untraced
def from_jax(matrix: Any) -> SparseTensor:
    """A JAX `BCOO` or `BCSR`. The padding of short batch items is not an entry.

    Args:
        matrix: With any batch and dense dimensions. The result has its shape.

    Examples:
        >>> sparsa.from_jax(sparsa.eye(2).to_jax()).nnz
        2
    """
    matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
    if not hasattr(matrix, "n_batch"):
        raise TypeError(f"expected a BCOO or BCSR from jax.experimental.sparse, not {type(matrix).__name__}")
    batch, sparse = matrix.shape[: matrix.n_batch], matrix.shape[matrix.n_batch :][: matrix.n_sparse]
    indices, values = torch.from_dlpack(matrix.indices).long(), torch.from_dlpack(matrix.data)
    indices, values = (x.expand(*batch, *x.shape[len(batch) :]) for x in (indices, values))
    is_stored = (indices < indices.new_tensor(sparse)).all(-1)
    return from_coo(torch.cat([is_stored.nonzero()[:, :-1], indices[is_stored]], 1).T, values[is_stored], matrix.shape)

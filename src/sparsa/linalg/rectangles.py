"""Batches of matrices of any shape, as `lstsq`, `svd` and `eigh` prepare them."""

import torch
from torch import Tensor

from sparsa.entries import wrap
from sparsa.linalg.shapes import as_systems, working_dtype
from sparsa.linalg.systems import Systems
from sparsa.tensor import SparseTensor

_HAS_FLOAT64 = ("cpu", "cuda")


def scaled(A: SparseTensor, dtype: torch.dtype, name: str) -> tuple[Systems, Tensor]:
    """`A` over a power of two near each item's largest entry, and those powers as `(items, 1)`.

    It is in double precision where the device has that, as these methods square what they work on.
    """
    dtype = working_dtype(dtype, name)
    systems = as_systems(A, torch.promote_types(dtype, torch.float64) if A.device.type in _HAS_FLOAT64 else dtype)
    sizes = systems.values.detach().abs()
    is_single = A.sparse_dim == 2 and len(sizes) > 0
    largest = (
        sizes.amax(0, keepdim=True) if is_single else wrap(systems.pattern, sizes).reduce("max", (-2, -1)).flatten()
    )
    scales = largest.where((largest > 0) & largest.isfinite(), 1).log2().floor().exp2()
    return systems._replace(values=systems.values / (scales if is_single else scales[systems.entry_items()])), scales[
        :, None
    ]


def times(systems: Systems, x: Tensor, adjoint: bool = False) -> Tensor:
    """`A @ x` or `A.mH @ x` for `x` of `(items, rows, columns)`, differentiably."""
    A = systems.matrix.mH if adjoint else systems.matrix
    return (A @ x.reshape(*A.shape[:-2], *x.shape[1:])).reshape(len(x), A.shape[-2], x.shape[2])


def dense_items(systems: Systems) -> Tensor:
    """`(items, rows, columns)`."""
    return systems.matrix.to_dense().reshape(systems.items, *systems.pattern.grid[-2:])

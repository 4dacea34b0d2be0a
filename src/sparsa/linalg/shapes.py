"""From the operands of `torch.linalg`, with their broadcasting, to `Systems` and back."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa import entries
from sparsa.arguments import as_tensor, broadcast
from sparsa.entries import check_dense, check_sparse
from sparsa.linalg.systems import Systems
from sparsa.ops.convert.storage import coalesce, unblocked
from sparsa.ops.mapping import Axis, broadcasting
from sparsa.ops.operands import cast
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import require_data


def check_matrices(A: SparseTensor, name: str) -> None:
    """Refuse anything but a batch of sparse matrices."""
    check_sparse(A)
    entries.check_matrix(A, name)
    require_data(A.values)
    if A.dense_dim:
        raise ValueError(
            f"{name} is ambiguous for a hybrid tensor of shape {tuple(A.shape)}: to take the channels as a batch, "
            f"use A.with_values(A.values.movedim(-1, 0), batch_dim=1)"
        )


def check_square(A: SparseTensor, name: str) -> None:
    """Likewise, for square ones."""
    check_matrices(A, name)
    entries.check_square(A, name, "for least squares, use lstsq")


def working_dtype(dtype: torch.dtype, name: str) -> torch.dtype:
    """The type in which a result of `dtype` is computed."""
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"{name} needs floating-point or complex values, not {dtype}: convert them with .double()")
    return torch.promote_types(dtype, torch.float32)


def as_systems(A: SparseTensor, dtype: torch.dtype) -> Systems:
    """`A` as methods take it. The values stay in the graph."""
    A = coalesce(unblocked(cast(A, dtype)))
    return Systems(A.pattern, A.values)


def _is_vector(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> bool:
    return len(b_shape) == 1 or b_shape == a_shape[:-1]


class Columns:
    """Right-hand sides as `(items, size, columns)`. A batch dimension that the matrices lack becomes more columns."""

    def __init__(self, a_shape: tuple[int, ...], b: Tensor) -> None:
        self.is_vector = _is_vector(a_shape, b.shape)
        shape, size = (*b.shape, 1) if self.is_vector else tuple(b.shape), a_shape[-1]
        if len(shape) < 2 or shape[-2] != size:
            vectors = " or ".join(map(str, dict.fromkeys([(size,), tuple(a_shape[:-1])])))
            raise ValueError(
                f"for A of shape {tuple(a_shape)}, b must have shape (..., {size}, K) or {vectors}, "
                f"not {tuple(b.shape)}"
            )
        batch = broadcast(a_shape[:-2], shape[:-2])
        own = (1,) * (len(batch) + 2 - len(a_shape)) + tuple(a_shape[:-2])
        self.shape = (*batch, *shape[-2:])
        self.spread = tuple([dim for dim, count in enumerate(batch) if own[dim] != count])
        self.beside_columns = tuple(range(-1 - len(self.spread), -1))
        self.folded = (math.prod(own), size, math.prod([batch[dim] for dim in self.spread]) * shape[-1])

    def fold(self, b: Tensor) -> Tensor:
        """A tensor that broadcasts to the shape of the solution, as methods take it."""
        if not self.spread and b.numel() == math.prod(self.shape):
            return b.reshape(self.folded)
        b = (b.unsqueeze(-1) if self.is_vector else b).expand(self.shape)
        return b.movedim(self.spread, self.beside_columns).reshape(self.folded)

    def unfold(self, x: Tensor) -> Tensor:
        """The inverse of `fold`."""
        if self.spread:
            kept = [count for dim, count in enumerate(self.shape[:-1]) if dim not in self.spread]
            x = x.reshape(*kept, *[self.shape[dim] for dim in self.spread], self.shape[-1])
            x = x.movedim(self.beside_columns, self.spread)
        return x.reshape(self.solution_shape)

    @property
    def solution_shape(self) -> tuple[int, ...]:
        return self.shape[:-1] if self.is_vector else self.shape


def dense_operand(data: object, name: str, device: torch.device) -> Tensor:
    """A checked dense tensor on `device`."""
    tensor = as_tensor(data, name)
    check_dense(tensor, name, device)
    require_data(tensor)
    return tensor


def map_solve(axis: Axis, call: Callable, A: Any, b: Any, **options: Any) -> Any:
    """The rule of a solve under `sparsa.vmap`."""
    is_vector = _is_vector(tuple(A.shape), tuple(b.shape))
    b = b.unsqueeze(-1) if is_vector else b
    b = b.reshape((1,) * (A.ndim - b.ndim) + tuple(b.shape))  # so that the whole is never taken for vectors
    x = broadcasting(2, 2)(axis, call, A, b, **options)
    return x.squeeze(-1) if is_vector else x

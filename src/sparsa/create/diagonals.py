"""Tensors from their diagonals."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.arguments import as_integers, as_shape, as_tensor, broadcast, holds_tensors
from sparsa.entries import check_dense
from sparsa.kernels.memory import require_room
from sparsa.ops.operation import operation
from sparsa.ops.shape.triangles import diagonal_length, diagonal_pattern, on_diagonals
from sparsa.tensor import SparseTensor


def diag(values: Any, shape: Sequence[int] | None = None, *, dense_dim: int = 0) -> SparseTensor:
    """A diagonal matrix for each vector: `out[..., i, i] = values[..., i]`.

    Args:
        values: `(*batch, length, *dense_shape)`, dense or sparse.
        shape: The two matrix sizes, or the whole shape, to make it rectangular. The smaller must be `length`.
        dense_dim: The length of `dense_shape`.

    Examples:
        >>> sparsa.diag([1.0, 2], (2, 3)).to_dense().tolist()
        [[1.0, 0.0, 0.0], [0.0, 2.0, 0.0]]
    """
    values = as_tensor(values, "values")
    if not 0 <= dense_dim < values.ndim:
        raise ValueError(
            f"values of shape {tuple(values.shape)} need a dimension for the diagonal, besides {dense_dim} dense ones"
        )
    split = values.ndim - dense_dim
    (*batch, length), dense_shape = values.shape[:split], values.shape[split:]
    sizes = (length, length) if shape is None else as_shape(shape)
    matrix = sizes if len(sizes) == 2 else sizes[len(batch) : len(batch) + 2]
    if (
        len(matrix) != 2
        or min(matrix) != length
        or sizes not in (matrix, (*batch, *matrix), (*batch, *matrix, *dense_shape))
    ):
        raise ValueError(f"values of shape {tuple(values.shape)} are not the diagonal of a tensor of shape {sizes}")
    return SparseTensor(diagonal_pattern((*batch, *matrix), values), values.flatten(0, split - 1))


def _as_diagonals(diagonals: Sequence[Any], dtype: torch.dtype | None, device: Any) -> list[Tensor]:
    """Tensors of one type and device. Python's numbers take the type of the others unrounded, or else are floats."""
    found = [as_tensor(diagonal, "a diagonal") for diagonal in diagonals]
    is_plain = [not hasattr(given, "dtype") and not holds_tensors(given) for given in diagonals]
    if dtype is None:
        kinds = [x.dtype for x, plain in zip(found, is_plain) if not plain] or [torch.get_default_dtype()]
        dtype = functools.reduce(torch.promote_types, kinds)
        for x in found:
            dtype = dtype if torch.can_cast(x.dtype, dtype) else torch.promote_types(dtype, x.dtype)
    if device is None:
        device = next((x.device for x in found if not x.is_cpu), found[0].device)
    found = [
        (torch.tensor(given, dtype=dtype) if plain else x).to(device, dtype, non_blocking=plain)
        for given, x, plain in zip(diagonals, found, is_plain)
    ]
    check_dense(found[0], "a diagonal")
    return found


@operation()
def diags(
    diagonals: Any, offsets: int | Sequence[int] = 0, shape: Sequence[int] | None = None, *, dense_dim: int = 0,
    dtype: torch.dtype | None = None, device: Any = None,
) -> SparseTensor:  # fmt: skip
    """A coalesced matrix from its diagonals, as SciPy's: `out[..., i, i + offsets[n]]` runs through `diagonals[n]`.

    Args:
        diagonals: One for each offset, or just the one for a single offset. Each is a number or
            `(*batch, length, *dense_shape)`. They broadcast, and one that is too long is cut.
        offsets: Distinct. Positive ones are above the main diagonal.
        shape: The two matrix sizes. By default, the square that the first diagonal fits.
        dense_dim: The length of `dense_shape`.
        dtype: By default that of the diagonals, and torch's for Python's numbers.
        device: By default, that of the diagonals.

    Examples:
        >>> sparsa.diags([1, -2, 1], [-1, 0, 1], (3, 3)).to_dense().tolist()
        [[-2.0, 1.0, 0.0], [1.0, -2.0, 1.0], [0.0, 1.0, -2.0]]
    """
    is_single = not hasattr(offsets, "__iter__") or getattr(offsets, "ndim", None) == 0
    steps = as_integers(offsets, "offsets")
    given = [diagonals] if is_single else list(diagonals) if hasattr(diagonals, "__iter__") else []
    if not steps or len(given) != len(steps) or len(set(steps)) < len(steps):
        raise ValueError(f"diags needs distinct offsets and a diagonal for each, not {len(given)} for offsets {steps}")
    lines, axis = _as_diagonals(given, dtype, device), -1 - dense_dim
    if dense_dim < 0 or any(0 < line.ndim <= dense_dim for line in lines):
        raise ValueError(f"each diagonal needs a dimension for its length, besides {dense_dim} dense ones")
    lines = [line if line.ndim else line.reshape([1] * -axis) for line in lines]
    matrix = as_shape([lines[0].shape[axis] + abs(steps[0])] * 2 if shape is None else shape)
    if len(matrix) != 2:
        raise ValueError(f"shape must be the two matrix sizes, not {matrix}: the diagonals give the other dimensions")
    batch = broadcast(*[line.shape[:axis] for line in lines])
    dense, parts = broadcast(*[line.shape[line.ndim - dense_dim :] for line in lines]), []
    for line, step in zip(lines, steps):
        length, have = diagonal_length(*matrix, step), line.shape[axis]
        if not -matrix[0] <= step <= matrix[1]:
            raise ValueError(f"offset {step} is outside shape {matrix}: pass a shape that holds it")
        if have != 1 and have < length:
            raise ValueError(f"the diagonal at offset {step} of shape {matrix} needs {length} values or 1, not {have}")
        parts.append((line.narrow(axis, 0, length) if have > length else line).expand(*batch, length, *dense))
    require_room(f"the diagonals of shape {matrix}", sum([part.nbytes for part in parts]), lines[0].device)
    return on_diagonals((*batch, *matrix), steps, torch.cat(parts, axis))


@operation()
def eye(
    n: int | Sequence[int], m: int | None = None, k: int = 0, *, dense_shape: int | Sequence[int] = (),
    dtype: torch.dtype | None = None, device: Any = None,
) -> SparseTensor:  # fmt: skip
    """The `n × m` matrix with ones at `(i, i + k)`; by default the square identity.

    Args:
        n: The number of rows, or both sizes.
        m: The number of columns.
        k: The diagonal. Positive ones are above the main diagonal.
        dense_shape: The shape of each value, for a hybrid tensor.
        dtype: By default, torch's.
        device: By default, torch's.

    Examples:
        >>> sparsa.eye(2, 3, k=1).to_dense().tolist()
        [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    sizes = [*n] if isinstance(n, (tuple, list)) else [n]
    shape, dense = as_shape(sizes if m is None else [*sizes, m]), as_shape(dense_shape)
    if len(shape) not in (1, 2):
        raise ValueError(f"eye takes two matrix sizes, not {shape}: pass dense_shape=, or expand() for a batch")
    shape, k = (shape[0], shape[-1]), operator.index(k)
    length = diagonal_length(shape[0], shape[1], k) if k else min(shape)
    if not torch.compiler.is_compiling():
        size = (8 + 4 * math.prod(dense)) * length
        require_room(f"an identity of shape {shape}", size, torch.device(device or "cpu"))
    ones = torch.ones(length, *dense, dtype=dtype, device=device)
    check_dense(ones, "the identity")
    return on_diagonals(shape, (k,), ones) if k else diag(ones, shape, dense_dim=len(dense))

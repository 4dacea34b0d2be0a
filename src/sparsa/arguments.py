"""Turning what callers pass into checked shapes, dimensions and tensors."""

import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

Blocksize = tuple[int, int] | None
_KERNEL_INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Sparse:
    """A sparse tensor, to the layers beneath its class. Where a dense argument is expected, it gives its meaning."""

    to_dense: Callable[..., Tensor]


def as_integers(numbers: Any, name: str) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    try:
        items = numbers if hasattr(numbers, "__iter__") and getattr(numbers, "ndim", None) != 0 else [numbers]
        return tuple([item if isinstance(item, (int, torch.SymInt)) else operator.index(item) for item in items])  # type: ignore[misc]
    except TypeError:
        raise TypeError(f"{name} must be integers, not {numbers!r}") from None


def as_count(number: Any, name: str, least: int = 0) -> int:
    """An integer that is at least `least`."""
    count = number if isinstance(number, int) else as_integers([number], name)[0]
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}")
    return count


def as_real(number: Any, name: str) -> float:
    """One real number, which may come in a tensor."""
    number = number.item() if isinstance(number, Tensor) and number.numel() == 1 else number
    if not isinstance(number, Real):
        raise TypeError(f"{name} must be one number, not {type(number).__name__}")
    return float(number)


def as_shape(shape: Any) -> tuple[int, ...]:
    """A checked shape."""
    sizes = as_integers(shape, "shape")
    for size in sizes:
        if size < 0 or size >= 2**63:
            raise ValueError(f"each size must be at least 0 and less than 2**63, but the shape is {sizes}")
    return sizes


def as_blocksize(blocksize: Any) -> Blocksize:
    """A checked block size; one number means a square."""
    if blocksize is None:
        return None
    sizes = as_integers(blocksize, "blocksize")
    if len(sizes) not in (1, 2) or min(sizes) < 1:
        raise ValueError(f"blocksize must be two positive integers, not {blocksize!r}")
    return sizes[0], sizes[-1]


def as_indices(indices: Any, name: str) -> Tensor:
    """Integers of any type, from a tensor, an array, or lists of numbers or of tensors."""
    indices = as_tensor(indices, name)
    if indices.dtype in _KERNEL_INDEX_DTYPES:
        return indices
    if indices.numel() and (indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool):
        raise TypeError(f"{name} must be integers, not {indices.dtype}")
    if indices.dtype == torch.uint64 and (indices.long() < 0).any():
        raise IndexError(f"{name} are outside shape limits: each must be less than 2**63")
    return indices.long()


def holds_tensors(data: object) -> bool:
    """Whether lists hold a tensor that `torch.as_tensor` would read number by number, and cut off from its gradient."""
    if not (isinstance(data, (list, tuple)) and data):
        return isinstance(data, (Tensor, Sparse))
    if isinstance(data[0], (list, tuple)):
        return any(map(holds_tensors, data))
    return any(issubclass(kind, (Tensor, Sparse)) for kind in set(map(type, data)))


def unexpanded(data: Any) -> Any:
    """A tensor or an array with size 1 wherever it was expanded, since a copy of the whole may not fit in memory."""
    strides = data.stride() if isinstance(data, Tensor) else data.strides
    return data[(*[slice(None if stride else 1) for stride in strides], ...)]


def _is_shareable(array: np.ndarray) -> bool:
    """Whether torch can use an array's memory. NumPy's flags overlook the stride of a dimension of size 1."""
    has_plain_strides = all([stride >= 0 and not stride % max(array.itemsize, 1) for stride in array.strides])
    return array.flags.carray and array.dtype.isnative and has_plain_strides


def scipy_mend(operand: object) -> str:
    """What to add to the refusal of an operand, if it is one of SciPy's sparse matrices."""
    return ": convert it with sparsa.from_scipy" * type(operand).__module__.startswith("scipy.sparse")


def as_tensor(data: Any, name: str) -> Tensor:
    """A dense tensor from one, a sparse one, an array, or lists of these or of numbers."""
    if isinstance(data, Tensor):
        if data.layout != torch.strided:
            raise TypeError(f"{name} has layout {data.layout}: convert it with sparsa.from_torch or .to_dense()")
        return data
    if isinstance(data, Sparse):
        return data.to_dense()
    if isinstance(data, (list, tuple)) and data and (isinstance(data[0], Tensor) or holds_tensors(data)):
        rows = [as_tensor(row, name) for row in data]
        if any(row.dtype in (torch.float64, torch.complex128) for row in rows):  # then no Python float may be rounded
            rows = [
                torch.tensor(given, dtype=torch.float64) if type(given) is float else row
                for given, row in zip(data, rows)
            ]
        if any(row.shape != rows[0].shape for row in rows):
            raise ValueError(f"the rows of {name} differ in shape: {[tuple(row.shape) for row in rows]}")
        return torch.stack(rows)
    if isinstance(data, np.ndarray) and type(data) is not np.ndarray and np.ma.is_masked(data):
        raise TypeError(f"{name} has masked elements, which a tensor cannot hold: give them a value with .filled()")
    try:
        if isinstance(data, (list, tuple)) and data and isinstance(data[0], np.ndarray):
            data = np.stack(data)
        if isinstance(data, np.generic):  # torch takes a uint64 only in an array
            data = np.asarray(data)
        if isinstance(data, np.ndarray) and not _is_shareable(data):
            compact = np.array(unexpanded(np.asarray(data)), data.dtype.newbyteorder("="), order="C")
            return torch.as_tensor(compact).expand(data.shape)
        return torch.as_tensor(data)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = scipy_mend(data) or f": {error}"
        raise TypeError(f"{name} must be a tensor, an array or a list of numbers{cause}") from None


def as_dim(dim: Any, ndim: int) -> int:
    """A dimension counted from the front."""
    if not isinstance(dim, int):
        (dim,) = as_integers([dim], "dimensions")
    if not -ndim <= dim < ndim:
        raise IndexError(f"dimension {dim} is out of range: expected one in [{-ndim}, {ndim - 1}]")
    return dim % ndim


def as_dims(dims: Any, ndim: int) -> tuple[int, ...]:
    """Distinct dimensions counted from the front."""
    result = tuple([as_dim(dim, ndim) for dim in as_integers(dims, "dimensions")])
    if len(set(result)) != len(result):
        raise ValueError(f"a dimension is repeated in {dims}")
    return result


def simplest(steps: range) -> range:
    """The same numbers. A range of one or none may come with any step or start."""
    return steps if len(steps) > 1 else range(steps[0], steps[0] + 1) if steps else range(0)


def unpacked(arguments: tuple) -> Any:
    """The sequence in `f(a, b)` or in `f((a, b))`."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], (tuple, list)) else arguments


def broadcast(*shapes: Any) -> tuple[int, ...]:
    """The shape that all of `shapes` broadcast to."""
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                result[dim] = shape[dim]
            elif shape[dim] != 1 and shape[dim] != result[dim]:
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise ValueError(f"shapes {listed} do not broadcast: {result[dim]} != {shape[dim]} in dimension {dim}")
    return tuple(result)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether a tensor of `shape` can be expanded to `target`."""
    return len(shape) <= len(target) and all([have in (1, want) for have, want in zip(shape[::-1], target[::-1])])

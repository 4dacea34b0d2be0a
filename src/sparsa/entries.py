"""`Entries`: a pattern and its values. `SparseTensor` adds the operations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from sparsa.arguments import Blocksize, Sparse, as_dim, as_tensor, scipy_mend
from sparsa.pattern import Pattern, shape_of

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

VALUE_DTYPES = (
    torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.complex128,
    torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool,
)  # fmt: skip


class Entries(Sparse):
    """A pattern and its values."""

    _tensor_class: ClassVar[type]  # what operations return; `tensor.py` sets it
    _pattern: Pattern
    _values: Tensor
    _assignments = 0  # how many with no index tensor this object has had
    _fits = True  # false once a pytree transform has put something else in the place of the values

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"expected a Pattern, not {type(pattern).__name__}: to build from indices, use from_coo")
        self._pattern, self._values = pattern, checked_values(pattern, values)

    @property
    def pattern(self) -> Pattern:
        """Where the entries are."""
        if not self._fits:
            raise ValueError(
                f"the values no longer fit the {self._pattern.nnz} entries of the pattern, as when torch.vmap maps "
                "over a SparseTensor: use sparsa.vmap, or map over the values and call with_values inside"
            )
        return self._pattern

    @property
    def values(self) -> Tensor:
        """The value of each entry, `(nnz, *blocksize, *dense_shape)`, in the order given. It is not a copy."""
        return self._values

    @values.setter
    def values(self, values: Tensor) -> None:
        if values is not self._values:  # `A.values *= 2` sets them to themselves
            raise AttributeError("values cannot be replaced: use A.with_values(values), or write to them in place")

    @property
    def dense_shape(self) -> torch.Size:
        """The sizes of the dense dimensions."""
        return self._values.shape[1 if self.pattern.block is None else 3 :]

    @property
    def shape(self) -> torch.Size:
        """The sparse dimensions, then the dense ones."""
        pattern = self.pattern
        if pattern.block is None:
            return torch.Size((*pattern.grid, *self._values.shape[1:]))
        return torch.Size((*shape_of(pattern.grid, pattern.block), *self.dense_shape))

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.pattern.axes) + self._values.ndim - (1 if self._pattern.block is None else 3)

    @property
    def sparse_dim(self) -> int:
        """The number of sparse dimensions: the batch, then the matrix."""
        return len(self.pattern.axes)

    @property
    def dense_dim(self) -> int:
        """The number of dense dimensions."""
        return self._values.ndim - (1 if self.pattern.block is None else 3)

    @property
    def nnz(self) -> int:
        """The number of entries, or of blocks, repeats included."""
        return self.pattern.nnz

    @property
    def indices(self) -> Tensor:
        """A copy of the coordinates, `(sparse_dim, nnz)` in int64."""
        return self.pattern.indices

    @property
    def blocksize(self) -> Blocksize:
        """The height and width of a block, or `None`."""
        return self._pattern.block

    @property
    def is_coalesced(self) -> bool:
        """Whether the entries are known to be sorted, with no repeats."""
        return self.pattern.is_coalesced

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values."""
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        """Where the indices and values are."""
        return self._values.device

    @property
    def requires_grad(self) -> bool:
        """Whether the values require a gradient."""
        return self._values.requires_grad


class Sharded:
    """A pattern or tensor that is split over ranks. Operations that can take one call its method of their name."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no {name!r}: apply it to this rank's rows, in .local")


def checked_values(pattern: Pattern, values: Any) -> Tensor:
    """`values`, if they suit `pattern`."""
    values = values if isinstance(values, Tensor) else as_tensor(values, "values").to(pattern.device)
    leading = (pattern.nnz, *(pattern.block or ()))
    if values.shape[: len(leading)] != leading:
        raise ValueError(
            f"values of shape {tuple(values.shape)} do not fit {pattern}: their shape must start with {leading}"
        )
    check_dense(values, "values", pattern.device)
    return values


def check_dense(tensor: Any, name: str, device: torch.device | None = None) -> None:
    """Refuse anything but an ordinary tensor of a supported type, on `device` if one is given."""
    if not isinstance(tensor, Tensor):
        mend = ": call the module to get its tensor" if isinstance(tensor, torch.nn.Module) else scipy_mend(tensor)
        raise TypeError(f"{name} must be a dense torch.Tensor, not {type(tensor).__name__}{mend}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}: convert it with sparsa.from_torch or .to_dense()")
    if tensor.dtype not in VALUE_DTYPES:
        raise TypeError(f"{name} has the unsupported dtype {tensor.dtype}: convert it with .to()")
    if tensor.device != device and device is not None:
        check_device(device, tensor.device)


def check_device(first: torch.device, second: torch.device) -> None:
    """Refuse operands on different devices."""
    if first != second:
        raise ValueError(f"operands are on different devices, {first} and {second}: move one with .to()")


def check_sparse(*operands: Any) -> None:
    """Refuse anything but sparse tensors on one device."""
    for operand in operands:
        if not isinstance(operand, Entries):
            mend = "see from_dense, from_torch and from_scipy"
            mend += ". A sum with a dense tensor, such as torch.eye, is dense" * isinstance(operand, Tensor)
            mend = "give it values with SparseTensor(pattern, values)" if isinstance(operand, Pattern) else mend
            raise TypeError(f"expected a SparseTensor, not {type(operand).__name__}: {mend}")
        check_device(operands[0].device, operand.device)


def check_matrix(A: Entries | Pattern, name: str) -> None:
    """Refuse a tensor with no matrix dimensions."""
    if A.sparse_dim < 2:
        raise ValueError(
            f"{name} needs two sparse dimensions, but shape {tuple(A.shape)} has {A.sparse_dim}: "
            "add one with unsqueeze, or make dense ones sparse with with_dense_dim"
        )


def check_square(A: Entries | Pattern, name: str, mend: str = "") -> None:
    """Refuse a tensor whose matrix dimensions are missing or differ. `mend` ends the message."""
    sizes = A.shape[: A.sparse_dim]
    if len(sizes) < 2 or sizes[-2] != sizes[-1]:
        check_matrix(A, name)
        raise ValueError(f"{name} needs square matrices, not shape {tuple(A.shape)}{mend and ': '}{mend}")


def as_sparse_dim(A: Entries, dim: int, name: str) -> int:
    """A sparse dimension, counted from the front."""
    dim = as_dim(dim, A.ndim)
    if dim >= len(A._pattern.axes):
        raise ValueError(f"{name} needs a sparse dimension, but {dim} is dense: make it sparse with with_dense_dim")
    return dim


def pattern_of(positions: object) -> Pattern:
    """The pattern of a sparse tensor, or a pattern itself."""
    if isinstance(positions, Entries):
        return positions.pattern
    if not isinstance(positions, Pattern):
        raise TypeError(f"expected a SparseTensor or a Pattern, not {type(positions).__name__}")
    return positions


def wrap(pattern: Pattern, values: Tensor) -> SparseTensor:
    """A sparse tensor from parts that are known to fit."""
    tensor: Any = object.__new__(Entries._tensor_class)
    tensor._pattern, tensor._values = pattern, values
    return tensor


def without_values(pattern: Pattern) -> SparseTensor:
    """A tensor on `pattern` with a dense dimension of size 0, so that operations on it move indices alone."""
    return wrap(pattern, pattern.raw_coords.new_empty(pattern.nnz, *(pattern.block or ()), 0))

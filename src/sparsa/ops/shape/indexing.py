"""`A[...]`, with torch's meaning. `slicing.py` takes the integers and slices, and `picking.py` the index tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.arguments import as_dim, as_indices, as_tensor
from sparsa.entries import Entries
from sparsa.ops.convert.storage import to_dense
from sparsa.ops.mapping import Axis, shifted_dim
from sparsa.ops.operation import operation
from sparsa.ops.shape.choosing import nonzero_columns
from sparsa.ops.shape.dimensions import unsqueeze
from sparsa.ops.shape.picking import Picks, picked
from sparsa.ops.shape.slicing import sliced
from sparsa.torch_internals import structural, untraced, unwrapped

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


Item = int | range | Tensor | None


class _Mask(NamedTuple):
    """Bools of some shape, as the coordinates of those that are true."""

    shape: torch.Size
    columns: Tensor


def _as_item(item: object) -> Tensor | _Mask | int:
    if isinstance(item, _Mask):
        return item
    if not isinstance(item, (Tensor, np.ndarray, np.integer, list, tuple, range)):
        raise IndexError(f"only integers, slices, None, ... and integer or bool tensors can index, not {item!r}")
    tensor = unwrapped(as_tensor(item, "an index"))
    if tensor.dtype == torch.bool and tensor.ndim == 0:
        raise IndexError("a single bool cannot index a sparse tensor: use None to add a dimension")
    if tensor.dtype in (torch.bool, torch.uint8) and tensor.ndim:
        return _Mask(tensor.shape, tensor.nonzero().T)
    tensor = tensor if tensor.dtype in (torch.int64, torch.int32) else as_indices(tensor, "an index").long()
    return tensor if tensor.ndim else operator.index(tensor)


_BASIC = frozenset([int, slice, type(None), type(Ellipsis)])


@structural
def _normalised(index: Sequence[object], shape: Sequence[int], device: torch.device) -> list[Item]:
    items, used, ellipses = list[Any](), 0, 0
    for item in index:
        items.append(item := item if type(item) in _BASIC else _as_item(item))
        if item is Ellipsis:
            ellipses += 1
        elif item is not None:
            used += len(item.shape) if type(item) is _Mask else 1
    if used > len(shape) or ellipses > 1:
        raise IndexError(
            f"too many indices for shape {tuple(shape)}" if ellipses < 2 else "an index can hold ... only once"
        )
    result, dim = list[Item](), 0
    for item in items if ellipses else (*items, ...):
        found: Sequence[int | range | Tensor]
        if item is None:
            result.append(None)
            continue
        if item is Ellipsis:
            found = [*map(range, shape[dim : dim + len(shape) - used])]
        elif type(item) is slice:
            found = [range(shape[dim])[item]]
        elif type(item) is int:
            if not -shape[dim] <= item < shape[dim]:
                raise IndexError(f"index {item} is out of range for dimension {dim} of size {shape[dim]}")
            found = [item % shape[dim]]
        elif type(item) is not _Mask:
            found = [item if item.device == device else item.to(device)]
        elif item.shape == shape[dim : dim + len(item.shape)]:
            found = list(item.columns.to(device).contiguous())
        else:
            raise IndexError(
                f"a mask of shape {tuple(item.shape)} does not fit shape {tuple(shape)} at dimension {dim}"
            )
        result += found
        dim += len(found)
    return result


def normalised(index: object, shape: Sequence[int], device: torch.device) -> list[Item]:
    """For each dimension an int or a range in bounds, or a tensor of positions; and `None` for new dimensions."""
    items = list[Any](index if isinstance(index, tuple) else (index,))
    for n, item in enumerate(items):
        if isinstance(item, Entries):
            is_mask, sparse = item.dtype == torch.bool and item.ndim, items[n]
            items[n] = _Mask(item.shape, nonzero_columns(sparse)) if is_mask else to_dense(sparse)
    return _normalised(items, shape, device)


@untraced
def indexed(A: SparseTensor, index: object) -> SparseTensor:
    """`A[index]`, always as a sparse tensor."""
    return at_items(A, shape := A.shape, normalised(index, shape, A._values.device))


def at_items(A: SparseTensor, shape: Sequence[int], items: Sequence[Item]) -> SparseTensor:
    """`A`, of `shape`, at a normalised index. Integers and slices go first, then new dimensions, then index tensors."""
    basic, new_dims, arrays, dim = list[int | range](), list[int](), dict[int, Picks](), 0
    for item in items:
        if item is None:
            new_dims.append(dim)
        elif isinstance(item, Tensor):
            arrays[dim], item = (item, len(basic)), range(shape[len(basic)])
        if item is not None:
            basic.append(item)
        dim += type(item) is not int
    if basic != [*map(range, shape)]:
        A = sliced(A, basic)
    for dim in new_dims:
        A = unsqueeze(A, dim)
    return picked(A, arrays) if arrays else A


def _map_getitem(axis: Axis, call: Callable, A: Any, index: Any) -> Any:
    items = [item for item in normalised(index, A.shape, A.device) if not isinstance(item, int)]
    arrays = {position: item for position, item in enumerate(items) if isinstance(item, Tensor)}
    result = indexed(A.whole, (slice(None), *(index if isinstance(index, tuple) else (index,))))
    if arrays and max(arrays) - min(arrays) >= len(arrays):  # index tensors that are apart come even before the batch
        place = max(array.ndim for array in arrays.values())
        result = result.permute(place, *[dim for dim in range(result.ndim) if dim != place])
    return result.to_dense() if result.sparse_dim == 1 and A.sparse_dim else result


@operation(_map_getitem)
def getitem(A: SparseTensor, index: Any) -> Any:
    """Integers, slices, `None`, `...`, index tensors and masks. With no sparse dimension left, the result is dense.

    Args:
        index: As in torch, but that a step may be negative and a mask sparse.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A[[1, 0], :1].to_dense().tolist()
        [[2.0], [1.0]]
    """
    result = indexed(A, index)
    return to_dense(result) if A._pattern.axes and not result._pattern.axes else result


@operation(lambda axis, call, A, dim, index: call(A.whole, shifted_dim(dim, A.ndim), index), [torch.index_select])
def index_select(A: SparseTensor, dim: int, index: Tensor) -> SparseTensor:
    """The slices of `A` along `dim` at the positions `index`.

    Args:
        dim: Sparse or dense.
        index: A vector of `n` positions; the result has size `n` in `dim`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.index_select(1, torch.tensor([1, 1])).to_dense().tolist()
        [[0.0, 0.0], [3.0, 3.0]]
    """
    index = as_indices(index, "index")
    if index.ndim > 1:
        raise IndexError(f"index must be a vector, not of shape {tuple(index.shape)}")
    return indexed(A, (slice(None),) * as_dim(dim, A.ndim) + (index.reshape(-1).long(),))

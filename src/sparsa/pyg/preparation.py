"""The work that layers do on a large graph around `propagate`: dropping and adding loops, normalising, projecting.

For these few operations, torch's general CPU kernels take several times longer than they need.
"""

from collections.abc import Callable
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsa.pyg.patterns import pattern_of
from sparsa.pyg.projections import Projection
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import any_autocast, is_plain, nothing_intercepts

LEAST_EDGES = 1 << 16  # with fewer, looking at each of a layer's calls costs more than it saves
LEAST_FEATURES = 1 << 19  # likewise, of all nodes together


def _is_ordinary(*tensors: object) -> bool:
    return all(isinstance(tensor, Tensor) and is_plain(tensor) and tensor.is_cpu for tensor in tensors)


def is_large(argument: object) -> bool:
    """Whether an argument of a layer is an `edge_index`, or features, for which `Preparation` pays."""
    first = argument[0] if type(argument) is tuple and argument else argument
    if not isinstance(first, Tensor) or not nothing_intercepts():
        return False
    return first.numel() >= (2 * LEAST_EDGES if first.dtype == torch.int64 else LEAST_FEATURES) and _is_ordinary(first)


def _indexed(source: Tensor, key: Any) -> Tensor | NotImplementedType:
    """`edge_attr[mask]`, `edge_index[:, mask]` and `degree[row]`."""
    dim = int(type(key) is tuple and len(key) == 2 and type(key[0]) is slice and key[0] == slice(None))
    index = key[1] if dim else key
    if not _is_ordinary(source, index) or index.ndim != 1 or len(index) < LEAST_EDGES or not source.is_contiguous():
        return NotImplemented
    if index.dtype == torch.bool and source.shape[dim : dim + 1] == index.shape:
        if index.count_nonzero() == len(index):
            return source.clone()
        index = index.nonzero().view(-1)
    elif index.dtype != torch.int64 or source.ndim != 1:
        return NotImplemented
    if dim and source.shape[:-1] == (2,):
        return torch.stack([line.index_select(0, index) for line in source])
    return source.index_select(dim, index)


def _scattered(target: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor | NotImplementedType:
    """`scatter_add_` of whole rows, which gives new loops the mean of their node's edge features."""
    if not _is_ordinary(target, index, src) or dim != 0 or index.shape != src.shape or src.ndim != 2:
        return NotImplemented
    is_by_rows = index.stride(1) == 0 and index.dtype == torch.int64 and target.shape[1:] == src.shape[1:]
    if not is_by_rows or len(src) < LEAST_EDGES or not src.is_floating_point() or src.dtype != target.dtype:
        return NotImplemented
    return target.add_(SparseTensor(pattern_of(index[None, :, 0], (len(target),)), src).to_dense())


def _projected(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | NotImplementedType:
    operands = [x, weight] if bias is None else [x, weight, bias]
    if not _is_ordinary(*operands) or any_autocast() or not nothing_intercepts():
        return NotImplemented
    is_plain_product = [tensor.ndim for tensor in operands] == [2, 2, 1][: len(operands)] and x.is_floating_point()
    is_alike = all([(tensor.dtype, tensor.layout) == (x.dtype, torch.strided) for tensor in operands])
    if not (is_plain_product and is_alike) or len(x) * max(weight.shape) < LEAST_FEATURES or not x.is_contiguous():
        return NotImplemented
    return Projection.apply(x, weight, bias)


_QUICKER: dict[Callable, Callable[..., Any]] = {
    Tensor.__getitem__: _indexed,
    Tensor.scatter_add_: _scattered,
    torch.nn.functional.linear: _projected,
}


class Preparation(TorchFunctionMode):
    """Gives the same results as torch, by quicker spellings."""

    def __torch_function__(self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not kwargs and function in _QUICKER:
            try:
                if (result := _QUICKER[function](*args)) is not NotImplemented:
                    return result
            except (IndexError, RuntimeError):
                pass  # a negative or a bad index: torch knows what the one means, and how to report the other
        return function(*args, **(kwargs or {}))

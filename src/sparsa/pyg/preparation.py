"""The work that layers do on a large graph before they propagate: dropping and adding loops, and normalising.

It is a few indexing operations for which torch's general CPU kernels take several times longer than they need.
"""

from collections.abc import Callable
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsa.pyg.patterns import pattern_of
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import is_plain, nothing_intercepts

LEAST_EDGES = 1 << 16  # with fewer, looking at each of a layer's calls costs more than it saves


def _is_ordinary(*tensors: object) -> bool:
    return all(isinstance(tensor, Tensor) and is_plain(tensor) and tensor.is_cpu for tensor in tensors)


def is_large_graph(edge_index: object) -> bool:
    """Whether an argument of a layer is an `edge_index` for which `Preparation` pays."""
    if not isinstance(edge_index, Tensor) or edge_index.dtype != torch.int64 or not nothing_intercepts():
        return False
    return edge_index.numel() >= 2 * LEAST_EDGES and _is_ordinary(edge_index)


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


_QUICKER: dict[Callable, Callable[..., Any]] = {Tensor.__getitem__: _indexed, Tensor.scatter_add_: _scattered}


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

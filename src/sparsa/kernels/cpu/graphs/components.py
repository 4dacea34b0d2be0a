"""Connected components, by union and find."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.runtime import Kernel
from sparsa.kernels.memory import empty, index_dtype


@helper
def _join(parents: Any, a: int, b: int) -> None:
    """Rem's union: climb on the side with the higher parent, and hang each node passed on the lower one."""
    above_a, above_b = parents[a], parents[b]
    while above_a != above_b:
        if above_a < above_b:
            a, b, above_a, above_b = b, a, above_b, above_a
        parents[a] = above_b
        a, above_a = above_a, parents[above_a]


def _label(_: int, nnz: int, rows: Any, cols: Any, count: int, parents: Any, labels: Any) -> None:
    for node in range(count):
        parents[node] = node
    for entry in range(nnz):
        _join(parents, rows[entry], cols[entry])
    found = 0
    for node in range(count):  # a parent is a lower node, so it has its label already
        labels[node] = found
        labels[node] = labels[parents[node]]
        found += parents[node] == node


_kernel = Kernel(_label)


def components(rows: Tensor, cols: Tensor, count: int) -> Tensor:
    """The component of each of `count` nodes, numbered in the order of their lowest nodes."""
    labels = empty((count,), rows, torch.int64)
    _kernel(1, len(rows), rows, cols, count, empty((count,), rows, index_dtype(count)), labels)
    return labels

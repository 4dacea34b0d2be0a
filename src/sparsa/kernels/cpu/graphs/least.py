"""The `k` least keys of each row, by a heap whose root is the greatest of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.runtime import WORKER, Compressed, Kernel, compressed, share_rows, task_count
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.memory import empty

_GAP = 16  # keeps the heaps of two threads off one cache line


class _Heaps(NamedTuple):
    """A heap of `k` keys for each thread."""

    cells: Any
    k: int


@helper
def _replace_root(heap: Any, size: int, key: int) -> None:
    place, child = 0, 1
    while child < size:
        child += heap[child] < heap[min(child + 1, size - 1)]
        if heap[child] <= key:
            break
        heap[place], place, child = heap[child], child, 2 * child + 1
    heap[place] = key


@helper
def _least(rows: Compressed, keys: Any, slots: range, heap: Any, k: int) -> tuple[int, int]:
    """The greatest of the `k` least keys, and how many of the `k` equal it."""
    for place in range(k):
        heap[place] = 2**63 - 1
    for slot in slots:
        if keys[through(rows.order, slot)] < heap[0]:
            _replace_root(heap, k, keys[through(rows.order, slot)])
    ties = 0
    for place in range(k):
        ties += heap[place] == heap[0]
    return heap[0], ties


def _mark(task: int, tasks: int, worker: int, rows: Compressed, keys: Any, heaps: _Heaps, out: Any) -> None:
    (first, last), (cells, k) = share_rows(task, tasks, rows.indptr, rows.count), heaps
    for row in range(first, last):
        slots, limit, ties = range(rows.indptr[row], rows.indptr[row + 1]), 2**63 - 1, k
        if slots.stop - slots.start > k:
            limit, ties = _least(rows, keys, slots, cells + worker * (k + _GAP), k)
        for slot in slots:
            key = keys[through(rows.order, slot)]
            out[through(rows.order, slot)] = (key < limit) | ((key == limit) & (ties > 0))
            ties -= key == limit


_kernel = Kernel(_mark)


def is_among_least(rows: Rows, keys: Tensor, k: int) -> Tensor:
    """Whether each entry's integer key is among the `k` least of its row."""
    out, tasks, size = empty(keys.shape, keys, torch.bool), task_count(4 * rows.nnz), min(k, rows.longest)
    heaps = _Heaps(empty((thread_count(tasks), size + _GAP), keys, torch.int64), size)
    _kernel(tasks, tasks, WORKER, compressed(rows), keys, heaps, out)
    return out

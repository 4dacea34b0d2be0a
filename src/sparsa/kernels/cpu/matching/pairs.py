"""The entries of an affinity matrix: each edge of one graph with each edge of another."""

from typing import Any

from torch import Tensor

from sparsa.kernels.cpu.runtime import Kernel, share_rows, task_count
from sparsa.kernels.records import EdgePairs


def _pair_edges(task: int, tasks: int, count: int, pairs: Any, cols: Any, origins: Any) -> None:
    first, second, indptr, node_scores = pairs
    start, stop = share_rows(task, tasks, indptr, count)
    for row in range(start, stop):
        slot, i = indptr[row], row // second.nodes
        item = i // first.nodes
        a = row - (i - item) * second.nodes
        if node_scores:
            cols[slot], origins[slot] = row - item * first.nodes * second.nodes, row
            slot += 1
        low, high = second.indptr[a], second.indptr[a + 1]
        for p in range(first.indptr[i], first.indptr[i + 1]):
            col = first.targets[p] * second.nodes
            origin = node_scores + (item * first.width + first.numbers[p]) * second.width
            for q in range(low, high):
                cols[slot], origins[slot] = col + second.targets[q], origin + second.numbers[q]
                slot += 1


_pairs_kernel = Kernel(_pair_edges)


def pair_edges(pairs: EdgePairs, cols: Tensor, origins: Tensor) -> None:
    """List the column of each entry of an affinity matrix, and where its value lies among the scores."""
    _pairs_kernel(tasks := task_count(len(cols)), tasks, len(pairs.indptr) - 1, pairs, cols, origins)

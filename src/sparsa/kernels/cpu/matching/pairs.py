"""The entries of an affinity matrix: each edge of one graph with each edge of another."""

from typing import Any

from torch import Tensor

from sparsa.kernels.cpu.runtime import Kernel, share_rows, task_count
from sparsa.kernels.records import EdgePairs


def _pair_edges(task: int, tasks: int, count: int, pairs: Any, rows: Any, cols: Any, origins: Any) -> None:
    first, second, indptr, node_scores = pairs
    start, stop = share_rows(task, tasks, indptr, count)
    for row in range(start, stop):
        slot, i = indptr[row], row // second.nodes
        item = i // first.nodes
        a, pair = row - (i - item) * second.nodes, row - item * first.nodes * second.nodes
        if node_scores:
            rows[slot], cols[slot], origins[slot] = pair, pair, row
            slot += 1
        low, high = second.indptr[a], second.indptr[a + 1]
        for p in range(first.indptr[i], first.indptr[i + 1]):
            col = first.targets[p] * second.nodes
            origin = node_scores + (item * first.width + first.numbers[p]) * second.width
            for q in range(low, high):
                rows[slot], cols[slot], origins[slot] = pair, col + second.targets[q], origin + second.numbers[q]
                slot += 1


_kernel = Kernel(_pair_edges)


def pair_edges(pairs: EdgePairs, coords: Tensor, origins: Tensor) -> None:
    """List the row and column of each entry of an affinity matrix, and where its value lies among the scores."""
    tasks = task_count(3 * origins.shape[0])
    _kernel(tasks, tasks, pairs.indptr.shape[0] - 1, pairs, coords[0], coords[1], origins)

"""The elimination tree of a symmetric structure and the size of its factor, in time that follows the matrix's size."""

from typing import NamedTuple

import torch

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.arguments import Memory
from sparsa.kernels.cpu.direct.ordering import minimum_degree
from sparsa.kernels.cpu.direct.structure import Entries, Structure
from sparsa.kernels.cpu.runtime import Kernel, words
from sparsa.kernels.memory import empty


class Tree(NamedTuple):
    """Columns of the factor, numbered so that each subtree is a range that ends with its root.

    Attributes:
        order: The unknown that each column eliminates.
        rank: The inverse of `order`.
        parent: The first row below the diagonal of each column, or -1.
        extent: The columns in the subtree of each.
        counts: The entries in each column, with the diagonal.
        fill: Their sum.
        operations: The sum of their squares.
    """

    order: Memory
    rank: Memory
    parent: Memory
    extent: Memory
    counts: Memory
    fill: int
    operations: int


@helper
def _find_parents(A: Entries, order: Memory, rank: Memory, parent: Memory, shortcut: Memory) -> None:
    """Liu's algorithm: each entry left of the diagonal joins the root above it to this row."""
    for row in range(A.size):
        parent[row] = shortcut[row] = -1
        for entry in range(A.indptr[order[row]], A.indptr[order[row] + 1]):
            node = rank[A.cols[entry]]
            while 0 <= node < row:
                above, shortcut[node] = shortcut[node], row
                if above < 0:
                    parent[node] = row
                node = above


@helper
def _postorder(size: int, parent: Memory, extent: Memory, free: Memory, place: Memory) -> None:
    """Each node's `place` in a postorder that keeps siblings in order, and the `extent` of its subtree."""
    for node in range(size):
        extent[node] = 1
    for node in range(size):
        if parent[node] >= 0:
            extent[parent[node]] += extent[node]
    last_root = size - 1
    for node in range(size - 1, -1, -1):
        if parent[node] < 0:
            place[node], last_root = last_root, last_root - extent[node]
        else:
            place[node] = free[parent[node]]
            free[parent[node]] -= extent[node]
        free[node] = place[node] - 1


@helper
def _count_columns(A: Entries, tree: Tree, first: Memory, last_leaf: Memory, joined: Memory) -> None:
    """Gilbert, Ng and Peyton's algorithm. A row of the factor is a subtree, so it adds 1 to the sum under each of its
    nodes if it puts 1 at each of its leaves, and -1 where consecutive leaves meet and above its root.
    """
    counts = tree.counts
    for col in range(A.size):
        counts[col], last_leaf[col], joined[col] = first[col] == col, -1, col
    for col in range(A.size):
        for entry in range(A.indptr[tree.order[col]], A.indptr[tree.order[col] + 1]):
            row = tree.rank[A.cols[entry]]
            if row > col and last_leaf[row] < first[col]:
                node, last_leaf[row] = last_leaf[row], col
                counts[col] += 1
                if node >= 0:
                    while joined[node] != node:
                        joined[node] = joined[joined[node]]
                        node = joined[node]
                    counts[node] -= 1
        if tree.parent[col] >= 0:
            joined[col] = tree.parent[col]
            counts[tree.parent[col]] += counts[col] - 1


@Kernel
def _analyse(task: int, A: Entries, given: Memory, tree: Tree, scratch: Memory, facts: Memory) -> None:
    size = A.size
    parent, extent, place, first = scratch, scratch + size, scratch + 2 * size, scratch + 3 * size
    for col in range(size):
        tree.rank[given[col]] = col
    _find_parents(A, given, tree.rank, parent, extent)
    _postorder(size, parent, extent, first, place)
    for col in range(size):
        new = place[col]
        tree.order[new], tree.rank[given[col]], first[new] = given[col], new, new + 1 - extent[col]
        tree.parent[new], tree.extent[new] = place[parent[col]] if parent[col] >= 0 else -1, extent[col]
    _count_columns(A, tree, first, parent, extent)
    fill, operations = 0, 0.0
    for col in range(size):
        fill, operations = fill + tree.counts[col], operations + tree.counts[col] * float(tree.counts[col])
    facts[0], facts[1] = fill, int(min(operations, 1e18))


def elimination_tree(structure: Structure, reorders: bool) -> Tree:
    """The tree in the order of minimum degree, or in the given one."""
    A, facts = structure.entries, words(2)
    given = minimum_degree(structure) if reorders else torch.arange(A.size, dtype=A.cols.dtype, device="cpu")
    order, rank, parent, extent, counts = empty((5, A.size), given).unbind()
    tree = Tree(order, rank, parent, extent, counts, 0, 0)
    _analyse(1, A, given, tree, empty((4, A.size), given), facts)
    return tree._replace(fill=facts[0], operations=facts[1])

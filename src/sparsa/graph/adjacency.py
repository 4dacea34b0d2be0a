"""A matrix read as a graph: its nodes and its edges."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsa.arguments import as_indices
from sparsa.entries import check_sparse
from sparsa.kernels.compressed import Rows
from sparsa.ops.convert.storage import unblocked
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives.indices import numbered
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import unwrapped

IF_BIPARTITE = "for a bipartite graph, put A and A.T on the two sides of the diagonal"


def as_graph(A: SparseTensor, name: str) -> SparseTensor:
    """`A` without blocks, if it is one square matrix."""
    check_sparse(A)
    A = unblocked(A)
    if len(grid := A.pattern.grid) != 2 or grid[0] != grid[1]:
        raise ValueError(
            f"{name} needs one square matrix, not the sparse shape {grid}: join a batch with sparsa.block_diag, "
            "and the two sides of a bipartite graph with sparsa.bmat"
        )
    return A


def as_nodes(nodes: Tensor | Sequence[int], count: int, name: str) -> Tensor:
    """A vector of integers, from those or from a mask over `count` nodes. Their range is not checked."""
    if getattr(nodes, "dtype", None) in (torch.bool, "bool"):
        if (mask := torch.as_tensor(nodes)).shape != (count,):
            raise IndexError(f"a mask of {name} must have shape ({count},), not {tuple(mask.shape)}")
        return mask.nonzero()[:, 0]
    nodes = unwrapped(as_indices(nodes, name))
    if nodes.ndim > 1:
        raise ValueError(f"{name} must be a vector of nodes, not of shape {tuple(nodes.shape)}")
    return nodes if nodes.ndim else nodes[None]


def compressed_rows(pattern: Pattern) -> Rows:
    """The compressed rows of a matrix."""
    return pattern.plans.rows(pattern.key([0]), pattern.key([1]))


def edges(pattern: Pattern) -> tuple[Tensor, Tensor, int]:
    """The node at each entry's row and at its column, numbered through a batch; and how many nodes there are."""
    (rows, cols), plans = pattern.line_keys(), pattern.plans
    return plans.ids(rows), plans.ids(cols), rows[-1]


def compacted(pattern: Pattern) -> tuple[Pattern, Tensor]:
    """One graph on the nodes that have an entry, and one more that stands for all others; and where those nodes are."""
    *batch, row, col = range(pattern.sparse_dim)
    sizes = (*pattern.grid[:-2], max(pattern.grid[-2:]))
    nodes, numbers = numbered([pattern.columns([*batch, end]) for end in (row, col)], sizes)
    return trusted_pattern(torch.stack(numbers), (nodes.shape[1] + 1,) * 2), nodes.long()

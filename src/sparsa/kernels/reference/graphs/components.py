"""Connected components, by hooking roots to lower ones."""

import torch
from torch import Tensor


def components(rows: Tensor, cols: Tensor, count: int) -> Tensor:
    """The component of each of `count` nodes, numbered in the order of their lowest nodes."""
    nodes = torch.arange(count, device=rows.device)
    roots, edges = nodes.clone(), torch.stack([rows, cols]).long()
    while (edges := edges[:, edges[0] != edges[1]]).numel():
        roots.scatter_reduce_(0, edges.amax(0), edges.amin(0), "amin")
        while not torch.equal(higher := roots[roots], roots):
            roots = higher
        edges = roots[edges]
    return ((roots == nodes).cumsum(0) - 1)[roots]

"""The affinity of pairs of graphs, and two solvers that find the assignment it favours. All take ragged batches."""

from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial import Delaunay
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import sparsa
from sparsa import SparseTensor


class Graphs(NamedTuple):
    """A batch, padded to the most nodes and edges."""

    starts: SparseTensor  # (batch, nodes, edges): 1 where an edge starts
    ends: SparseTensor
    lengths: Tensor  # (batch, edges)
    is_node: Tensor  # (batch, nodes)


def delaunay_edges(points: Tensor) -> Tensor:
    """`(2, edges)`, in both directions."""
    indptr, neighbours = Delaunay(points.numpy()).vertex_neighbor_vertices
    return sparsa.from_csr(indptr, neighbours).indices


def triangulate(point_sets: list[Tensor]) -> Graphs:
    edges = [delaunay_edges(points) for points in point_sets]
    is_node = pad_sequence([torch.ones(len(points), dtype=torch.bool) for points in point_sets], batch_first=True)
    lengths = pad_sequence([(p[e[0]] - p[e[1]]).norm(dim=1) for p, e in zip(point_sets, edges)], batch_first=True)
    items = torch.cat([torch.full_like(e[0], item) for item, e in enumerate(edges)])
    numbers, shape = torch.cat([torch.arange(e.shape[1]) for e in edges]), (*is_node.shape, lengths.shape[1])
    starts, ends = (sparsa.from_coo([items, nodes, numbers], shape=shape) for nodes in torch.cat(edges, 1))
    return Graphs(starts, ends, lengths, is_node)


def affinity(first: Graphs, second: Graphs, Kp: Tensor, Ke: Tensor) -> SparseTensor:
    """`Kp (batch, n1, n2)` scores pairs of nodes, and `Ke (batch, e1, e2)` pairs of edges."""
    (G1, H1, *_), (G2, H2, *_) = first, second
    return sparsa.diag(Kp.flatten(-2)) + sparsa.kron(G1, G2) @ sparsa.diag(Ke.flatten(-2)) @ sparsa.kron(H1, H2).mT


def _walk(K: SparseTensor, x: Tensor) -> Tensor:
    return (K @ x.flatten(1)[..., None]).view_as(x)


def _shares(x: Tensor) -> Tensor:
    return x / x.sum((1, 2), keepdim=True)


def spectral(K: SparseTensor, is_pair: Tensor, steps: int = 50) -> Tensor:
    """The leading eigenvector of `K` (Leordeanu and Hebert, 2005), as scores `(batch, n1, n2)`."""
    x = is_pair.float()
    for _ in range(steps):
        x = _shares(_walk(K, x))
    return x


def sinkhorn(scores: Tensor, steps: int = 20) -> Tensor:
    """Scale rows and columns in turn to sum to 1. Those of padding stay zero."""
    is_padding = (scores.sum(2, keepdim=True) == 0).float(), (scores.sum(1)[..., None] == 0).float()
    columns, flipped = 1 - is_padding[1], scores.mT
    for _ in range(steps):
        rows = torch.baddbmm(is_padding[0], scores, columns).reciprocal()
        columns = torch.baddbmm(is_padding[1], flipped, rows).reciprocal()
    return rows * scores * columns.mT


def rrwm(K: SparseTensor, is_pair: Tensor, steps: int = 50, jump: float = 0.8, sharpness: float = 30) -> Tensor:
    """Reweighted random walks (Cho, Lee and Lee, 2010), as scores `(batch, n1, n2)`."""
    x = _shares(is_pair.float())
    for _ in range(steps):
        walked = _shares(_walk(K, x))
        favoured = sinkhorn((sharpness * (walked / walked.amax((1, 2), keepdim=True) - 1)).exp() * is_pair)
        x, previous = torch.lerp(walked, _shares(favoured), jump), x
        if (x - previous).abs().sum((1, 2)).max() < 1e-4:
            break
    return x


def assignments(scores: Tensor, is_pair: Tensor) -> list[Tensor]:
    """For each item `(2, matches)`: nodes of the first graph, and their partners in the second."""
    sizes = zip(is_pair[:, :, 0].sum(1), is_pair[:, 0].sum(1))
    found = (linear_sum_assignment(x[:n1, :n2].numpy(force=True), maximize=True) for x, (n1, n2) in zip(scores, sizes))
    return [torch.stack([torch.from_numpy(nodes) for nodes in pair]) for pair in found]

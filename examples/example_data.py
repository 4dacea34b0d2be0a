"""Data for the examples: read from a file, or generated when there is none."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import sparsa
from sparsa import SparseTensor


class Citations(NamedTuple):
    edges: SparseTensor
    features: SparseTensor
    labels: Tensor
    train: Tensor
    val: Tensor
    test: Tensor


def _communities(nodes: int = 2000, classes: int = 5, words: int = 500) -> Citations:
    """Nodes that mostly link within their class, and whose words hint at it."""
    random = torch.Generator().manual_seed(0)
    labels = torch.arange(nodes) % classes

    def draw(count: int, size: int, loyalty: float) -> SparseTensor:
        rows, cols = torch.arange(nodes).repeat(count), torch.randint(size, (nodes * count,), generator=random)
        is_loyal = torch.rand(len(rows), generator=random) < loyalty
        return sparsa.from_coo(
            [rows, torch.where(is_loyal, cols - cols % classes + labels[rows], cols)], shape=(nodes, size)
        )

    links = draw(3, nodes, 0.7)
    return Citations(
        (links + links.T).sign(),
        draw(15, words, 0.25).coalesce(),
        labels,
        *torch.arange(nodes).split([100, 500, nodes - 600]),
    )


def citations(path: str | None, device: str = "cpu") -> Citations:
    """A graph with a bag of words on each node, scaled to sum to 1."""
    data = _communities() if path is None else _read_citations(path)
    data = data._replace(features=data.features / data.features.sum(1, keepdim=True).clamp(min=1))
    return Citations(*(part.to(device) for part in data))


def _read_citations(path: str) -> Citations:
    file = np.load(path)
    if "feat_indptr" not in file:
        raise SystemExit(f"{path} has no node features: expected the arrays of a citation graph such as cora.npz")
    return Citations(
        sparsa.from_coo([file["row"], file["col"]], shape=(int(file["num_nodes"]),) * 2),
        sparsa.from_csr(file["feat_indptr"], file["feat_indices"], file["feat_data"], file["feat_shape"]),
        *(torch.from_numpy(file[name]).long() for name in ("labels", "train_idx", "val_idx", "test_idx")),
    )


def molecules(path: str | None) -> list[tuple[SparseTensor, Tensor, int]]:
    """Graphs of different sizes: the edges, the kind of each node, and the class."""
    if path is None:
        random, graphs = torch.Generator().manual_seed(0), []
        for number in range(600):  # chains, and chains with shortcuts
            size, label = int(torch.randint(8, 40, (), generator=random)), number % 2
            shortcuts = torch.randint(size, (2, label * size // 4), generator=random)
            edges = sparsa.from_coo(
                torch.cat([torch.arange(size).unfold(0, size - 1, 1), shortcuts], 1), shape=(size, size)
            )
            graphs.append((edges + edges.T, torch.randint(3, (size,), generator=random), label))
        return graphs
    file = np.load(path)
    sizes = file["num_nodes"].tolist()
    edges = np.split(np.stack([file["row"], file["col"]]), file["edge_offsets"][1:-1], 1)
    kinds = torch.from_numpy(np.unique(file["node_labels"], return_inverse=True)[1]).split(sizes)
    return [
        (sparsa.from_coo(e, shape=(n, n)), k, int(y)) for e, n, k, y in zip(edges, sizes, kinds, file["graph_labels"])
    ]

"""The peers of `graphs.py`, each as a function that gives the call to time. Some run where sparsa is not installed."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

Call = Callable[[], object]


def pyg_lib_walks(indptr: Tensor, cols: Tensor, starts: Tensor, length: int) -> Call:
    import pyg_lib

    return lambda: pyg_lib.sampler.random_walk(indptr, cols, starts, length)


def cluster_walks(indptr: Tensor, cols: Tensor, starts: Tensor, length: int, p: float, q: float) -> Call:
    """The operator itself, as the function of that name would compress the rows again."""
    import torch_cluster  # noqa: F401

    return lambda: torch.ops.torch_cluster.random_walk(indptr, cols, starts, length, p, q)[0]


def _cluster_search(search: Callable[..., Tensor], x: Tensor, y: Tensor | None, batch: Tensor | None) -> Call:
    queries = x if y is None else y

    def call() -> tuple[Tensor, Tensor]:
        rows, cols = search(x, queries, batch_x=batch, batch_y=batch, num_workers=torch.get_num_threads())
        return rows, (queries.index_select(0, rows) - x.index_select(0, cols)).norm(dim=1)

    return call


def cluster_knn(x: Tensor, y: Tensor | None, batch: Tensor | None, k: int) -> Call:
    """With no `y` it also finds each point itself, and is not charged for dropping that. So do the other peers."""
    import torch_cluster

    return _cluster_search(lambda *points, **rest: torch_cluster.knn(*points, k + (y is None), **rest), x, y, batch)


def cluster_radius(x: Tensor, y: Tensor | None, batch: Tensor | None, r: float) -> Call:
    import torch_cluster

    def search(*points: Tensor, **rest: object) -> Tensor:
        return torch_cluster.radius(*points, r, max_num_neighbors=len(x), **rest)

    return _cluster_search(search, x, y, batch)


def _tree(points: np.ndarray) -> KDTree:
    return KDTree(points, leafsize=16, balanced_tree=False, compact_nodes=False)


def _by_cloud(search: Callable[..., tuple], x: Tensor, y: Tensor | None, batch: Tensor | None) -> Call:
    if batch is None:
        return lambda: search(x.numpy(), None if y is None else y.numpy(), 0)
    bounds = list(itertools.pairwise([0, *batch.bincount().cumsum(0).tolist()]))
    return lambda: [*map(np.concatenate, zip(*(search(x[a:b].numpy(), None, a) for a, b in bounds)))]


def scipy_knn(x: Tensor, y: Tensor | None, batch: Tensor | None, k: int, workers: int) -> Call:
    def search(x: np.ndarray, y: np.ndarray | None, offset: int) -> tuple:
        distances, _ = _tree(x).query(x if y is None else y, min(k + (y is None), len(x)), workers=workers)
        return np.arange(offset, offset + len(distances)).repeat(distances.shape[1]), distances.ravel()

    return _by_cloud(search, x, y, batch)


def scipy_radius(x: Tensor, y: Tensor | None, batch: Tensor | None, r: float, by_halves: bool) -> Call:
    def search(x: np.ndarray, y: np.ndarray | None, offset: int) -> tuple:
        tree = _tree(x)
        if by_halves:
            pairs = tree.query_pairs(r, output_type="ndarray")
            differences = x.take(pairs[:, 0], 0) - x.take(pairs[:, 1], 0)
            return pairs.T.ravel() + offset, np.tile(np.sqrt(np.einsum("ed,ed->e", differences, differences)), 2)
        records = (tree if y is None else _tree(y)).sparse_distance_matrix(tree, r, output_type="ndarray")
        return records["i"] + offset, records["v"]

    return _by_cloud(search, x, y, batch)

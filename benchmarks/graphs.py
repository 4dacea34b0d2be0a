"""Walks, negative samples, normalising, components, and graphs from points."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csgraph
from torch import Tensor

import sparsa
from benchmarks import graph_peers, inputs, threads
from benchmarks.elsewhere import Elsewhere
from benchmarks.harness import Contest, row

Matrix = scipy.sparse.csr_array


def _graphs(largest: float = 5e6) -> Iterator[tuple[str, Matrix]]:
    """Square matrices with positive values."""
    return ((name, abs(M)) for name, M in inputs.suite("graphs", largest=largest) if M.shape[0] == M.shape[1])


def _edges(matrix: Matrix, device: str) -> Tensor:
    return torch.from_numpy(np.stack(matrix.tocoo().coords)).to(device, torch.int64)


def _share_stored(matrix: Matrix, rows: Tensor, cols: Tensor) -> float:
    """Random results are compared by their size, and by how many of their first pairs are entries."""
    return float((matrix[rows[:10_000].tolist(), cols[:10_000].tolist()] != 0).mean())


def _walks(device: str, p: float, q: float, sizes: list[tuple[int, int]]) -> Iterator[Contest]:
    for name, matrix in _graphs(3e7 if p == q == 1 else 5e6):
        A, arrays = inputs.ours(matrix, device), [torch.from_numpy(x).long() for x in (matrix.indptr, matrix.indices)]
        with_stays = matrix + scipy.sparse.diags_array(1.0 * (np.diff(matrix.indptr) == 0))

        def validity(walks: Tensor) -> list[float]:
            return [walks.numel(), _share_stored(with_stays, walks[:500, :-1].ravel(), walks[:500, 1:].ravel())]

        for count, length in sizes:
            on_device = (starts := torch.randint(len(A), (count,))).to(device)
            peers = {"torch_cluster": Elsewhere(graph_peers.cluster_walks, *arrays, starts, length, p, q)}
            if p == q == 1:  # it has no others
                peers["pyg-lib"] = Elsewhere(graph_peers.pyg_lib_walks, *arrays, starts, length)
            yield Contest(
                f"{name}, {count} × {length}, p={p} q={q}",
                lambda: sparsa.graph.random_walk(A, on_device, length, p=p, q=q),
                peers,
                comparable={"": validity},
            )


@row("Random walks", 2.5, covers="random_walk")
def walks(device: str) -> Iterator[Contest]:
    return _walks(device, 1, 1, [(1280, 20), (20_000, 80)])


@row("node2vec's walks", 2.5)
def biased_walks(device: str) -> Iterator[Contest]:
    """With `q < 1`, torch_cluster has less to do: on a ring it turns back half the time, where a fifth is right."""
    for p, q in (0.25, 4), (2, 0.5):
        yield from _walks(device, p, q, [(1280, 20)])


@row("Negative samples", 3, covers="negative_samples", again=(3, None))
def negatives(device: str) -> Iterator[Contest]:
    from torch_geometric.utils import negative_sampling, structured_negative_sampling

    for name, matrix in inputs.suite("graphs", largest=6e5):
        A, edges = inputs.ours(matrix, device), _edges(matrix, device)

        def validity(pairs: Any) -> list[float]:
            return [len(pairs[0]), 1 + _share_stored(matrix, pairs[0], pairs[-1])]

        common = {"prepare": lambda: inputs.fresh(A), "comparable": {"": validity}, "peer_threads": 1}
        methods = ["sparse", "dense"] if len(A) < 10_000 else ["sparse"]
        for count in 1024, A.nnz:
            peers = {f"PyG, {how}": lambda how=how: negative_sampling(edges, A.shape, count, how) for how in methods}
            yield Contest(f"{name}, {count}", lambda A: sparsa.graph.negative_samples(A, count), peers, **common)
        yield Contest(
            f"{name}, one for each entry's row",
            lambda A: (edges[0], sparsa.graph.negative_samples(A, rows=edges[0])),
            {"PyG": lambda: structured_negative_sampling(edges, len(A))},
            **common,
        )


def _against_edges(device: str, ours: Callable, theirs: Callable[[Tensor, Tensor, int], tuple]) -> Iterator[Contest]:
    for name, matrix in _graphs():
        A, edges = inputs.ours(matrix, device), _edges(matrix, device)
        yield Contest(
            name,
            ours,
            {"PyG": lambda: theirs(edges, A.values, len(A))},
            lambda: inputs.fresh(A),
            {"PyG": lambda result: torch.sparse_coo_tensor(*result, A.shape)},
        )


@row("normalize, with loops", 3, covers="normalize", again=(3, None))
def normalized(device: str) -> Iterator[Contest]:
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    return _against_edges(
        device,
        lambda A: sparsa.graph.normalize(A, self_loops=True),
        lambda *graph: gcn_norm(*graph, flow="target_to_source"),
    )


@row("laplacian", covers="laplacian", again=(None, None))
def laplacians(device: str) -> Iterator[Contest]:
    from torch_geometric.utils import get_laplacian

    return _against_edges(
        device,
        lambda A: sparsa.graph.laplacian(A, "sym"),
        lambda edges, weights, nodes: get_laplacian(edges, weights, "sym", num_nodes=nodes),
    )


@row("Connected components", 1, covers="connected_components")
def components(device: str) -> Iterator[Contest]:
    for name, matrix in _graphs():
        A, wide = inputs.ours(matrix, device), matrix.astype(float)  # SciPy would convert it
        peers = {"SciPy": lambda: csgraph.connected_components(wide, directed=False)[1]}
        yield Contest(name, sparsa.graph.connected_components, peers, lambda: inputs.fresh(A))


@row("keep_largest", covers="keep_largest")
def largest(device: str) -> Iterator[Contest]:
    def by_sorting(edges: Tensor, values: Tensor, indptr: Tensor) -> Tensor:
        order = values.argsort(descending=True, stable=True)
        order = order[edges[0, order].argsort(stable=True)]
        kept = order[torch.arange(len(order), device=device) - indptr[edges[0]] < 5]
        return torch.sparse_coo_tensor(edges[:, kept], values[kept], A.shape)

    for name, matrix in _graphs(6e5):
        A, edges = inputs.ours(matrix, device), _edges(matrix, device)
        indptr = torch.from_numpy(matrix.indptr).to(device)
        peers = {"torch, by sorting": lambda: by_sorting(edges, A.values, indptr)}
        yield Contest(name, lambda A: A.keep_largest(5, 1), peers, lambda: inputs.fresh(A))


def _clouds() -> Iterator[tuple[str, Tensor, Tensor | None, Tensor | None]]:
    """Points, any queries, and any names of clouds."""
    sphere = torch.nn.functional.normalize(torch.randn(100_000, 3))
    molecules = torch.repeat_interleave(torch.randint(17, 60, (1000,)))
    cases = [
        ("1,000 in 3-d", torch.rand(1000, 3), None, None),
        ("20,000 in 3-d", torch.rand(20_000, 3), None, None),
        ("200,000 in 2-d", torch.rand(200_000, 2), None, None),
        ("100,000 on a sphere", sphere, None, None),
        ("30,000 queries of those", sphere, torch.nn.functional.normalize(torch.randn(30_000, 3)), None),
        ("32 clouds of 1,024", torch.rand(32 * 1024, 3), None, torch.arange(32).repeat_interleave(1024)),
        ("1,000 small clouds", torch.rand(len(molecules), 3), None, molecules),
        ("10,000 in 8-d", torch.randn(10_000, 8), None, None),
        ("3,000 in 64-d", torch.randn(3000, 64), None, None),
    ]
    return (case for case in cases if 16 * len(case[1]) <= inputs.LARGEST)


def _sums_by_row(result: Any) -> np.ndarray:
    """Ties may fall either way, so searches are compared by each row's sum of distances."""
    rows, distances = (result.indices[0], result.values) if isinstance(result, sparsa.SparseTensor) else result
    return np.bincount(*(torch.as_tensor(x).numpy(force=True) for x in (rows, distances)), minlength=200_000)


def _search(label: str, search: Callable, size: float, points: list, peers: dict, device: str) -> Contest:
    x, y, batch = (part if part is None else part.to(device) for part in points)
    return Contest(
        label, lambda: search(x, size, y, batch_x=batch), peers, comparable={"": _sums_by_row}, tolerance=2e-3
    )


@row("knn, k = 16", 1, covers="knn")
def nearest(device: str) -> Iterator[Contest]:
    for label, *points in _clouds():
        peers = {f"SciPy, {count} workers": graph_peers.scipy_knn(*points, 16, count) for count in {1, threads.ALL}}
        peers["torch_cluster"] = Elsewhere(graph_peers.cluster_knn, *points, 16)
        yield _search(label, sparsa.graph.knn, 16, points, peers, device)


@row("radius, for about 16 neighbours", 1, covers="radius")
def within(device: str) -> Iterator[Contest]:
    for label, *points in _clouds():
        x, y, batch = points
        cloud = x if batch is None else x[batch == 0]
        r = float(torch.cdist(cloud[:100], cloud).kthvalue(17).values.median())
        peers = {"SciPy": graph_peers.scipy_radius(*points, r, False)}
        if y is None:
            peers["SciPy, each pair once"] = graph_peers.scipy_radius(*points, r, True)
        peers["torch_cluster"] = Elsewhere(graph_peers.cluster_radius, *points, r)
        yield _search(label, sparsa.graph.radius, r, points, peers, device)

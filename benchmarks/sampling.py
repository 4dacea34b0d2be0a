"""Sampled training: neighbours against pyg-lib, subgraphs against PyG, and whole epochs against both."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

import sparsa
from benchmarks import inputs
from benchmarks.elsewhere import Elsewhere
from benchmarks.harness import Contest, row

BATCHES = 4  # in one call, so that the graph is not all in the cache from the last


def _graphs(device: str, *names: str, largest: float = 5e6) -> Iterator[tuple[str, scipy.sparse.csr_array]]:
    """The peers have no samplers for a GPU."""
    for name, matrix in inputs.suite("graphs", largest=largest) if device == "cpu" else ():
        if matrix.shape[0] == matrix.shape[1] and (not names or name in (*names, "power_law_100k")):
            yield name, matrix


def _totals(sizes: list[tuple[int, int]]) -> list[int]:
    return [sum(counts) for counts in zip(*sizes)]


def _neighbours(name: str, matrix: scipy.sparse.csr_array, size: int, fanouts: list[int], **way: bool) -> Contest:
    from benchmarks.sampled_training import pyg_lib_sampler

    A = inputs.ours(matrix, "cpu").abs()
    batches = torch.stack([torch.randperm(len(A))[:size] for _ in range(BATCHES)])
    options = {"replace": way.get("replace", False), "edge_weight": A.values if way.get("weighted") else None}
    arrays = torch.from_numpy(matrix.indptr), torch.from_numpy(matrix.indices)

    def sizes(seeds: Tensor) -> tuple[int, int]:
        sample = sparsa.graph.sample_neighbors(A, seeds, fanouts, **way)
        return len(sample.nodes), sample.adjacency.nnz

    peers = {
        f"pyg-lib {kind}": Elsewhere(pyg_lib_sampler, *(array.to(kind) for array in arrays), batches, fanouts, options)
        for kind in (torch.int64, torch.int32)
    }
    label, seeds = " ".join([f"{name}, {size} × {fanouts}", *way]), batches.unbind()
    return Contest(label, lambda: [*map(sizes, seeds)], peers, comparable={"": _totals}, tolerance=0.1, peer_threads=1)


@row("Neighbour sampling, against pyg-lib", 2.5, covers="sample_neighbors Sample")
def neighbours(device: str) -> Iterator[Contest]:
    for name, matrix in _graphs(device):
        yield _neighbours(name, matrix, 1024, [15, 10, 5])
        yield _neighbours(name, matrix, 128, [25, 10])
        if name in ("pubmed", "github", "power_law_2M"):
            yield _neighbours(name, matrix, 1024, [10, 10], replace=True)
            yield _neighbours(name, matrix, 256, [10, 10], weighted=True)


@row("Neighbour sampling on 30 million entries, against pyg-lib", 2.5, slow=True)
def neighbours_in_a_large_graph(device: str) -> Iterator[Contest]:
    for name, matrix in _graphs(device, "power_law_30M", largest=3e7):
        yield _neighbours(name, matrix, 1024, [15, 10, 5])
        yield _neighbours(name, matrix, 128, [25, 10])


@row("A.sample, against torch's sort of random keys", covers="sample")
def of_each_row(device: str) -> Iterator[Contest]:
    for name, matrix in _graphs(device, "pubmed", "github", "tolokers"):
        A, indptr = inputs.ours(matrix, device), torch.from_numpy(matrix.indptr)
        indices = A.indices
        is_early = torch.arange(A.nnz) - indptr[indices[0]] < 10

        def by_sorting() -> tuple[Tensor, Tensor]:
            kept = (indices[0] << 31 | torch.randint(2**31, (A.nnz,))).argsort()[is_early]
            return indices[:, kept], A.values[kept]

        lengths = {"ours": lambda B: B.indices[0].bincount(), "torch": lambda parts: parts[0][0].bincount()}
        yield Contest(name, lambda: A.sample(10, 1), {"torch": by_sorting}, comparable=lengths)


@row("Subgraphs, against PyG", 3, covers="subgraph")
def subgraphs(device: str) -> Iterator[Contest]:
    from torch_geometric.utils import k_hop_subgraph, subgraph

    for name, matrix in _graphs(device):
        A, count = inputs.ours(matrix, device), matrix.shape[0]
        edge_index = A.indices

        def of_pyg(nodes: Tensor, hops: int) -> tuple[Tensor, Tensor, Tensor]:
            if not hops:
                return nodes, *subgraph(nodes, edge_index, A.values, relabel_nodes=True, num_nodes=count)
            nodes, edges, _, is_kept = k_hop_subgraph(nodes, hops, edge_index, True, count, "target_to_source")
            return nodes, edges, A.values[is_kept]

        def in_place(nodes: Tensor, edges: Tensor, values: Tensor) -> scipy.sparse.coo_array:
            return scipy.sparse.coo_array((values.numpy(), tuple(nodes[edges].numpy())), matrix.shape)

        forms = {
            "ours": lambda piece: in_place(piece.nodes, piece.adjacency.indices, piece.adjacency.values),
            "PyG": lambda parts: in_place(*parts),
        }
        for size, hops in ((count // 20, 0), (count // 2, 0), (16, 2)):
            nodes = torch.randperm(count)[:size]
            ours, peers = lambda: sparsa.graph.subgraph(A, nodes, hops), {"PyG": lambda: of_pyg(nodes, hops)}
            yield Contest(f"{name}, {size} nodes, {hops} hops", ours, peers, comparable=forms)


def classification(matrix: scipy.sparse.csr_array, features: int, fanouts: list[int], hidden: int, batches: int = 10):
    """Generated features, and labels that only a node's own and its neighbours' together tell."""
    from benchmarks.sampled_training import CLASSES, Task

    random, A = torch.Generator().manual_seed(0), inputs.ours(matrix, "cpu")
    kinds = torch.randint(4, (len(A),), generator=random)
    x = torch.randn(len(A), features, generator=random) + torch.randn(4, features, generator=random)[kinds]
    around = (A.with_values(torch.ones(A.nnz)) @ torch.eye(4)[kinds]).argmax(1)
    train = torch.randperm(len(A), generator=random)[: 1024 * batches]
    return Task(x, A.indices.flip(0), (4 * kinds + around) % CLASSES, train, fanouts, hidden)


def _epochs(device: str, ours: str, *theirs: tuple[str, int]) -> Iterator[Contest]:
    """Our script, against each script and number of workers of theirs."""
    from benchmarks import sampled_training as scripts

    sizes = {"pubmed": (128, [10, 10], 64), "github": (128, [25, 10], 256), "power_law_2M": (100, [15, 10], 128)}
    for name, matrix in _graphs(device, *sizes):
        task = classification(matrix, *sizes.get(name, sizes["pubmed"]))

        @torch.no_grad()
        def accuracy(weights: dict) -> float:
            (model := sparsa.pyg.accelerate(task.model())).load_state_dict(weights)
            return np.float32((model(task.x, task.edge_index).argmax(1) == task.y).float().mean())

        make, own = scripts.weights_after_epoch, (sparsa.pyg.NeighborLoader, sparsa.pyg.accelerate)
        train = make(task, getattr(scripts, ours), 0, *own)
        peers = {
            f"PyG, {script}, {workers} workers": Elsewhere(make, task, getattr(scripts, script), workers)
            for script, workers in theirs
        }
        label = f"{name}, {task.fanouts} × {task.hidden}"
        yield Contest(label, train, peers, comparable={"": accuracy}, tolerance=0.05)


@row("A sampled GraphSAGE epoch, one plain script, against PyG with pyg-lib", 3, covers="NeighborLoader")
def plain_epochs(device: str) -> Iterator[Contest]:
    return _epochs(device, "plain", ("plain", 0))


@row("A sampled GraphSAGE epoch, one script with trim_to_layer, against PyG with pyg-lib", 3)
def trimmed_epochs(device: str) -> Iterator[Contest]:
    return _epochs(device, "trimmed", ("trimmed", 0), ("trimmed", 1))


@row("A sampled GraphSAGE epoch, both sides trimmed by hand, against PyG with pyg-lib", 3)
def tuned_epochs(device: str) -> Iterator[Contest]:
    return _epochs(device, "bipartite", ("bipartite", 0), ("bipartite_csr", 0), ("bipartite_csr", 1))

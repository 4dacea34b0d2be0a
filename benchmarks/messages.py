"""A training pass of unchanged PyG layers, accelerated and not. A case is named "graph, layer".

`python -m benchmarks.messages` prints the two figures that are no race: peak memory, and the time to compile.
"""

import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Linear, Module, ReLU, Sequential

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, peak_bytes, row

WIDTH, HEADS, EDGE_WIDTH, MOLECULES = 64, 4, 16, 128
GRAPHS = ("github", "email_enron", "blogcatalog", "tolokers")
WITH_EDGE_FEATURES = ("GINE", "GAT", "GATv2", "Transformer", "ResGated", "PNA")
WITH_ADJACENCY = ("GCN", "SAGE", "GIN")  # the others turn a sparse `adj_t` back into an edge_index
# Rounding decides which message is a maximum and on which side of a kink it lies, and PNA's variances cancel.
# tests/test_pyg_layers.py compares in float64.
TOLERANCE = 1e-2


class Graph(NamedTuple):
    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor
    grad: Tensor


def _mlp() -> Module:
    return Sequential(Linear(WIDTH, WIDTH), ReLU(), Linear(WIDTH, WIDTH))


def _layers() -> dict[str, Callable[[], Module]]:
    from torch_geometric import nn

    attention = {"in_channels": WIDTH, "out_channels": WIDTH // HEADS, "heads": HEADS, "edge_dim": EDGE_WIDTH}
    pna = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"], torch.ones(30)
    return {
        "GCN": lambda: nn.GCNConv(WIDTH, WIDTH),
        "SAGE": lambda: nn.SAGEConv(WIDTH, WIDTH),
        "GIN": lambda: nn.GINConv(_mlp()),
        "GINE": lambda: nn.GINEConv(_mlp(), edge_dim=EDGE_WIDTH),
        "GAT": lambda: nn.GATConv(**attention),
        "GATv2": lambda: nn.GATv2Conv(**attention),
        "Transformer": lambda: nn.TransformerConv(**attention),
        "ResGated": lambda: nn.ResGatedGraphConv(WIDTH, WIDTH, edge_dim=EDGE_WIDTH),
        "EdgeConv": lambda: nn.EdgeConv(Sequential(Linear(2 * WIDTH, WIDTH), ReLU())),
        "PNA": lambda: nn.PNAConv(WIDTH, WIDTH, *pna, edge_dim=EDGE_WIDTH),
    }


def _with_features(edge_index: Tensor, nodes: int, device: str) -> Graph:
    x, grad = torch.randn(2, nodes, WIDTH, device=device)
    edge_attr = torch.randn(edge_index.shape[1], EDGE_WIDTH, device=device)
    return Graph(x.requires_grad_(), edge_index.to(device), edge_attr, grad)


def _graphs(device: str, names: tuple[str, ...]) -> Iterator[tuple[str, Graph]]:
    for name, matrix in inputs.suite("graphs", largest=1.1e6):
        if name in names or not inputs.DATA:
            yield (
                name,
                _with_features(
                    torch.from_numpy(np.stack(matrix.tocoo().coords)).long(), len(matrix.indptr) - 1, device
                ),
            )


def _training_pass(name: str, layer: Module, graph: Graph, edges: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The output, and the gradient of the node features. Those of the parameters are computed too."""
    features = [graph.edge_attr] if name in WITH_EDGE_FEATURES else []
    out = layer(graph.x, graph.edge_index if edges is None else edges, *features)
    return out, torch.autograd.grad(out, [graph.x, *layer.parameters()], graph.grad)[0]


@functools.cache
def _rivals(name: str, device: str) -> tuple[Module, Module]:
    """A layer accelerated, and as it is."""
    layer = _layers()[name]().to(device)
    return sparsa.pyg.accelerate(copy.deepcopy(layer)), layer


def _peers(name: str, layer: Module, graph: Graph, at_its_best: bool) -> dict[str, Callable[[], tuple]]:
    from torch_geometric.utils import to_torch_csr_tensor

    rivals = {"PyG": lambda: _training_pass(name, layer, graph)}
    if at_its_best:
        compiled = peers.compiled(layer, graph.x, graph.edge_index, graph.edge_attr)
        rivals["PyG compiled"] = lambda: _training_pass(name, compiled, graph)
    if at_its_best and name in WITH_ADJACENCY:
        adj_t = to_torch_csr_tensor(graph.edge_index.flip(0), size=len(graph.x))
        rivals["PyG adj_t"] = lambda: _training_pass(name, layer, graph, adj_t)
    return rivals


def _contests(graphs: Iterable[tuple[str, Graph]], at_its_best: bool, is_new: bool = False) -> Iterator[Contest]:
    """With `is_new`, we meet the graph for the first time in each pass."""
    graphs = list(graphs)
    for name in _layers():
        torch.compiler.reset()
        for label, graph in graphs:
            ours, plain = _rivals(name, graph.x.device.type)

            def accelerated() -> tuple[Tensor, Tensor]:
                if is_new:
                    sparsa.clear_cache()
                return _training_pass(name, ours, graph)

            yield Contest(f"{label}, {name}", accelerated, _peers(name, plain, graph, at_its_best), tolerance=TOLERANCE)


def _batches(device: str) -> Iterator[tuple[str, Graph]]:
    for label, graphs in inputs.graph_sets():
        if label in ("MUTAG", "NCI1") or not inputs.DATA:
            starts = [0, *itertools.accumulate(nodes for _, nodes in graphs[:MOLECULES])]
            edge_index = torch.cat([edges + start for (edges, _), start in zip(graphs[:MOLECULES], starts)], 1)
            yield f"{label} × {MOLECULES}", _with_features(edge_index, starts[-1], device)


@row("An accelerated PyG layer on one graph, against eager PyG", 10, covers="propagate pyg", headline=True)
def on_one_graph(device: str) -> Iterator[Contest]:
    return _contests(_graphs(device, ("email_enron",)), at_its_best=False)


@row("An accelerated PyG layer on four graphs, against eager PyG", 10, slow=True)
def against_eager(device: str) -> Iterator[Contest]:
    return _contests(_graphs(device, GRAPHS), at_its_best=False)


@row("An accelerated PyG layer on four graphs, against PyG at its best", 3.5, 2, slow=True)
def against_the_best(device: str) -> Iterator[Contest]:
    return _contests(_graphs(device, GRAPHS), at_its_best=True)


@row("An accelerated PyG layer on new molecules, against eager PyG", 0.9)
def molecules(device: str) -> Iterator[Contest]:
    return _contests(_batches(device), at_its_best=False, is_new=True)


@row("An accelerated PyG layer on new molecules, against PyG at its best", 0.9, slow=True)
def molecules_against_the_best(device: str) -> Iterator[Contest]:
    return _contests(_batches(device), at_its_best=True, is_new=True)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    small = _with_features(torch.randint(50, (2, 200)), 50, device)
    label, graph = next(_graphs(device, ("tolokers",)))
    sparsa.propagate(sparsa.eye(50, device=device), torch.tanh, cols=small.x).sum().backward()  # loads the compiler
    print(f"{'':12}{'compiling s':>12}{'ours MB':>10}{'PyG MB':>10}{'share':>8}   (a training pass on {label})")
    for name in _layers():
        ours, eager = _rivals(name, device)
        start = time.perf_counter()
        _training_pass(name, ours, small)
        seconds = time.perf_counter() - start
        _training_pass(name, ours, graph)
        mine, theirs = (peak_bytes(lambda: _training_pass(name, layer, graph), device) / 1e6 for layer in (ours, eager))
        print(f"{name:12}{seconds:12.2f}{mine:10.0f}{theirs:10.0f}{mine / theirs:8.2f}", flush=True)


if __name__ == "__main__":
    main()

"""Sampling and sampled training as PyG's users write them. pyg-lib's environment runs this too, so it has no sparsa."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

CLASSES = 16


def pyg_lib_sampler(indptr: Tensor, cols: Tensor, batches: Tensor, fanouts: list[int], options: dict) -> Callable:
    """A call that samples around each batch of seeds, and counts the nodes and the edges."""
    from pyg_lib.sampler import neighbor_sample

    def sizes(seeds: Tensor) -> tuple[int, int]:
        rows, _, nodes, *_ = neighbor_sample(indptr, cols, seeds, fanouts, **options)
        return len(nodes), len(rows)

    seeds = batches.to(cols.dtype).unbind()
    return lambda: [*map(sizes, seeds)]


class Task(NamedTuple):
    """A graph whose nodes are to be classified, and the sizes of the model and of its batches."""

    x: Tensor
    edge_index: Tensor
    y: Tensor
    train: Tensor
    fanouts: list[int]
    hidden: int
    batch_size: int = 1024

    def model(self) -> GraphSAGE:
        return GraphSAGE(self.x.shape[1], self.hidden, len(self.fanouts), CLASSES)


def plain(model: GraphSAGE, batch: Data) -> Tensor:
    """As in PyG's own examples."""
    return model(batch.x, batch.edge_index)[: batch.batch_size]


def trimmed(model: GraphSAGE, batch: Data) -> Tensor:
    """With PyG's `trim_to_layer`."""
    hops = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes, "num_sampled_edges_per_hop": batch.num_sampled_edges}
    return model(batch.x, batch.edge_index, **hops)[: batch.batch_size]


def _by_hand(model: GraphSAGE, batch: Data, as_graph: Callable[[Tensor, int, int], Tensor]) -> Tensor:
    x = batch.x
    for hops, layer in zip(range(len(model.convs), 0, -1), model.convs):
        targets, edges = sum(batch.num_sampled_nodes[:hops]), sum(batch.num_sampled_edges[:hops])
        x = layer((x, x[:targets]), as_graph(batch.edge_index[:, :edges], targets, len(x)))
        x = x.relu() if hops > 1 else x
    return x


def bipartite(model: GraphSAGE, batch: Data) -> Tensor:
    """Each layer computes only the rows that the next one reads."""
    return _by_hand(model, batch, lambda edge_index, *_: edge_index)


def _as_csr(edge_index: Tensor, targets: int, sources: int) -> Tensor:
    indptr = torch.searchsorted(edge_index[1], torch.arange(targets + 1))
    return torch.sparse_csr_tensor(indptr, edge_index[0], torch.ones(edge_index.shape[1]), (targets, sources))


def bipartite_csr(model: GraphSAGE, batch: Data) -> Tensor:
    """Likewise, on torch's own fused mean."""
    return _by_hand(model, batch, _as_csr)


def epoch(
    task: Task,
    forward: Callable[[GraphSAGE, Data], Tensor],
    workers: int = 0,
    loader_class: type = NeighborLoader,
    convert: Callable[[Module], object] = lambda model: model,
) -> Callable[..., GraphSAGE]:
    """A call that trains a new model, by default for one epoch."""
    options = {
        "batch_size": task.batch_size,
        "shuffle": True,
        "num_workers": workers,
        "persistent_workers": workers > 0,
    }
    loader = loader_class(Data(task.x, task.edge_index, y=task.y), task.fanouts, task.train, **options)

    def train(epochs: int = 1) -> GraphSAGE:
        torch.manual_seed(0)
        convert(model := task.model())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for batch in (batch for _ in range(epochs) for batch in loader):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(forward(model, batch), batch.y[: batch.batch_size]).backward()
            optimizer.step()
        return model

    return train


def weights_after_epoch(*script: Any) -> Callable[[], dict]:
    """Likewise, with a result that another version of PyG can read."""
    train = epoch(*script)
    return lambda: train().state_dict()


def accuracy_after(task: Task, epochs: int, **script: Any) -> float:
    """The whole job: build a loader, train, and test on the nodes that were not trained on."""
    model = epoch(task, **script)(epochs)
    with torch.no_grad():
        is_right = model(task.x, task.edge_index).argmax(1) == task.y
    return float(is_right.sum() - is_right[task.train].sum()) / (len(task.y) - len(task.train))

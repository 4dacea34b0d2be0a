"""A graph isomorphism network that classifies molecules, in shuffled batches of 128."""

from collections.abc import Callable
from functools import partial

import graph_classification
import torch
from example_data import molecules
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv, global_mean_pool

import sparsa
from benchmarks import inputs
from benchmarks.jobs import OURS, Job

EPOCHS = 30
Molecules = list[tuple[Tensor, Tensor, int]]  # the edges, the kind of each atom, and the class


def load() -> Molecules:
    graphs = molecules(next(map(str, inputs.files("batches/NCI1.npz")), None))
    return [(edges.indices, kinds.clone(), label) for edges, kinds, label in graphs]


def with_sparsa(given: Molecules) -> float:
    graphs = [(sparsa.from_coo(edges, shape=(len(kinds),) * 2), kinds, label) for edges, kinds, label in given]
    return graph_classification.run(graphs, EPOCHS)


class GIN(graph_classification.GIN):
    """The example's network, in PyG's layers."""

    def __init__(self, kinds: int, classes: int) -> None:
        super().__init__(kinds, classes)
        self.layers = nn.ModuleList(map(GINConv, self.layers))

    def forward(self, kinds: Tensor, edge_index: Tensor, batch: Tensor, size: int) -> Tensor:
        x = self.embed(kinds)
        for layer in self.layers:
            x = layer(x, edge_index)
        return self.classify(global_mean_pool(x, batch, size))


def with_pyg(given: Molecules, convert: Callable[[nn.Module], nn.Module] = lambda model: model) -> float:
    graphs = [Data(kinds, edges, y=torch.tensor([label])) for edges, kinds, label in given]
    test, train = ([graphs[n] for n in part] for part in torch.randperm(len(graphs)).tensor_split([len(graphs) // 10]))
    model = GIN(max(int(graph.x.max()) for graph in graphs) + 1, max(int(graph.y) for graph in graphs) + 1)
    optimizer, training = torch.optim.Adam(model.parameters(), lr=0.005, fused=True), convert(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in DataLoader(train, 128, shuffle=True):
            optimizer.zero_grad()
            scores = training(batch.x, batch.edge_index, batch.batch, batch.num_graphs)
            nn.functional.cross_entropy(scores, batch.y).backward()
            optimizer.step()
        schedule.step()
    (batch,) = DataLoader(test, len(test))
    return (model.eval()(batch.x, batch.edge_index, batch.batch, len(test)).argmax(1) == batch.y).float().mean().item()


SCRIPTS = {
    OURS: with_sparsa,
    "PyG": with_pyg,
    "PyG compiled, 1 thread": partial(with_pyg, convert=partial(torch.compile, dynamic=True)),
}
JOB = Job("Classifying small graphs", load, SCRIPTS, "test accuracy", 0.03)

"""A PyG model trained on a whole graph. sparsa's script differs by one line."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn import Module, functional
from torch_geometric.data import Data
from torch_geometric.nn import GAT
from torch_geometric.utils import scatter

import sparsa
from benchmarks import inputs
from benchmarks.jobs import OURS, Job

EPOCHS, CLASSES = 50, 8


def load() -> Data:
    """The graph has no labels, so a node's class is the largest of some features' means over its neighbours."""
    torch.manual_seed(0)
    matrix = inputs.real_or_generated("graphs/github.npz", 37_700, 580_000)
    edge_index, x = torch.from_numpy(np.stack(matrix.tocoo().coords)).long(), torch.randn(matrix.shape[0], 64)
    y = scatter(x[edge_index[0], :CLASSES], edge_index[1], 0, len(x), "mean").argmax(1)
    train, test = torch.randperm(len(x)).chunk(2)
    return Data(x, edge_index, y=y, train=train, test=test)


def train(data: Data, convert: Callable[[Module], Module] = lambda model: model) -> float:
    model = convert(GAT(64, 64, 2, CLASSES, heads=4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        scores = model(data.x, data.edge_index)
        functional.cross_entropy(scores[data.train], data.y[data.train]).backward()
        optimizer.step()
    return (scores.argmax(1) == data.y)[data.test].float().mean().item()


SCRIPTS = {
    OURS: partial(train, convert=sparsa.pyg.accelerate),
    "PyG": train,
    "PyG compiled, 1 thread": partial(train, convert=torch.compile),  # on two, its atomic adds are far slower
}
JOB = Job("A PyG model on a whole graph", load, SCRIPTS, "test accuracy", 0.005)

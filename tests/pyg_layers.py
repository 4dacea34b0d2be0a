"""A layer with any message, and a graph to run it on."""

import torch
from test_pyg_layers import NODES, multigraph
from torch_geometric import nn

from sparsa import pyg


class Own(nn.MessagePassing):
    """A user's layer, whose message is `function(layer, x_i, x_j)`."""

    def __init__(self, function, **options):
        super().__init__(**options)
        self.function, self.lin = function, torch.nn.Linear(4, 4)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.function(self, x_i, x_j)


def product(layer, x_i, x_j):
    return x_i * x_j


def graph():
    return torch.randn(NODES, 4), multigraph()


def states(model):
    return {layer.state for layer in pyg.report(model).values()}

"""A graph attention network (Veličković et al., 2018) that classifies nodes."""

import torch
from example_data import Citations
from node_training import main, train
from torch import Tensor
from torch.nn.functional import dropout, elu, leaky_relu

import sparsa
from sparsa import SparseTensor


class GATLayer(torch.nn.Module):
    """Row `i` of the graph lists the nodes that `i` attends to. Heads are the last dimension throughout."""

    def __init__(self, features: int, width: int, heads: int, drop: float = 0.0) -> None:
        super().__init__()
        self.weight, self.target, self.source = (
            torch.nn.Parameter(torch.nn.init.xavier_uniform_(torch.empty(shape)))
            for shape in ((features, width * heads), (width, heads), (width, heads))
        )
        self.bias, self.drop = torch.nn.Parameter(torch.zeros(width * heads)), drop

    def forward(self, A: SparseTensor, x: Tensor | SparseTensor) -> Tensor:
        drop = self.drop * self.training
        h = (dropout(x, drop) @ self.weight).unflatten(1, self.source.shape)
        scores = sparsa.outer_sum(A, (h * self.target).sum(1), (h * self.source).sum(1))
        # On the values, so that each parallel edge keeps a score of its own.
        weights = scores.with_values(leaky_relu(scores.values, 0.2)).softmax(1)
        return sparsa.bspmm(weights.with_values(dropout(weights.values, drop)), dropout(h, drop)).flatten(1) + self.bias


class GAT(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = GATLayer(features, 8, 8, drop=0.6), GATLayer(64, classes, 1, drop=0.6)

    def forward(self, A: SparseTensor, x: SparseTensor) -> Tensor:
        return self.second(A, elu(self.first(A, x)))


def run(data: Citations, epochs: int = 500, compile: bool = False) -> float:
    model = GAT(data.features.shape[1], int(data.labels.max()) + 1).to(data.labels.device)
    if compile:
        model.compile(fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)
    return train(model, optimizer, data.edges + sparsa.eye(len(data.edges), device=data.edges.device), data, epochs)


if __name__ == "__main__":
    main(run, __doc__, epochs=500)

"""A two-layer graph convolutional network (Kipf and Welling, 2017) that classifies nodes."""

import torch
from example_data import Citations
from node_training import main, train
from torch import Tensor
from torch.nn.functional import dropout

import sparsa
from sparsa import SparseTensor


def normalised(edges: SparseTensor) -> SparseTensor:
    """As `GCNConv` has it: a node gets a loop unless it has one."""
    A = edges + sparsa.diag((edges.diagonal().to_dense() == 0).to(edges.dtype))
    scale = A.sum(1).rsqrt()
    return scale[:, None] * A * scale


class GCN(torch.nn.Module):
    def __init__(self, features: int, classes: int, hidden: int = 16) -> None:
        super().__init__()
        self.first = torch.nn.Parameter(torch.nn.init.xavier_uniform_(torch.empty(features, hidden)))
        self.second = torch.nn.Parameter(torch.nn.init.xavier_uniform_(torch.empty(hidden, classes)))

    def forward(self, A: SparseTensor, x: SparseTensor) -> Tensor:
        hidden = (A @ (dropout(x, 0.5, self.training) @ self.first)).relu()
        return A @ (dropout(hidden, 0.5, self.training) @ self.second)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([{"params": self.first, "weight_decay": 5e-4}, {"params": self.second}], lr=0.01)


def run(data: Citations, epochs: int = 200, compile: bool = False) -> float:
    model = GCN(data.features.shape[1], int(data.labels.max()) + 1).to(data.labels.device)
    if compile:
        model.compile(fullgraph=True)
    return train(model, model.optimizer(), normalised(data.edges), data, epochs)


if __name__ == "__main__":
    main(run, __doc__, epochs=200)

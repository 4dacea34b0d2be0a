"""A graph isomorphism network (Xu et al., 2019) that classifies graphs of different sizes."""

import argparse

import torch
from example_data import molecules
from torch import Tensor, nn
from tqdm import trange

import sparsa
from sparsa import SparseTensor

Graphs = list[tuple[SparseTensor, Tensor, int]]


class GIN(nn.Module):
    def __init__(self, kinds: int, classes: int, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.embed, self.classify = nn.Embedding(kinds, width), nn.Linear(width, classes)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
            for _ in range(depth)
        )

    def forward(self, A: SparseTensor, means: SparseTensor, kinds: Tensor) -> Tensor:
        """`A` has a loop at each node, and row `g` of `means` averages the nodes of graph `g`."""
        x = self.embed(kinds)
        for layer in self.layers:
            x = layer(A @ x)
        return self.classify(means @ x)


def run(graphs: Graphs, epochs: int, device: str = "cpu") -> float:
    """The accuracy on a tenth of the graphs, after training on the rest. A batch is cut out of one large graph."""
    edges, kinds_of_each, labels_of_each = zip(*graphs)
    kinds, labels = torch.cat(kinds_of_each).to(device), torch.tensor(labels_of_each, device=device)
    whole = (sparsa.block_diag(edges) + sparsa.eye(len(kinds))).to(device)
    members = sparsa.from_csr(torch.tensor([0, *map(len, edges)]).cumsum(0), torch.arange(len(kinds))).to(device)
    members = members / members.sum(1, keepdim=True)

    def scores(chosen: Tensor) -> Tensor:
        means, nodes = members[chosen].compact(1)
        return model(sparsa.graph.subgraph(whole, nodes).adjacency, means, kinds[nodes])

    test, train = torch.randperm(len(graphs)).to(device).tensor_split([len(graphs) // 10])
    model = GIN(int(kinds.max()) + 1, int(labels.max()) + 1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in (progress := trange(epochs, leave=False, disable=None)):
        for chosen in train[torch.randperm(len(train))].split(128):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(scores(chosen), labels[chosen])).backward()
            optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    model.eval()
    return (scores(test).argmax(1) == labels[test]).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILE", help="a set of graphs such as NCI1.npz; by default a generated one")
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)
    accuracy = run(molecules(options.data), options.epochs, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"test accuracy: {accuracy:.1%}")

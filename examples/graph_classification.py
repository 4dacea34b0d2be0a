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

    def forward(self, graphs: list[SparseTensor], kinds: Tensor) -> Tensor:
        A, x = sparsa.block_diag(graphs).to(kinds.device), self.embed(kinds)
        for layer in self.layers:
            x = layer(x + A @ x)
        return self.classify(sparsa.pool(x, graphs, "mean"))


def run(graphs: Graphs, epochs: int, device: str = "cpu") -> float:
    """The accuracy on a tenth of the graphs, after training on the rest."""

    def collate(items: Graphs) -> tuple:
        edges, kinds, labels = zip(*items)
        return list(edges), torch.cat(kinds).to(device), torch.tensor(labels, device=device)

    train, test = torch.utils.data.random_split(graphs, [0.9, 0.1])
    model = GIN(max(int(kinds.max()) for _, kinds, _ in graphs) + 1, max(label for *_, label in graphs) + 1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in (progress := trange(epochs, leave=False, disable=None)):
        for *batch, labels in torch.utils.data.DataLoader(train, 128, shuffle=True, collate_fn=collate):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(*batch), labels)).backward()
            optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    *batch, labels = collate(list(test))
    return (model.eval()(*batch).argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILE", help="a set of graphs such as NCI1.npz; by default a generated one")
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)
    accuracy = run(molecules(options.data), options.epochs, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"test accuracy: {accuracy:.1%}")

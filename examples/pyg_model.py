"""An ordinary PyG script, run as it is and with one more line: `sparsa.pyg.accelerate(model)`."""

import argparse
import statistics
import time

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import GATv2Conv

import sparsa


class Network(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first = GATv2Conv(features, 16, heads=4)
        self.second = GATv2Conv(64, classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        hidden = torch.nn.functional.elu(self.first(x, edge_index))
        return self.second(torch.nn.functional.dropout(hidden, 0.5, self.training), edge_index)


def generated(nodes: int, classes: int = 5, degree: int = 30) -> Data:
    """Nodes that tend to link within their class, and whose noisy features hint at it."""
    torch.manual_seed(0)
    y = torch.arange(nodes) % classes
    sources, targets = torch.randint(nodes - nodes % classes, (2, degree * nodes))
    sources = torch.where(torch.rand(len(sources)) < 0.4, sources - y[sources] + y[targets], sources)
    x = torch.randn(nodes, 32) + 0.15 * torch.randn(classes, 32)[y]
    train, test = torch.arange(nodes).tensor_split([nodes // 5])
    return Data(x, torch.stack([sources, targets]), y=y, train=train, test=test)


def read(path: str) -> Data:
    file = np.load(path)
    x = sparsa.from_csr(file["feat_indptr"], file["feat_indices"], file["feat_data"], file["feat_shape"]).to_dense()
    row, col, y, train, test = (torch.tensor(file[name]).long() for name in "row col labels train_idx test_idx".split())
    return Data(x.float(), torch.stack([col, row]), y=y, train=train, test=test)


def megabytes_kept(model: Network, data: Data) -> float:
    """The memory that a forward pass keeps for the backward pass."""
    sizes = {}

    def count(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model.train()(data.x, data.edge_index)
    return sum(sizes.values()) / 1e6


def run(data: Data, epochs: int, accelerated: bool) -> Network:
    torch.manual_seed(0)
    model = Network(data.num_features, int(data.y.max()) + 1).to(data.x.device)
    if accelerated:
        sparsa.pyg.accelerate(model)  # the one line
    optimizer, seconds = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4), []
    for _ in range(epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(data.x, data.edge_index)[data.train], data.y[data.train])
        loss.backward()
        optimizer.step()
        loss.item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        accuracy = (model.eval()(data.x, data.edge_index).argmax(1) == data.y)[data.test].float().mean()
    print(
        f"{'accelerated' if accelerated else 'PyG':12}{statistics.median(seconds) * 1e3:8.1f} ms an epoch"
        f"{megabytes_kept(model, data):8.1f} MB of memory kept for gradients   test accuracy: {accuracy:.1%}"
    )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILE", help="a citation graph such as cora.npz; by default a generated one")
    parser.add_argument("--nodes", type=int, default=10_000, help="of the generated graph")
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    data = read(options.data) if options.data else generated(options.nodes)
    data = data.to("cuda" if torch.cuda.is_available() else "cpu")
    run(data, options.epochs, accelerated=False)
    print(sparsa.pyg.report(run(data, options.epochs, accelerated=True)))


if __name__ == "__main__":
    main()

"""GraphSAGE on sampled batches: a PyG script with another import of its loader, and one more line."""

import argparse

import torch
from pyg_model import generated, read
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from tqdm import tqdm

from sparsa.pyg import NeighborLoader, accelerate


def run(data: Data, fanouts: list[int], batch_size: int, epochs: int, workers: int = 0) -> float:
    """The accuracy on the test nodes. The graph stays in the CPU's memory, and only batches go to a GPU."""
    device, graph = "cuda" if torch.cuda.is_available() else "cpu", Data(data.x, data.edge_index, y=data.y)
    model = accelerate(GraphSAGE(data.num_features, 64, len(fanouts), int(data.y.max()) + 1, dropout=0.2)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

    def scores_and_labels(batch: Data) -> tuple[torch.Tensor, torch.Tensor]:
        batch = batch.to(device)
        return model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]  # the seeds come first

    loader = NeighborLoader(graph, fanouts, data.train, batch_size=batch_size, shuffle=True, num_workers=workers)
    with tqdm(total=epochs * len(loader), unit="batch", leave=False, disable=None) as progress:
        for epoch in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(*scores_and_labels(batch))
                loss.backward()
                optimizer.step()
                progress.set_postfix(epoch=epoch + 1, loss=f"{loss.item():.3f}", refresh=False)
                progress.update()

    model.eval()
    batches, right = NeighborLoader(graph, [-1] * len(fanouts), data.test, batch_size=8 * batch_size), 0
    with torch.no_grad():
        for scores, labels in map(scores_and_labels, tqdm(batches, "testing", leave=False, disable=None)):
            right += int((scores.argmax(1) == labels).sum())
    return right / len(data.test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILE", help="a citation graph such as cora.npz; by default a generated one")
    parser.add_argument("--nodes", type=int, default=50_000, help="of the generated graph")
    parser.add_argument(
        "--fanouts", type=int, nargs="+", default=[15, 10], help="the neighbours to draw for each layer"
    )
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(0)
    data = read(options.data) if options.data else generated(options.nodes)
    print(f"test accuracy: {run(data, options.fanouts, options.batch_size, options.epochs, options.workers):.1%}")


if __name__ == "__main__":
    main()

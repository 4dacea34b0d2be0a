"""The training loop and command line that the node classifiers share."""

import argparse
import statistics
from collections.abc import Callable

import torch
from example_data import Citations, citations
from tqdm import trange

from sparsa import SparseTensor


def train(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, graph: SparseTensor, data: Citations, epochs: int
) -> float:
    """The test accuracy at the epoch with the least validation loss."""
    best = float("inf"), 0.0
    for _ in (progress := trange(epochs, leave=False, disable=None)):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            model.train()(graph, data.features)[data.train], data.labels[data.train]
        )
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            scores = model.eval()(graph, data.features)
        accuracy = (scores[data.test].argmax(1) == data.labels[data.test]).float().mean().item()
        best = min(best, (torch.nn.functional.cross_entropy(scores[data.val], data.labels[data.val]).item(), accuracy))
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return best[1]


def main(run: Callable[[Citations, int, bool], float], description: str | None, epochs: int) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", metavar="FILE", help="a citation graph such as cora.npz; by default a generated one")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    data, accuracies = citations(options.data, "cuda" if torch.cuda.is_available() else "cpu"), []
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        accuracies.append(run(data, options.epochs, options.compile))
    print(f"test accuracy: {statistics.mean(accuracies):.1%}")

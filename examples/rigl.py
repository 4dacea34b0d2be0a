"""Train a network that is sparse from the start, by dropping and growing weights (RigL, Evci et al. 2020).

Every so often each layer drops its smallest weights, and grows as many where the loss would fall fastest. Only that
choice needs a gradient for absent weights. It is made for a band of rows at a time, and none of it is kept.
"""

import argparse
import math

import torch
from torch import Tensor, nn
from tqdm import trange

import sparsa
from sparsa.nn import SparseLinear

BAND = 256  # rows


def steepest_absent(kept: sparsa.SparseTensor, x: Tensor, slopes: Tensor, count: int) -> Tensor:
    """The `count` positions outside `kept` at which the gradient `slopes.T @ x` is largest, in row-major numbers."""
    best, places = x.new_empty(0), x.new_empty(0, dtype=torch.int64)
    for start in range(0, kept.shape[0], BAND):
        scores = (slopes[:, start : start + BAND].T @ x).abs()
        scores[tuple(kept[start : start + BAND].indices)] = -1
        top = scores.flatten().topk(min(count, scores.numel()))
        best, places = torch.cat([best, top.values]), torch.cat([places, top.indices + start * kept.shape[1]])
        best, chosen = best.topk(min(count, len(best)))
        places = places[chosen]
    return places


@torch.no_grad()
def drop_and_grow(
    layer: SparseLinear, x: Tensor, slopes: Tensor, share: float, optimizer: torch.optim.Optimizer
) -> None:
    """`x` is the layer's input, and `slopes` the gradient of its output."""
    weight = layer.weight()
    count = int(share * weight.nnz)
    kept = weight.select_entries(weight.values.abs().topk(weight.nnz - count).indices)
    grown = torch.stack(torch.unravel_index(steepest_absent(kept, x, slopes, count), weight.shape))
    indices = torch.cat([kept.indices, grown], 1)
    layer.weight.rewire(sparsa.from_coo(indices, weight.values, weight.shape).coalesce().pattern, optimizer)


def train(model: nn.Sequential, x: Tensor, labels: Tensor, steps: int, every: int | None) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    last_rewiring = 0.75 * steps
    for step in trange(1, steps + 1, leave=False, disable=None):
        batch = torch.randint(len(x), (256,))
        activations = [x[batch]]
        for module in model:
            activations.append(module(activations[-1]))
        loss = nn.functional.cross_entropy(activations[-1], labels[batch])
        if every and step % every == 0 and step < last_rewiring:
            share = 0.15 * (1 + math.cos(math.pi * step / last_rewiring))
            for layer, inputs, slopes in zip(model, activations, torch.autograd.grad(loss, activations[1:])):
                if isinstance(layer, SparseLinear):
                    drop_and_grow(layer, inputs, slopes, share, optimizer)
        else:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def network(density: float) -> nn.Sequential:
    first, second = (SparseLinear(sparsa.random(shape, density).pattern) for shape in ((512, 256), (512, 512)))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Linear(512, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--density", type=float, default=0.02)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=25, help="steps between rewirings")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x = torch.randn(22_000, 256)
        labels = (x[:, :16] @ torch.randn(16, 10)).argmax(1)  # the wiring has to find the inputs that matter
        for name, every in (("fixed", None), ("rewired", options.every)):
            torch.manual_seed(1)
            model = network(options.density)
            train(model, x[2000:], labels[2000:], options.steps, every)
            accuracy = (model(x[:2000]).argmax(1) == labels[:2000]).float().mean()
            print(f"{name:8} {sum(each.numel() for each in model.parameters()):,} weights  accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()

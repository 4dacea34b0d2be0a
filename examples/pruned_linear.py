"""Train a dense network, prune its hidden layers to 10% of their weights, and go on training them as sparse layers."""

import argparse
import timeit

import torch
from torch import Tensor, nn
from tqdm import trange

import sparsa


def pruned(layer: nn.Linear, density: float, block: int) -> sparsa.nn.SparseLinear:
    """Keep the blocks with the largest weights."""
    strength = nn.functional.avg_pool2d(layer.weight.detach().abs()[None], block)[0]
    is_kept = strength > strength.quantile(1 - density)
    with torch.no_grad():
        layer.weight *= is_kept.repeat_interleave(block, 0).repeat_interleave(block, 1)
    return sparsa.nn.SparseLinear(layer, blocksize=(block, block) if block > 1 else None)


def train(model: nn.Module, x: Tensor, labels: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in trange(steps, leave=False, disable=None):
        batch = torch.randint(len(x), (256,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), labels[batch]).backward()
        optimizer.step()


@torch.no_grad()
def report(name: str, model: nn.Module, x: Tensor, labels: Tensor) -> None:
    accuracy = (model(x).argmax(1) == labels).float().mean()
    seconds = min(timeit.repeat(lambda: model(x).sum().item(), number=1, repeat=5))
    weights = sum(parameter.numel() for parameter in model.parameters())
    print(f"{name:10} {weights:9,} weights  {seconds * 1e3:6.1f} ms  accuracy {accuracy:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument(
        "--block", type=int, default=1, choices=[1, 2, 4, 8, 16, 32, 64], help="prune squares of this size"
    )
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x = torch.randn(22_000, 32)
        labels = ((x @ torch.randn(32, 16)).relu() @ torch.randn(16, 10)).argmax(1)
        seen, unseen = (x[2000:], labels[2000:]), (x[:2000], labels[:2000])
        hidden = [module for _ in range(2) for module in (nn.Linear(1024, 1024), nn.ReLU())]
        model = nn.Sequential(nn.Linear(32, 1024), nn.ReLU(), *hidden, nn.Linear(1024, 10))
        train(model, *seen, options.steps)
        report("dense", model, *unseen)
        for position in (2, 4):
            model[position] = pruned(model[position], options.density, options.block)
        report("pruned", model, *unseen)
        train(model, *seen, options.steps)
        report("retrained", model, *unseen)


if __name__ == "__main__":
    main()

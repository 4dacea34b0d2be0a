"""The GCN of gcn.py, with the graph and its features split by rows over processes.

torchrun --nproc-per-node 2 examples/distributed_gcn.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from example_data import Citations, citations
from gcn import GCN, normalised
from torch.distributed.tensor import DTensor, distribute_module
from torch.nn.functional import cross_entropy, dropout
from tqdm import trange

from sparsa.distributed import ShardedTensor, from_local, own_rows, shard


class ShardedGCN(GCN):
    def forward(self, A: ShardedTensor, x: ShardedTensor) -> DTensor:
        hidden = (A @ (x.with_values(dropout(x.values, 0.5, self.training)) @ self.first)).relu()
        return A @ (from_local(dropout(hidden.to_local(), 0.5, self.training)) @ self.second)


def run(data: Citations, epochs: int = 200, seed: int = 0) -> float:
    """The test accuracy at the epoch with the least validation loss."""
    A, x, own = shard(normalised(data.edges)), shard(data.features), own_rows(len(data.labels))
    labels = data.labels[own]
    train, val, test = (nodes[(nodes >= own.start) & (nodes < own.stop)] - own.start for nodes in data[3:])
    torch.manual_seed(seed)
    model = distribute_module(ShardedGCN(x.shape[1], int(data.labels.max()) + 1), A.pattern.mesh)
    torch.manual_seed(seed + 1000 * dist.get_rank())  # each rank drops other features
    optimizer, best = model.optimizer(), (float("inf"), 0.0)
    for _ in trange(epochs, leave=False, disable=None if dist.get_rank() == 0 else True):
        optimizer.zero_grad()
        # Each rank differentiates its own part of the loss, and the parts of the gradients add up.
        (
            cross_entropy(model.train()(A, x).to_local()[train], labels[train], reduction="sum") / len(data.train)
        ).backward()
        optimizer.step()
        with torch.no_grad():
            scores = model.eval()(A, x).to_local()
        totals = torch.stack(
            [cross_entropy(scores[val], labels[val], reduction="sum"), (scores[test].argmax(1) == labels[test]).sum()]
        )
        dist.all_reduce(totals)
        best = min(best, tuple(totals.tolist()))
    return best[1] / len(data.test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILE", help="a citation graph such as cora.npz; by default a generated one")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    data = citations(options.data, device)
    accuracy = sum(run(data, options.epochs, seed) for seed in range(options.seeds)) / options.seeds
    if dist.get_rank() == 0:
        print(f"test accuracy: {accuracy:.1%}")
    dist.barrier()
    dist.destroy_process_group()

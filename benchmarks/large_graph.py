"""`python -m benchmarks.large_graph [ENTRIES]`: sampled training on a generated graph, by default of 100 million edges.

It should fit in 8 GB, and a batch should take at most 3 times as long as on a graph a hundredth as large.
"""

import resource
import statistics
import sys
import time

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import sparsa

DEGREE, FEATURES, CLASSES = 25, 64, 8
BATCH, FANOUTS, STEPS = 256, [10, 5], 200  # small enough to be about as large on the small graph


def generated(entries: int) -> Data:
    """Unsorted edges, whose targets are uniform and whose sources follow a power law."""
    nodes, edge_index = entries // DEGREE, torch.empty(2, entries, dtype=torch.int64)
    names = torch.randperm(nodes)
    for sources, targets in edge_index.split(1 << 22, 1):
        sources.copy_(names[(nodes * torch.rand(len(sources), dtype=torch.float64) ** 1.5).long()])
        targets.random_(nodes)
    x = torch.randn(nodes, FEATURES)
    return Data(x, edge_index, y=x[:, :CLASSES].argmax(1))


def seconds_a_batch(entries: int) -> tuple[float, float]:
    """The median time to load a batch, and to load and train on one."""
    data, start = generated(entries), time.perf_counter()
    loader = sparsa.pyg.NeighborLoader(data, FANOUTS, batch_size=BATCH, shuffle=True, drop_last=True)
    print(f"{entries:,} edges among {data.num_nodes:,} nodes: a loader in {time.perf_counter() - start:.1f} s")
    model = sparsa.pyg.accelerate(GraphSAGE(FEATURES, 64, len(FANOUTS), CLASSES))
    optimizer, steps = torch.optim.Adam(model.parameters(), lr=0.01), []
    batches = (batch for _ in range(STEPS) for batch in loader)
    for _ in range(STEPS):
        start = time.perf_counter()
        batch, loaded = next(batches), time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch.x, batch.edge_index)[:BATCH], batch.y[:BATCH])
        loss.backward()
        optimizer.step()
        steps.append((loaded - start, time.perf_counter() - start, batch.num_nodes, batch.num_edges))
    loading, whole, nodes, edges = map(statistics.median, zip(*steps))
    print(
        f"  a batch of {nodes:,.0f} nodes and {edges:,.0f} edges takes {whole * 1e3:.2f} ms, "
        f"{loading * 1e3:.2f} of them to load; last loss {loss.item():.2f}"
    )
    return loading, whole


def main(entries: int = 100_000_000) -> None:
    torch.manual_seed(0)
    small, large = seconds_a_batch(entries // 100), seconds_a_batch(entries)
    print(f"A batch takes {large[1] / small[1]:.2f}× as long, and its loading {large[0] / small[0]:.2f}× (at most 3)")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB (at most 8)")


if __name__ == "__main__":
    main(*(int(float(argument)) for argument in sys.argv[1:]))

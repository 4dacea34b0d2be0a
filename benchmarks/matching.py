"""Graph matching, from the edges' scores to the solver's."""

from collections.abc import Iterator

import torch

from benchmarks import inputs
from benchmarks.harness import Contest, row


def _contests(nodes: int, device: str) -> Iterator[Contest]:
    import pygmtools
    from graph_matching import generated, similar_lengths
    from matching_solvers import affinity, assignments, delaunay_edges, rrwm, spectral, triangulate

    pair, is_pair = generated(nodes, noise=0.5), torch.ones(1, nodes, nodes, dtype=torch.bool)
    graphs, edges = (
        [triangulate([points]) for points in pair[:2]],
        [delaunay_edges(points).T[None] for points in pair[:2]],
    )

    def ours(solver: object, first: object, second: object) -> torch.Tensor:
        K = affinity(
            first,
            second,
            torch.zeros(is_pair.shape),
            similar_lengths(first.lengths[:, :, None], second.lengths[:, None]),
        )
        return assignments(solver(K, is_pair), is_pair)[0][1]

    def theirs(solver: object) -> torch.Tensor:
        features, counts = [graph.lengths[..., None] for graph in graphs], [torch.tensor([nodes])] * 2
        K = pygmtools.utils.build_aff_mat(
            None, features[0], edges[0], None, features[1], edges[1], counts[0], None, counts[1], None,
            edge_aff_fn=lambda a, b: similar_lengths(a, b.mT), backend="pytorch",
        )  # fmt: skip
        return assignments(solver(K, *counts, backend="pytorch"), is_pair)[0][1]

    for solver, rival in ((spectral, pygmtools.sm), (rrwm, pygmtools.rrwm)) if device == "cpu" else ():
        yield Contest(
            solver.__name__, lambda *graphs: ours(solver, *graphs), {"pygmtools": lambda: theirs(rival)},
            prepare=lambda: tuple(triangulate([points]) for points in pair[:2]),  # new patterns, with no plans
        )  # fmt: skip


@row("Graph matching at 30 nodes, against pygmtools", 1)
def small(device: str) -> Iterator[Contest]:
    return _contests(30, device)


@row("Graph matching at 100 nodes, against pygmtools", 10)
def large(device: str) -> Iterator[Contest]:
    return _contests(100, device) if inputs.LARGEST > 3e5 else iter(())

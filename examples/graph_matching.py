"""Match the points of two drawings by the lengths of their Delaunay edges, with a sparse affinity matrix."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import Delaunay
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange

import sparsa
from sparsa.matching import affinity, hungarian, ipfp, rrwm, spectral


class Pair(NamedTuple):
    first: Tensor
    second: Tensor
    partners: Tensor  # of each point of `first`, in `second`


def shuffled(first: Tensor, second: Tensor) -> Pair:
    order = torch.randperm(len(second))
    return Pair(first, second[order], order.argsort())


def generated(nodes: int, noise: float = 2.0) -> Pair:
    """Random points, and the same turned and shaken."""
    points = torch.rand(nodes, 2) * 70 * nodes**0.5
    return shuffled(points, points @ torch.tensor([[0.96, 0.28], [-0.28, 0.96]]) + noise * torch.randn(nodes, 2))


def frame_pairs(path: str, gap: int) -> list[Pair]:
    frames = torch.from_numpy(np.load(path)["points"]).float()
    return [shuffled(first, second) for first, second in zip(frames, frames[gap:])]


def similar_lengths(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square_().div_(-2500).exp_()


class LearnedAffinity(nn.Module):
    """A Gaussian in the difference of two lengths, whose width and offset are learned."""

    def __init__(self) -> None:
        super().__init__()
        self.log_width, self.offset = nn.Parameter(torch.tensor(7.0)), nn.Parameter(torch.tensor(0.0))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return (-((first - second + self.offset) / self.log_width.exp()).square()).exp()


def delaunay_edges(points: Tensor) -> Tensor:
    """`(2, edges)`, in both directions."""
    return sparsa.from_csr(*Delaunay(points.numpy()).vertex_neighbor_vertices).indices


def triangulate(point_sets: list[Tensor]) -> tuple[sparsa.SparseTensor, Tensor, list[int]]:
    """A batch of graphs, padded to the largest; the lengths of their edges; and their sizes."""
    edges, sizes = [delaunay_edges(points) for points in point_sets], [len(points) for points in point_sets]
    lengths = [(points[i] - points[j]).norm(dim=1) for points, (i, j) in zip(point_sets, edges)]
    graphs = sparsa.stack([sparsa.from_coo(indices, shape=(max(sizes),) * 2) for indices in edges])
    return graphs, pad_sequence(lengths, batch_first=True), sizes


def solve(pairs: list[Pair], solver: Callable, edge_affinity: Callable) -> tuple[Tensor, list[int], list[int]]:
    """The scores `(batch, n1, n2)`, and the sizes of each pair."""
    A1, lengths1, n1 = triangulate([pair.first for pair in pairs])
    A2, lengths2, n2 = triangulate([pair.second for pair in pairs])
    K = affinity(A1, A2, None, edge_affinity(lengths1[:, :, None], lengths2[:, None]))
    return solver(K, n1, n2), n1, n2


@torch.no_grad()
def match(pairs: list[Pair], solver: Callable, edge_affinity: Callable = similar_lengths) -> tuple[list[Tensor], float]:
    """The matches of each pair, and the share of them that is right."""
    matches = [X.nonzero().T for X in hungarian(*solve(pairs, solver, edge_affinity))]
    return matches, torch.cat([pair.partners[i] == j for pair, (i, j) in zip(pairs, matches)]).float().mean().item()


def train(model: nn.Module, pairs: list[Pair], steps: int) -> None:
    """Raise the scores of the true partners, through the solver and the sparse products that build its matrix."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.15)
    for _ in trange(steps, leave=False, disable=None):
        batch = [pairs[n] for n in torch.randperm(len(pairs))[:4]]
        scores, *_ = solve(batch, partial(rrwm, steps=5, sharpness=10), model)
        right = torch.cat([x[torch.arange(len(pair.first)), pair.partners] for x, pair in zip(scores, batch)])
        optimizer.zero_grad()
        (right + 1e-6).log().mean().neg().backward()
        optimizer.step()


def draw(pair: Pair, matches: Tensor, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 5), layout="tight")
    axes = figure.subplots()
    second = pair.second - pair.second.amin(0) + torch.stack([1.1 * pair.first[:, 0].max(), pair.first[:, 1].min()])
    for points in (pair.first, second):
        axes.plot(
            *points[delaunay_edges(points)].permute(2, 0, 1).numpy(), "o-", color="0.6", markersize=3, linewidth=0.7
        )
    for i, j in matches.T:
        axes.plot(
            *torch.stack([pair.first[i], second[j]]).T,
            color="tab:blue" if pair.partners[i] == j else "tab:red",
            linewidth=0.7,
        )
    axes.set(aspect="equal", title="Right matches in blue, wrong ones in red")
    axes.set_axis_off()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", metavar="FILE", help="frames of points such as cmu_house.npz; by default generated pairs"
    )
    parser.add_argument("--gap", type=int, default=50, help="between the frames of a pair")
    parser.add_argument("--nodes", type=int, help="match one generated pair of this size")
    parser.add_argument(
        "--train", type=int, nargs="?", const=30, default=0, metavar="STEPS", help="learn the edge affinity"
    )
    parser.add_argument("--picture", default="match.png", metavar="FILE")
    options = parser.parse_args()
    torch.manual_seed(0)
    sizes = [options.nodes] if options.nodes else range(20, 52, 2)
    pairs = frame_pairs(options.data, options.gap) if options.data else [generated(nodes) for nodes in sizes]
    if not pairs:
        parser.error(f"{options.data} has no two frames {options.gap} apart")
    edge_affinity: Callable = similar_lengths
    if options.train:
        edge_affinity, held_out = LearnedAffinity(), pairs[1::2] or pairs
        print(f"before training: {match(held_out, rrwm, edge_affinity)[1]:.3f}")
        train(edge_affinity, pairs[::2], options.train)
        pairs = held_out
    for solver in (spectral, ipfp, rrwm):
        matches, accuracy = match(pairs, solver, edge_affinity)
        print(f"{solver.__name__} accuracy: {accuracy:.3f}")
    draw(pairs[0], matches[0], options.picture)
    print(f"wrote {options.picture}")


if __name__ == "__main__":
    main()

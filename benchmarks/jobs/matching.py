"""The frames of the CMU house, 10 to 100 apart, matched by reweighted random walks."""

from functools import partial

import graph_matching
import pygmtools
import torch
from graph_matching import Pair, similar_lengths
from scipy.spatial import Delaunay
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import inputs
from benchmarks.jobs import OURS, Job
from sparsa.matching import rrwm


def load() -> list[Pair]:
    torch.manual_seed(0)
    frames = [str(path) for path in inputs.files("matching/cmu_house.npz")]
    pairs = [pair for path in frames for gap in range(10, 101, 10) for pair in graph_matching.frame_pairs(path, gap)]
    return pairs or [graph_matching.generated(30) for _ in range(560)]


def _batches(pairs: list[Pair], size: int) -> list[list[Pair]]:
    return [pairs[start : start + size] for start in range(0, len(pairs), size)]


def with_sparsa(pairs: list[Pair]) -> float:
    return sum(graph_matching.match(batch, rrwm)[1] * len(batch) for batch in _batches(pairs, 16)) / len(pairs)


def _graphs(point_sets: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The lengths of the edges, their ends, and the numbers of nodes and of edges."""
    edges = []
    for points in point_sets:
        indptr, cols = map(torch.from_numpy, Delaunay(points.numpy()).vertex_neighbor_vertices)
        edges.append(torch.stack([torch.repeat_interleave(indptr.diff()), cols], 1).long())
    lengths = [(x[ends[:, 0]] - x[ends[:, 1]]).norm(dim=1, keepdim=True) for x, ends in zip(point_sets, edges)]
    counts = (torch.tensor([*map(len, items)]) for items in (point_sets, edges))
    return pad_sequence(lengths, True), pad_sequence(edges, True), *counts


def with_pygmtools(pairs: list[Pair], size: int) -> float:
    pygmtools.set_backend("pytorch")
    right = []
    for batch in _batches(pairs, size):
        first, second, partners = map(list, zip(*batch))
        (lengths1, ends1, n1, e1), (lengths2, ends2, n2, e2) = _graphs(first), _graphs(second)
        K = pygmtools.utils.build_aff_mat(
            None, lengths1, ends1, None, lengths2, ends2, n1, e1, n2, e2,
            edge_aff_fn=lambda a, b: similar_lengths(a, b.mT),
        )  # fmt: skip
        right.append(pygmtools.hungarian(pygmtools.rrwm(K, n1, n2), n1, n2).argmax(2) == torch.stack(partners))
    return torch.cat(right).float().mean().item()


SCRIPTS = {OURS: with_sparsa} | {f"pygmtools, {n} at a time": partial(with_pygmtools, size=n) for n in (4, 16)}
JOB = Job("Graph matching", load, SCRIPTS, "share of points matched", 0.005)

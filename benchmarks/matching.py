"""Graph matching: the whole job, from two lists of edges to the assignment; and linear assignment alone."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import sparsa
from benchmarks import inputs
from benchmarks.harness import Contest, row


def _whole_jobs(nodes: int, device: str) -> Iterator[Contest]:
    import pygmtools
    from graph_matching import delaunay_edges, generated, similar_lengths

    from sparsa.matching import affinity, hungarian, ipfp, rrwm, spectral

    if device != "cpu":
        return
    for noise in (0.5, 8):
        torch.manual_seed(inputs.SEED)
        points, counts = generated(nodes, noise)[:2], [torch.tensor([nodes])] * 2
        edges = [delaunay_edges(x) for x in points]
        lengths = [(x[i] - x[j]).norm(dim=1) for x, (i, j) in zip(points, edges)]

        def matrix() -> sparsa.SparseTensor:
            A1, A2 = (sparsa.from_coo(indices, shape=(nodes, nodes)) for indices in edges)
            return affinity(A1, A2, None, similar_lengths(lengths[0][:, None], lengths[1]))

        def ours(solver: Callable) -> Tensor:
            scores = solver(matrix(), nodes, nodes)
            return scores if solver is ipfp else hungarian(scores)

        def score(X: Tensor) -> Tensor:
            return X.flatten() @ (matrix() @ X.flatten())

        def theirs(rival: Callable) -> Tensor:
            K = pygmtools.utils.build_aff_mat(
                None, lengths[0][None, :, None], edges[0].T[None], None, lengths[1][None, :, None], edges[1].T[None],
                counts[0], None, counts[1], None, edge_aff_fn=lambda a, b: similar_lengths(a, b.mT), backend="pytorch",
            )  # fmt: skip
            scores = rival(K, *counts, backend="pytorch")
            return scores if rival is pygmtools.ipfp else pygmtools.hungarian(scores, backend="pytorch")

        for solver, rival in ((spectral, pygmtools.sm), (rrwm, pygmtools.rrwm), (ipfp, pygmtools.ipfp)):
            call, peers = partial(ours, solver), {"pygmtools": partial(theirs, rival)}
            contest = Contest(f"{solver.__name__}, noise {noise}", call, peers)
            if solver is ipfp:  # ours goes on for longer, so it must score at least as much
                reached = score(call())
                contest.comparable = {"": lambda X: torch.maximum(score(X), reached)}
            yield contest


@row("Graph matching at 30 nodes, against pygmtools", 3, covers="affinity spectral rrwm ipfp")
def small(device: str) -> Iterator[Contest]:
    return _whole_jobs(30, device)


@row("Graph matching at 100 nodes, against pygmtools", 30)
def large(device: str) -> Iterator[Contest]:
    return _whole_jobs(100, device) if inputs.LARGEST > 3e5 else iter(())


def _scores(device: str) -> Iterator[tuple[str, Tensor]]:
    torch.manual_seed(inputs.SEED)
    for shape in ((1, 30, 30), (64, 30, 30), (8, 100, 100), (1, 1000, 1000)):
        if shape[0] * shape[1] * shape[2] <= inputs.LARGEST:
            yield " × ".join(map(str, shape)), torch.randn(shape, device=device)


@row("Sinkhorn, forward and with its gradient", 1.5, covers="sinkhorn")
def sinkhorn(device: str) -> Iterator[Contest]:
    import pygmtools

    def in_torch(x: Tensor) -> Tensor:
        for _ in range(10):
            x = x.log_softmax(1).log_softmax(2)
        return x.exp()

    calls = {
        "ours": lambda x: sparsa.matching.sinkhorn(x, steps=10),
        "torch": in_torch,
        "pygmtools": lambda x: pygmtools.sinkhorn(x.mT, max_iter=20, batched_operation=True, backend="pytorch").mT,
    }
    for label, scores in _scores(device):
        leaf, weights = scores.clone().requires_grad_(), torch.randn_like(scores)
        forward = {name: lambda f=f: f(scores) for name, f in calls.items()}
        yield Contest(label, forward.pop("ours"), forward)
        both = {name: lambda f=f: torch.autograd.grad(f(leaf), leaf, weights) for name, f in calls.items()}
        yield Contest(f"{label}, gradient", both.pop("ours"), both)


@row("Hungarian, which calls SciPy's", 0.9, covers="hungarian")
def hungarian(device: str) -> Iterator[Contest]:
    import pygmtools
    from scipy.optimize import linear_sum_assignment

    def in_scipy() -> Tensor:
        out = torch.zeros(scores.shape)
        for given, found in zip(scores.numpy(force=True), out.numpy()):
            found[linear_sum_assignment(given, maximize=True)] = 1
        return out.to(device)

    for label, scores in _scores(device):
        rivals = {"SciPy": in_scipy, "pygmtools": lambda: pygmtools.hungarian(scores, backend="pytorch")}
        yield Contest(label, lambda: sparsa.matching.hungarian(scores), rivals)

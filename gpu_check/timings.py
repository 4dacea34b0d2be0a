"""The headline rows, on generated graphs. In a rehearsal the peers run on the CPU, and the times mean nothing."""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import scipy.sparse
import torch
from torch import Tensor

import sparsa
from benchmarks import inputs, peers
from benchmarks.attention import pyg_attention
from benchmarks.harness import Contest, race
from benchmarks.peers import each, gradients

GRAPHS = {
    "power law, 2M": lambda: inputs.power_law(100_000, 2_000_000),
    "mesh, 5M": lambda: inputs.mesh(90),
    "power law, 10M": lambda: inputs.power_law(400_000, 10_000_000),
}
REHEARSAL_GRAPHS = {"power law, 60": lambda: inputs.power_law(12, 60)}


class Bench(NamedTuple):
    """One graph and two dense operands, on the peers' device."""

    matrix: scipy.sparse.csr_array
    x: Tensor
    y: Tensor
    device: torch.device  # ours

    @property
    def layouts(self) -> dict[str, Tensor]:
        return peers.torch_layouts(self.matrix, self.x.device.type)

    def ours(self) -> tuple[sparsa.SparseTensor, Tensor, Tensor]:
        return sparsa.from_scipy(self.matrix).to(self.device), self.x.to(self.device), self.y.to(self.device)


Sides = tuple[Callable[[], object], peers.Peers]


def _against_torch(bench: Bench) -> Sides:
    A, x, _ = bench.ours()
    return lambda: A @ x, each(bench.layouts, lambda S: S @ bench.x)


def _against_cusparse(bench: Bench) -> Sides:
    ours, in_its_place = _against_torch(bench)
    return ours, peers.vendor(bench.matrix, bench.x) if bench.x.is_cuda else in_its_place


def _sampled(bench: Bench) -> Sides:
    A, x, y = bench.ours()
    rivals = each(
        bench.layouts, lambda S: torch.sparse.sampled_addmm(S, bench.y, bench.x.T, beta=0).values() * S.values()
    )
    return lambda: sparsa.sddmm(A, y, x.T).values, rivals


def _training(bench: Bench) -> Sides:
    A, x, grad = bench.ours()
    A, x, theirs = A.requires_grad_(), x.detach().requires_grad_(), bench.x.detach().requires_grad_()
    leaves = {name: S.requires_grad_() for name, S in bench.layouts.items()}
    rivals = each(leaves, lambda S: gradients(torch.sparse.mm(S, theirs), [S, theirs], bench.y))
    return lambda: gradients(A @ x, [A.values, x], grad), rivals


def _attention(bench: Bench) -> Sides:
    A, grad = bench.ours()[0], bench.y.unflatten(1, (4, -1))
    theirs = [torch.randn_like(grad, requires_grad=True) for _ in range(3)]
    qkv, our_grad = [x.detach().to(bench.device).requires_grad_() for x in theirs], grad.to(bench.device)
    edges, peer = A.indices.to(grad.device), torch.compile(pyg_attention, dynamic=False, disable=not grad.is_cuda)
    rivals = {"PyG compiled": lambda: gradients(peer(*edges, *theirs), theirs, grad)}
    return lambda: gradients(sparsa.attention(A.pattern, *qkv), qkv, our_grad), rivals


class Row(NamedTuple):
    """A kind of work, with its target for the peer's time over ours."""

    sides: Callable[[Bench], Sides]
    target: float
    widths: tuple[int, ...] = (32, 128)
    graphs: int = 3


ROWS = {
    "A @ X, against cuSPARSE with a kept plan": Row(_against_cusparse, 1.3),
    "A @ X, against torch.sparse": Row(_against_torch, 2),
    "sddmm, against torch.sparse": Row(_sampled, 2),
    "Forward and both gradients, against torch.sparse": Row(_training, 4),
    "Attention, training, against compiled PyG": Row(_attention, 3, (128,), 2),  # PyG keeps entries × features
}


@functools.cache
def _graph(name: str) -> scipy.sparse.csr_array:
    return (GRAPHS | REHEARSAL_GRAPHS)[name]()


def time_row(device: torch.device, name: str) -> str:
    """Race one row, check each result against the peers', and describe the ratios."""
    row, is_real, ratios, notes = ROWS[name], device.type == "cuda", [], []
    place = "cuda" if is_real else "cpu"
    for graph in list(GRAPHS if is_real else REHEARSAL_GRAPHS)[: row.graphs]:
        for width in row.widths if is_real else (8,):
            matrix, label = _graph(graph), f"{graph} × {width}"
            x, y = (torch.randn(size, width, device=place) for size in matrix.shape[::-1])
            result = race(Contest(label, *row.sides(Bench(matrix, x, y, device))), place, 0.1 if is_real else 0)
            assert not result.differing, f"{label}: the result differs from a peer's: {result.differing}"
            if result.ours:
                ratios.append(result.peer_seconds / result.ours[0])
                notes.append(f"{label}: {ratios[-1]:.2f}× {result.peer}, ours {result.ours[0] * 1e6:,.0f} µs")
            notes += [f"{label}: {peer} failed ({error})" for peer, error in result.failed.items()]
    assert ratios, f"no peer could do this: {notes}"
    if not is_real:
        return "agrees with the peer; not timed"
    mean = statistics.geometric_mean(ratios)
    return "<br>".join([f"**{mean:.2f}×**, {'meeting' if mean >= row.target else 'short of'} {row.target:g}×", *notes])

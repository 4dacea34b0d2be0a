"""LightGCN on Gowalla, with a new negative for each interaction and recall@20 at the end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightgcn
import torch
from lightgcn import LightGCN
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import structured_negative_sampling

import sparsa
from benchmarks import inputs
from benchmarks.jobs import OURS, Job

EPOCHS, BATCH_SIZE = 1, 8192
Split = tuple[Tensor, Tensor, tuple[int, int]]  # the entries to train on, those held out, and the shape


def load() -> Split:
    R = lightgcn.interactions(next(map(str, inputs.files("graphs/gowalla.npz")), None), 30_000, 41_000)
    return *(part.indices for part in lightgcn.split(R)), tuple(R.shape)


def with_sparsa(given: Split) -> float:
    train, held = (sparsa.from_coo(indices, shape=given[2]) for indices in given[:2])
    A, model = lightgcn.adjacency(train), LightGCN(sum(train.shape))
    _fit(model, A, lambda: lightgcn.batches(train, BATCH_SIZE))
    return lightgcn.recall(model(A), train, held)


def _fit(model: LightGCN, A: Any, batches: Callable[[], tuple[Tensor, ...]]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for _ in range(EPOCHS):
        for triples in batches():
            optimizer.zero_grad()
            model.loss(A, triples).backward()
            optimizer.step()


class _Product(torch.autograd.Function):
    """Torch's own gradient would transpose the matrix in each step."""

    @staticmethod
    def forward(ctx: Any, A: "_Symmetric", x: Tensor) -> Tensor:
        ctx.A = A
        return A.multiply(A.matrix, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.A @ grad


class _Symmetric:
    def __init__(self, matrix: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.matrix, self.multiply = matrix, multiply

    def __matmul__(self, x: Tensor) -> Tensor:
        return _Product.apply(self, x)


@torch.no_grad()
def _recall(users: Tensor, items: Tensor, train: Tensor, held: Tensor, step: int = 256) -> float:
    starts, hits = torch.arange(0, len(users), step), []
    parts = (pairs.tensor_split(torch.searchsorted(pairs[0], starts[1:]), 1) for pairs in (train, held))
    for start, seen, wanted in zip(starts.tolist(), *parts):
        scores = users[start : start + step] @ items.T
        scores[seen[0] - start, seen[1]] = -torch.inf
        hits.append((scores.topk(20).indices[wanted[0] - start] == wanted[1, :, None]).any(1))
    counts = held[0].bincount()
    return (held[0].bincount(torch.cat(hits).float()) / counts)[counts > 0].mean().item()


def with_torch(given: Split, multiply: Callable[[Tensor, Tensor], Tensor]) -> float:
    """PyG normalises and draws the negatives."""
    train, held, (users, items) = given
    pairs = train + torch.tensor([[0], [users]])
    edges, weights = gcn_norm(torch.cat([pairs, pairs.flip(0)], 1), num_nodes=users + items, add_self_loops=False)
    wide = torch.sparse_coo_tensor(edges, weights, (users + items,) * 2).to_sparse_csr()
    matrix = torch.sparse_csr_tensor(wide.crow_indices().int(), wide.col_indices().int(), wide.values(), wide.shape)

    def batches() -> tuple[Tensor, ...]:
        user, liked, other = structured_negative_sampling(train[:, torch.randperm(train.shape[1])], items)
        return torch.stack([user, liked + users, other + users]).split(BATCH_SIZE, 1)

    A, model = _Symmetric(matrix, multiply), LightGCN(users + items)
    _fit(model, A, batches)
    return _recall(*model(A).split([users, items]), train, held)


def _summing(matrix: Tensor, x: Tensor) -> Tensor:
    return torch.sparse.mm(matrix, x, "sum")


SCRIPTS = {
    OURS: with_sparsa,
    "torch.sparse on MKL, gradient by hand": partial(with_torch, multiply=torch.matmul),
    "torch.sparse's own sum, gradient by hand": partial(with_torch, multiply=_summing),
}
JOB = Job("A LightGCN recommender", load, SCRIPTS, "recall@20", 0.005)

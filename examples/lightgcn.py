"""LightGCN (He and others, 2020) recommends items to users. It trains on one sampled negative for each interaction."""

import argparse

import torch
from torch import Tensor
from tqdm import tqdm

import sparsa
from sparsa import SparseTensor


def interactions(path: str | None, users: int = 1000, items: int = 1500, tastes: int = 20) -> SparseTensor:
    """A matrix of users by items. In the generated one, each user mostly picks the items of one taste."""
    if path is not None:
        return sparsa.read(path).coalesce().float().sign()
    random, rows = torch.Generator().manual_seed(0), torch.arange(users).repeat(30)
    cols = torch.randint(items, rows.shape, generator=random)
    is_loyal = torch.rand(rows.shape, generator=random) < 0.85
    cols = torch.where(is_loyal, cols - cols % tastes + rows % tastes, cols)
    return sparsa.from_coo([rows, cols], shape=(users, items)).coalesce().sign()


def split(R: SparseTensor, seed: int = 0) -> tuple[SparseTensor, SparseTensor]:
    """The entries to train on, and a random fifth of each user's, rounded down, to hold out. `R` is coalesced."""
    users, indptr = R.indices[0], R.csr()[0]
    shuffled = torch.randperm(R.nnz, generator=torch.Generator().manual_seed(seed)).to(R.device)
    places = shuffled[users[shuffled].argsort(stable=True)] - indptr[users]  # each user's 0, 1, ... in a random order
    is_held = places < indptr.diff()[users] // 5
    return R.select_entries(~is_held), R.select_entries(is_held)


def adjacency(R: SparseTensor) -> SparseTensor:
    """The normalised graph on the users and then the items."""
    users, items = R.indices
    pairs = torch.stack([users, items + R.shape[0]])
    graph = sparsa.from_coo(torch.cat([pairs, pairs.flip(0)], 1), shape=(sum(R.shape),) * 2)
    return sparsa.graph.normalize(graph.coalesce())


class LightGCN(torch.nn.Module):
    def __init__(self, nodes: int, width: int = 64, layers: int = 3) -> None:
        super().__init__()
        self.embedding, self.layers = torch.nn.Parameter(0.1 * torch.randn(nodes, width)), layers

    def forward(self, A: SparseTensor) -> Tensor:
        """The mean of the embedding and its products with the first powers of `A`, by Horner's rule."""
        x = scaled = self.embedding / (self.layers + 1)
        for _ in range(self.layers):
            x = (A @ x).add_(scaled)
        return x

    def loss(self, A: SparseTensor, triples: Tensor, decay: float = 1e-4) -> Tensor:
        """Bayesian personalised ranking of `(3, batch)` nodes: a user, an item of theirs, and one that is not."""
        user, liked, other = torch.nn.functional.embedding(triples, self(A))
        penalty = torch.nn.functional.embedding(triples, self.embedding).square().sum() / (2 * triples.shape[1])
        return torch.nn.functional.softplus((user * (other - liked)).sum(1)).mean() + decay * penalty


def batches(train: SparseTensor, size: int) -> tuple[Tensor, ...]:
    """An epoch of triples for `LightGCN.loss`, with new negatives."""
    users, liked = train.indices[:, torch.randperm(train.nnz, device=train.device)]
    others = sparsa.graph.negative_samples(train, rows=users)
    return torch.stack([users, liked + len(train), others + len(train)]).split(size, 1)


@torch.no_grad()
def recall(embeddings: Tensor, train: SparseTensor, held: SparseTensor, k: int = 20, step: int = 256) -> float:
    """The mean share of a user's held-out items that are among the `k` best of those not trained on."""
    (users, items), hits = embeddings.split(list(train.shape)), []
    for start in range(0, len(users), step):
        scores = users[start : start + step] @ items.T
        scores[tuple(train[start : start + step].indices)] = -torch.inf
        rows, cols = held[start : start + step].indices
        best = scores.topk(min(k, len(items))).indices
        hits.append((best[rows] == cols[:, None]).any(1))
    counts = held.sum(1)
    return (held.with_values(torch.cat(hits).float()).sum(1) / counts)[counts > 0].mean().item()


def run(R: SparseTensor, epochs: int = 10, batch_size: int = 8192, lr: float = 0.01) -> float:
    """Recall@20 after training."""
    train, held = split(R)
    A, model = adjacency(train), LightGCN(sum(R.shape)).to(R.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=True)
    with tqdm(total=epochs * -(-train.nnz // batch_size), leave=False, disable=None) as progress:
        for epoch in range(epochs):
            for triples in batches(train, batch_size):
                optimizer.zero_grad()
                (loss := model.loss(A, triples)).backward()
                optimizer.step()
                progress.set_postfix(epoch=epoch + 1, loss=f"{loss.item():.3f}", refresh=False)
                progress.update()
    return recall(model(A), train, held)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FILE", help="users by items, such as gowalla.npz; by default generated")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8192)
    parser.add_argument("--lr", type=float, default=0.01)
    options = parser.parse_args()
    torch.manual_seed(0)
    R = interactions(options.data).to("cuda" if torch.cuda.is_available() else "cpu")
    print(f"recall@20: {run(R, options.epochs, options.batch_size, options.lr):.3f}")

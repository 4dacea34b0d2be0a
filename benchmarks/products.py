"""Sparse × dense and the sampled product."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row
from benchmarks.peers import each, gradients

WIDTHS = 16, 37, 64, 128


def at_widths(device: str, count: int, largest: float = 5e6) -> Iterator[tuple[str, object, int]]:
    """Each matrix of the suite at `count` widths, in rotation. On a CPU the largest get one."""
    for number, (name, matrix) in enumerate(inputs.suite(largest=1e8 if device == "cuda" else largest)):
        widths = [WIDTHS[(number + step) % len(WIDTHS)] for step in range(count)]
        if device == "cpu" and matrix.nnz > 1.5e6:
            widths = [64 if matrix.nnz < 1e7 else 16]
        yield from ((f"{name} × {width}", matrix, width) for width in widths)


@row("A @ X", 2, 1.3, covers="matmul", headline=True)
def product(device: str) -> Iterator[Contest]:
    for label, matrix, width in at_widths(device, 3, 3e7):
        A, x = inputs.ours(matrix, device), torch.randn(matrix.shape[1], width, device=device)
        yield Contest(label, lambda: A @ x, peers.vendor(matrix, x) | peers.torch_products(matrix, x))


@row("sddmm", 2.3, 2, covers="sddmm", headline=True)
def sampled(device: str) -> Iterator[Contest]:
    for label, matrix, width in at_widths(device, 2):
        A, (x, y) = inputs.ours(matrix, device), (torch.randn(size, width, device=device) for size in matrix.shape)
        y = y.T
        rivals = each(
            peers.torch_layouts(matrix, device),
            lambda S: torch.sparse.sampled_addmm(S, x, y, beta=0).values() * S.values(),
        )
        yield Contest(label, lambda: sparsa.sddmm(A, x, y).values, rivals)


def _training(layouts: dict[str, Tensor], x: Tensor, grad: Tensor) -> peers.Peers:
    leaves = {name: A.requires_grad_() for name, A in layouts.items()}
    plain = each(leaves, lambda A: gradients(torch.sparse.mm(A, x), [A, x], grad))
    return plain | each(leaves, lambda A: gradients(torch.sparse.mm(A, x, "sum"), [A, x], grad), " sum")


def _operands(shape: tuple[int, int], width: int, device: str) -> tuple[Tensor, Tensor]:
    return torch.randn(shape[1], width, device=device, requires_grad=True), torch.randn(shape[0], width, device=device)


@row("A @ X, forward and both gradients", 8, 4, headline=True)
def training(device: str) -> Iterator[Contest]:
    for label, matrix, width in at_widths(device, 1):
        A, (x, grad) = inputs.ours(matrix, device).requires_grad_(), _operands(matrix.shape, width, device)
        yield Contest(
            label,
            lambda: gradients(A @ x, [A.values, x], grad),
            _training(peers.torch_layouts(matrix, device), x, grad),
        )


@row("Both gradients, against torch by hand with a kept transpose")
def by_hand(device: str) -> Iterator[Contest]:
    """torch's autograd transposes the matrix on each step, where we keep the order. Here torch keeps it too."""
    for label, matrix, width in at_widths(device, 1, 1.1e6):
        A, (x, grad) = inputs.ours(matrix, device).requires_grad_(), _operands(matrix.shape, width, device)
        S, T, plain = peers.torch_csr(matrix, device), peers.torch_csr(matrix.T.tocsr(), device), x.detach()
        order = A.indices[1].argsort(stable=True).int()

        def step(multiply: Callable) -> tuple:
            torch.index_select(S.values(), 0, order, out=T.values())  # training changes the values
            return multiply(S, plain), torch.sparse.sampled_addmm(S, grad, plain.T, beta=0).values(), multiply(T, grad)

        spellings = {"torch": torch.matmul, "torch sum": lambda S, x: torch.sparse.mm(S, x, "sum")}
        yield Contest(label, lambda: gradients(A @ x, [A.values, x], grad), each(spellings, step))


@row("Matrix × vector", 1.1, 1, headline=True)
def vector(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite(largest=3e7):
        A, x = inputs.ours(matrix, device), torch.randn(matrix.shape[1], device=device)
        rivals = each(peers.torch_layouts(matrix, device), lambda S: S @ x) | peers.vendor(matrix, x)
        if device == "cpu":
            array = x.numpy()
            rivals["SciPy"] = lambda: matrix @ array
        yield Contest(name, lambda: A @ x, rivals)


def scatter_product(indices: Tensor, values: Tensor, x: Tensor, rows: int) -> Tensor:
    """Message passing as PyG does it."""
    from torch_geometric.utils import scatter

    return scatter(values[:, None] * x.index_select(0, indices[1]), indices[0], 0, rows)


@row("A new pattern each step: build, forward, backward", 3, 1.5, covers="from_coo", headline=True)
def new_pattern(device: str) -> Iterator[Contest]:
    for label, matrix, width in at_widths(device, 1, 7e5):
        (indices, values), (x, grad), shape = (
            inputs.shuffled(matrix, device),
            _operands(matrix.shape, width, device),
            matrix.shape,
        )
        values.requires_grad_()

        def through_csr(*reduce: str) -> tuple:
            A = torch.sparse_coo_tensor(indices, values.detach(), shape).coalesce().to_sparse_csr().requires_grad_()
            return gradients(torch.sparse.mm(A, x, *reduce), [A, x], grad)

        def in_given_order(result: tuple) -> tuple:
            ranks = (indices[0] * shape[1] + indices[1]).argsort().argsort()
            return result[0], result[1][ranks], result[2]

        rivals = {"PyG": lambda: gradients(scatter_product(indices, values, x, shape[0]), [values, x], grad)}
        rivals |= {"torch csr": through_csr, "torch csr sum": lambda: through_csr("sum")}
        yield Contest(
            label,
            lambda: gradients(sparsa.from_coo(indices, values, shape) @ x, [values, x], grad),
            rivals,
            comparable={"torch": in_given_order},
        )


def _padded(items: list[sparsa.SparseTensor], x: Tensor, grad: Tensor) -> tuple[Callable, Callable]:
    """A step on the items as a padded dense batch, and what takes the padding from its results."""
    batch, sizes = sparsa.stack(items, pad=True), torch.tensor([len(item) for item in items], device=x.device)
    dense, is_node = batch.to_dense(), torch.arange(batch.shape[1], device=x.device) < sizes[:, None]
    features, weights = (x.new_zeros(*is_node.shape, x.shape[1]).index_put((is_node,), t.detach()) for t in (x, grad))
    leaves = [dense.requires_grad_(), features.requires_grad_()]
    return (
        lambda: gradients(dense @ features, leaves, weights),
        lambda result: (result[0][is_node], result[1][tuple(batch.indices)], result[2][is_node]),
    )


@row("Ragged batches, forward and backward", again=(3, 2), headline=True)
def ragged(device: str) -> Iterator[Contest]:
    for name, graphs in inputs.graph_sets():
        for count, width in ((32, 64), (128, 37), (512, 128)):
            if sum(edges.shape[1] for edges, _ in graphs[:count]) > inputs.LARGEST:
                continue
            items = [
                sparsa.from_coo(edges, torch.randn(edges.shape[1]), (n, n)).coalesce().to(device)
                for edges, n in graphs[:count]
            ]
            A, comparable = sparsa.block_diag(items).requires_grad_(), {}
            (x, grad), indices = _operands(A.shape, width, device), A.indices
            rivals = _training(peers.torch_layouts(A.to_scipy(), device), x, grad)
            rivals["PyG"] = lambda: gradients(scatter_product(indices, A.values, x, len(x)), [A.values, x], grad)
            if len(items) * max(map(len, items)) ** 2 < 300 * A.nnz:  # with more padding it is far behind
                rivals["dense bmm"], comparable["dense bmm"] = _padded(items, x, grad)
            yield Contest(
                f"{name}, {len(items)} graphs × {width}",
                lambda A: gradients(A @ x, [A.values, x], grad),
                rivals,
                lambda: inputs.fresh(A),
                comparable,
            )

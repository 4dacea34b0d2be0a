"""Sparse × dense and the sampled product."""

from collections.abc import Iterator

import torch
from torch import Tensor

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row
from benchmarks.peers import each, gradients

WIDTHS = 16, 37, 64, 128, 256


def at_widths(device: str, count: int, largest: float = 5e6) -> Iterator[tuple[str, object, int]]:
    """Each matrix of the suite at `count` widths, in rotation."""
    for number, (name, matrix) in enumerate(inputs.suite(largest=1e8 if device == "cuda" else largest)):
        for step in range(count if matrix.nnz < 1e7 else min(count, 2)):
            width = WIDTHS[(number + 2 * step) % len(WIDTHS)]
            yield f"{name} × {width}", matrix, width


def torch_products(matrix: object, x: Tensor) -> peers.Peers:
    layouts = peers.torch_layouts(matrix, x.device.type)
    return each(layouts, lambda A: A @ x) | each(layouts, lambda A: torch.sparse.mm(A, x, "sum"), " sum")


@row("A @ X, against torch.sparse", 1.8, 2, covers="matmul")
def against_torch(device: str) -> Iterator[Contest]:
    for label, matrix, width in at_widths(device, 5, 3e7):
        A, x = inputs.ours(matrix, device), torch.randn(matrix.shape[1], width, device=device)
        yield Contest(label, lambda: A @ x, torch_products(matrix, x))


@row("A @ X, against MKL or cuSPARSE with a kept plan", 1.25, 1.3)
def against_vendor(device: str) -> Iterator[Contest]:
    for label, matrix, width in at_widths(device, 5, 3e7):
        A, x = inputs.ours(matrix, device), torch.randn(matrix.shape[1], width, device=device)
        yield Contest(label, lambda: A @ x, peers.vendor(matrix, x))


@row("sddmm", 2.3, 2, covers="sddmm")
def sampled(device: str) -> Iterator[Contest]:
    for label, matrix, width in at_widths(device, 3):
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


@row("A @ X, forward and both gradients", 8, 4)
def training(device: str) -> Iterator[Contest]:
    for label, matrix, width in at_widths(device, 2):
        A, (x, grad) = inputs.ours(matrix, device).requires_grad_(), _operands(matrix.shape, width, device)
        yield Contest(
            label,
            lambda: gradients(A @ x, [A.values, x], grad),
            _training(peers.torch_layouts(matrix, device), x, grad),
        )


@row("Matrix × vector", 1, 1)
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


@row("A new pattern each step: build, forward, backward", 3, 1.5, covers="from_coo")
def new_pattern(device: str) -> Iterator[Contest]:
    for label, matrix, width in at_widths(device, 1, 2e6):
        (indices, values), (x, grad), shape = (
            inputs.shuffled(matrix, device),
            _operands(matrix.shape, width, device),
            matrix.shape,
        )
        values.requires_grad_()

        def through_csr(*reduce: str) -> tuple:
            A = torch.sparse_coo_tensor(indices, values.detach(), shape).coalesce().to_sparse_csr().requires_grad_()
            return gradients(torch.sparse.mm(A, x, *reduce), [A, x], grad)

        rivals = {"PyG": lambda: gradients(scatter_product(indices, values, x, shape[0]), [values, x], grad)}
        rivals |= {"torch csr": through_csr, "torch csr sum": lambda: through_csr("sum")}
        yield Contest(label, lambda: gradients(sparsa.from_coo(indices, values, shape) @ x, [values, x], grad), rivals)


@row("Ragged batches, forward and backward", 3, 2)
def ragged(device: str) -> Iterator[Contest]:
    for name, graphs in inputs.graph_sets():
        for count, width in ((32, 64), (128, 37), (512, 128)):
            items = [
                sparsa.from_coo(edges, torch.randn(edges.shape[1]), (n, n)).to(device) for edges, n in graphs[:count]
            ]
            A = sparsa.block_diag(items).requires_grad_()
            (x, grad), indices = _operands(A.shape, width, device), A.indices
            rivals = _training(peers.torch_layouts(A.to_scipy(), device), x, grad)
            rivals["PyG"] = lambda: gradients(scatter_product(indices, A.values, x, len(x)), [A.values, x], grad)
            padded = sparsa.stack(items, pad=True)
            if padded.shape.numel() < 2e8:
                dense = padded.to_dense().requires_grad_()
                features, weights = (torch.randn(*dense.shape[:2], width, device=device) for _ in range(2))
                rivals["dense bmm"] = lambda: gradients(dense @ features.requires_grad_(), [dense, features], weights)
            yield Contest(
                f"{name}, {len(items)} graphs × {width}", lambda: gradients(A @ x, [A.values, x], grad), rivals
            )

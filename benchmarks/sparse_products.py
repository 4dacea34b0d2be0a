"""Sparse × sparse, and diagonals of products."""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse
import torch

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row


def _pairs(device: str, most_work: float) -> Iterator[tuple[str, scipy.sparse.csr_array, scipy.sparse.csr_array]]:
    """Each matrix with itself, or with its transpose, if that takes at most so many multiplications."""
    for name, left in inputs.suite("graphs", "matrices"):
        right = left if left.shape[0] == left.shape[1] else left.T.tocsr()
        if np.diff(right.indptr)[left.indices].sum() <= most_work:
            yield name, left, right


def _products(left: scipy.sparse.csr_array, right: scipy.sparse.csr_array, device: str) -> peers.Peers:
    """Peers that return sorted rows. On a CPU torch's CSR product does not."""
    if device == "cuda":
        A, B = peers.torch_csr(left, device), peers.torch_csr(right, device)
        return {"torch csr": lambda: A @ B}
    A, B = map(peers.graphblas().io.from_scipy_sparse, (left, right))

    def with_scipy() -> scipy.sparse.csr_array:
        product = left @ right
        product.sort_indices()
        return product

    rivals = {"GraphBLAS": lambda: peers.sorted_graphblas(A.mxm(B))}
    if left.nnz < 2e5:  # beyond that they are several times slower
        coo = [peers.torch_layouts(matrix, device, coo=True)["torch coo"] for matrix in (left, right)]
        rivals |= {"SciPy": with_scipy, "torch coo": lambda: torch.sparse.mm(*coo).coalesce()}
    return rivals


def _plain(device: str, prepare: Callable) -> Iterator[Contest]:
    for name, left, right in _pairs(device, 1e8):
        pair = inputs.ours(left, device), inputs.ours(right, device)
        yield Contest(name, torch.matmul, _products(left, right, device), lambda: prepare(*pair))


@row("First product of two patterns", 1.5, 1, covers="spspmm")
def first(device: str) -> Iterator[Contest]:
    return _plain(device, inputs.fresh)


@row("The same patterns again", 4, 2)
def again(device: str) -> Iterator[Contest]:
    return _plain(device, lambda *pair: pair)


@row("Masked product", 1.5, 3)
def masked(device: str) -> Iterator[Contest]:
    for name, left, right in _pairs(device, 1e9):
        if left is not right:
            continue
        A = inputs.ours(left, device)
        if device == "cuda":
            S = peers.torch_csr(left, device)
            ones = A.with_values(torch.ones_like(A.values)).to_torch()
            rivals = {"torch": lambda: (S @ S).to_sparse_coo() * ones}
        else:
            G, by_columns = (peers.graphblas().io.from_scipy_sparse(matrix) for matrix in (left, left.T.tocsr()))
            rivals = {"GraphBLAS": lambda: peers.sorted_graphblas(G.mxm(G), mask=G.S)}
            rivals["GraphBLAS dot"] = lambda: peers.sorted_graphblas(G.mxm(by_columns.T), mask=G.S)
        yield Contest(name, lambda: sparsa.spspmm(A, A, A), rivals)


@row("bspspmm with 8 channels, against a loop", 8, 4, covers="bspspmm")
def channels(device: str) -> Iterator[Contest]:
    for name, left, right in _pairs(device, 4e7):
        A, B = (
            S.with_values(S.values[:, None].repeat(1, 8))
            for S in (inputs.ours(left, device), inputs.ours(right, device))
        )
        rivals = {
            peer: lambda call=call: [call() for _ in range(8)][-1]
            for peer, call in _products(left, right, device).items()
        }
        yield Contest(name, lambda: sparsa.bspspmm(A, B)[..., 7], rivals)


@row("matmul_diag and bilinear_diag", 5, 3, covers="matmul_diag bilinear_diag")
def diagonals(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices", largest=1.1e6):
        A, layouts = inputs.ours(matrix, device), peers.torch_layouts(matrix, device, coo=True)
        (rows, cols), values, (n, m), coo = A.indices, A.values, matrix.shape, layouts["torch coo"]
        B, flipped = A.T.coalesce(), coo.clone()
        yield Contest(
            f"{name}, sparse × sparse",
            lambda: sparsa.matmul_diag(A, B),
            {"torch": lambda: (coo * flipped).sum(1).to_dense()},
        )
        if max(n, m) <= 5000:
            X, D = torch.randn(m, n, device=device), torch.randn(m, m, device=device)
            gathered = {"torch gather": lambda: values.new_zeros(n).index_add_(0, rows, values * X[cols, rows])}
            yield Contest(f"{name}, sparse × dense", lambda: sparsa.matmul_diag(A, X), gathered)
            composed = peers.each(
                layouts, lambda S: values.new_zeros(n).index_add_(0, rows, values * (S @ D)[rows, cols])
            )
            yield Contest(f"{name}, bilinear", lambda: sparsa.bilinear_diag(A, D, B), composed)

"""Sparse × sparse, and diagonals of products."""

import operator
from collections.abc import Iterator

import numpy as np
import scipy.sparse
import torch

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row


def _pairs(device: str, most_work: float) -> Iterator[tuple[str, scipy.sparse.csr_array, scipy.sparse.csr_array]]:
    """Each matrix with itself, or with its transpose, if that takes at most so many multiplications."""
    for name, left in inputs.suite("graphs", "matrices", largest=2e6):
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


@row("Sparse × sparse", 1.5, 1, covers="spspmm", again=(4, 2), headline=True)
def plain(device: str) -> Iterator[Contest]:
    for name, left, right in _pairs(device, 4e7):
        pair = inputs.ours(left, device), inputs.ours(right, device)
        yield Contest(name, operator.matmul, _products(left, right, device), lambda: inputs.fresh(*pair))


@row("Masked product", 1.5, 3, again=(1.5, 3))
def masked(device: str) -> Iterator[Contest]:
    for name, left, right in _pairs(device, 1e8):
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
        yield Contest(name, lambda A: sparsa.spspmm(A, A, A), rivals, lambda: inputs.fresh(A))


@row("bspspmm with 8 channels, against a loop", 8, 4, covers="bspspmm", again=(8, 4))
def channels(device: str) -> Iterator[Contest]:
    for name, left, right in _pairs(device, 3e6):
        A, B = (
            S.with_values(S.values[:, None].repeat(1, 8))
            for S in (inputs.ours(left, device), inputs.ours(right, device))
        )
        rivals = {
            peer: lambda call=call: [call() for _ in range(8)][-1]
            for peer, call in _products(left, right, device).items()
        }
        yield Contest(name, sparsa.bspspmm, rivals, lambda: inputs.fresh(A, B), {"ours": lambda C: C[..., 7]})


@row("matmul_diag and bilinear_diag", 5, 3, covers="matmul_diag bilinear_diag", again=(5, 3))
def diagonals(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices", largest=4e5):
        A, layouts = inputs.ours(matrix, device), peers.torch_layouts(matrix, device, coo=True)
        (rows, cols), values, (n, m), coo = A.indices, A.values, matrix.shape, layouts["torch coo"]
        other_coo, other = coo.clone(), matrix.copy()

        def prepare() -> tuple:
            """Like the peers, we get the second operand by columns."""
            left, right = inputs.fresh(A, A)
            return left, right.T

        rivals = {"torch": lambda: (coo * other_coo).sum(1).to_dense()}
        rivals |= {"SciPy": lambda: matrix.multiply(other).sum(1)} if device == "cpu" else {}
        yield Contest(f"{name}, sparse × sparse", sparsa.matmul_diag, rivals, prepare)
        if max(n, m) <= 3500:
            X, D = torch.randn(m, n, device=device), torch.randn(m, m, device=device)
            gathered = {"torch gather": lambda: values.new_zeros(n).index_add_(0, rows, values * X[cols, rows])}
            yield Contest(f"{name}, sparse × dense", lambda A, _: sparsa.matmul_diag(A, X), gathered, prepare)
            composed = peers.each(
                layouts, lambda S: values.new_zeros(n).index_add_(0, rows, values * (S @ D)[rows, cols])
            )
            yield Contest(f"{name}, bilinear", lambda A, B: sparsa.bilinear_diag(A, D, B), composed, prepare)

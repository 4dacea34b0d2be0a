"""Conversions, sums, selections, reductions and files."""

import math
import operator
from collections.abc import Iterator

import numpy as np
import scipy.io
import scipy.sparse
import torch

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row
from benchmarks.peers import each

# The shape, the dense dimensions, the block, and the share of entries that are stored.
DENSE = {
    "4096², 5%": ((4096, 4096), 0, None, 0.05),
    "2048², 0.1%": ((2048, 2048), 0, None, 0.001),
    "1024², 50%": ((1024, 1024), 0, None, 0.5),
    "256², 10%": ((256, 256), 0, None, 0.1),
    "256 × 128², 5%": ((256, 128, 128), 0, None, 0.05),
    "1024² × 8, 5%": ((1024, 1024, 8), 1, None, 0.05),
    "16 × 256² × 3, 10%": ((16, 256, 256, 3), 1, None, 0.1),
    "4096² in 16², 10%": ((4096, 4096), 0, (16, 16), 0.1),
    "2048² in 2², 5%": ((2048, 2048), 0, (2, 2), 0.05),
}


def _dense_cases(device: str) -> Iterator[tuple[str, sparsa.SparseTensor]]:
    for label, (shape, dense_dim, block, density) in DENSE.items():
        if math.prod(shape) * density <= inputs.LARGEST:
            yield label, sparsa.random(shape, density, dense_dim=dense_dim, blocksize=block, device=device)


def _by_nonzero(x: torch.Tensor) -> torch.Tensor:
    indices = x.any(-1).nonzero().T
    return torch.sparse_coo_tensor(indices, x[tuple(indices)], x.shape, is_coalesced=True)


@row("Dense to sparse", 6, 3, covers="from_dense")
def from_dense(device: str) -> Iterator[Contest]:
    for label, A in _dense_cases(device):
        x, dense_dim, block = A.to_dense(), A.dense_dim, A.blocksize
        rivals = (
            {"torch bsr": lambda: x.to_sparse_bsr(block)} if block else {"torch coo": lambda: x.to_sparse(A.sparse_dim)}
        )
        if dense_dim:  # where torch's own conversion is very slow
            rivals = {"torch nonzero": lambda: _by_nonzero(x)}
        elif A.sparse_dim == 2 and not block:
            rivals["torch csr"] = lambda: x.to_sparse_csr()
        if A.ndim == 2 and device == "cpu" and x.numel() < 2e6:  # beyond that it is far behind
            rivals["SciPy"] = lambda: (
                scipy.sparse.bsr_array(x.numpy(), blocksize=block) if block else scipy.sparse.coo_array(x.numpy())
            )
        yield Contest(label, lambda: sparsa.from_dense(x, dense_dim=dense_dim, blocksize=block), rivals)


@row("Sparse to dense", 1.3, 3, covers="to_dense")
def to_dense(device: str) -> Iterator[Contest]:
    for label, A in _dense_cases(device):
        layouts = {
            "torch coo": A.to_torch(),
            "torch compressed": A.to_torch(torch.sparse_bsr if A.blocksize else torch.sparse_csr),
        }
        rivals = each(layouts, torch.Tensor.to_dense)
        if A.ndim == 2 and device == "cpu":
            rivals |= each({"SciPy": A.to_scipy(), "SciPy coo": A.to_scipy().tocoo()}, lambda matrix: matrix.toarray())
        yield Contest(label, A.to_dense, rivals)


@row("Unsorted COO to sorted, unique CSR", 2, 1.5, covers="csr coalesce")
def sort(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices", largest=2e6):
        (indices, values), shape = inputs.shuffled(matrix, device), matrix.shape
        indices, values = torch.cat([indices, indices[:, ::10]], 1), torch.cat([values, values[::10]])
        rivals = {"torch": lambda: torch.sparse_coo_tensor(indices, values, shape).coalesce().to_sparse_csr()}
        if device == "cpu":
            arrays = values.numpy(), tuple(indices.int().numpy())
            rivals["SciPy"] = lambda: scipy.sparse.coo_array(arrays, shape).tocsr()
        comparable = {
            "torch": lambda S: (S.crow_indices(), S.col_indices(), S.values()),
            "SciPy": lambda S: (S.indptr, S.indices, S.data),
        }
        yield Contest(name, lambda: sparsa.from_coo(indices, values, shape).csr(), rivals, comparable=comparable)


def _layouts(matrix: scipy.sparse.csr_array, device: str) -> dict:
    return peers.torch_layouts(matrix, device, coo=True) | ({"SciPy": matrix} if device == "cpu" else {})


@row("Sum of two patterns", 1.5, 1.5, covers="add", again=(1.5, 1.5), headline=True)
def sums(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices", largest=2e6):
        other = matrix[np.roll(np.arange(matrix.shape[0]), 1)]
        pair, theirs = (inputs.ours(matrix, device), inputs.ours(other, device)), _layouts(other, device)
        rivals = {name: lambda A=A, B=theirs[name]: A + B for name, A in _layouts(matrix, device).items()}
        yield Contest(name, operator.add, rivals, lambda: inputs.fresh(*pair))


def _selections(matrix: scipy.sparse.csr_array, dim: int, index: torch.Tensor | slice, device: str) -> peers.Peers:
    """SciPy, compressed along `dim`. On a GPU it is torch, which on a CPU is several times slower."""
    if device == "cuda":
        coo = _layouts(matrix, device)["torch coo"]
        if isinstance(index, slice):
            return {"torch": lambda: coo.narrow_copy(dim, index.start, index.stop - index.start)}
        return {"torch": lambda: coo.index_select(dim, index)}
    plain, matrix = index if isinstance(index, slice) else index.numpy(), matrix.tocsc() if dim else matrix
    return {"SciPy": (lambda: matrix[:, plain]) if dim else (lambda: matrix[plain])}


def _tenths(dim: int, device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices"):
        A, index = inputs.ours(matrix, device), torch.randperm(matrix.shape[dim], device=device)
        index = index[: len(index) // 10]
        yield Contest(
            name, (lambda: A[:, index]) if dim else (lambda: A[index]), _selections(matrix, dim, index, device)
        )


@row("A[rows]", 1.5, 1.5, covers="__getitem__ index_select", headline=True)
def rows(device: str) -> Iterator[Contest]:
    return _tenths(0, device)


@row("A[:, columns]", 1.5, 1.5)
def columns(device: str) -> Iterator[Contest]:
    return _tenths(1, device)


@row("A slice of the rows or the columns", 1.5, 1.5, again=(1.5, 1.5))
def slices(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices", largest=2e6):
        for dim, what in enumerate(("rows", "columns")):
            index = slice(matrix.shape[dim] // 4, matrix.shape[dim] // 2)
            where, A = (slice(None), index) if dim else index, inputs.ours(matrix, device)
            build, arrays = (sparsa.from_csc, A.csc()) if dim else (sparsa.from_csr, A.csr())
            rivals = _selections(matrix, dim, index, device)
            yield Contest(f"{name}, {what}", lambda A: A[where], rivals, lambda: (build(*arrays, matrix.shape),))


@row("Reductions", 1.5, 1.5, covers="sum amax")
def reductions(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices", largest=2e6):
        A = inputs.ours(matrix, device)
        for dim, by_lines in enumerate((matrix.T.tocsr(), matrix)):  # the peers keep a transpose, as we do
            S, ones = peers.torch_csr(by_lines, device), torch.ones(matrix.shape[dim], device=device)
            rivals = {"torch": lambda: S.sum(1, keepdim=True), "torch @ ones": lambda: S @ ones}
            if device == "cpu":
                array = ones.numpy()
                rivals |= {"SciPy": lambda: by_lines.sum(1), "SciPy @ ones": lambda: by_lines @ array}
            yield Contest(f"{name}, sum({dim})", lambda: A.sum(dim), rivals)
        rows, values, indptr = A.indices[0], A.values, S.crow_indices()
        floor = torch.where(indptr.diff() < A.shape[1], 0, -torch.inf)
        rivals = {
            "torch scatter": lambda: floor.scatter_reduce(0, rows, values, "amax"),
            "torch segments": lambda: torch.segment_reduce(values, "max", offsets=indptr, unsafe=True).maximum(floor),
        }
        rivals |= {"SciPy": lambda: matrix.max(1)} if device == "cpu" else {}
        yield Contest(f"{name}, amax(1)", lambda: A.amax(1), rivals)

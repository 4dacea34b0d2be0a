"""Conversions, sums, selections, reductions and files."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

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
        yield label, sparsa.random(shape, density, dense_dim=dense_dim, blocksize=block, device=device)


@row("Dense to sparse", 6, 3, covers="from_dense")
def from_dense(device: str) -> Iterator[Contest]:
    for label, A in _dense_cases(device):
        x, dense_dim, block = A.to_dense(), A.dense_dim, A.blocksize
        rivals = (
            {"torch bsr": lambda: x.to_sparse_bsr(block)} if block else {"torch coo": lambda: x.to_sparse(A.sparse_dim)}
        )
        if A.sparse_dim == 2 and not block:
            rivals["torch csr"] = lambda: x.to_sparse_csr(dense_dim)
        if A.ndim == 2 and device == "cpu":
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
    for name, matrix in inputs.suite("graphs", "matrices"):
        (indices, values), shape = inputs.shuffled(matrix, device), matrix.shape
        indices, values = torch.cat([indices, indices[:, ::10]], 1), torch.cat([values, values[::10]])
        rivals = {"torch": lambda: torch.sparse_coo_tensor(indices, values, shape).coalesce().to_sparse_csr()}
        if device == "cpu":
            arrays = values.numpy(), tuple(indices.int().numpy())
            rivals["SciPy"] = lambda: scipy.sparse.coo_array(arrays, shape).tocsr()
        yield Contest(
            name, lambda: sparsa.from_coo(indices, values, shape).csr(), rivals,
            comparable=lambda S: (S.crow_indices(), S.col_indices(), S.values()),
        )  # fmt: skip


def _layouts(matrix: scipy.sparse.csr_array, device: str) -> dict:
    return peers.torch_layouts(matrix, device, coo=True) | ({"SciPy": matrix} if device == "cpu" else {})


def _sums(device: str, prepare: Callable) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices"):
        other = matrix[np.roll(np.arange(matrix.shape[0]), 1)]
        pair, theirs = (inputs.ours(matrix, device), inputs.ours(other, device)), _layouts(other, device)
        rivals = {name: lambda A=A, B=theirs[name]: A + B for name, A in _layouts(matrix, device).items()}
        yield Contest(name, torch.add, rivals, lambda: prepare(*pair))


@row("Sum of two new patterns", 1.5, 1.5, covers="add")
def first_sum(device: str) -> Iterator[Contest]:
    return _sums(device, inputs.fresh)


@row("Sum of the same two patterns again", 1.5, 1.5)
def later_sum(device: str) -> Iterator[Contest]:
    return _sums(device, lambda *pair: pair)


@row("Row and column selection", 1.5, 1.5, covers="__getitem__ index_select")
def selection(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices"):
        A, coo = inputs.ours(matrix, device), _layouts(matrix, device)["torch coo"]
        for dim, what in enumerate(("rows", "columns")):
            size = matrix.shape[dim]
            for label, index in (
                ("a tenth", torch.randperm(size, device=device)[: size // 10]),
                ("a slice", slice(size // 4, size // 2)),
            ):
                where, is_slice = (slice(None),) * dim + (index,), isinstance(index, slice)
                rivals = {
                    "torch": lambda: (
                        coo.narrow_copy(dim, size // 4, size // 2 - size // 4)
                        if is_slice
                        else coo.index_select(dim, index)
                    )
                }
                if device == "cpu":
                    plain = (*where[:-1], index if is_slice else index.numpy())
                    rivals |= each({"SciPy": matrix, "SciPy csc": matrix.tocsc()}, lambda m: m[plain])
                yield Contest(f"{name}, {label} of the {what}", lambda: A[where], rivals)


@row("Reductions", 1.5, 1.5, covers="sum amax")
def reductions(device: str) -> Iterator[Contest]:
    for name, matrix in inputs.suite("graphs", "matrices"):
        A, layouts = inputs.ours(matrix, device), _layouts(matrix, device)
        for dim in (0, 1):
            rivals = each(layouts, lambda S: S.sum(dim, keepdim=True) if isinstance(S, torch.Tensor) else S.sum(dim))
            yield Contest(f"{name}, sum({dim})", lambda: A.sum(dim), rivals)
        rows, values = A.indices[0], A.values
        has_zero = torch.where(torch.bincount(rows, minlength=len(A)) < A.shape[1], 0, -torch.inf)
        rivals = {"torch scatter": lambda: has_zero.scatter_reduce(0, rows, values, "amax")}
        yield Contest(
            f"{name}, amax(1)",
            lambda: A.amax(1),
            rivals | ({"SciPy": lambda: matrix.max(1)} if device == "cpu" else {}),
        )


@row("Reading Matrix Market", 1 / 8, covers="read")
def read(device: str) -> Iterator[Contest]:
    with tempfile.TemporaryDirectory() as folder:
        for name, matrix in inputs.suite("matrices", largest=2e6):
            scipy.io.mmwrite(path := Path(folder, name + ".mtx"), matrix.astype("d"))
            yield Contest(name, lambda: sparsa.read(path), {"SciPy": lambda: scipy.io.mmread(path)})

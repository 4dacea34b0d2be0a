"""The suite: real graphs, matrices and pruned weights from `SPARSA_DATA`, and seeded generated graphs."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import scipy.sparse
import torch

import sparsa
from sparsa.kernels import memory

DATA = Path(os.environ["SPARSA_DATA"]) if os.environ.get("SPARSA_DATA") else None
SEED = int(os.environ.get("SPARSA_SEED", "0"))
LARGEST = math.inf  # entries; the command line lowers it for a quick run


def files(pattern: str) -> list[Path]:
    return sorted(DATA.glob(pattern)) if DATA else []


def with_random_values(rows: np.ndarray, cols: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    matrix = scipy.sparse.csr_array((np.ones(len(rows), "f"), (rows.astype("i"), cols.astype("i"))), shape)
    matrix.data = np.random.default_rng(SEED).standard_normal(matrix.nnz, dtype="f")
    return matrix


def power_law(nodes: int, edges: int) -> scipy.sparse.csr_array:
    random = np.random.default_rng(SEED)
    rows, cols = random.permutation(nodes).astype("i")[(nodes * random.random((2, edges)) ** 2.5).astype("i")]
    return with_random_values(rows, cols, (nodes, nodes))


def mesh(side: int) -> scipy.sparse.csr_array:
    """A cube of points, each joined to itself and its six neighbours."""
    offsets = [0, 1, -1, side, -side, side**2, -(side**2)]
    entries = scipy.sparse.diags_array([1.0] * 7, offsets=offsets, shape=(side**3, side**3)).tocoo()
    return with_random_values(entries.row, entries.col, entries.shape)


def _load(path: Path) -> scipy.sparse.csr_array:
    if path.suffix == ".smtx":
        header, indptr, cols = (
            np.array(line.replace(",", " ").split(), int) for line in path.read_text().splitlines()[:3]
        )
        return with_random_values(np.repeat(np.arange(header[0]), np.diff(indptr)), cols, tuple(header[:2]))
    if path.suffix == ".npz" and "num_nodes" in (arrays := np.load(path)):
        return with_random_values(arrays["row"], arrays["col"], (int(arrays["num_nodes"]),) * 2)
    A = sparsa.read(path)
    return with_random_values(*A.indices.numpy(), tuple(A.shape))


GENERATED = {
    "power_law_2M": (2e6, lambda: power_law(100_000, 2_000_000)),
    "mesh_5M": (5e6, lambda: mesh(90)),
    "power_law_30M": (3e7, lambda: power_law(1_000_000, 30_000_000)),
    "power_law_100M": (1e8, lambda: power_law(2_000_000, 100_000_000)),
}


@functools.cache
def _named(name: str | Path) -> scipy.sparse.csr_array:
    return GENERATED[name][1]() if isinstance(name, str) else _load(name)


def real_or_generated(name: str, nodes: int, edges: int) -> scipy.sparse.csr_array:
    """A file of the suite or, without it, a power-law graph of about its size."""
    return _load(DATA / name) if DATA else power_law(nodes, edges)


def suite(*folders: str, largest: float = 5e6) -> Iterator[tuple[str, scipy.sparse.csr_array]]:
    """CSR matrices with random float32 values, of up to `largest` entries."""
    largest = min(largest, LARGEST)
    for path in (path for folder in folders or ("graphs", "matrices", "pruned") for path in files(folder + "/*")):
        if _named(path).nnz <= largest:
            yield path.name.split(".mtx")[0].removesuffix(".npz").removesuffix(".smtx"), _named(path)
    if folders != ("pruned",):
        yield from ((name, _named(name)) for name, (size, _) in GENERATED.items() if size <= largest)
    if not DATA:
        yield "power_law_100k", power_law(10_000, 100_000)


def graph_sets() -> Iterator[tuple[str, list[tuple[torch.Tensor, int]]]]:
    """Sets of small graphs, as their edges and their number of nodes."""
    random = np.random.default_rng(SEED)
    for path in files("batches/*.npz"):
        arrays = np.load(path)
        edges = np.split(np.stack([arrays["row"], arrays["col"]]), arrays["edge_offsets"][1:-1], 1)
        graphs = [(torch.from_numpy(pairs).long(), int(nodes)) for pairs, nodes in zip(edges, arrays["num_nodes"])]
        yield path.stem, [graphs[n] for n in random.permutation(len(graphs))]
    sizes = random.integers(10, 100, 512).tolist()
    yield "generated", [(torch.from_numpy(random.integers(n, size=(2, 4 * n))).unique(dim=1), n) for n in sizes]


def ours(matrix: scipy.sparse.csr_array, device: str) -> sparsa.SparseTensor:
    return sparsa.from_scipy(matrix).to(device)


def shuffled(matrix: scipy.sparse.csr_array, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """int64 coordinates and values, in random order."""
    entries, order = matrix.tocoo(), np.random.default_rng(SEED).permutation(matrix.nnz)
    return torch.from_numpy(np.stack(entries.coords)[:, order].astype("l", "C")).to(device), torch.from_numpy(
        entries.data[order]
    ).to(device)


def wide_indices() -> Any:
    """A context in which indices take 64 bits, as they do past two billion entries."""
    return mock.patch.object(memory, "INT32_LIMIT", 0)


def fresh(*tensors: sparsa.SparseTensor) -> tuple[sparsa.SparseTensor, ...]:
    """The same tensors on new patterns. A sorted matrix comes with its row pointers, as the peers' do."""
    return tuple(
        sparsa.from_csr(*A.csr()[:2], A.values, A.shape)
        if A.sparse_dim == 2 and A.is_coalesced and not A.blocksize
        else sparsa.from_coo(A.indices, A.values, A.shape, blocksize=A.blocksize)
        for A in tensors
    )

"""Matrix Market files, against SciPy's threaded reader and writer."""

import gzip
import tempfile
from collections.abc import Iterator
from pathlib import Path

import scipy.io
import scipy.sparse

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row


def _matrices() -> Iterator[tuple[str, scipy.sparse.coo_array]]:
    """The real matrices with their own values, and generated ones in each type. COO is SciPy's quickest."""
    for path in inputs.files("matrices/*"):
        if (matrix := scipy.sparse.coo_array(scipy.io.mmread(path))).nnz <= inputs.LARGEST:
            yield path.name.partition(".")[0], matrix
    for nodes, edges in ((50, 200), (100_000, 1_000_000)):
        if edges <= inputs.LARGEST:
            matrix = inputs.power_law(nodes, edges).tocoo()
            yield f"{edges:,} of float32", matrix
            yield f"{edges:,} of float64", matrix.astype("d") / 3
            yield f"{edges:,} of int64", (100 * matrix).astype("l")


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in inputs.files("matrices/*"):  # as published: symmetric, complex and patterns among them
        if scipy.io.mminfo(path)[2] <= inputs.LARGEST:
            (plain := folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
            yield from ((file.name, file) for file in (plain, path))
    for name, matrix in _matrices():
        if name[0].isdigit():
            scipy.io.mmwrite(path := folder / "generated.mtx", matrix, symmetry="general")
            yield name, path


@row("Reading Matrix Market", 0.8, covers="read")
def read(device: str) -> Iterator[Contest]:
    mmread = peers.scipy_io().mmread
    with tempfile.TemporaryDirectory() as folder:
        for name, path in _files(Path(folder)):
            yield Contest(name, lambda: sparsa.read(path), {"scipy.io": lambda: mmread(path)})


@row("Writing Matrix Market", 0.8, covers="write")
def write(device: str) -> Iterator[Contest]:
    mmwrite = peers.scipy_io().mmwrite
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.mtx"), Path(folder, "theirs.mtx")
        for name, matrix in _matrices():
            A = sparsa.from_scipy(matrix).to(device)
            rivals = {"scipy.io": lambda: mmwrite(theirs, matrix, symmetry="general") or theirs}
            yield Contest(name, lambda: sparsa.write(ours, A) or ours, rivals)

"""Iterative solves, eigenvalues and functions of a matrix, in float64, against SciPy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import scipy.sparse.linalg as peer
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import laplacian

import sparsa
from benchmarks import inputs
from benchmarks.harness import Contest, row

RTOL, PAIRS = 1e-8, 6
Matrices = dict[str, Callable[[], csr_array | None]]


def _chain(side: int) -> csr_array:
    return scipy.sparse.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])


def lattice(side: int, dims: int) -> csr_array:
    """The adjacency of a grid."""
    return functools.reduce(scipy.sparse.kronsum, [_chain(side)] * dims).tocsr()


def poisson(side: int, dims: int) -> csr_array:
    return (2 * dims * scipy.sparse.eye_array(side**dims) - lattice(side, dims)).tocsr()


def drift(side: int, dims: int) -> csr_array:
    """Diffusion in a wind, which is not symmetric."""
    return (poisson(side, dims) + 0.3 * (scipy.sparse.triu(A := lattice(side, dims)) - scipy.sparse.tril(A))).tocsr()


def stored(name: str) -> csr_array | None:
    return next((csr_array(scipy.io.mmread(path)) for path in inputs.files(f"matrices/{name}.mtx.gz")), None)


def graph(name: str) -> csr_array | None:
    return next(
        (csr_array(matrix != 0, dtype=float) for each, matrix in inputs.suite("graphs", largest=1.5e6) if each == name),
        None,
    )


def _cases(builders: Matrices, device: str) -> Iterator[tuple[str, csr_array, sparsa.SparseTensor]]:
    for name, build in builders.items():
        if (matrix := build()) is not None and matrix.nnz <= inputs.LARGEST:
            matrix.sort_indices()
            matrix.indices, matrix.indptr = matrix.indices.astype("i"), matrix.indptr.astype("i")
            yield name, matrix, inputs.ours(matrix, device)


def _grids(build: Callable[[int, int], csr_array], *sizes: tuple[int, int]) -> Matrices:
    return {f"{side}{'²³'[dims - 2]}": functools.partial(build, side, dims) for side, dims in sizes}


def _named(load: Callable[[str], csr_array | None], names: str) -> Matrices:
    return {name: functools.partial(load, name) for name in names.split()}


def _vector(size: int, dtype: type = float) -> np.ndarray:
    return np.random.default_rng(inputs.SEED).standard_normal(size).astype(dtype)


@functools.cache
def _pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(internal_api="openblas")


def _contest(label: str, ours: Callable, peers: dict[str, Callable], **options: Any) -> Contest:
    """SciPy's BLAS has threads of its own, which help or hinder by the case, so each peer also runs on one."""

    def alone(call: Callable) -> Any:
        with _pools().limit(limits=1):
            return call()

    on_one = {f"{name}, 1 BLAS thread": functools.partial(alone, call) for name, call in peers.items()}
    return Contest(label, ours, peers | on_one, **options)


def _solves(method: str, builders: Matrices, device: str, **options: float) -> Iterator[Contest]:
    """Both sides stop at the same residual, with Jacobi. Solutions then differ, so their products are compared."""
    for name, matrix, A in _cases(builders, device):
        b = _vector(len(A), matrix.dtype)
        on_device = torch.from_numpy(b).to(device)

        def theirs() -> np.ndarray:
            weights = 1 / matrix.diagonal()
            jacobi = peer.LinearOperator(matrix.shape, weights.__mul__, dtype=weights.dtype)
            x, unconverged = getattr(peer, method)(matrix, b, M=jacobi, **{"rtol": RTOL} | options)
            assert not unconverged
            return x

        yield _contest(
            name,
            lambda A: sparsa.linalg.solve(A, on_device, method=method, rtol=RTOL),
            {"SciPy": theirs},
            prepare=lambda: inputs.fresh(A),
            comparable={"ours": lambda x: matrix @ x.numpy(force=True), "SciPy": lambda x: matrix @ x},
            tolerance=1e-5,
        )


@row("CG with Jacobi, to the same residual", cpu=2, covers="linalg.solve")
def conjugate_gradients(device: str) -> Iterator[Contest]:
    grids = _grids(poisson, (32, 2), (100, 2), (300, 2), (500, 2), (16, 3), (40, 3), (70, 3))
    return _solves("cg", _named(stored, "bcsstk13 bcsstk16 mhd1280b") | grids, device)


@row("MINRES with Jacobi")
def minimal_residual(device: str) -> Iterator[Contest]:
    # SciPy's tolerance is relative to ‖A‖ ‖x‖, and this one leaves about the residual of ours.
    return _solves("minres", _grids(poisson, (100, 2), (40, 3)), device, rtol=1e-11)


@row("BiCGSTAB with Jacobi")
def biconjugate_gradients(device: str) -> Iterator[Contest]:
    return _solves("bicgstab", _named(stored, "memplus") | _grids(drift, (100, 2), (40, 3)), device)


@row("GMRES with Jacobi")
def generalized_residual(device: str) -> Iterator[Contest]:
    return _solves("gmres", _grids(drift, (100, 2), (40, 3)), device, restart=30)


def _shift_and_invert(matrix: csr_array) -> np.ndarray:
    """ARPACK at our tolerance, on SuperLU at its best settings for a symmetric matrix."""
    shifted = (matrix + 1e-6 * scipy.sparse.eye_array(matrix.shape[0])).tocsc()
    factors = peer.splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    inverse = peer.LinearOperator(matrix.shape, factors.solve, dtype=float)
    return np.sort(peer.eigsh(matrix, PAIRS, sigma=-1e-6, OPinv=inverse, tol=1e-10)[0])


def _smallest(builders: Matrices, device: str) -> Iterator[Contest]:
    def of(build: Callable[[], csr_array | None]) -> csr_array | None:
        return None if (adjacency := build()) is None else csr_array(laplacian(adjacency))

    for name, matrix, L in _cases({name: functools.partial(of, build) for name, build in builders.items()}, device):
        yield _contest(
            name,
            lambda L: sparsa.linalg.eigh(L, PAIRS)[0],
            {"SciPy, ARPACK": lambda: _shift_and_invert(matrix)},
            prepare=lambda: inputs.fresh(L),
            comparable=dict.fromkeys(("ours", "SciPy"), lambda w: w + 1e-3),  # they may all be 0
        )


@row("The smallest eigenvalues of a Laplacian", cpu=2, covers="linalg.eigh")
def smallest_eigenvalues(device: str) -> Iterator[Contest]:
    return _smallest(
        _named(graph, "cora pubmed") | _grids(lattice, (50, 2), (150, 2), (300, 2), (12, 3), (25, 3)), device
    )


@row("The smallest eigenvalues of a large Laplacian", cpu=2, slow=True)
def smallest_eigenvalues_of_large(device: str) -> Iterator[Contest]:
    return _smallest(_named(graph, "wing_mesh blogcatalog") | _grids(lattice, (500, 2), (40, 3)), device)


@row("The largest eigenvalues of an adjacency")
def largest_eigenvalues(device: str) -> Iterator[Contest]:
    for name, matrix, A in _cases(_named(graph, "cora pubmed github") | _grids(lattice, (50, 2)), device):
        peers = {"SciPy, ARPACK": lambda: np.sort(peer.eigsh(matrix, PAIRS, which="LA", tol=1e-10)[0])}
        yield _contest(name, lambda: sparsa.linalg.eigh(A, PAIRS, largest=True)[0], peers)


@row("The largest singular values", covers="linalg.svd")
def singular_values(device: str) -> Iterator[Contest]:
    scattered = {"scattered": lambda: abs(inputs.power_law(10_000, 100_000)).astype(float)}
    for name, matrix, A in _cases(_named(graph, "pubmed gowalla") | scattered, device):
        peers = {
            f"SciPy, {solver}": lambda solver=solver: -np.sort(-peer.svds(matrix, 16, tol=1e-5, solver=solver)[1])
            for solver in ("arpack", "propack")  # both square the tolerance
        }
        yield _contest(name, lambda: sparsa.linalg.svd(A, 16)[1], peers)


@row("Least squares", covers="linalg.lstsq")
def least_squares(device: str) -> Iterator[Contest]:
    stacked = {"stacked 60²": lambda: scipy.sparse.vstack([poisson(60, 2), lattice(60, 2)], "csr")}
    for name, matrix, A in _cases(_named(stored, "Franz6_id1959_aug lp_e226") | stacked, device):
        matrix, A, b = matrix.astype(float), A.double(), _vector(len(A))
        on_device, tight = torch.from_numpy(b).to(device), {"atol": 1e-14, "btol": 1e-14, "conlim": 0}
        peers = {
            "SciPy, lsqr": lambda: peer.lsqr(matrix, b, iter_lim=20_000, **tight)[0],
            "SciPy, lsmr": lambda: peer.lsmr(matrix, b, maxiter=20_000, **tight)[0],
        }
        yield _contest(name, lambda: sparsa.linalg.lstsq(A, on_device), peers)


@row("The exponential times vectors", covers="linalg.expm_multiply")
def exponential(device: str) -> Iterator[Contest]:
    heat = _grids(lambda side, dims: -5 * poisson(side, dims), (32, 2), (300, 2))
    for name, matrix, A in _cases(_named(graph, "pubmed") | heat, device):
        for columns in (1, 8):
            b = _vector(len(A) * columns).reshape(-1, columns)
            on_device, peers = torch.from_numpy(b).to(device), {"SciPy": lambda: peer.expm_multiply(matrix, b)}
            yield _contest(f"{name} × {columns}", lambda: sparsa.linalg.expm_multiply(A, on_device), peers)


@row("Norms and the trace", covers="linalg.norm linalg.trace")
def norms(device: str) -> Iterator[Contest]:
    for name, matrix, A in _cases(_named(stored, "bcsstk16") | _grids(poisson, (300, 2)), device):
        for order in ("fro", 1):
            peers = {"SciPy": lambda: peer.norm(matrix, order)}
            yield Contest(f"{name}, {order}", lambda: sparsa.linalg.norm(A, order), peers)
        yield Contest(f"{name}, trace", lambda: sparsa.linalg.trace(A), {"SciPy": matrix.trace})

"""Direct solves in double precision, on the real matrices with their own values and on Poisson grids."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import scipy.io
import scipy.sparse
import torch
from scipy.sparse.linalg import splu, spsolve_triangular
from torch import Tensor

import sparsa
from benchmarks import inputs
from benchmarks.harness import Contest, row

Matrix = scipy.sparse.csr_array
GRIDS = (30, 2), (100, 2), (300, 2), (500, 2), (10, 3), (20, 3), (40, 3)
# SuperLU's defaults suit no matrix best. These suit a symmetric pattern with a strong diagonal.
SYMMETRIC = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}


def poisson(side: int, dims: int, drift: float = 0.0) -> Matrix:
    """The Laplacian of a grid with a fixed boundary. `drift` adds convection, which is not symmetric."""
    line = scipy.sparse.diags_array([-1 - drift, 2.0, drift - 1], offsets=[-1, 0, 1], shape=(side, side))
    matrix = Matrix(functools.reduce(functools.partial(scipy.sparse.kronsum, format="csr"), [line] * dims))
    matrix.eliminate_zeros()
    return matrix


@functools.cache
def _real() -> dict[str, Matrix]:
    """The square matrices that have values."""
    paths = [path for path in inputs.files("matrices/*") if scipy.io.mminfo(path)[4] in ("real", "complex")]
    matrices = {path.name.split(".")[0]: Matrix(scipy.io.mmread(path)) for path in paths}
    return {name: matrix for name, matrix in matrices.items() if matrix.shape[0] == matrix.shape[1]}


def _systems(
    device: str, hermitian: bool, largest: float = 2e6, grids: tuple = GRIDS
) -> Iterator[tuple[str, Matrix, Tensor]]:
    """Matrices, each with a right-hand side. Direct methods run on the host, so a GPU has none."""
    real = {name: matrix for name, matrix in _real().items() if ((matrix != matrix.conj().T).nnz == 0) == hermitian}
    kind, drift = ("poisson", 0.0) if hermitian else ("convection", 0.3)
    generated = {f"{kind}_{side}^{dims}": poisson(side, dims, drift) for side, dims in grids}
    for name, matrix in (real | generated).items() if device == "cpu" else ():
        if matrix.nnz <= min(largest, inputs.LARGEST):
            yield name, matrix, torch.randn(matrix.shape[0], dtype=torch.from_numpy(matrix.data).dtype)


def _lower(matrix: Matrix) -> Callable:
    """What makes the lower triangle for CHOLMOD, once that is known to be installed."""

    @functools.cache
    def made() -> object:
        import cvxopt

        lower = scipy.sparse.tril(matrix).tocoo()
        return cvxopt.spmatrix(lower.data, lower.row.astype(int), lower.col.astype(int), matrix.shape)

    return made


def _cholmod_solve(factor: object, b: np.ndarray) -> np.ndarray:
    import cvxopt.cholmod

    x = cvxopt.matrix(b)
    cvxopt.cholmod.solve(factor, x)
    return np.asarray(x)[:, 0]


def _cholmod(matrix: Matrix, b: Tensor) -> dict[str, Callable]:
    """Each of its two factorizations, as its own choice is not always the quicker."""
    lower = _lower(matrix)

    def solve(supernodal: int) -> np.ndarray:
        from cvxopt import cholmod

        cholmod.options["supernodal"] = supernodal
        cholmod.numeric(lower(), factor := cholmod.symbolic(lower()))
        return _cholmod_solve(factor, b.numpy())

    simplicial = {"CHOLMOD, simplicial": lambda: solve(0)} if matrix.shape[0] < 2e4 else {}
    return {"CHOLMOD, supernodal": lambda: solve(2), **simplicial}


def _superlu(matrix: Matrix, b: Tensor, **settings: object) -> Callable:
    by_columns = matrix.tocsc()
    return lambda: splu(by_columns, **settings).solve(b.numpy())


def _first_solve(name: str, matrix: Matrix, b: Tensor, peers: dict[str, Callable], method: str) -> Contest:
    A, solve = sparsa.from_scipy(matrix), functools.partial(sparsa.linalg.solve, b=b, method=method)
    return Contest(name, solve, peers, lambda: inputs.fresh(A), tolerance=1e-6)


# These name the method, so that both sides factor: "auto" would iterate on a large cube.
@row("One positive definite solve, ordering included, against CHOLMOD", 1, covers="solve")
def definite(device: str) -> Iterator[Contest]:
    for name, matrix, b in _systems(device, hermitian=True):
        yield _first_solve(name, matrix, b, _cholmod(matrix, b), "cholesky")


@row("One positive definite solve, ordering included, against SuperLU", 3, slow=True)
def definite_by_lu(device: str) -> Iterator[Contest]:
    for name, matrix, b in _systems(device, hermitian=True):
        panels: dict[str, dict] = {"SciPy": {}, "SciPy, narrow panels": {"relax": 1, "panel_size": 2}}
        peers = {peer: _superlu(matrix, b, **SYMMETRIC, **settings) for peer, settings in panels.items()}
        yield _first_solve(name, matrix, b, peers, "cholesky")


@row("One general solve, against splu", 0.9)
def general(device: str) -> Iterator[Contest]:
    for name, matrix, b in _systems(device, hermitian=False, largest=4.5e5, grids=GRIDS[:-1]):
        yield _first_solve(name, matrix, b, {"SciPy": _superlu(matrix, b)}, "auto")


def _with_gradient(solve: Callable[[Tensor], Tensor], values: Tensor) -> Callable:
    """The solution, and the gradient of half its square for the values."""

    def step() -> tuple[Tensor, Tensor]:
        x = solve(leaf := values.detach().requires_grad_())
        return x.detach(), torch.autograd.grad(x, leaf, x.detach())[0]

    return step


def _torch_sla(A: sparsa.SparseTensor, b: Tensor, **settings: object) -> Callable[[Tensor], Tensor]:
    """It solves a batch an item at a time."""
    rows, cols = A.indices

    def solve(values: Tensor) -> Tensor:
        from torch_sla import spsolve

        if b.ndim == 1:
            return spsolve(values, rows, cols, tuple(A.shape), b, **settings)
        return torch.stack([spsolve(v, rows, cols, tuple(A.shape), side, **settings) for v, side in zip(values, b)])

    return solve


@row("New values on a known pattern, forward and backward, against torch-sla", 5)
def known_pattern(device: str) -> Iterator[Contest]:
    for name, matrix, b in (*_systems(device, True, 4.5e5), *_systems(device, False, grids=())):
        A, is_grid = sparsa.from_scipy(matrix), "^" in name
        peers = {} if name == "poisson_40^3" else {"torch-sla, LU": _torch_sla(A, b, backend="scipy", method="lu")}
        if is_grid:  # Its iterative methods reach neither this accuracy nor this speed on the real matrices.
            for backend in ("scipy", "pytorch"):
                peers[f"torch-sla, CG by {backend}"] = _torch_sla(A, b, backend=backend, method="cg")
        ours = _with_gradient(lambda values: sparsa.linalg.solve(A.with_values(values), b), A.values)
        yield Contest(
            name, ours, {peer: _with_gradient(solve, A.values) for peer, solve in peers.items()}, peer_threads=1
        )


def _cholmod_batch(matrix: Matrix, values: Tensor, b: Tensor, supernodal: int) -> Callable:
    """One analysis for all; each item's factor serves both of its solves."""
    (rows, cols), lower = matrix.tocoo().coords, _lower(matrix)
    by_columns = np.ascontiguousarray(values.numpy()[:, rows <= cols])

    @functools.cache
    def analysed() -> tuple[object, list]:
        import cvxopt.cholmod

        cvxopt.cholmod.options["supernodal"] = supernodal
        items = [cvxopt.spmatrix(item, lower().I, lower().J, matrix.shape) for item in by_columns]
        return cvxopt.cholmod.symbolic(lower()), items

    def step() -> tuple[np.ndarray, np.ndarray]:
        from cvxopt import cholmod

        (factor, items), x, y = analysed(), np.empty(b.shape), np.empty(b.shape)
        for item, (own, side) in enumerate(zip(items, b.numpy())):
            cholmod.numeric(own, factor)
            x[item] = _cholmod_solve(factor, side)
            y[item] = _cholmod_solve(factor, x[item])
        return x, (-y).take(rows, 1) * x.take(cols, 1)

    return step


def _klujax(matrix: Matrix, values: Tensor, b: Tensor) -> Callable:
    @functools.cache
    def compiled() -> Callable:
        import jax

        was_wide = jax.config.jax_enable_x64
        import klujax

        jax.config.update("jax_enable_x64", was_wide)  # importing it turns 64-bit types on for the whole process
        with jax.enable_x64():
            rows, cols = (jax.numpy.asarray(index, "int32") for index in matrix.tocoo().coords)
            symbolic, operands = (
                klujax.analyze(rows, cols, len(b[0])),
                [jax.numpy.asarray(x.numpy()) for x in (values, b)],
            )

        def step(values: object, b: object) -> tuple:
            numeric = klujax.factor(rows, cols, values, symbolic)
            x = klujax.solve_with_numeric(numeric, b, symbolic)
            return x, -klujax.tsolve_with_numeric(numeric, x, symbolic)[:, rows] * x[:, cols]

        def call() -> tuple:
            with jax.enable_x64():
                return jax.block_until_ready(step(*operands))

        return call

    return lambda: compiled()()


@row("256 small systems on one pattern, forward and backward", 3)
def small_systems(device: str) -> Iterator[Contest]:
    for side, dims in ((8, 2), (20, 2), (32, 2), (6, 3), (10, 3)) if device == "cpu" else ():
        matrix = poisson(side, dims)
        if 256 * matrix.nnz > 10 * inputs.LARGEST:
            continue
        A, size = sparsa.from_scipy(matrix), matrix.shape[0]
        (rows, cols), scales = A.indices, torch.rand(256, size, dtype=torch.float64) + 0.5
        values, b = A.values * (scales[:, rows] * scales[:, cols]), torch.randn_like(scales)

        def dense() -> tuple[Tensor, Tensor]:
            """With its gradient by hand, from one factor. Torch's batched LU can hang on several threads."""
            D = values.new_zeros(256, size * size).index_copy_(1, rows * size + cols, values)
            lower = torch.linalg.cholesky(D.view(256, size, size))
            x = torch.cholesky_solve(b[..., None], lower)
            return x[..., 0], -torch.cholesky_solve(x, lower)[:, rows, 0] * x[:, cols, 0]

        peers = {
            f"CHOLMOD, {kind}": _cholmod_batch(matrix, values, b, n)
            for kind, n in (("simplicial", 0), ("supernodal", 2))
        }
        peers["JAX, klujax"] = _klujax(matrix, values, b)
        peers["torch-sla"] = _with_gradient(_torch_sla(A, b, backend="scipy", method="lu"), values)
        peers |= {"dense": dense} if size <= 400 else {}
        ours = _with_gradient(lambda values: sparsa.linalg.solve(A.with_values(values, batch_dim=1), b), values)
        yield Contest(f"poisson_{side}^{dims}", ours, peers, tolerance=1e-8)


@row("Solves with a kept factor, triangular solves and logdet, against SciPy", covers="factor logdet solve_triangular")
def others(device: str) -> Iterator[Contest]:
    for name, matrix, b in _systems(device, hermitian=True, largest=6e4):
        A, by_columns, many = sparsa.from_scipy(matrix), matrix.tocsc(), torch.randn(len(b), 16, dtype=b.dtype)
        ours, theirs, lower = (
            sparsa.linalg.factor(A),
            splu(by_columns, **SYMMETRIC),
            scipy.sparse.tril(by_columns, 0, "csc"),
        )
        for label, side in (("a column", b), ("16 columns", many)):
            yield Contest(f"{name}, {label}", lambda: ours.solve(side), {"SciPy": lambda: theirs.solve(side.numpy())})
        peers = {"SciPy": lambda: spsolve_triangular(lower, b.numpy())}
        yield Contest(f"{name}, triangular", lambda: sparsa.linalg.solve_triangular(A, b, upper=False), peers)
        peers = {"SciPy": lambda: np.log(splu(by_columns, **SYMMETRIC).U.diagonal()).sum()}
        yield Contest(f"{name}, logdet", sparsa.linalg.logdet, peers, lambda: inputs.fresh(A))

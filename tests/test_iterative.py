"""The iterative methods of `solve`, against dense torch."""

import pytest
import torch
from torch.linalg import LinAlgError

import sparsa
from sparsa.kernels.backends import forced
from sparsa.linalg import solve
from sparsa.linalg.krylov.operators import product_of
from sparsa.linalg.shapes import as_systems

METHODS = ["cg", "minres", "bicgstab", "gmres"]
OTHER_DTYPES = torch.float32, torch.complex64, torch.complex128
each_method = pytest.mark.parametrize("method", METHODS)


def path(n, dtype=torch.float64):
    return sparsa.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (n, n)).to(dtype)


def grid(side, dtype=torch.float64):
    return sparsa.kronsum(path(side, dtype), path(side, dtype))


def suited(method, *shape, dtype=torch.float64):
    """Dense matrices of the most general kind that `method` takes."""
    torch.manual_seed(0)
    D = torch.randn(*shape, shape[-1], dtype=dtype) * (torch.rand(*shape, shape[-1]) < 0.2)
    D = D + D.mH if method in ("cg", "minres") else D
    signs = 1 if method == "cg" else torch.randint(2, shape) * 2 - 1
    return D + torch.diag_embed((D.abs().sum(-1) + 1) * signs)


def residuals(A, x, b):
    return (b - A.double() @ x.double()).norm(dim=0) / b.norm(dim=0)


@each_method
@pytest.mark.parametrize(
    ("dtype", "columns"),
    [(torch.float64, 1), (torch.complex128, 3)]
    + [pytest.param(t, k, marks=pytest.mark.full) for t in (torch.float32, torch.complex64) for k in (1, 19)],
)
def test_ragged_batches_agree_with_dense(method, dtype, columns):
    D = suited(method, 3, 37, dtype=dtype)
    b = torch.randn(3, 37, columns, dtype=dtype)
    for preconditioner in ("jacobi", None):
        x = solve(sparsa.from_dense(D), b, method=method, preconditioner=preconditioner)
        torch.testing.assert_close(x, torch.linalg.solve(D, b))


@each_method
def test_steps_give_the_same_in_plain_torch(method):
    D = suited(method, 2, 20, dtype=torch.complex128)
    b = torch.randn(2, 20, 2, dtype=D.dtype)
    with forced("reference"):
        torch.testing.assert_close(solve(sparsa.from_dense(D), b, method=method), torch.linalg.solve(D, b))


@each_method
def test_gradients_agree_with_dense(method):
    D = suited(method, 2, 12, dtype=torch.complex128).requires_grad_()
    A, b = sparsa.from_dense(D.detach()).requires_grad_(), torch.randn(2, 12, 3, dtype=D.dtype, requires_grad=True)
    ours = torch.autograd.grad(solve(A, b, method=method).abs().sum(), [A.values, b])
    theirs = torch.autograd.grad(torch.linalg.solve(D, b).abs().sum(), [D, b])
    torch.testing.assert_close(ours, (theirs[0][tuple(A.indices)], theirs[1]))


@each_method
def test_each_column_has_its_own_relative_accuracy(method):
    diagonal = torch.tensor([1.0, 2, 3]).double()
    b = torch.ones(3, 1).double() * torch.tensor([1e6, 1e-12, 0], dtype=torch.float64)
    for preconditioner in ("jacobi", None):
        x = solve(sparsa.diag(diagonal), b, method=method, preconditioner=preconditioner)
        torch.testing.assert_close(x, b / diagonal[:, None], rtol=1e-11, atol=0)


@each_method
def test_scales_at_the_ends_of_the_range(method):
    A, b = grid(6), torch.randn(36, dtype=torch.float64)
    x = torch.linalg.solve(A.to_dense(), b)
    for of_A, of_b in ((1e-200, 1e-250), (1e200, 1e250)):
        for preconditioner in ("jacobi", None):
            scaled = solve(A * of_A, b * of_b, method=method, preconditioner=preconditioner)
            torch.testing.assert_close(scaled * (of_A / of_b), x)


@each_method
def test_a_column_does_not_depend_on_the_others(method):
    A, b = grid(12), torch.randn(144, 3, dtype=torch.float64)
    other = b.clone()
    other[:, 1], other[0, 2] = A @ torch.ones(144).double(), torch.inf
    x, y = (solve(A, columns, method=method, rtol=1e-4) for columns in (b, other))
    torch.testing.assert_close(x[:, 0], y[:, 0], rtol=1e-9, atol=1e-9)
    assert 1e-7 < residuals(A, x, b).min() <= residuals(A, x, b).max() <= 1e-4 and not y[:, 2].isfinite().any()


@each_method
def test_x0_and_maxiter(method):
    A, b = grid(12), torch.randn(144, dtype=torch.float64)
    x = torch.linalg.solve(A.to_dense(), b)
    torch.testing.assert_close(solve(A, b, method=method, x0=x, maxiter=0, rtol=1e-10), x)
    assert not solve(A, 0 * b, method=method, x0=x).any()
    with pytest.raises(LinAlgError, match=r"batch item 1 .*unconverged.* after 3 steps: raise maxiter"):
        solve(sparsa.stack([sparsa.eye(144).double(), A]), b, method=method, maxiter=3)


@each_method
def test_a_singular_system_is_solved_only_if_it_is_consistent(method):
    L = sparsa.graph.laplacian(-grid(7).with_diagonal(0))
    b = torch.randn(49, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert residuals(L, solve(L, b - b.mean(), method=method), b - b.mean()) < 1e-10
    for A in (L, 0 * L):
        with pytest.raises(LinAlgError, match="unconverged"):
            solve(A, b + 1, method=method)
    with pytest.raises(LinAlgError, match="infinity or NaN"):
        solve(L * torch.nan, b, method=method)


def test_causes():
    b = torch.ones(2).double()
    for method in ("cg", "minres"):
        with pytest.raises(LinAlgError, match="not symmetric"):
            solve(path(2).tril(), b, method=method)
    with pytest.raises(LinAlgError, match="not positive definite"):
        solve(-path(2), b, method="cg")
    with pytest.raises(LinAlgError, match="ill-conditioned for that tolerance"):
        solve(path(50), torch.arange(50.0).sin().double(), method="cg", rtol=1e-20)
    with pytest.raises(ValueError, match="preconditioner"):
        solve(path(2), b, method="cg", preconditioner="ilu")


@pytest.mark.parametrize("method", METHODS[1:])
def test_matrices_with_no_diagonal(method):
    swap, turn = torch.tensor([[0.0, 1], [1, 0]]), torch.tensor([[0.0, 1], [-1, 0]])
    for D in [swap] if method == "minres" else [swap, turn, torch.eye(40).roll(1, 0)][: 2 + (method == "gmres")]:
        b = torch.eye(len(D))[0].double()
        torch.testing.assert_close(solve(sparsa.from_dense(D.double()), b, method=method), D.double().T @ b)


@pytest.mark.parametrize("method", METHODS[:3])
def test_bits_do_not_depend_on_threads(method):
    A, b, results, before = grid(190).with_diagonal(6.0), torch.randn(190**2).double(), [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(solve(A, b, method=method))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results) and residuals(A, results[0], b) < 1e-11


@pytest.mark.parametrize("dtype", [torch.float64, *(pytest.param(t, marks=pytest.mark.full) for t in OTHER_DTYPES)])
def test_strips_multiply_as_compressed_rows_do(dtype):
    """Items end inside slices, and the scattered entries leave some slices as rows."""
    torch.manual_seed(0)
    A = sparsa.stack([grid(31)[:, 5:], grid(31)[:, :-5] + sparsa.random((961, 956), nnz=400, dtype=torch.float64)])
    systems = as_systems(A.with_values(torch.randn(A.nnz, dtype=dtype)), dtype)
    for adjoint, D in ((False, systems.matrix.to_dense()), (True, systems.matrix.to_dense().mH)):
        x = torch.randn(2, D.shape[2], 1, dtype=dtype)
        torch.testing.assert_close(product_of(systems, adjoint)(x), D @ x)


@pytest.mark.full
@pytest.mark.parametrize("method", METHODS[:3])
def test_float32_reaches_what_rounding_allows(method):
    A, b = grid(300, torch.float32), torch.ones(300**2)
    assert residuals(A, solve(A, b, method=method), b) < 3e-3


@each_method
def test_huge_rows_do_not_hide_the_others(method):
    penalty = 1.7e30 * (torch.arange(100) < 10).double()
    A, b = grid(10).with_diagonal(4 + penalty), 1 + penalty * torch.arange(100).double().cos()
    torch.testing.assert_close(solve(A, b, method=method), solve(A, b, method="cholesky"))

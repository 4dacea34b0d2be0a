"""`eigh` and `svd`, against dense torch. Matrices of over 200 rows take the sparse routes."""

from functools import partial
from unittest import mock

import pytest
import torch
from test_iterative import grid, path
from torch.autograd import gradcheck, gradgradcheck
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsa
from sparsa.graph import laplacian
from sparsa.linalg import eigh, svd
from sparsa.linalg.eigen import pencils, problem

full = pytest.mark.full


@pytest.fixture(params=["dense", "factored", "products"])
def route(request):
    """Sends small matrices each way."""
    with (
        mock.patch.object(pencils, "_DENSE_ROWS", 1000 if request.param == "dense" else 0),
        mock.patch.object(problem, "_AFFORDABLE", -1 if request.param == "products" else 1e9),
    ):
        yield request.param


def scattered(*shape, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return torch.randn(shape, dtype=dtype) * (torch.rand(shape) < 0.15)


def hermitian(*shape, dtype=torch.float64, seed=0):
    D = scattered(*shape, shape[-1], dtype=dtype, seed=seed)
    return D + D.mH


def definite(*shape, dtype=torch.float64):
    D = hermitian(*shape, dtype=dtype, seed=1)
    return D + torch.diag_embed(D.abs().sum(-1) + 1)


def dense_eigh(D, k, largest=False, M=None):
    root = torch.linalg.inv(torch.linalg.cholesky(torch.eye(D.shape[-1], dtype=D.dtype) if M is None else M))
    w, V = torch.linalg.eigh(root @ D @ root.mH)
    chosen = slice(-k, None) if largest else slice(k)
    return w[..., chosen], root.mH @ V[..., chosen]


def check(A, k, largest=False, M=None, tolerance=1e-8):
    w, V = eigh(A, k, largest=largest, M=M)
    D, weighted = A.to_dense(), V if M is None else M @ V
    close = partial(assert_close, rtol=0, atol=tolerance * max(float(D.abs().max()), 1e-300))
    close(w, dense_eigh(D, k, largest, None if M is None else M.to_dense())[0])
    close(D @ V, weighted * w[..., None, :])
    assert_close(V.mH @ weighted, torch.eye(k, dtype=V.dtype).expand(*w.shape, k), rtol=0, atol=tolerance)
    return w


def test_repeated_eigenvalues_are_all_found(route):
    paths = laplacian(sparsa.block_diag([-path(10).with_diagonal(0)] * 3))
    assert check(paths, 4).tolist() == pytest.approx([0, 0, 0, 0.09789], abs=1e-5)
    assert check(-grid(10), 4, largest=True).tolist() == pytest.approx(
        [-0.63499, -0.39851, -0.39851, -0.16203], abs=1e-5
    )
    for largest in (False, True):
        assert check(sparsa.eye(100).double(), 4, largest).tolist() == pytest.approx([1] * 4)
        check(0 * grid(6), 3, largest)
        check(sparsa.block_diag([path(20)] * 7), 9, largest)  # more copies than a first block holds


def test_the_largest_of_a_complex_matrix_is_real(route):
    A = sparsa.kron(sparsa.diag([1.0, 2, 3]), sparsa.from_dense(torch.tensor([[2, 1j], [-1j, 2]])))
    for matrix in (A, sparsa.block_diag([A, A / 2])):
        w = eigh(matrix, 1, largest=True)[0]
        assert w.dtype == torch.float32 and w.tolist() == pytest.approx([9])


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=full)])
def test_batches_either_end_and_a_mass_matrix(route, dtype):
    A, M = sparsa.from_dense(hermitian(2, 60, dtype=dtype)), sparsa.from_dense(definite(60, dtype=dtype))
    for largest, mass in ((False, None), (True, None), (False, M), (True, M)):
        check(A, 3, largest, mass)
    check(M * 1e-200, 2)


@full
@pytest.mark.parametrize("shift", [0, -0.5, 1e3])
def test_a_shifted_grid(route, shift):
    A = grid(25).with_diagonal(4 + shift)
    check(A, 6)
    check(A, 6, largest=True)
    check(A.float(), 6, tolerance=1e-5)


def loss(w, V):
    return w.sin().sum() + (V.abs().square() * torch.arange(V[..., :, :].numel()).reshape(V.shape).cos()).sum()


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=full)])
def test_gradients_agree_with_dense(route, dtype):
    D, N = hermitian(2, 40, dtype=dtype).requires_grad_(), definite(2, 40, dtype=dtype).requires_grad_()
    A, M = (sparsa.from_dense(x.detach()).requires_grad_() for x in (D, N))
    for largest, has_mass in ((False, False), (True, True)):
        ours = loss(*eigh(A, 3, largest=largest, M=M if has_mass else None))
        theirs = loss(*dense_eigh(D, 3, largest, N if has_mass else None))
        for sparse, dense in [(A, D), (M, N)][: 1 + has_mass]:
            found, expected = (
                torch.autograd.grad(y, x, retain_graph=True)[0] for y, x in ((ours, sparse.values), (theirs, dense))
            )
            assert_close(found, expected[tuple(sparse.indices)], rtol=1e-6, atol=1e-6)


def test_ties_among_vectors_that_were_not_asked_for(route):
    for ones in (2, 20):
        D = torch.diag(torch.tensor([1.0] * ones + [3])).double()
        A = sparsa.SparseTensor(sparsa.from_dense(D + 1).pattern, D.flatten().requires_grad_())
        V = eigh(A, 1, largest=True)[1]
        (V[0] * V[-1]).sum().backward()
        expected = torch.zeros_like(D)
        expected[0, -1] = expected[-1, 0] = 0.25
        assert_close(A.values.grad, expected.flatten())
        with pytest.raises(LinAlgError, match="cuts off from its copies"):
            eigh(A, 1)[1].sum().backward()


def test_the_span_of_tied_vectors_has_a_gradient(route):
    A, weights = grid(6).requires_grad_(), hermitian(36)
    direction = hermitian(36, seed=2)[tuple(A.indices)]

    def of_span(values):
        V = eigh(A.with_values(values), 3)[1]
        return (V @ V.T * weights).sum()

    slope = (of_span(A.values + 1e-4 * direction) - of_span(A.values - 1e-4 * direction)) / 2e-4
    assert_close(torch.autograd.grad(of_span(A.values), A.values)[0] @ direction, slope, rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=full)])
def test_derivatives_of_every_kind(dtype):
    torch.manual_seed(0)
    pattern, diagonal = path(4).pattern, 8 * sparsa.eye(4).to(dtype)
    a, m = (torch.randn(pattern.nnz, dtype=dtype, requires_grad=True) for _ in range(2))

    def pairs(a, m):
        A, M = sparsa.SparseTensor(pattern, a), sparsa.SparseTensor(pattern, m)
        w, V = eigh(A + A.mH, 2, M=M + M.mH + diagonal)
        U, S, Vh = svd(A[1:], 2)
        return w, V * V[:1].conj(), S, U[:1] * Vh.mT

    assert gradcheck(pairs, (a, m), check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(pairs, (a, m), check_fwd_over_rev=True, fast_mode=True)


@full
def test_under_transforms(route):
    A = sparsa.from_dense(hermitian(14) + torch.diag(torch.arange(14.0)))
    values = A.values[:3] * 0

    def ours(x):
        B = A.with_values(A.values + torch.cat([x, x.new_zeros(A.nnz - 3)]))
        return B + B.T

    sparse, dense = (lambda x: loss(*eigh(ours(x), 2))), (lambda x: loss(*dense_eigh(ours(x).to_dense(), 2)))
    for transform in (torch.func.grad, torch.func.hessian, lambda f: torch.func.jacfwd(torch.func.jacfwd(f))):
        assert_close(transform(sparse)(values), transform(dense)(values), rtol=1e-5, atol=1e-6)
    batch = torch.randn(2, 3).double()
    assert_close(
        torch.vmap(torch.func.grad(sparse))(batch), torch.vmap(torch.func.grad(dense))(batch), rtol=1e-5, atol=1e-6
    )
    stacked = sparsa.stack([A, 2 * A])
    assert_close(sparsa.vmap(lambda A: eigh(A, 2, largest=True)[0])(stacked), eigh(stacked, 2, largest=True)[0])


@pytest.mark.parametrize("shape", [(2, 50, 30), (30, 45)])
@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=full)])
def test_svd_agrees_with_dense(route, shape, dtype):
    D = scattered(*shape, dtype=dtype).requires_grad_()
    A = sparsa.from_dense(D.detach()).requires_grad_()
    (U, S, Vh), (P, Q, Rh) = svd(A, 3), torch.linalg.svd(D, full_matrices=False)
    P, Q, Rh = P[..., :3], Q[..., :3], Rh[..., :3, :]
    assert_close((S, U * S[..., None, :] @ Vh), (Q, P * Q[..., None, :] @ Rh))
    (loss(S, U) + loss(S, Vh) + (U @ Vh).real.sum()).backward()
    (loss(Q, P) + loss(Q, Rh) + (P @ Rh).real.sum()).backward()
    assert_close(A.values.grad, D.grad[tuple(A.indices)], rtol=1e-6, atol=1e-6)


def test_svd_past_the_rank(route):
    A = sparsa.from_coo([[0, 5], [1, 7]], torch.tensor([2.0, -3]), (40, 30)).requires_grad_()
    U, S, Vh = svd(A, 4)
    assert_close((S, U.T @ U, Vh @ Vh.T), (torch.tensor([3.0, 2, 0, 0]), torch.eye(4), torch.eye(4)))
    assert_close(torch.autograd.grad(S.sum(), A.values)[0], torch.tensor([1.0, -1]))


def test_empty_results_blocks_and_repeats():
    assert [x.shape for x in eigh(path(3), 0)] == [(0,), (3, 0)]
    assert [x.shape for x in svd(sparsa.stack([path(3)])[:0], 2)] == [(0, 3, 2), (0, 2), (0, 2, 3)]
    A = path(4)
    halves = sparsa.from_coo(A.indices.flip(1).repeat(1, 2), A.values.flip(0).repeat(2) / 2)
    for same in (halves, A.with_blocksize(2)):
        assert_close(eigh(same, 4), eigh(A, 4))
    assert eigh(A.half(), 1)[1].dtype == torch.float16


def test_errors(route):
    A = path(20)
    for problem_with, message in (
        ({"A": sparsa.stack([A, A.tril()])}, "batch item 1 is not symmetric"),
        ({"A": sparsa.stack([A, A * torch.inf])}, "batch item 1 holds infinity or NaN"),
        ({"A": A, "M": A.triu()}, "M that is not symmetric"),
        ({"A": A, "M": -A}, "M that is not positive definite"),
        ({"A": A, "M": A.with_diagonal(1.0)}, "positive.definite"),
    ):
        with pytest.raises(LinAlgError, match=message):
            eigh(k=2, **problem_with)
    with pytest.raises(ValueError, match="k must be from 0 to 20"):
        eigh(A, 21)
    with pytest.raises(TypeError, match="floating-point"):
        svd(A.long(), 1)


@pytest.mark.parametrize("penalty", [1e12, 1e20])
def test_a_penalty_on_the_diagonal_removes_its_rows(penalty):
    A = grid(16).with_diagonal(4 + penalty * (torch.arange(256) < 16).double()).requires_grad_()
    (w, V), (expected, U) = eigh(A, 3), dense_eigh(A.to_dense()[16:, 16:], 3)
    assert_close(w, expected)
    assert_close(*(torch.autograd.grad(loss(*pairs), A.values) for pairs in ((w, V[16:]), (expected, U))))


def test_singular_values_far_below_the_largest():
    D = scattered(250, 200)
    D[:, 7] *= 1e9
    assert_close(svd(sparsa.from_dense(D), 4)[1], torch.linalg.svdvals(D)[:4], rtol=1e-6, atol=0)

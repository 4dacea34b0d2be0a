"""`lstsq`, `expm_multiply`, `norm` and `trace`, against dense torch."""

import math
from unittest import mock

import pytest
import torch
from test_eigenvalues import scattered
from test_iterative import grid, path
from torch.autograd import gradcheck, gradgradcheck
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsa
from sparsa.linalg import expm_multiply, lstsq, norm, pseudoinverse, trace

full = pytest.mark.full
each_dtype = pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.complex128, marks=full)])


@pytest.fixture(params=["dense", "iterated"])
def route(request):
    limit = 10**6 * (request.param == "dense")
    with mock.patch.multiple(pseudoinverse, _DENSE_FIRST=limit, _DENSE_LAST=limit):
        yield


def agree(ours, theirs, D, b):
    """The results and the gradients."""
    A, D, b = sparsa.from_dense(D).requires_grad_(), D.clone().requires_grad_(), b.requires_grad_()
    x, y = ours(A, b), theirs(D, b)
    assert_close(x, y)
    found, expected = torch.autograd.grad(x.abs().sum(), [A.values, b]), torch.autograd.grad(y.abs().sum(), [D, b])
    assert_close(found, (expected[0][tuple(A.indices)], expected[1]), rtol=1e-6, atol=1e-6)


@each_dtype
@pytest.mark.parametrize("shape", [(2, 40, 25), (25, 40), (30, 30)])
def test_lstsq_has_the_least_norm(route, shape, dtype):
    D = scattered(*shape, dtype=dtype)
    D[..., 0], D[..., 1, :] = D[..., 1], 2 * D[..., 2, :]  # so its rank is short
    agree(lstsq, lambda D, b: torch.linalg.pinv(D) @ b, D, torch.randn(2, shape[-2], 3, dtype=dtype))


def test_lstsq_of_ill_conditioned_matrices():
    torch.manual_seed(0)
    A, x = path(3000), torch.randn(3000, dtype=torch.float64)
    assert_close(lstsq(A[:, 1:], A[:, 1:] @ x[1:]), x[1:], rtol=0, atol=1e-6)
    assert_close(lstsq(A[1:], A[1:] @ (A[1:].T @ x[1:])), A[1:].T @ x[1:], rtol=0, atol=1e-6)


@full
def test_lstsq_that_is_ill_conditioned_and_lacks_rank():
    torch.manual_seed(0)
    small, large = (sparsa.graph.laplacian(-path(n)) for n in (700, 3000))
    x = torch.randn(3000, dtype=torch.float64)
    assert_close(lstsq(small, small @ x[:700] + 1), x[:700] - x[:700].mean(), rtol=0, atol=1e-4)
    with pytest.raises(LinAlgError, match="too ill-conditioned"):
        lstsq(large, x)


def test_lstsq_in_float32_with_a_huge_column():
    D, b = scattered(600, 300).float(), torch.randn(600)
    D[:, 7] *= 1e4
    assert_close(
        lstsq(sparsa.from_dense(D), b), (torch.linalg.pinv(D.double()) @ b.double()).float(), rtol=0, atol=1e-4
    )


def test_lstsq_at_any_scale(route):
    D = scattered(30, 20)
    b = torch.randn(30, 1).double() * torch.tensor([1e6, 1e-12, 0], dtype=torch.float64)
    assert_close(lstsq(sparsa.from_dense(D * 1e-100), b) * 1e-100, torch.linalg.pinv(D) @ b, rtol=1e-8, atol=1e-24)
    assert_close(
        lstsq(sparsa.from_dense(D.float()), b[:, 0].float()),
        torch.linalg.pinv(D).float() @ b[:, 0].float(),
        rtol=0,
        atol=100,
    )
    assert lstsq(sparsa.from_dense(0 * D), b[:, 0]).tolist() == [0] * 20 and lstsq(
        sparsa.from_dense(D), b[:, :0]
    ).shape == (20, 0)
    with pytest.raises(LinAlgError, match="infinity or NaN"):
        lstsq(sparsa.from_dense(D) * math.nan, b)


@each_dtype
@pytest.mark.parametrize("scale", [1e-3, 4])
def test_expm_multiply(dtype, scale):
    D = scattered(2, 20, 20, dtype=dtype) * scale - 2 * scale * torch.eye(20)
    agree(expm_multiply, lambda D, b: torch.linalg.matrix_exp(D) @ b, D, torch.randn(20, 3, dtype=dtype))


def test_expm_multiply_of_stiff_and_empty_matrices():
    A, b = -100 * grid(8), torch.ones(64).double()
    expected = torch.linalg.matrix_exp(A.to_dense()) @ b
    assert_close(expm_multiply(A, b), expected, rtol=1e-10, atol=0)
    assert_close(expm_multiply(A.float(), b.float()), expected.float(), rtol=1e-3, atol=0)
    assert torch.equal(expm_multiply(A.cleared(), b), b) and expm_multiply(A[:0, :0], b[:0]).shape == (0,)
    with pytest.raises(ValueError, match="past its limit"):
        expm_multiply(1e9 * A, b)


@each_dtype
@pytest.mark.parametrize("function", [expm_multiply, lambda A, b: lstsq(A[:, 1:], b), lambda A, b: lstsq(A[1:], b[1:])])
def test_derivatives_of_every_kind(function, dtype):
    torch.manual_seed(0)
    pattern = path(4).pattern
    inputs = [torch.randn(size, dtype=dtype, requires_grad=True) for size in (pattern.nnz, 4)]

    def of_values(values, b):
        return function(sparsa.SparseTensor(pattern, values), b)

    assert gradcheck(of_values, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(of_values, inputs, check_fwd_over_rev=True, fast_mode=True)


@full
@pytest.mark.parametrize(("ours", "dense"), [(expm_multiply, torch.linalg.matrix_exp), (lstsq, torch.linalg.pinv)])
def test_under_transforms(ours, dense):
    A, b = path(4), torch.arange(4.0).double()
    rivals = (
        (lambda v: ours(A.with_values(v), b).sin().sum()),
        (lambda v: (dense(A.with_values(v).to_dense()) @ b).sin().sum()),
    )
    for transform in (torch.func.hessian, lambda f: torch.func.jacfwd(torch.func.jacfwd(f))):
        assert_close(*(transform(f)(A.values) for f in rivals))
    assert_close(*(torch.vmap(torch.func.grad(f))(torch.stack([A.values, -4 * A.values])) for f in rivals))
    stacked = sparsa.stack([A, 2 * A])
    assert_close(sparsa.vmap(lambda A: ours(A, b))(stacked), ours(stacked, b))


@each_dtype
def test_norm_and_trace(dtype):
    D = scattered(2, 6, 8, dtype=dtype)
    D[0, 0] = torch.arange(1.0, 9)
    S = sparsa.from_dense(D)
    halves = sparsa.from_coo(S.indices.repeat(1, 2), S.values.repeat(2) / 2, S.shape)
    cases = [(None, None)] + [(order, -1) for order in (None, 0, 1, 2, 3, 0.5, -1.5, math.inf, -math.inf)]
    cases += [(order, dims) for order in ("fro", 1, -1, 2, math.inf, -math.inf) for dims in ((1, 2), (2, 0))]
    for A in (halves, S.with_blocksize(2), S.with_dense_dim(1)):
        for order, dim in cases:
            assert_close(norm(A, order, dim, keepdim=order == 1), torch.linalg.norm(D, order, dim, keepdim=order == 1))
    assert_close(trace(halves), D.diagonal(dim1=1, dim2=2).sum(1))
    assert_close(sparsa.vmap(lambda A: norm(A, 1) + trace(A))(S), norm(S, 1, (1, 2)) + trace(S))


@pytest.mark.parametrize(("order", "dim"), [(None, 2), (3, 1), (2, (1, 2)), (1, (1, 2))])
def test_gradients_of_norms(order, dim):
    D, b = scattered(2, 6, 8), torch.ones(()).double()
    agree(lambda A, b: norm(A, order, dim) * b, lambda D, b: torch.linalg.norm(D, order, dim) * b, D, b)


def test_norms_that_are_refused():
    with pytest.raises(sparsa.SparseEfficiencyError, match="to_dense"):
        norm(path(3), "nuc")
    for order, dim in ((3, None), ("fro", 0)):
        with pytest.raises(ValueError, match="order"):
            norm(path(3), order, dim)

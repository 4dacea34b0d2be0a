"""Small inputs that other libraries get wrong, with the right values written out."""

import itertools
import math

import pytest
import torch
from support import check, matrix, run_python

import sparsa
from sparsa import SparseEfficiencyError, from_coo

A, B, I = matrix([[1, 0], [2, 3]]), matrix([[0, 4], [5, 0]]), sparsa.eye(2)  # noqa: E741
HUGE = 10**12


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "sddmm"])
def test_gradient_of_a_large_matrix(layout):
    n, values = 100_000, torch.tensor([2.0, 3.0], requires_grad=True)
    indptr = torch.arange(n + 1).clamp(max=2)
    S = (
        {"csr": sparsa.from_csr, "csc": sparsa.from_csc}[layout](indptr, [1, 0], values, (n, n))
        if layout.startswith("cs")
        else from_coo([[0, 1], [1, 0]], values, (n, n))
    )
    S = sparsa.sddmm(S, torch.ones(n, 1), torch.ones(1, n)) if layout == "sddmm" else S
    (S @ torch.ones(n, 2)).sum().backward()
    assert values.grad.tolist() == [2, 2]


def test_products_with_dense_operands():
    check(A @ torch.ones(2, 2, 1), [[[1], [5]]] * 2)
    check(sparsa.stack([A, I]) @ torch.ones(2, 2, 1), [[[1], [5]], [[1], [1]]])
    check(A @ B.to_dense().T, [[0, 5], [12, 10]])
    ones = torch.ones(1, 1000, dtype=torch.bfloat16)
    assert (sparsa.from_dense(ones) @ ones.T).item() == 1000
    assert (torch.tensor([[math.nan, 1]]) @ matrix([[0], [2]])).item() == 2
    assert (A @ torch.ones(2, dtype=torch.float64)).dtype == torch.float64
    check(sparsa.einsum("ij,j->i", A, torch.ones(2)), [1, 5])


def test_autocast():
    values = A.values.clone().requires_grad_()
    with torch.autocast("cpu"):
        out = A.with_values(values) @ torch.ones(2, 1)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(values.grad, torch.ones(3))


def test_sparse_products():
    product = matrix([[1, 1]]) @ matrix([[0, 2], [3, 0]])
    assert product.indices[1].tolist() == [0, 1]
    check(product * matrix([[1, 1]]), [[3, 2]])
    check(sparsa.from_csc(*A.csc()) @ sparsa.from_csc(*B.csc()), [[0, 4], [15, 8]])
    values = A.values.clone().requires_grad_()
    (A.with_values(values) @ B).sum().backward()
    assert values.grad.tolist() == [4, 4, 5]
    assert (matrix([[1, 0]]) @ matrix([[0], [1]])).nnz == 0
    assert (sparsa.eye(10_000) @ sparsa.eye(10_000)).nnz == 10_000
    channels = sparsa.bspspmm(
        sparsa.stack([A, 2 * A], -1).with_dense_dim(1), B.with_values(B.values[:, None].expand(-1, 2))
    )
    check(channels, [[[0, 0], [4, 8]], [[15, 30], [8, 16]]])


def test_masked_product_keeps_structural_zeros():
    left, right = matrix([[1, 0, 0]] * 3), matrix([[2, 0, 0], [math.inf, 0, 0], [math.nan, 1, 1]])
    check(sparsa.spspmm(left, right, sparsa.eye(3)), [[2, 0, 0], [0, 0, 0], [0, 0, 0]])


def test_diagonals_scale():
    D, S = (
        sparsa.diag(torch.tensor([2.0, 3.0], dtype=torch.float64), (2, 3)),
        sparsa.random((3, 4), 0.7, dtype=torch.float64),
    )
    check(D @ S, D.to_dense() @ S.to_dense())
    square = D.half() @ D.half().T
    assert (square.dtype, square.indices.tolist(), square.values.tolist()) == (torch.float16, [[0, 1], [0, 1]], [4, 9])


def test_arithmetic():
    check(from_coo([[0, 0], [1, 1]], [2.0, 3.0]) ** 2, [[0, 25]])
    check(matrix([[2], [5]]) * torch.tensor([[1.0, 10]]), [[2, 20], [5, 50]])
    hybrids = [from_coo([[0, 1], [1, 0]], [[1.0, 10], [1, 10]]) for _ in range(2)]
    assert (hybrids[0] + hybrids[1]).values.tolist() == [[2, 20], [2, 20]]
    check(sparsa.stack([I, 2 * I]) + sparsa.stack([B, B]), [[[1, 4], [5, 1]], [[2, 4], [5, 2]]])
    check(A / matrix([[2, 7], [0, 3]]), [[0.5, 0], [math.inf, 1]])
    assert (A > 1).to_dense().tolist() == [[False, False], [True, True]]
    scale = (A + I).sum(1).rsqrt()
    check(scale[:, None] * (A + I) * scale, [[1, 0], [2 / math.sqrt(12), 4 / 6]])


def test_conversions_that_are_not_linear_merge_repeats():
    twice = [[0, 0], [0, 0]]
    assert from_coo(twice, [True, True]).float().to_dense().item() == 1
    assert from_coo(twice, [0.6, 0.6]).to(torch.int64).to_dense().item() == 1
    assert from_coo(twice, [True, True]).sum().item() == 1
    assert from_coo(twice, [1.0, -1.0]).drop_zeros().nnz == 0


@pytest.mark.parametrize(
    "fill",
    [lambda: A.cos(), lambda: torch.exp(A), lambda: A + 1, lambda: 1 - A, lambda: 1 / A, lambda: A**0, lambda: A**-1,
     lambda: 2**A, lambda: A.clamp(min=1), lambda: A == B, lambda: A < 1, lambda: A.apply(torch.sigmoid)],
)  # fmt: skip
def test_filling_in_is_refused(fill):
    with pytest.raises(SparseEfficiencyError, match="to_dense"):
        fill()


def test_structure():
    grown = from_coo([[0, 1]], [[1.0, 2], [3, 4]]).resize((2, 3))
    assert grown.values.tolist() == [[1, 2, 0], [3, 4, 0]]
    with pytest.raises(ValueError, match=r"A\[:2\]"):
        sparsa.eye(3).resize((2, 3))
    with pytest.raises(ValueError, match="cleared"):
        A.resize((2, 2), 1)
    assert A.cleared().resize((1, 5, 2), 1).dense_shape == (5, 2)
    check(A[[1, 0]], [[2, 3], [1, 0]])
    assert (sparsa.cat([A, A]).shape, sparsa.cat([A, A]).nnz) == ((4, 2), 6)
    check(A.sum(1), [1, 5])
    check(sparsa.stack([A, matrix([[7, 8, 9]])], pad=True), [[[1, 0, 0], [2, 3, 0]], [[7, 8, 9], [0, 0, 0]]])
    check(sparsa.pool(torch.tensor([[1.0], [3], [8], [2]]), [2, 0, 2]), [[2], [0], [5]])
    check(sparsa.pool(torch.tensor([[1.0], [3], [8], [2]]), [A, B], "max"), [[3], [8]])


def test_values_keep_the_callers_order():
    indices, values = torch.tensor([[2, 0, 2, 1], [1, 1, 1, 0]]), torch.tensor([1.0, 2, 3, 4])
    S = from_coo(indices, values)
    assert S.values is values
    assert S.detach().pattern is S.pattern
    assert S.detach().values.data_ptr() == values.data_ptr() != S.clone().values.data_ptr()
    for same in (S * 2, -S, S.T.T, S.softmax(1), sparsa.sddmm(S, torch.ones(3, 1), torch.ones(1, 2)), S.resize((5, 5))):
        assert torch.equal(same.indices, indices)
    assert S[1:].values.tolist() == [1, 3, 4]
    assert S[:, 1].values.tolist() == [1, 2, 3]
    assert S.select_entries([3, 0, 0]).values.tolist() == [4, 1, 1]
    assert S.select_entries(values > 2).values.tolist() == S.select_entries(slice(2, None)).values.tolist() == [3, 4]
    assert S[1:2].relu().values.tolist() == [4]
    assert sparsa.block_diag([S, S]).values.tolist() == values.tolist() * 2
    assert sparsa.extract(S, torch.ones(3, 2)).nnz == 3


def test_softmax():
    torch.testing.assert_close(A.softmax(1).values, torch.tensor([1, 0.2689, 0.7311]), atol=1e-4, rtol=0)
    assert A.cleared().softmax(1).nnz == 0
    parallel = from_coo([[0, 0, 0], [0, 0, 1]], [1.0, 1, 2]).softmax(1)
    torch.testing.assert_close(parallel.values, torch.tensor([0.212, 0.212, 0.576]), atol=1e-3, rtol=0)


def test_softmax_is_stable(backend):
    scores = torch.tensor([1e30, 1e30, -math.inf, -math.inf, -math.inf, -1e30], requires_grad=True)
    weights = from_coo([[0, 0, 0, 2, 2, 3], [0, 1, 2, 0, 1, 0]], scores).softmax(1).values
    assert weights.tolist() == [0.5, 0.5, 0, 0, 0, 1]
    assert torch.autograd.grad(weights[0], scores)[0].tolist() == [0.25, -0.25, 0, 0, 0, 0]


def test_the_first_of_a_tie_takes_the_gradient(backend):
    x = torch.ones(3, 1, requires_grad=True)
    sparsa.spmm(from_coo([[0, 0, 0], [1, 2, 0]]), x, "max").sum().backward()
    assert x.grad.flatten().tolist() == [0, 1, 0]


def test_memory_follows_nnz():
    last = HUGE - 1
    S = from_coo([[last, 0, 5], [5, last, 0]], torch.tensor([1.0, 2, 3], requires_grad=True), (HUGE, HUGE))
    assert (S + S.T).nnz == 6
    assert ((S @ S).indices.tolist(), (S @ S).values.tolist()) == ([[0, 5, last], [5, last, 0]], [2, 6, 3])
    assert torch.autograd.grad((S @ S * S.T).sum(), S.values)[0].tolist() == [18, 9, 6]
    assert (S[5:].nnz, S[:, ::5].nnz, S[[last, 7]].nnz, S[last, 5].item(), S[[0], [last]].values.item()) == (
        2,
        2,
        1,
        1,
        2,
    )
    assert S.softmax(1).values.tolist() == [1, 1, 1]
    assert (S.tril().nnz, S.flip(0).nnz, S.amax().item(), S.sum(1, sparse=True).nnz) == (2, 3, 3, 3)
    assert sparsa.stack([S, S]).reshape(2, 10**6, 10**6, HUGE).coalesce().nnz == 6
    assert sparsa.matmul(S[:, :6], torch.ones(6, 2), sparse=True).nnz == 4
    for dense in (lambda: S.sum(1), lambda: S[:, :6] @ torch.ones(6), lambda: S + torch.ones(1), S.csr, S.to_dense):
        with pytest.raises(SparseEfficiencyError):
            dense()


def test_a_result_too_large_is_reported_with_its_size():
    column = from_coo(torch.stack([torch.arange(200_000), torch.zeros(200_000, dtype=torch.int64)]))
    with pytest.raises(sparsa.ResultTooLargeError, match="40,000,000,000 entries"):
        column @ column.T


def test_running_out_of_memory_is_an_exception():
    code = """
        import resource, torch, sparsa
        row = sparsa.from_dense(torch.ones(1, 65536))
        row[[0, 0]]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**31,) * 2)
        try:
            row[torch.zeros(65536, dtype=torch.int64)]
        except MemoryError as error:
            print(error)
    """
    assert "out of memory" in run_python(code)


@pytest.mark.parametrize("split", [list, lambda A: A.unbind(1)], ids=["iter", "unbind"])
def test_the_gradients_of_all_slices_are_not_each_as_large_as_the_whole(split):
    A = sparsa.random((600, 600), nnz=20_000).requires_grad_()
    total = sum(n * item.values.sum() for n, item in enumerate(split(A)))
    with torch.profiler.profile(profile_memory=True) as profile:
        total.backward()
    assert torch.equal(A.values.grad, A.indices[int(split is not list)].float())
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 40 * A.values.nbytes


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_permuted_view_of_sorted_entries_coalesces(order):
    x = torch.randn(3, 4, 5).relu()
    A = sparsa.from_dense(x).permute(order).coalesce()
    assert torch.equal(A.indices, x.permute(order).nonzero().T)
    assert torch.equal(A.values, x.permute(order)[x.permute(order) != 0])

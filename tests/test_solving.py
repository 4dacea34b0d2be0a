"""Solves, factorizations and determinants, against dense torch."""

import gc
import weakref

import pytest
import torch
from support import dense, matrix
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.linalg import LinAlgError
from torch.testing import assert_close

import sparsa
from sparsa.linalg import automatic, factor, logdet, solve, solve_triangular
from sparsa.linalg.cholesky import CholeskyFactors

DIRECT = ["cholesky", "lu"]
METHODS = ["auto", *DIRECT, "cg", "minres", "bicgstab", "gmres"]
REAL_AND_COMPLEX = [torch.float64, pytest.param(torch.complex128, marks=pytest.mark.full)]
F64 = torch.float64


def general(*shape, density=0.3, dtype=F64):
    """Well conditioned, and with another pattern in each item."""
    size = shape[-1]
    noise = torch.randn(*shape, size, dtype=dtype) * (torch.rand(*shape, size) < density)
    return noise + (2 + 3 * (density * size) ** 0.5) * torch.eye(size)


def definite(*shape, **options):
    D = general(*shape, **options)
    return D + D.mH


def messy(D):
    """Unsorted, with each entry stored in two parts."""
    A = sparsa.from_dense(D)
    part, order = torch.randn_like(A.values), torch.randperm(2 * A.nnz)
    return sparsa.from_coo(A.indices.repeat(1, 2)[:, order], torch.cat([part, A.values - part])[order], D.shape)


def poisson(side, dims=2, dtype=F64):
    line = sparsa.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side)).to(dtype)
    return line if dims == 1 else sparsa.kronsum(poisson(side, dims - 1, dtype), line)


def floating(side, dtype=F64):
    """A grid's Laplacian with random weights. It is singular, but not exactly."""
    W = -poisson(side, dtype=dtype).triu(1)
    W = W.with_values(torch.rand_like(W.values) + 0.1)
    return sparsa.diag((W + W.T) @ torch.ones(side**2, dtype=dtype)) - W - W.T


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)), ((5,), (5, 5)), ((5,), (2, 3, 5, 2)), ((2, 5), (5,)), ((2, 5), (2, 5)), ((5, 5), (5, 5)),
        ((2, 5), (5, 11)), ((2, 1, 5), (3, 5, 2)), ((1, 3, 5), (4, 2, 1, 5, 1)), ((1, 5), (0, 5, 2)), ((0, 5), (5,)),
        ((5,), (5, 0)), ((0,), (0, 3)), ((1,), (1,)), ((3, 1), (3, 1)),
    ],
)  # fmt: skip
@pytest.mark.parametrize("method", DIRECT)
def test_shapes_broadcast_as_in_torch(a, b, method):
    D, b = definite(*a), torch.randn(b, dtype=F64)
    assert_close(solve(messy(D), b, method=method), torch.linalg.solve(D, b))
    assert_close(factor(messy(D), method=method).solve(b), torch.linalg.solve(D, b))
    assert_close(logdet(messy(D)), D.logdet())


@pytest.mark.parametrize("dtype", REAL_AND_COMPLEX)
@pytest.mark.parametrize(("method", "make"), [("cholesky", definite), ("lu", definite), ("auto", general)])
@pytest.mark.parametrize(("size", "density"), [(40, 0.05), (330, 0.02)])
def test_values_and_gradients_match_dense(size, density, method, make, dtype):
    A, b = messy(make(2, size, density=density, dtype=dtype)), torch.randn(2, size, 3, dtype=dtype)
    inputs, results = (A.requires_grad_().values, b.requires_grad_()), []
    F, D = factor(A, method=method), dense(A)
    for x, one, log in (
        (solve(A, b, method=method), F.solve(b[..., 0]), F.logdet()),
        (torch.linalg.solve(D, b), torch.linalg.solve(D, b[..., 0]), D.logdet()),
    ):
        loss = x.abs().square().sum() + one.sin().sum().real + (log * torch.tensor([1, -2])).sum().abs()
        results.append((x, one, log, *torch.autograd.grad(loss, inputs)))
    assert_close(*results)


@pytest.mark.parametrize("method", DIRECT)
@pytest.mark.parametrize(("copies", "columns"), [(2, 1), (11, 1), (9, 3)])
def test_batch_on_one_pattern(copies, columns, method):
    A = messy(dense(poisson(7)))
    scales = torch.rand(copies, 49, dtype=F64) + 0.5
    values = (A.values * scales[:, A.indices].prod(1)).requires_grad_()
    B, b = A.with_values(values, batch_dim=1), torch.randn(copies, 49, columns, dtype=F64)
    D = torch.stack([dense(A.with_values(v)) for v in values])
    ours, theirs = (solve(B, b, method=method), logdet(B)), (torch.linalg.solve(D, b), D.logdet())
    assert_close(*[(x, y, torch.autograd.grad(x.square().sum() + y.sum(), values)) for x, y in (ours, theirs)])


def test_with_values_reads_a_batch():
    A, values = sparsa.random((2, 4, 6), nnz=9).with_blocksize(2), torch.randn(3, 2, 1, 2, 2, 5)
    values = values * torch.randn(A.nnz, 1, 1, 1)
    B, stacked = A.with_values(values, batch_dim=2), [sparsa.stack([A.with_values(v) for v in row]) for row in values]
    assert B.pattern == sparsa.stack(stacked).pattern and torch.equal(B.values, sparsa.stack(stacked).values)
    assert B.pattern is A.with_values(2 * values, batch_dim=2).pattern and B.values.data_ptr() == values.data_ptr()
    assert A.with_values(values[:0], batch_dim=2).shape == (0, 2, 2, 4, 6, 5)
    for batch_dim in (1, -1, 9, 1.5):
        with pytest.raises(ValueError, match="batch_dim"):
            A.with_values(values[:, :1], batch_dim=batch_dim)


def test_a_pattern_is_ordered_once_and_no_numbers_are_kept(monkeypatch):
    from sparsa.kernels.cpu.direct import tree

    calls, order = [], tree.minimum_degree
    monkeypatch.setattr(tree, "minimum_degree", lambda structure: calls.append(structure.size) or order(structure))
    A, b, scales = poisson(20), torch.ones(400, dtype=F64), torch.arange(1.0, 9)[:, None]
    for _ in range(2):
        x = solve(A.with_values(scales * A.values, batch_dim=1), b)
        assert_close(scales * (A @ x.T).T, b.expand(8, -1))
        A.values *= 2
    assert calls == [400]


def test_a_factor_is_of_the_values_as_they_were():
    A, b = poisson(3), torch.ones(9, dtype=F64)
    F, expected = factor(A), (solve(A, b), logdet(A))
    A.values *= 2
    assert_close((F.solve(b), F.logdet()), expected)
    assert_close(F.solve(b * (1 + 2j)), expected[0] * (1 + 2j))


def test_the_gradient_reuses_the_factor_and_then_frees_it(monkeypatch):
    made, make = [], CholeskyFactors.__init__
    monkeypatch.setattr(CholeskyFactors, "__init__", lambda self, *a: made.append(weakref.ref(self)) or make(self, *a))
    A, b = poisson(3), torch.ones(9, dtype=F64)
    vmap(hessian(lambda v: solve(A.with_values(v), b).sum()))(A.values.expand(2, -1))
    loss = solve(A.requires_grad_(), b).sum()
    loss.backward()
    gc.collect()
    assert len(made) == 2 and made[1]() is None


@pytest.mark.parametrize("dtype", REAL_AND_COMPLEX)
@pytest.mark.parametrize("name", ["solve", "upper", "lower", "logdet"])
def test_derivatives_of_two_orders_in_both_modes(name, dtype):
    A, b = sparsa.from_dense(general(2, 3, dtype=dtype)), torch.randn(3, 2, dtype=dtype)
    function = {
        "solve": solve,
        "upper": lambda A, b: solve_triangular(A, b, upper=True),
        "lower": lambda A, b: solve_triangular(A, b, upper=False),
        "logdet": lambda A, b: logdet(A) * b[0],
    }[name]
    call, inputs = lambda v, b: function(A.with_values(v), b), (A.values.requires_grad_(), b.requires_grad_())
    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("make", [definite, general])
def test_transforms(make):
    A, b = messy(make(3)), torch.randn(3, 2, dtype=F64)

    def ours(v, b=b):
        return solve(A.with_values(v), b).square().sum() + factor(A.with_values(v)).logdet()

    def theirs(v, b=b):
        D = torch.zeros(3, 3, dtype=F64).index_put(tuple(A.indices), v, accumulate=True)
        return (D.inverse() @ b).square().sum() + D.det().log()

    expected, batch = (
        jacrev(jacrev(theirs))(A.values),
        (torch.stack([A.values, 2 * A.values]), torch.stack([b, -b + 1])),
    )
    for outer in (jacrev, jacfwd):
        for inner in (jacrev, jacfwd):
            assert_close(outer(inner(ours))(A.values), expected)
    for transform in (lambda f: vmap(grad(f)), lambda f: vmap(vmap(f, (0, None)), (None, 0))):
        assert_close(transform(ours)(*batch), transform(theirs)(*batch))


def test_jacobians_of_autograd_and_sparsa_vmap():
    D, b = general(3, 3), torch.randn(3, 3, dtype=F64)
    A = sparsa.from_dense(D)
    assert_close(sparsa.vmap(solve)(A, b), torch.linalg.solve(D, b))
    assert_close(sparsa.vmap(lambda A: solve(A, b))(A), D.inverse() @ b)
    assert_close(sparsa.vmap(lambda b: solve(A, b))(b), (D.inverse() @ b.T).permute(2, 0, 1))
    assert_close(sparsa.vmap(logdet)(A), D.logdet())
    assert_close(torch.autograd.functional.jacobian(lambda b: solve(A[0], b), b[0], vectorize=True), D[0].inverse())


@pytest.mark.parametrize("upper", [False, True])
def test_triangular_solves_read_one_triangle(upper):
    D, b = general(2, 6), torch.randn(3, 1, 6, 2, dtype=F64)
    for A in (messy(D), sparsa.from_dense(D).with_blocksize(2)):
        assert_close(solve_triangular(A, b, upper=upper), torch.linalg.solve_triangular(D, b, upper=upper))
    D[1, 4, 4] = 0
    with pytest.raises(LinAlgError, match="item 1 is singular"):
        solve_triangular(sparsa.from_dense(D), b, upper=upper)


def test_determinants_have_their_sign():
    D = torch.randn(20, 5, 5, dtype=F64) * (torch.rand(20, 5, 5) < 0.4) + torch.eye(5)[torch.rand(20, 5).argsort()]
    assert 3 < D.logdet().isnan().sum() < 17
    assert_close(logdet(sparsa.from_dense(D)), D.logdet(), equal_nan=True)
    assert_close(logdet(sparsa.from_dense(D * (1 + 2j))), (D * (1 + 2j)).logdet())


def test_a_zero_that_is_stored_on_one_side_only():
    A = sparsa.from_coo([[0, 0, 1, 1, 1, 2, 2], [0, 2, 1, 2, 0, 1, 2]], torch.tensor([2, 0, 3, 1, 0, 1, 4], dtype=F64))
    D, b = dense(A.requires_grad_()), torch.randn(3, dtype=F64)
    F = factor(A, method="cholesky")
    losses = F.solve(b).sum() + F.logdet(), torch.linalg.solve(D, b).sum() + D.logdet()
    assert_close(*[(loss, torch.autograd.grad(loss, A.values)) for loss in losses])


def test_dtypes():
    A, b = poisson(3), torch.ones(9)
    expected = torch.linalg.solve(dense(A), b.double())
    for dtype in (torch.bfloat16, torch.float32):
        assert_close(solve(A.to(dtype), b.to(dtype)), expected.to(dtype))
    assert_close(solve(A.long(), b.double()), expected)
    with torch.autocast("cpu"):
        assert_close(solve(A.float(), b), expected.float())


@pytest.mark.parametrize("method", METHODS)
def test_each_column_has_its_own_accuracy(method):
    sizes = torch.tensor([1e6, 1e-12, 0, 1e200, 1e-200], dtype=F64)
    x = solve(sparsa.diag(torch.tensor([1, 2, 3], dtype=F64)), sizes.expand(3, -1), method=method)
    assert_close(x, sizes / torch.tensor([[1], [2], [3]]), rtol=1e-10, atol=0)


@pytest.mark.parametrize("method", DIRECT)
def test_an_overflowed_gradient_passes_through(method):
    x = solve(poisson(2), torch.tensor([[torch.inf, 1.0], [torch.nan, 1], [1, 1], [1, 1]]), method=method)
    assert not x[:, 0].isfinite().all() and x[:, 1].tolist() == pytest.approx([0.5] * 4)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("method", ["auto", *DIRECT])
def test_a_singular_item_is_named(method, dtype):
    good, ones = poisson(6, dtype=dtype), torch.ones(36, dtype=dtype)
    exact = good - sparsa.diag(good @ ones)
    lacking = good.select_entries((good.indices != 7).all(0))
    for bad in (floating(6, dtype), exact, 0 * good, lacking, good.select_entries(good.values > 9)):
        for items in ([good, bad], [good] * 9 + [bad, good]):
            with pytest.raises(LinAlgError, match=f"item {1 if len(items) == 2 else 9} is singular"):
                solve(sparsa.stack(items), ones, method=method)
    with pytest.raises(LinAlgError, match=r"item \(1, 0\) is singular"):
        logdet(sparsa.stack([good, exact]).unsqueeze(1))


@pytest.mark.parametrize("method", DIRECT)
def test_units_do_not_make_a_matrix_singular(method):
    A, scales = poisson(8), 10 ** (20 * torch.rand(64, dtype=F64) - 10)
    F = factor(A * scales * scales[:, None], method=method)
    assert_close(F.logdet(), dense(A).logdet() + 2 * scales.log().sum())
    b = torch.randn(64, dtype=F64)
    assert_close(solve(A * scales, b) * scales, torch.linalg.solve(dense(A), b))


@pytest.mark.parametrize("method", DIRECT)
def test_a_small_system_is_judged_alike_among_many(method):
    A = sparsa.block_diag([matrix([[1, 1], [1, 1 + 2**-18]]), sparsa.eye(5000)])
    assert_close(solve(A, A @ torch.ones(5002), method=method), torch.ones(5002))


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("is_symmetric", [True, False])
def test_a_determinant_is_refused_where_large_rows_hide_a_zero_pivot(is_symmetric, dtype):
    for _ in range(20):
        W = 10 ** (6 * torch.rand(30, 30, dtype=dtype) - 3) * (torch.rand(30, 30) < 0.1) + torch.eye(30).roll(1, 0)
        W = W + W.T if is_symmetric else W
        with pytest.raises(LinAlgError, match="singular"):
            logdet(sparsa.from_dense(W.fill_diagonal_(0).sum(1).diag() - W))
    with pytest.raises(LinAlgError, match="singular"):
        logdet(matrix([[1000.1, -1000, -0.1], [-1000, 1000, 0], [-0.1, 0, 0.1]], dtype=dtype))
    growing = sparsa.diags([-6.0, 2.0], [-1, 0], (20, 20)).to(dtype)  # ill-conditioned, but not its determinant
    assert logdet(growing).exp().item() == pytest.approx(2**20, rel=1e-5)


def test_garbage_with_a_small_backward_error_is_refused():
    growing = sparsa.diags([-3.3, 1.1], [-1, 0], (60, 60)).double()  # every pivot is sound, and the inverse is 3⁶⁰
    b = torch.randn(60, dtype=F64)
    with pytest.raises(LinAlgError, match="ill-conditioned"):
        solve_triangular(growing, b, upper=False)
    with pytest.raises(LinAlgError, match="singular"):
        solve(growing, b)
    with pytest.raises(LinAlgError, match="bound of 1e-20"):
        solve(poisson(60, 1), b, rtol=1e-20)


def test_cholesky_refuses_what_it_cannot_factor():
    b = torch.ones(2)
    for rows, cause in (
        ([[2, 1], [0, 2]], "not symmetric"), ([[2, 1], [1.001, 2]], "not symmetric"),
        ([[1, 2], [2, 1]], "not positive definite"), ([[-1, 0], [0, -1]], "not positive definite"),
    ):  # fmt: skip
        with pytest.raises(LinAlgError, match=cause):
            solve(matrix(rows), b, method="cholesky")
        assert_close(solve(matrix(rows), b), torch.linalg.solve(dense(matrix(rows)), b))
    for rows in ([[2, 1j], [1j, 2]], [[2 + 1j, 0], [0, 2]]):
        with pytest.raises(LinAlgError, match="not Hermitian"):
            solve(matrix(rows, dtype=torch.complex128), b, method="cholesky")


@pytest.mark.parametrize("method", ["auto", *DIRECT])
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_named(number, method):
    for rows in ([[number, 1], [1, 2]], [[2, number], [1, 2]], [[2, number], [number, 2]]):
        with pytest.raises(LinAlgError, match="infinity or NaN"):
            solve(matrix(rows), torch.ones(2), method=method)


def test_a_pattern_with_no_full_set_of_pivots_never_reaches_superlu():
    from scipy.sparse.csgraph import structural_rank

    outcomes = set()
    for _ in range(60):
        A, b = sparsa.random((12, 12), nnz=40, dtype=F64), torch.ones(12, dtype=F64)
        outcomes.add(is_full := structural_rank(A.to_scipy().tocsr()) == 12)
        if is_full:
            assert_close(A @ solve(A, b), b)
        else:
            with pytest.raises(LinAlgError, match="whatever its stored values"):
                solve(A, b)
    assert len(outcomes) == 2


def test_bad_arguments():
    A, b = sparsa.eye(3), torch.ones(3)
    for error, cause, call in (
        (ValueError, "square", lambda: solve(sparsa.eye(3, 2), b)),
        (ValueError, "b must have shape", lambda: solve(A, torch.ones(2, 1))),
        (ValueError, "b must have shape", lambda: solve(A, b[0])),
        (ValueError, "broadcast", lambda: solve(A.expand(2, 3, 3), torch.ones(4, 3, 1))),
        (ValueError, "hybrid", lambda: logdet(A.with_values(torch.ones(3, 2)))),
        (ValueError, "method", lambda: solve(A, b, method="qr")),
        (ValueError, "method", lambda: factor(A, method="cg")),
        (ValueError, "rtol", lambda: solve(A, b, rtol=torch.nan)),
        (ValueError, "maxiter", lambda: solve(A, b, maxiter=1.5)),
        (ValueError, "preconditioner", lambda: solve(A, b, preconditioner="ilu")),
        (ValueError, "x0", lambda: solve(A, b, x0=b[:2])),
        (TypeError, "floating-point", lambda: solve(A.long(), b.long())),
        (TypeError, "SparseTensor", lambda: solve(torch.eye(3), b)),
        (LinAlgError, "empty row", lambda: logdet(A.resize((10**12, 10**12)))),
    ):
        with pytest.raises(error, match=cause):
            call()


def test_fill_that_cannot_fit_is_refused_from_the_plan(monkeypatch):
    G = sparsa.random((3000, 3000), nnz=9000, dtype=F64)
    A = G + G.T + 99 * sparsa.eye(3000)
    for method in DIRECT:
        with monkeypatch.context() as patched, pytest.raises(sparsa.ResultTooLargeError, match=r"factors? of"):
            patched.setattr("sparsa.kernels.memory._HOST_BYTES", 1 << 20)
            factor(A, method=method)
    b = torch.randn(3000, dtype=F64)
    assert_close(A @ factor(A).solve(b), b)


@pytest.mark.parametrize("skew", [0, 0.1])
def test_auto_iterates_past_its_count_and_factors_if_that_fails(skew, monkeypatch):
    A, b, used, direct = poisson(9) + 99 * sparsa.eye(81), torch.randn(81, dtype=F64), [], automatic.direct
    A = A + skew * A.triu(1).abs()
    monkeypatch.setattr(automatic, "direct", lambda *given: used.append(1) or direct(*given))
    monkeypatch.setattr(automatic, "STEP_OPERATIONS", 1)
    for most, maxiter, count in ((10**5, None, 1), (0, None, 1), (0, 1, 2)):
        monkeypatch.setattr(automatic, "OPERATIONS", most)
        assert_close(A @ solve(A, b, maxiter=maxiter), b)
        assert len(used) == count


@pytest.mark.parametrize(("dtype", "penalty"), [(F64, 1e30), (F64, 1e12), (torch.float32, 1e8)])
def test_auto_solves_the_rows_that_a_penalty_dwarfs(dtype, penalty, monkeypatch):
    held = penalty * (torch.arange(343) < 49).to(dtype)
    A, b = poisson(7, 3, dtype) + sparsa.diag(held), held + 1
    monkeypatch.setattr(automatic, "_tries", lambda *_: iter([1000]))
    assert_close(solve(A, b), torch.linalg.solve(dense(A).double(), b.double()).to(dtype))


def test_auto_does_not_order_a_wide_graph_that_cg_solves(monkeypatch):
    G, b = sparsa.random((5000, 5000), nnz=15000, dtype=F64), torch.randn(5000, dtype=F64)
    A = G + G.T + 99 * sparsa.eye(5000)
    monkeypatch.setattr(automatic, "operation_count", None)
    assert_close(A @ solve(A, b), b)


def test_the_same_bits_at_any_thread_count(threads):
    A, b, results = sparsa.block_diag([poisson(18, 3), poisson(60)]), torch.randn(18**3 + 60**2, 9, dtype=F64), []
    for count in (1, 2):
        threads(count)
        F = factor(A.requires_grad_())
        results.append(
            (F.solve(b), F.solve(b[:, :8]), F.solve(b[:, 0]), F.logdet(), torch.autograd.grad(F.logdet(), A.values))
        )
    assert_close(*results, rtol=0, atol=0)
    assert_close([A @ x for x in results[0][:3]], [b, b[:, :8], b[:, 0]])
    assert (results[0][4][0] @ A.values).item() == pytest.approx(len(A))  # the trace of A⁻¹ A


@pytest.mark.full
def test_float32_poisson_passes_and_a_floating_grid_does_not():
    A, b = poisson(300, dtype=torch.float32), torch.ones(300**2)
    assert (A @ solve(A, b) - b).norm() < 3e-3 * b.norm()
    for dtype in (torch.float32, F64):
        with pytest.raises(LinAlgError, match="singular"):
            solve(floating(200, dtype), torch.randn(200**2, dtype=dtype))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(40))
def test_random_structures(seed):
    torch.manual_seed(seed)
    size, copies, dtype = int(torch.randint(1, 500, ())), 1 + seed % 5, (F64, torch.complex128)[seed % 3 == 0]
    D = general(size, density=size ** -(0.3 + torch.rand(()).item()), dtype=dtype)
    D = D.tril().triu(-seed) if seed % 4 == 0 else D
    A = sparsa.from_dense(D + D.mH)
    A = A.with_values((torch.rand(copies, 1) + 1) * A.values, batch_dim=1)
    F, D = factor(A.requires_grad_(), method="cholesky"), A.detach().to_dense()
    for columns in (1, 1 + seed):
        b = torch.randn(copies, size, columns, dtype=dtype)
        assert_close(D @ F.solve(b).detach(), b)
    assert_close(torch.autograd.grad(F.logdet().real.sum(), A.values)[0], D.inverse()[tuple(A.indices)])


@pytest.mark.full
@pytest.mark.parametrize("name", ["bayer10", "bcsstk13", "bcsstk16", "memplus", "mhd1280b", "watt_2"])
def test_real_matrices_solve_as_well_as_by_superlu(data, name):
    from scipy.sparse.linalg import splu

    A = sparsa.read(data / "matrices" / f"{name}.mtx.gz")
    A = A.to(torch.promote_types(A.dtype, F64))
    M, ones = A.to_scipy().tocsc(), torch.ones(len(A), dtype=A.dtype)
    b = torch.stack([ones, torch.randn_like(ones), A @ ones, A @ torch.randn_like(ones)], 1)
    assert torch.equal(factor(A).solve(b), solve(A, b))
    ours, theirs = (
        abs(b.numpy() - M @ x).max(0) / (abs(M).sum(1).max() * abs(x).max(0) + abs(b.numpy()).max(0))
        for x in (solve(A, b).numpy(), splu(M).solve(b.numpy()))
    )
    assert (ours <= 10 * theirs).all()

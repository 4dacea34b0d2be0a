"""What the table cannot show of the everyday words: ties, NaN, empty lines, other libraries' spellings and refusals."""

import itertools
import math
import operator
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from support import KINDS, Kind, check, dense, make, matrix

import sparsa

A = matrix([[1, 0], [2, 3]])


def _tied(kind, dtype):
    """Few distinct values, with stored zeros and NaN among them."""
    S = make(kind)
    values = torch.randint(-1, 2, S.values.shape).to(dtype)
    return S.with_values(values.masked_fill(S.values > 1.7, math.nan) if dtype.is_floating_point else values)


CROWDED = [*KINDS.values(), Kind((3, 3), nnz=30), Kind((5,), nnz=3), Kind((), (3,), nnz=2), Kind((), nnz=1)]


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float64,
        *(pytest.param(d, marks=pytest.mark.full) for d in (torch.half, torch.int8, torch.uint8, torch.bool)),
    ],
    ids=str,
)
def test_reductions_have_torchs_ties_and_nan(dtype):
    names = "max min argmax argmin any all count_nonzero".split() + ["var", "std"] * (dtype == torch.float64)
    for kind, name in itertools.product(CROWDED, names):
        S = _tied(kind, dtype)
        for dim in [(), *zip(range(S.ndim))] if S.ndim or name not in ("var", "std") else ():
            x = dense(S).byte() if dtype == torch.bool and name.startswith("arg") else dense(S)  # torch refuses bools
            actual, expected = getattr(S, name)(*dim), getattr(x, name)(*dim)
            assert type(actual) is type(expected)
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{name} {kind} {dim}")
        assert torch.equal(S.nonzero(), dense(S).nonzero())
        torch.testing.assert_close(torch.nonzero(S, as_tuple=True), dense(S).nonzero(as_tuple=True))


@pytest.mark.parametrize("winners", [[5000], [1500, 1600, 3000, 5000]])
def test_argmax_of_many_entries(winners):
    x = torch.rand(5010).index_fill(0, torch.tensor(winners), 2)
    assert sparsa.from_dense(x).argmax() == sparsa.from_dense(-x).argmin() == winners[0]


def test_the_first_of_a_tie_takes_the_gradient_of_max():
    S = sparsa.from_coo([[0, 0, 1, 2], [2, 1, 1, 0]], [2.0, 2, 0, 0], (3, 3)).requires_grad_()
    assert torch.autograd.grad(S.max(1).values.sum(), S.values)[0].tolist() == [0, 1, 0, 1]
    assert torch.autograd.grad(S.max(), S.values)[0].tolist() == [0.5, 0.5, 0, 0]
    assert torch.autograd.grad(S.std(1).sum(), S.values)[0][2:].tolist() == [0, 0]


def test_sparse_results_and_huge_shapes():
    S = sparsa.from_coo([[2**39, 2**39], [0, 1]], [-1.0, -2], (2**40, 2**40))
    assert S.argmax(1, sparse=True).values.tolist() == S.count_nonzero(1, sparse=True).values.tolist() == [2]
    assert S.min(1, sparse=True).indices.values.tolist() == [1] and S.any() and not S.all() and S.max() == 0
    assert S.var().item() == pytest.approx(5 / 2**80, abs=0, rel=1e-5)
    assert S.compact(0)[1].tolist() == [2**39] and S.log_softmax(1).values.exp().sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="int64"):
        S.argmax()


def test_variance_does_not_cancel():
    S = matrix([[10_001, 10_002, 10_003]])
    assert S.var().item() == 1 and S.var(False).item() == S.reduce("var").item() == pytest.approx(2 / 3)


def test_stored_reductions_on_empty_and_infinite_lines():
    S = sparsa.from_coo([[0, 0, 0, 2, 3], [2, 1, 1, 0, 1]], [1000.0, 1000, 1000, -math.inf, -5], (4, 3))
    assert S.reduce("argmax", 1).tolist() == [1, -1, 0, 1] and S.reduce("count", 1).tolist() == [3, 0, 1, 1]
    check(S.reduce("logsumexp", 1), [1000 + math.log(3), -math.inf, -math.inf, -5])
    check(S.log_softmax(1).values, [-math.log(3)] * 3 + [-math.inf, 0])
    check(S.log_softmax(1).values.exp(), S.softmax(1).values)
    assert S.cleared().reduce("argmin", 0).tolist() == [-1] * 3


def test_repeats():
    S = sparsa.from_coo([[1, 0, 1], [0, 0, 0]], torch.tensor([3, 2, 4], dtype=torch.int32))
    assert S.has_repeats() and not S.coalesce().has_repeats() and not A.flip(0).has_repeats()
    for name, merged in {"sum": 7, "add": 7, "max": 4, "min": 3, "prod": 12}.items():
        check(S.coalesce(reduce=name), torch.tensor([[2], [merged]], dtype=torch.int32))


@pytest.mark.parametrize("entries", [[[0], [1]], [[0, 0, 0, 1], [0, 1, 0, 1]], [[], []]])
def test_with_diagonal_where_an_entry_is_missing_or_repeated(entries):
    S = sparsa.from_coo(entries, shape=(2, 2))
    for source in (S, S.coalesce()):
        result = source.with_diagonal([5, 0.5])
        check(result, dense(S).diagonal_scatter(torch.tensor([5, 0.5])))
        assert result.diagonal().nnz == 2 and source.with_diagonal(0).diagonal().nnz == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ([0.1, -2.0, 1.0], [-1, 0, 2], (3, 5)),
        ([[1.0, 2, 3], [4.0, 5, 6, 7, 8]], [1, -1]),
        ([1.0, 2], -2),
        ([3.0], 1, (4, 3)),
    ],
)
def test_diags_as_scipy(arguments):
    check(
        sparsa.diags(*arguments, dtype=torch.float64), torch.from_numpy(sp.diags(*arguments).toarray()), rtol=0, atol=0
    )


def test_constructors():
    for n, m, k in itertools.product((0, 3), (2, 4), (-5, -1, 0, 2)):
        check(sparsa.eye(n, m, k=k), torch.from_numpy(np.eye(n, m, k, "f")))
    check(sparsa.eye((2, 3), dense_shape=2), torch.eye(2, 3)[..., None].expand(2, 3, 2))
    lines = torch.randn(2, 3, 5)
    expected = lines.movedim(1, -1).diag_embed(1) + 7 * torch.eye(4)
    check(sparsa.diags([lines, 7], [1, 0], dense_dim=1), expected.movedim(1, -1))
    B, M = matrix([[0, 4, 0], [5, 0, 0], [0, 0, 6]]), A.to_scipy()
    check(sparsa.kronsum(A, B), sp.kronsum(M, B.to_scipy()).toarray().tolist())
    blocks = [[A, None, np.ones((2, 1), "f")], [None, None, B[:, :1]]]
    check(sparsa.bmat(blocks), [[1, 0, 1], [2, 3, 1], [0, 0, 0], [0, 0, 5], [0, 0, 0]])


def test_is_symmetric():
    one_sided_zero = sparsa.from_coo([[0, 1, 0], [1, 1, 1]], [1.0, 2, -1])
    assert one_sided_zero.is_symmetric() and (A + A.T).with_blocksize((1, 2)).is_symmetric()
    assert not (A.is_symmetric() or A[:1].is_symmetric() or sparsa.stack([A + A.T, A]).is_symmetric())
    assert not matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]]).is_symmetric() and not (A + 2 * A.T).is_symmetric()
    assert A.is_symmetric(atol=2) and not (A * 1j + A.T * -1j).is_symmetric()


def _forms(x):
    return x, sparsa.from_dense(x), sparsa.from_dense(x, dense_dim=1)


@pytest.mark.parametrize("function", [operator.and_, operator.or_, operator.xor, torch.logical_xor])
@pytest.mark.parametrize("dtype", [torch.bool, pytest.param(torch.int32, marks=pytest.mark.full)], ids=str)
def test_logic(function, dtype):
    S = make(KINDS["repeats"], dtype)
    for shape in ((4, 6), (2, 1, 6)):
        x = torch.randint(3, shape).to(dtype)
        for other in _forms(x):
            check(function(S, other), function(dense(S), x))
            check(function(other, S), function(dense(S), x))


def test_where_takes_any_mixture_and_keeps_the_loser_out():
    x, y = torch.randn(4, 6).relu(), torch.randn(6).relu().double()
    x[0], y[0] = math.nan, math.inf
    for mask in (torch.rand(4, 6) > 0.5, torch.rand(2, 4, 1) > 0.5):
        for operands in itertools.product(_forms(mask), (*_forms(x), 0, 0.1), (*_forms(y), 0)):
            if any(isinstance(operand, sparsa.SparseTensor) for operand in operands):
                result = torch.where(*operands)
                check(result, torch.where(*map(dense, operands)), equal_nan=True, rtol=0, atol=0)
                assert isinstance(result, sparsa.SparseTensor) or operands[1] is x or operands[2] is y
        for form in _forms(mask):
            check(sparsa.from_dense(x).masked_fill(form, -math.inf), x.masked_fill(mask, -math.inf), equal_nan=True)
    assert A.long().masked_fill(A > 2, 2.5).dtype == torch.int64


@pytest.mark.parametrize("name", "matmul add sub mul".split())
def test_numpy_on_either_side(name):
    function, x = getattr(operator, name), np.array([[1.0, 2], [3, 4]])[::-1]
    tensor = torch.from_numpy(x.copy())
    for array in (x, x.view(np.matrix)) if name != "mul" else (x,):
        check(function(A, array), function(dense(A).double(), tensor))
        check(function(array, A), function(tensor, dense(A).double()))


def test_numpy_in_named_operations():
    x = np.array([1, 10], "f")
    check(sparsa.spmm(A, X=x, reduce="max"), [1.0, 30])
    check(sparsa.sddmm(A, x, x), [[1, 0], [20, 300]])
    check(sparsa.einsum("ij,j->i", A, x), [1.0, 32])
    check(sparsa.vmap(lambda row, scale: row * scale)(A, x), [[1, 0], [20, 30]])
    check(sparsa.from_dense(x) / x, [1, 1])
    check(x < A, [[False, False], [True, False]])
    check(A.masked_fill(x > 1, 0), [[1, 0], [2, 0]])


def test_numpys_keywords():
    check(A.sum(axis=0, keepdims=True), [[3.0, 3]])
    check(sparsa.cat([A, A], axis=1).softmax(axis=1).sum(axis=1), [1.0, 1])
    check(sparsa.vmap(lambda row: row.mean(axis=0))(A), [0.5, 2.5])
    assert A.int().dtype == torch.int32 and A[1:, :1].item() == 2


def test_a_missing_name_gives_our_word():
    for name, word in {"toarray": "to_dense", "todense": "to_dense", "tocsr": "csr", "indptr": "csr"}.items():
        with pytest.raises(AttributeError, match=rf"'{name}'.*A\.{word}\(\)"):
            getattr(A, name)
        assert not hasattr(A, name) and name not in dir(A)
    with pytest.raises(AttributeError, match="'SparseTensor' object has no attribute 'nothing'"):
        _ = A.nothing
    with pytest.raises(AttributeError, match=r"sparsa\.cat"):
        _ = sparsa.hstack
    check(pickle.loads(pickle.dumps(A)), dense(A))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: A.sum(0, axis=0), TypeError, "dim"),
        (lambda: A.sum(dim=0, axis=0), TypeError, "only one"),
        (lambda: A.item(), ValueError, "one element"),
        (lambda: A[:0].argmax(0), IndexError, "size 0"),
        (lambda: (A * 1j).argmax(), TypeError, "no order"),
        (lambda: A.long().var(), TypeError, "floating-point"),
        (lambda: A[:1].var(0, sparse=True), sparsa.SparseEfficiencyError, "size 1"),
        (lambda: A & A, TypeError, "bools or integers"),
        (lambda: (A > 0) | True, sparsa.SparseEfficiencyError, "fill"),
        (lambda: ~(A > 0), sparsa.SparseEfficiencyError, "fill"),
        (lambda: A.where(A > 1, 5), sparsa.SparseEfficiencyError, "fill"),
        (lambda: A.where(A, 0), TypeError, "bools"),
        (lambda: A.masked_fill(A > 1, torch.ones(2)), TypeError, "one number"),
        (lambda: A.coalesce("median"), ValueError, "sum, mean, max, min, prod"),
        (lambda: A.with_dense_dim(1).compact(1), ValueError, "is dense"),
        (lambda: A.with_diagonal([1, 2, 3]), ValueError, r"diagonal, of shape \(2,\)"),
        (lambda: sparsa.diags([1, 2], [0, 0], (2, 2)), ValueError, "distinct"),
        (lambda: sparsa.diags([1, 2], 0, (3, 3)), ValueError, "needs 3 values"),
        (lambda: sparsa.diags(1, 0, (2**50, 2**50)), sparsa.ResultTooLargeError, "diagonals"),
        (lambda: sparsa.eye((2, 3, 4)), ValueError, "dense_shape"),
        (lambda: sparsa.kronsum(A[:1], A), ValueError, "square"),
        (lambda: sparsa.bmat([[A, A[:1]]]), ValueError, "in row 0"),
        (lambda: sparsa.bmat([A, A]), ValueError, "list of rows"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("scalar", [np.True_, np.complex64(2j), np.uint64(2), np.float16(2)])
def test_a_scalar_of_numpys_is_a_number(scalar):
    B, number = A.to(torch.complex64), scalar.item()
    for function in (operator.mul, operator.truediv, operator.eq, lambda X, s: s * X):
        check(function(A, scalar), function(dense(A), number))
    check(B.masked_fill(A > 1, scalar), dense(B).masked_fill(dense(A) > 1, number))
    B[0, 1] = scalar
    assert B[0, 1] == number


def test_an_array_that_is_reversed_along_a_dimension_of_size_1():
    check(A @ np.array([[1], [10]], "f")[:, ::-1], torch.tensor([[1.0], [32]]))
    check(A * np.array([2], "f")[::-1], 2 * dense(A))


def test_a_matrix_of_scipys_is_refused_with_the_mend():
    S = sp.eye_array(2).tocsr()
    for mix in (lambda: A @ S, lambda: sparsa.bmat([[A, S]]), lambda: A.clone().__setitem__(..., S)):
        with pytest.raises(TypeError, match="from_scipy"):
            mix()


def test_the_variance_of_a_full_row_whose_mean_has_no_square():
    check(matrix([[1e20, 1e20], [0, 2]]).var(1), torch.tensor([0.0, 2]))


def test_and_of_integers_expands_neither_operand():
    size = 10**12
    wide, column = sparsa.from_coo([[5, 8], [7, 3]], [6, 3], (size, size)), sparsa.from_coo([[5], [0]], [12], (size, 1))
    for result in (wide & column, column & wide):
        assert (result.shape, result.indices.tolist(), result.values.tolist()) == (wide.shape, [[5], [7]], [4])


@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_a_deviation_fits_where_its_square_does_not(scale):
    x = scale * torch.tensor([[1.0, 0, 3], [0, 0, 2]])
    torch.testing.assert_close(sparsa.from_dense(x).std(1), x.std(1), atol=0, rtol=1e-6)


def test_masked_elements_are_refused():
    with pytest.raises(TypeError, match="masked"):
        sparsa.eye(2) @ np.ma.masked_equal([1.0, 2.0], 2)


def test_arguments_by_the_names_that_torch_and_numpy_give_them():
    D = torch.tensor([[1.0, 0, -4], [2, 3, 0]])
    S, E = sparsa.from_dense(D), D.flip(0)
    other = sparsa.from_dense(E)
    for found, expected in (
        (S.flip(axis=1), D.flip(1)),
        (torch.flip(S, dims=(0, 1)), D.flip(0, 1)),
        (sparsa.vmap(lambda row: row.flip(axis=0))(S), D.flip(1)),
        (torch.permute(S, dims=(1, 0)), D.T),
        (torch.reshape(S, shape=(3, 2)), D.reshape(3, 2)),
        (torch.max(S, other=other), D.maximum(E)),
        (sparsa.vmap(lambda a, b: torch.min(a, other=b))(S, other), D.minimum(E)),
        (torch.add(S, other=other), D + E),
    ):
        assert torch.equal(found.to_dense(), expected)
    with pytest.raises(TypeError, match="not both"):
        S.max(0, other=other)

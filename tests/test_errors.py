"""Bad input gets an error that names the cause, and cannot corrupt a pattern."""

import numpy as np
import pytest
import torch
import torch._dynamo  # defines the operators
from support import check, matrix

import sparsa
from sparsa import from_coo, from_csc, from_csr

A, ones = matrix([[1, 0, 0], [2, 3, 0]]), torch.ones
HYBRID = A.with_values(ones(3, 2))

BAD = [
    (lambda: from_coo([[0, 2], [0, 0]], shape=(2, 2)), IndexError, r"entry 1 at \(2, 0\)"),
    (lambda: from_coo([[0], [-1]]), IndexError, "index -1 in dimension 1"),
    (lambda: from_coo([[2**32], [0]], shape=(2, 2)), IndexError, "4294967296"),
    (lambda: from_coo([[-(2**63)], [0]], shape=(2, 2)), IndexError, "outside shape"),
    (lambda: from_coo(np.array([[2**63]], np.uint64), shape=(2,)), IndexError, "outside shape"),
    (lambda: from_coo([[0.5], [0]]), TypeError, "integers"),
    (lambda: from_coo([0, 1]), ValueError, "sparse_dim, nnz"),
    (lambda: from_coo([[0, 1], [0]]), TypeError, "indices"),
    (lambda: from_coo([[0], [0]], [1.0, 2.0]), ValueError, r"\(2,\) do not fit"),
    (lambda: from_coo([[0], [0]], shape=(2,)), ValueError, "2 sparse dimensions"),
    (lambda: from_coo([[0], [0]], shape=(2, -2)), ValueError, "at least 0"),
    (lambda: from_coo([[0], [0]], shape=(2, 2.5)), TypeError, "integers"),
    (lambda: from_coo([[0], [0]], ones(1, 3), (2, 2, 4)), ValueError, "dense shape"),
    (lambda: from_coo([[0], [0]], ones(1).to(torch.float8_e5m2)), TypeError, "float8"),
    (lambda: from_csr([0, 2, 1, 2], [0, 1]), ValueError, "never decrease"),
    (lambda: from_csr([0, 3], [0, 1]), ValueError, "from 0 to 3"),
    (lambda: from_csr([1, 2], [0, 1]), ValueError, "from 1 to 2"),
    (lambda: from_csr([0, 1], [0], shape=(2, 2)), ValueError, "does not fit shape"),
    (lambda: from_csc([0, 1], [5], shape=(2, 1)), IndexError, r"\(5, 0\)"),
    (
        lambda: sparsa.from_torch(torch.sparse_coo_tensor([[9], [0]], [1.0], (2, 2), check_invariants=False)),
        IndexError,
        "outside",
    ),
    (lambda: sparsa.from_dense(ones(3, 3), blocksize=2), ValueError, "must divide"),
    (lambda: sparsa.diag(ones(3), (2, 2)), ValueError, "not the diagonal"),
    (lambda: A.with_values(ones(4)), ValueError, r"start with \(3,\)"),
    (lambda: A @ ones(2, 2), ValueError, r"\(2, 3\) and \(2, 2\)"),
    (lambda: A @ A, ValueError, "as many columns"),
    (lambda: sparsa.stack([A, A]) @ ones(3, 3, 1), ValueError, "do not broadcast"),
    (lambda: A @ ones(3, device="meta"), ValueError, "cpu and meta"),
    (lambda: ones(2, device="meta") @ A, ValueError, "meta"),
    (lambda: A * ones(3, device="meta"), ValueError, "cpu and meta"),
    (lambda: A @ np.array(["a"] * 3), TypeError, "NumPy operand"),
    (lambda: A @ ones(3, 3).to_sparse(), TypeError, "from_torch"),
    (lambda: HYBRID @ ones(3, 2), ValueError, "bspmm.*einsum"),
    (lambda: sparsa.bspmm(HYBRID, ones(3, 4, 3)), ValueError, "do not broadcast"),
    (lambda: sparsa.sddmm(A, ones(2, 4), ones(3, 4)), ValueError, r"Y \(\.\.\., K, 3\)"),
    (lambda: sparsa.spmm(A, ones(3, 1), "median"), ValueError, "sum, mean, max, min"),
    (lambda: sparsa.spspmm(A, A.T, A), ValueError, "do not broadcast"),
    (lambda: sparsa.attention(A, ones(2, 1, 4), ones(2, 1, 4), ones(3, 1, 4)), ValueError, r"k \(\.\.\., 3, H, D\)"),
    (lambda: sparsa.dot_general(A, ones(3), (((2,), (0,)), ((), ()))), IndexError, "axis 2"),
    (lambda: sparsa.dot_general(A, ones(3), (((0,), (0,)), ((), ()))), ValueError, "axis 0"),
    (lambda: sparsa.dot_general(A, A, (((0,), (0,)), ((0,), (1,)))), ValueError, "twice"),
    (lambda: sparsa.einsum("ij,j->k", A, ones(3)), ValueError, "'k'"),
    (lambda: sparsa.einsum("ij,j->i", A, ones(2)), ValueError, "'j'"),
    (lambda: A[2], IndexError, "dimension 0 of size 2"),
    (lambda: A[:, [0, -4]], IndexError, "-4"),
    (lambda: A[0, 0, 0], IndexError, "too many"),
    (lambda: A[0.5], IndexError, "only integers"),
    (lambda: A[ones(3, dtype=torch.bool)], IndexError, "mask of shape"),
    (lambda: A.select_entries([3]), IndexError, "3 entries"),
    (lambda: A.sum(2), IndexError, "dimension 2"),
    (lambda: A.reshape(4, -1), ValueError, "cannot reshape"),
    (lambda: A.expand(4, 3), ValueError, "size 1"),
    (lambda: A + A.T, ValueError, "do not broadcast"),
    (lambda: sparsa.cat([A, A.T]), ValueError, "outside dimension 0"),
    (lambda: sparsa.cat([A, ones(2, 3)]), TypeError, "from_dense"),
    (lambda: sparsa.stack([A, A.T]), ValueError, "pad=True.*block_diag"),
    (lambda: A[0].T, ValueError, "two sparse dimensions"),
    (lambda: sparsa.pool(ones(3, 1), [1, 1]), ValueError, "2 nodes"),
    (lambda: torch.ops.sparsa.gather(ones(2), torch.tensor([[5]]), (1, 2)), IndexError, "outside"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_pattern_owns_its_indices():
    indices = torch.tensor([[0, 1], [1, 0]], dtype=torch.int32)
    S = from_coo(indices, ones(2))
    for exposed in (indices, S.indices, S.pattern.indices, *S.csr()[:2], *S.csc()[:2], S.to_torch().indices()):
        exposed.fill_(10**6)
    S.to_scipy().indices.fill(10**6)
    check(S @ torch.tensor([1.0, 2]), [2, 1])


def test_nothing_is_stale_after_an_update():
    S = from_coo([[1, 0, 1], [0, 1, 0]], ones(3))

    def results():
        return [S @ ones(2), S.T @ ones(2), S.coalesce().values, (S @ S).values.sqrt(), (S + S.T).values, S.sum(0)]

    before = [results() for _ in range(4)][-1]
    S.values.data.mul_(2)
    torch.testing.assert_close(results(), [2 * result for result in before])


def test_resized_values_are_refused():
    S = from_coo([[1, 0, 1], [0, 1, 0]], ones(3))
    S.values.resize_(1)
    for use in (
        lambda: S @ ones(2),
        S.to_dense,
        S.coalesce,
        lambda: S.softmax(1),
        lambda: sparsa.attention(S, *[ones(2, 1, 4)] * 3),
    ):
        with pytest.raises(ValueError, match="resized"):
            use()


def test_a_slip_is_told_the_right_call(tmp_path):
    with pytest.raises(TypeError, match=r"use sparsa\.linalg\.solve"):
        torch.linalg.solve(sparsa.eye(2), torch.ones(2))
    with pytest.raises(TypeError, match="the file comes first"):
        sparsa.write(sparsa.eye(2), tmp_path / "A.npz")

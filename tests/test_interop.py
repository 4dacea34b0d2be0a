"""torch.sparse, SciPy and JAX, in and out."""

import os
import random

import numpy as np
import pytest
import scipy.sparse
import torch
from support import KINDS, check, dense, make, matrix

import sparsa

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]


def _check_invariants(t):
    if t.layout == torch.sparse_coo:
        torch.sparse_coo_tensor(
            t._indices(), t._values(), t.shape, is_coalesced=t.is_coalesced(), check_invariants=True
        )
    else:
        by_rows = t.layout in (torch.sparse_csr, torch.sparse_bsr)
        arrays = (t.crow_indices(), t.col_indices()) if by_rows else (t.ccol_indices(), t.row_indices())
        torch.sparse_compressed_tensor(*arrays, t.values(), t.shape, layout=t.layout, check_invariants=True)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_torchs_own_samples_round_trip(layout, index_dtype):
    from torch.testing._internal.common_utils import TestCase

    options = {
        "device": "cpu",
        "dtype": torch.float64,
        "index_dtype": torch.int64 if layout == torch.sparse_coo else index_dtype,
    }
    samples = list(TestCase().generate_simple_inputs(layout, **options))
    assert len(samples) > 20
    for sample in samples:
        A, expected = sparsa.from_torch(sample), sample.to_dense()
        back = A.to_torch(layout)
        _check_invariants(back)
        assert back.layout == layout and back.dense_dim() == sample.dense_dim()
        assert torch.equal(A.to_dense(), expected) and torch.equal(back.to_dense(), expected)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_reaches_every_layout(kind, layout):
    A = make(KINDS[kind])
    exported = A.to_torch(layout, (2, 3) if layout in LAYOUTS[3:] else None)
    _check_invariants(exported)
    torch.testing.assert_close(exported.to_dense(), dense(A))
    check(sparsa.from_torch(exported), dense(A))


def test_gradients_flow_through_torch_sparse():
    x = torch.tensor([[1.0, 0], [2, 3]], requires_grad=True)
    for layout in LAYOUTS[:2]:
        (grad,) = torch.autograd.grad(
            (sparsa.from_torch(x.to_sparse(layout=layout)) @ torch.tensor([1.0, 10])).sum(), x
        )
        assert grad.to_dense().tolist() == [[1, 0], [1, 10]]
    A = matrix(x.tolist()).requires_grad_()
    (A.to_torch().to_dense() * x.detach()).sum().backward()
    assert A.values.grad.tolist() == [1, 2, 3]


def test_random_hybrids_read_as_csr_and_csc_are_transposes():
    draw = random.Random(0).randint
    for _ in range(int(os.environ.get("SPARSA_HYBRIDS", "200"))):
        batch, inner = ([draw(1, 3) for _ in range(draw(1, most))] for most in (3, 5))
        rows, cols = draw(1, 4), draw(1, 4)
        is_stored = torch.rand(*batch, rows, cols, *[1] * len(inner)) < 0.4
        x = torch.randn(*batch, rows, cols, *inner) * is_stored
        A = sparsa.from_dense(x, dense_dim=len(inner))
        assert A.nnz == is_stored.sum()
        exported, flipped = A.to_torch(torch.sparse_csr), x.transpose(len(batch), len(batch) + 1)
        for arrays in (A.csr(), (exported.crow_indices(), exported.col_indices(), exported.values())):
            assert torch.equal(sparsa.from_csr(*arrays, x.shape).to_dense(), x)
            assert torch.equal(sparsa.from_csc(*arrays, flipped.shape).to_dense(), flipped)


@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "dia", "lil", "dok"])
@pytest.mark.parametrize("container", [scipy.sparse.coo_matrix, scipy.sparse.coo_array])
def test_scipy(name, container):
    original = container(scipy.sparse.random(6, 8, 0.3, random_state=0)).asformat(name)
    A = sparsa.from_scipy(original)
    assert np.array_equal(dense(A), original.toarray()) and np.array_equal(A.to_scipy().toarray(), original.toarray())


def test_a_list_of_scipy_matrices_is_a_padded_batch():
    A = sparsa.from_scipy([scipy.sparse.eye(2), scipy.sparse.csr_array([[0, 0, 5.0]])])
    assert [item.toarray().tolist() for item in A.to_scipy()] == [[[1, 0, 0], [0, 1, 0]], [[0, 0, 5], [0, 0, 0]]]


def test_jax_padding_is_not_an_entry():
    jax_sparse = pytest.importorskip("jax.experimental.sparse")
    x = np.array([[[1, 0], [2, 3]], [[0, 4], [0, 0]]], "f")
    for container in (jax_sparse.BCOO, jax_sparse.BCSR):
        A = sparsa.from_jax(container.fromdense(x, n_batch=1))
        assert A.nnz == 4 and np.array_equal(dense(A), x)


@pytest.mark.parametrize("kind", KINDS)
def test_jax_round_trip(kind):
    pytest.importorskip("jax")
    A = make(KINDS[kind], torch.float32)
    torch.testing.assert_close(torch.from_numpy(np.array(A.to_jax().todense())), dense(A))
    check(sparsa.from_jax(A.to_jax()), dense(A))


@pytest.mark.parametrize(
    "name", ["cora", "citeseer", "pubmed", "github", "email_enron", "blogcatalog", "tolokers", "wing_mesh"]
)
def test_triangle_counts_agree_with_scipy(data, name):
    path = data / "graphs" / f"{name}.npz"
    A = sparsa.from_coo([np.load(path)["row"], np.load(path)["col"]]) if "row" in np.load(path) else sparsa.read(path)
    lower = A.tril(-1).double()
    theirs = lower.to_scipy()
    assert sparsa.spspmm(lower, lower, mask=lower).sum() == (theirs @ theirs).multiply(theirs).sum()

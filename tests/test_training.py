"""Parameters, layers, saving and loading, and data loaders."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import KINDS, check, dense, make, matrix
from torch.nn.utils import prune

import sparsa
from sparsa.nn import SparseLinear, SparseParameter

A, SAVED = matrix([[1, 0], [2, 3]]), Path(__file__).parent / "saved"


def _through_torch_save(thing):
    torch.save(thing, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def test_one_adam_step():
    weight = SparseParameter(A)
    optimizer = torch.optim.Adam(weight.parameters(), lr=0.1)
    (weight() @ torch.ones(2, 1)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(weight().values, torch.tensor([0.9, 1.9, 2.9]))
    check(weight.double()() @ torch.ones(2).double(), [0.9, 4.8], atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, copy.copy, lambda x: pickle.loads(pickle.dumps(x)), _through_torch_save]
)
def test_copies_are_equal(kind, duplicate):
    original = make(KINDS[kind]).T
    twin = duplicate(original)
    assert twin.pattern == original.pattern and torch.equal(twin.values, original.values)
    check(twin.sum(0), dense(original).sum(0))


def test_plans_are_not_pickled():
    B = sparsa.random((300, 300), 0.1)
    size = len(pickle.dumps(B))
    B.T @ torch.ones(300), B @ B
    assert abs(len(pickle.dumps(B)) - size) < 50


def test_saved_file_of_version_1_keeps_loading():
    saved = torch.load(SAVED / "version1.pt", weights_only=True)
    layer = SparseLinear(sparsa.eye(3, 4), blocksize=(1, 2))
    layer.load_state_dict(saved["layer"])
    expected = [[1, 0, 0, 0], [0, 0, 2, 3], [0, 0, 0, 0]]
    assert saved["tensor"].to_dense().tolist() == layer(torch.eye(4)).T.tolist() == expected
    assert saved["tensor"].pattern == saved["pattern"] and saved["pattern"].blocksize == (1, 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": torch.tensor([[0, 1, 9], [0, 0, 1]])}, IndexError, "outside"),
        ({"version": 2}, ValueError, "version 2"),
    ],
)
def test_damaged_saves_are_refused(monkeypatch, change, error, message):
    state = A.pattern.__getstate__() | change
    monkeypatch.setattr(sparsa.Pattern, "__getstate__", lambda self: state)
    with pytest.raises(error, match=message):
        _through_torch_save(A)


@pytest.mark.parametrize("other", [[[4, 5], [0, 6]], [[0, 7, 0], [1, 0, 0], [0, 0, 0]]])
@pytest.mark.parametrize("assign", [False, True])
def test_loading_another_pattern_leaves_nothing_stale(other, assign):
    weight, B = SparseParameter(A), matrix(other)
    (weight() @ torch.ones(2, requires_grad=True)).sum().backward()
    weight.load_state_dict(_through_torch_save(SparseParameter(B).state_dict()), assign=assign)
    x = torch.ones(len(other), requires_grad=True)
    weight.zero_grad()
    (copy.deepcopy(weight)() @ x).sum().backward()
    (weight() @ x).sum().backward()
    check(x.grad, 2 * dense(B).sum(0))
    assert weight.values.grad.tolist() == [1] * B.nnz


def test_a_bad_state_dict_changes_nothing():
    weight = SparseParameter(A)
    with pytest.raises(IndexError, match="outside"):
        weight.load_state_dict(weight.state_dict() | {"indices": A.indices + 5, "values": torch.zeros(3)})
    check(weight(), dense(A))


@pytest.mark.parametrize("blocksize", [None, (4, 4)])
def test_sparse_linear_matches_its_layer_and_pruned_weights_stay_zero(blocksize):
    source, x = prune.l1_unstructured(torch.nn.Linear(16, 8), "weight", 0.7), torch.randn(3, 5, 16)
    layer = SparseLinear(source, blocksize=blocksize)
    torch.testing.assert_close(layer(x), source(x))
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1)
    for _ in range(3):
        layer(x).square().sum().backward()
        optimizer.step()
    assert torch.equal(layer.weight().to_dense() != 0, source.weight_mask.bool())
    assert SparseLinear(layer.weight.pattern, bias=False)(x).shape == (3, 5, 8)


class Squares(torch.utils.data.Dataset):
    """Runs kernels with several tasks in the worker."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return sparsa.from_dense((sparsa.eye(9000) @ torch.ones(9000, 16))[:2, :2] * dense(A) * index)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_run_kernels_after_the_parent_has(method, threads):
    threads(2)
    Squares()[0]
    loader = torch.utils.data.DataLoader(Squares(), 2, num_workers=2, multiprocessing_context=method, timeout=120)
    check(sparsa.cat(list(loader)), dense(A) * torch.arange(4.0)[:, None, None])


def test_default_collation():
    (batch,) = torch.utils.data.DataLoader([A, sparsa.eye(2)], 2, num_workers=2)
    assert (batch.shape, batch.nnz) == ((2, 2, 2), 5)
    with pytest.raises(ValueError, match=r"pad=True.*block_diag"):
        torch.utils.data.default_collate([A, sparsa.eye(3)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs a GPU")
def test_pinning():
    (batch,) = torch.utils.data.DataLoader([A, A], 2, pin_memory=True)
    assert batch.values.is_pinned()
    check(batch.to("cuda", non_blocking=True).cpu(), dense(A).expand(2, 2, 2))


def test_assert_close_compares_meanings():
    B = make(KINDS["everything"])
    for same in (B.coalesce().with_blocksize(None), B.with_dense_dim(0), dense(B)):
        sparsa.testing.assert_close(B, same)
    for other in (2 * B, B.float(), B[:1], B.select_entries(slice(1, None)), dense(B) + 1):
        with pytest.raises(AssertionError):
            sparsa.testing.assert_close(B, other)


def test_a_sparse_buffer_follows_its_module():
    first, second = torch.nn.Module(), torch.nn.Module()
    first.register_buffer("graph", A.clone())
    second.register_buffer("graph", sparsa.eye(2))
    second.double().to("cpu").share_memory().load_state_dict(_through_torch_save(first.state_dict()))
    check(second.graph, dense(A).double())


def test_habits_that_cannot_work_name_the_way():
    with pytest.raises(TypeError, match="SparseParameter"):
        torch.nn.Parameter(A)
    with pytest.raises(TypeError, match="call it"):
        SparseParameter(A) @ torch.ones(2)
    with pytest.raises(TypeError, match=r"zeros_like.*to_dense"):
        torch.zeros_like(A)
    with pytest.raises(ValueError, match="transpose it"):
        sparsa.from_coo(A.indices.T, A.values)
    with pytest.raises(AttributeError, match="with_values"):
        A.values = torch.ones(3)


def test_habits_that_work():
    B = A.clone()
    B.values *= 2
    assert B.select_entries(torch.tensor([1, 0, 1], dtype=torch.uint8)).values.tolist() == [2, 6]
    assert torch.sparse.mm(B.t(), torch.ones(2, 1), "amax").tolist() == [[4], [6]]
    parallel = sparsa.from_coo([[0, 0], [1, 1]])
    assert torch.nn.functional.dropout(parallel, 0.5).pattern is parallel.pattern

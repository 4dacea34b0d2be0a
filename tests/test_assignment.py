"""`A[key] = value` against NumPy's, in which the last of several writes to one position wins."""

import copy
import random
import warnings

import pytest
import torch
from support import KINDS, Kind, check, dense, make, matrix, numbers

import sparsa
from sparsa.errors import warn_slow


def _key(shape, draw):
    """Torch applies integers before index tensors and NumPy does not, so a key holds only one of the two kinds."""
    picks = draw.choice([None, (3,), (2, 3)])
    items = []
    for size in shape[: draw.randint(1, len(shape))]:
        ends = [draw.choice([None, draw.randint(-size, size)]) for _ in range(2)]
        if draw.random() < 0.5:
            items.append(slice(*ends, draw.choice([1, 1, 2, -1])))
        elif picks:
            array = torch.randint(-size, size, [draw.choice([1, count, count]) for count in picks])
            items.append(array.expand(picks) if draw.random() < 0.3 else array)
        else:
            items.append(draw.randrange(-size, size))
        items += [None] * (draw.random() < 0.1)
    return tuple(items)


@pytest.mark.parametrize("kind", KINDS)
def test_any_key_and_value(kind):
    draw = random.Random(kind)
    for _ in range(30):
        A = make(KINDS[kind])
        key, expected, held = _key(A.shape, draw), dense(A).numpy().copy(), (A.blocksize, A.dense_dim)
        theirs = tuple(item.numpy() if isinstance(item, torch.Tensor) else item for item in key)
        shape = [draw.choice([1, size, size]) for size in expected[theirs].shape[draw.choice([0, 0, 1]) :]]
        x = numbers(shape).relu()
        value = draw.choice([0, 0.1, x, x.numpy(), x.clone().requires_grad_(), make(Kind(tuple(shape), nnz=4))])
        expected[theirs] = dense(value).detach() if hasattr(value, "detach") else value
        before, old = A.detach(), dense(A)
        A[key] = value
        check(A, torch.from_numpy(expected), rtol=1e-12, atol=1e-12)
        check(before, old)
        assert (A.blocksize, A.dense_dim) == held


def test_masks():
    A = make(KINDS["ragged"])
    expected, rows = dense(A), torch.tensor([True, False, True, False])
    A[A > 0.5], A[:, rows, 1] = 0.25, torch.tensor([1.0, 2])
    expected[expected > 0.5], expected[:, rows, 1] = 0.25, torch.tensor([1.0, 2]).double()
    check(A, expected)
    A[expected < 0] = 0
    check(A, expected.relu())


def test_what_is_stored():
    def stored(value):
        A = matrix([[1, 0, 2], [0, 3, 0]])
        A[0] = value
        assert A.is_coalesced
        return A.values.tolist()

    assert stored(0) == stored(torch.zeros(3)) == [3]
    assert stored([0, 5, 0]) == [5, 3]
    assert stored(torch.tensor([0.0, 5, 0], requires_grad=True)) == [0, 5, 0, 3]
    assert stored(sparsa.from_coo([[2, 1]], [0.0, 5], (3,))) == [5, 0, 3]
    parallel = sparsa.from_coo([[1, 0, 1, 0], [0, 0, 0, 0]], [1.0, 2, 3, 4], (2, 2))
    parallel[0, 0] = 9
    assert parallel.values.tolist() == [1, 3, 9]


def test_memory_follows_the_entries():
    A, half = sparsa.eye(10**5), torch.arange(0, 10**5, 2)
    A[half[:, None], half] = 0
    A[half[:, None], half] = 2 * sparsa.eye(len(half))
    A[A > 1] = 3
    assert A.nnz == 10**5 and A.values[:3].tolist() == [3, 1, 3]
    huge = sparsa.from_coo([[5], [7]], shape=(2**40, 2**40))
    huge[2**39, -1], huge[:, 7] = 2, 0
    assert huge.indices.tolist() == [[2**39], [2**40 - 1]]


SAME = [
    *(lambda A: A.coalesce(), lambda A: A.to("cpu"), lambda A: A.float(), lambda A: +A, lambda A: A[:], copy.copy),
    *(lambda A: A.with_blocksize(None), lambda A: A.with_dense_dim(0), lambda A: sparsa.einsum("ij->ij", A)),
    *(lambda A: torch.nn.functional.dropout(A, training=False), sparsa.vmap(lambda row: row), lambda A: A.T.T),
]


@pytest.mark.parametrize("same", SAME)
def test_only_the_object_changes(same):
    A = alias = sparsa.eye(2)
    B, x = same(A), torch.tensor([1.0, 10])
    assert (A @ x).tolist() == [1, 10]
    A[0, 1] = 2
    assert (alias @ x).tolist() == [21, 10] and (B @ x).tolist() == [1, 10]


def test_the_values_are_new():
    A, value = sparsa.eye(2), 2 * sparsa.eye(2)
    old = A.values
    A[0, 1] = 0
    A.values.mul_(5)
    A[:] = value
    A.values.mul_(5)
    assert old.tolist() == [1, 1] and value.values.tolist() == [2, 2]


def test_gradients_and_leaves():
    A = sparsa.eye(2).requires_grad_()
    for error in (RuntimeError, ValueError):
        with pytest.raises(error, match="leaf"):
            A[0, 0] = 2
    B = A * 3
    earlier = (B * B).sum()
    with torch.no_grad():
        B[0, 0] = 7
    assert torch.autograd.grad(earlier + B.sum(), A.values)[0].tolist() == [18, 21]
    with torch.no_grad():
        A[0, 1] = 2
        with pytest.raises(ValueError, match="rewire"):
            sparsa.nn.SparseParameter(A)()[0, 0] = 5
    assert A.values.is_leaf and A.requires_grad and A.nnz == 3


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        (2, 1, IndexError, "out of range"),
        ((slice(None), [0, 5]), 0, IndexError, "index 5 .* dimension 1"),
        (([0, 1], [0, 1, 0]), 1, IndexError, "do not match"),
        (0, torch.ones(3), ValueError, r"\(3,\) does not broadcast"),
        (0, sparsa.eye(2), ValueError, "does not broadcast"),
        (0, 1j, TypeError, "complex"),
        (0, "one", TypeError, "the value"),
        (0, torch.ones(2, device="meta"), ValueError, "different devices"),
    ],
)
def test_a_refusal_changes_nothing(key, value, error, message):
    A = sparsa.eye(2)
    with pytest.raises(error, match=message):
        A[key] = value
    check(A, torch.eye(2))


def test_a_loop_on_a_large_tensor_warns_once():
    warn_slow.cache_clear()
    small, large = sparsa.eye(30), sparsa.eye(20_000)
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always", sparsa.SparseEfficiencyWarning)
        for i in range(20):
            small[0, i], large[[0, 1], [i, i]] = 1, 1
        large[0, 0] = 2
        assert not found
        for i in range(20):
            large[0, i] += 1
    assert len(found) == 1 and "A[rows, cols] = values" in str(found[0].message)


@pytest.mark.full
def test_under_vmap_and_compile():
    def assign(A, x):
        A[[0, 1], :, [2, 2]] = x
        return A * 2

    A, x = make(Kind((3, 2, 4, 5), nnz=30)), numbers((3, 2, 4))
    check(sparsa.vmap(assign)(A, x), torch.stack([*map(assign, dense(A), x)]))
    B, expected = A[0], dense(A)[0]
    check(torch.compile(assign, backend="eager")(B, x[0]), assign(expected, x[0]))
    check(B, expected)

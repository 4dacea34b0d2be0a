"""Random shapes, indices and equations against dense torch."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import Kind, Layers, check, dense, make, numbers

import sparsa

sizes = st.sampled_from([2, 3, 1, 4, 0])


@st.composite
def tensors(draw, shape, hybrid=True, may_be_dense=False):
    shape = tuple(shape)
    torch.manual_seed(draw(st.integers(0, 999)))
    if may_be_dense and draw(st.booleans()):
        return numbers(shape)
    split = len(shape) - (draw(st.integers(0, len(shape))) if hybrid else 0)
    block = None
    if split >= 2 and draw(st.booleans()):
        block = tuple(
            draw(st.sampled_from([b for b in (2, 3, 1) if size % b == 0])) for size in shape[split - 2 : split]
        )
    return make(
        Kind(
            shape[:split],
            shape[split:],
            block,
            draw(st.sampled_from([6, 20, 1, 0])),
            draw(st.sampled_from(["messy", "sorted"])),
        )
    )


def _broadcasting(draw, batch):
    return [draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]]


def _agree(function, oracle, *operands):
    """In value and in the gradient of each operand."""
    leaves = [(x if isinstance(x, torch.Tensor) else x.values).requires_grad_() for x in operands]
    actual, expected = function(*operands), oracle(*map(dense, operands))
    check(actual, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(dense(out), leaves, weights, materialize_grads=True) for out in (actual, expected))
    )


@given(st.data())
def test_matmul(data):
    n, k, m, *batch = data.draw(st.lists(sizes, min_size=3, max_size=5))
    shapes = [data.draw(st.sampled_from([[*_broadcasting(data.draw, batch), *core], [k]])) for core in ((n, k), (k, m))]
    a, b = (data.draw(tensors(shape, False, True)) for shape in shapes)
    sparse = data.draw(st.booleans()) and not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor))
    _agree(lambda a, b: sparsa.matmul(a, b, sparse=sparse), torch.matmul, a, b)


@given(st.data())
def test_sampled_and_diagonal_products(data):
    n, k, m, p, *batch = data.draw(st.lists(sizes, min_size=4, max_size=6))

    def draw(*core, may_be_dense=False):
        return data.draw(tensors([*_broadcasting(data.draw, batch), *core], False, may_be_dense))

    _agree(sparsa.sddmm, lambda A, X, Y: A * (X @ Y), draw(n, m), dense(draw(n, k)), dense(draw(k, m)))
    _agree(
        sparsa.matmul_diag,
        lambda a, b: (a @ b).diagonal(0, -2, -1),
        draw(n, k, may_be_dense=True),
        draw(k, m, may_be_dense=True),
    )
    _agree(
        sparsa.bilinear_diag, lambda a, d, b: (a @ d @ b).diagonal(0, -2, -1), draw(n, k), dense(draw(k, p)), draw(p, m)
    )
    _agree(
        sparsa.kron,
        lambda a, b: (a[..., :, None, :, None] * b[..., None, :, None, :]).flatten(-4, -3).flatten(-2),
        draw(n, k),
        draw(p, m),
    )


@given(st.data())
def test_arithmetic(data):
    shape = data.draw(st.lists(sizes, max_size=4))
    a, b = (
        data.draw(tensors(_broadcasting(data.draw, shape))),
        data.draw(tensors(_broadcasting(data.draw, shape), may_be_dense=True)),
    )
    _agree(torch.mul, torch.mul, a, b)
    if b.ndim or not isinstance(b, torch.Tensor):
        _agree(torch.sub, torch.sub, b, a)


@given(st.data())
def test_reductions(data):
    name = data.draw(st.sampled_from(["sum", "mean", "amax", "amin", "prod"]))
    shape = data.draw(st.lists(sizes.filter(lambda size: size or name in ("sum", "prod")), min_size=1, max_size=4))
    dims = data.draw(
        st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=1 if name == "prod" else 4, unique=True)
    )
    dims, keepdim, sparse = (
        dims[0] if len(dims) == 1 else dims,
        data.draw(st.booleans()),
        data.draw(st.booleans()) and all(shape),
    )
    _agree(
        lambda A: getattr(A, name)(dims, keepdim, sparse=sparse),
        lambda x: getattr(x, name)(dims, keepdim),
        data.draw(tensors(shape)),
    )


@given(st.data())
def test_basic_indexing(data):
    A = data.draw(tensors(data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=4))))
    index = data.draw(hnp.basic_indices(tuple(A.shape), allow_newaxis=True))
    check(A[index], torch.from_numpy(np.array(dense(A).numpy()[index])))


@given(st.data())
def test_advanced_indexing(data):
    A = data.draw(tensors(data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))))
    shape = data.draw(st.sampled_from([(3,), (2, 2), (0,)]))

    def choices(size):
        return [
            torch.randint(-size, size, shape),
            slice(None),
            slice(1, None),
            -1,
            torch.randint(size, (1,)),
        ]

    index = [data.draw(st.sampled_from(choices(size))) for size in A.shape]
    index.insert(data.draw(st.integers(0, A.ndim)), None)
    mask = torch.rand(A.shape[data.draw(st.integers(0, A.ndim - 1)) :]) < 0.5
    for chosen in (tuple(index), tuple(item for item in index if item is not None), (..., mask)):
        _agree(lambda x, chosen=chosen: x[chosen], lambda x, chosen=chosen: x[chosen], A)


@given(st.data())
def test_shapes(data):
    shape = data.draw(st.lists(sizes, max_size=4))
    A, order = data.draw(tensors(shape)), data.draw(st.permutations(range(len(shape))))
    check(A.permute(order), dense(A).permute(order))
    other = [*[shape[dim] for dim in order], 1]
    check(A.reshape(other), dense(A).reshape(other))
    check(A.squeeze(), dense(A).squeeze())
    check(A.flip(order[:2]), dense(A).flip(order[:2]))
    check(A.with_dense_dim(data.draw(st.integers(0, A.ndim))), dense(A))
    B, dim = data.draw(tensors(shape)), data.draw(st.integers(0, A.ndim))
    check(sparsa.stack([A, B], dim), torch.stack([dense(A), dense(B)], dim))


@st.composite
def contractions(draw):
    """Two shapes, dimension numbers for them, and the same as an equation."""
    groups = [
        "ab"[: draw(st.integers(0, 2))],
        "kl"[: draw(st.integers(0, 2))],
        "mn"[: draw(st.integers(0, 2))],
        "p"[: draw(st.integers(0, 1))],
    ]
    size = {letter: draw(sizes) for letter in "".join(groups)}
    batch, contracted, left, right = groups
    a, b = ("".join(draw(st.permutations(batch + contracted + free))) for free in (left, right))
    numbers_ = tuple(tuple(tuple(map(term.index, group)) for term in (a, b)) for group in (contracted, batch))
    out = batch + "".join(letter for letter in a + b if letter in left + right)
    return [size[letter] for letter in a], [size[letter] for letter in b], numbers_, f"{a},{b}->{out}"


@given(st.data(), contractions())
def test_dot_general(data, contraction):
    *shapes, dimension_numbers, equation = contraction
    a, b = (data.draw(tensors(shape, may_be_dense=True)) for shape in shapes)
    count = sum(isinstance(x, sparsa.SparseTensor) for x in (a, b))
    sparse = count > 0 and data.draw(st.booleans())
    result = sparsa.dot_general(a, b, dimension_numbers, sparse=sparse)
    assert isinstance(result, sparsa.SparseTensor) == (sparse or count == 2)
    _agree(
        lambda a, b: sparsa.dot_general(a, b, dimension_numbers, sparse=sparse),
        lambda a, b: torch.einsum(equation, a, b),
        a,
        b,
    )
    mask = data.draw(tensors(result.shape, False))
    _agree(
        lambda a, b: sparsa.dot_general(a, b, dimension_numbers, mask=mask),
        lambda a, b: torch.einsum(equation, a, b) * Layers(mask).stored.sum(0),
        a,
        b,
    )


@given(st.data())
def test_einsum(data):
    size = {letter: data.draw(sizes) for letter in "ijklm"}
    terms = data.draw(st.lists(st.text("ijklm", max_size=3), min_size=1, max_size=4))
    used = sorted(set("".join(terms)))
    out = "".join(data.draw(st.permutations(used))[: data.draw(st.integers(0, len(used)))])
    equation = ",".join(terms) + data.draw(st.sampled_from(["->" + out, ""]))
    operands = [
        data.draw(tensors([size[letter] for letter in term], may_be_dense=n > 0)) for n, term in enumerate(terms)
    ]
    sparse = data.draw(st.sampled_from([None, True, False]))
    _agree(lambda *xs: sparsa.einsum(equation, *xs, sparse=sparse), lambda *xs: torch.einsum(equation, *xs), *operands)


def test_einsum_with_an_ellipsis_broadcasts():
    _agree(*[lambda A, x: torch.einsum("...ij,...j->...i", A, x)] * 2, make(Kind((2, 1, 3, 4))), numbers((5, 4)))


def test_einsum_memory_follows_nnz():
    n = 200_000
    S, T, X = sparsa.random((n, n), nnz=50), sparsa.random((n, n, n), nnz=50), torch.randn(n, 3)
    check(sparsa.einsum("ij,ik,jk->ij", S, X, X).values, S.values * (X[S.indices[0]] * X[S.indices[1]]).sum(1))
    terms = T.values[:, None] * X[T.indices[1]] * X[T.indices[2]]
    check(sparsa.einsum("ijk,jr,kr->ir", T, X, X), torch.zeros(n, 3).index_add(0, T.indices[0], terms))


def test_einsum_samples_instead_of_multiplying(monkeypatch):
    monkeypatch.setattr(sparsa.primitives, "spmm", None)
    assert sparsa.einsum("ij,ik,jk->ij", sparsa.random((9, 9), 0.9), torch.ones(9, 4), torch.ones(9, 4)).nnz == 73


@pytest.mark.parametrize(
    "dimension_numbers",
    [(((2,), (1,)), ((0,), (0,))), (((1, 2), (2, 1)), ((), ())), (((), ()), ((0,), (0,))), (((2,), (1,)), ((), ()))],
)
@pytest.mark.full
def test_against_jax(dimension_numbers):
    sparse = pytest.importorskip("jax.experimental.sparse")
    A, B = make(Kind((2, 3, 4), order="sorted"), torch.float32), make(Kind((2, 4, 3), order="sorted"), torch.float32)
    for a, b in itertools.islice(itertools.product((A, dense(A)), (B, dense(B))), 3):
        theirs = [
            x.numpy()
            if isinstance(x, torch.Tensor)
            else sparse.BCOO.fromdense(dense(x).numpy(), n_batch=len(dimension_numbers[1][0]))
            for x in (a, b)
        ]
        expected = sparse.bcoo_dot_general(*theirs, dimension_numbers=dimension_numbers)
        check(sparsa.dot_general(a, b, dimension_numbers), torch.from_numpy(np.array(sparse.todense(expected))))

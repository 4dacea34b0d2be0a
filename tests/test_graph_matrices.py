"""`normalize`, `laplacian`, `connected_components` and `keep_largest`."""

import math

import pytest
import torch
from scipy.sparse import csgraph
from support import DTYPES, KINDS, Kind, Layers, check, dense, make, skewed

import sparsa
from sparsa.graph import connected_components, laplacian, normalize
from sparsa.kernels.backends import forced

SQUARE = {
    "coalesced": Kind((6, 6), order="sorted"),
    "repeats": Kind((6, 6), nnz=25),
    "by_columns": Kind((6, 6), order="columns"),
    "everything": Kind((2, 6, 6), (2,), (2, 3), nnz=5),
    "empty": Kind((2, 4, 4), nnz=0),
    "no_nodes": Kind((0, 0)),
}


def _matrices(A, x):
    return x.movedim((A.sparse_dim - 2, A.sparse_dim - 1), (-2, -1))


def _scaled(M, kind):
    degrees = M.sum(-1, keepdim=True)
    scale = (degrees + (degrees == 0)) ** (-1 if kind == "rw" else -0.5) * (degrees != 0)
    return scale * M if kind == "rw" else scale * M * scale.mT


def _compare(kind, function, oracle):
    """`oracle` takes the dense matrices, the identity, and where they store something."""
    A = make(SQUARE[kind])
    A = A.with_values((A.values.abs() + 0.1).requires_grad_())
    M, stored = _matrices(A, dense(A)), _matrices(A, Layers(A).stored.any(0))
    results = _matrices(A, dense(function(A))), oracle(M, torch.eye(M.shape[-1], dtype=M.dtype), stored)
    weights = torch.randn_like(M)
    torch.testing.assert_close(*((x, torch.autograd.grad(x, A.values, weights)) for x in results))


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("scaling", ["sym", "rw"])
@pytest.mark.parametrize("kind", SQUARE)
def test_normalize(kind, scaling, self_loops):
    _compare(
        kind,
        lambda A: normalize(A, scaling, self_loops=self_loops),
        lambda M, eye, stored: _scaled(M + self_loops * eye * ~stored, scaling),
    )


@pytest.mark.parametrize("scaling", [None, "sym", "rw"])
@pytest.mark.parametrize("kind", SQUARE)
def test_laplacian(kind, scaling):
    def oracle(M, eye, _):
        M = M * (1 - eye)
        return torch.diag_embed(M.sum(-1)) - M if scaling is None else eye - _scaled(M, scaling)

    _compare(kind, lambda A: laplacian(A, scaling), oracle)


def test_normalize_and_laplacian_are_pygs():
    gcn_conv, utils = (pytest.importorskip(f"torch_geometric.{name}") for name in ("nn.conv.gcn_conv", "utils"))
    A = sparsa.from_coo([[0, 0, 1, 2, 2, 3], [1, 2, 1, 0, 3, 3]], [1.0, 2, 3, 4, 5, 0], (5, 5))
    edges = gcn_conv.gcn_norm(A.indices, A.values, 5, flow="target_to_source")
    check(normalize(A, self_loops=True), dense(sparsa.from_coo(*edges, A.shape)))
    for kind in (None, "sym", "rw"):
        edges = utils.get_laplacian(A.indices, A.values, kind, num_nodes=5)
        check(laplacian(A, kind), dense(sparsa.from_coo(*edges, A.shape)))


def test_normalize_keeps_the_order_and_memory_follows_the_entries():
    A = sparsa.from_coo([[10**12, 5, 10**12], [5, 10**12, 7]], [1, 4, 3], (2**62, 2**62))
    assert normalize(A).pattern is A.pattern and normalize(A).values.tolist() == [0.25, 1, 0]
    assert normalize(A[:, :9], "rw").values.tolist() == [0.25, 0.75]
    assert normalize(A.cleared()).nnz == 0
    with pytest.raises(sparsa.ResultTooLargeError):
        normalize(A, self_loops=True)


@pytest.mark.parametrize("scaling", ["sym", "rw"])
def test_normalize_in_parts_on_any_threads(scaling, threads):
    A, results = skewed(300, 300, nnz=100_000), []
    for count in (1, 3):
        threads(count)
        results.append(normalize(A.with_values(A.values.abs()), scaling))
    assert torch.equal(results[0].values, results[1].values)
    torch.testing.assert_close(results[0].to_dense(), _scaled(A.with_values(A.values.abs()).to_dense(), scaling))


@pytest.mark.full
def test_degrees_in_other_types_and_under_transforms():
    star = sparsa.from_coo([[0] * 4, [0, 1, 2, 3]], torch.full((4,), 40000.0).half(), (4, 4))
    assert normalize(star, "rw").values.tolist() == [0.25] * 4  # though the degree is no float16
    check(laplacian(sparsa.from_coo([[0, 0], [1, 1]], [True, True], (2, 2))), [[1.0, -1], [0, 0]])
    A = make(Kind((3, 5, 5), nnz=30))
    A = A.with_values(A.values.abs())
    check(sparsa.vmap(normalize)(A), dense(normalize(A)))

    def run(values):
        return normalize(A.with_values(values), self_loops=True).values

    torch.testing.assert_close(torch.vmap(run)(A.values[None])[0], run(A.values))
    torch.testing.assert_close(torch.compile(run, backend="aot_eager")(A.values), run(A.values))
    leaf = A.values.clone().requires_grad_()
    assert torch.autograd.gradcheck(run, leaf, check_forward_ad=True) and torch.autograd.gradgradcheck(run, leaf)


@pytest.mark.parametrize("function", [normalize, laplacian])
def test_degree_errors(function):
    with pytest.raises(ValueError, match="square"):
        function(sparsa.eye(2, 3))
    with pytest.raises(ValueError, match="kind must be"):
        function(sparsa.eye(2), "row")
    with pytest.raises(TypeError, match="SparseTensor"):
        function(torch.eye(2))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("kind", [*SQUARE.values(), Kind((3, 300, 300), nnz=500)])
def test_components_are_scipys(kind, kernels):
    A = make(kind)
    with forced(kernels):
        labels = connected_components(A)
    stored = Layers(A).stored.any(0)[(..., *[0] * A.dense_dim)]
    assert (labels.shape, labels.dtype) == (stored.shape[:-1], torch.int64)
    for graph, found in zip(stored[None].flatten(0, -3), labels[None].flatten(0, -2)):
        assert found.tolist() == csgraph.connected_components(graph.numpy(), connection="weak")[1].tolist()


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_components_of_long_paths(kernels):
    for nodes in (torch.arange(50_000), torch.arange(50_000).flip(0), torch.randperm(50_000)):
        with forced(kernels):
            labels = connected_components(sparsa.Pattern([nodes[1:] + 1, nodes[:-1] + 1], (50_001, 50_001)))
        assert labels.bincount().tolist() == [1, 50_000]
    with pytest.raises(ValueError, match="square"):
        connected_components(sparsa.eye(2, 3))


def _largest_by_sorting(A, k, dim):
    """A mask like the values of `A`, which has no blocks."""
    values, by_line = A.values[..., None].flatten(1), {}
    for entry, position in enumerate(A.indices.T.tolist()):
        by_line.setdefault((*position[:dim], *position[dim + 1 :]), []).append(entry)
    is_kept = torch.zeros_like(values, dtype=torch.bool)
    for entries in map(torch.tensor, by_line.values()):
        is_kept[entries[values[entries].argsort(dim=0, descending=True, stable=True)[:k]], range(values.shape[1])] = 1
    return is_kept


def _check_largest(A, k, dim):
    single, result = A.with_blocksize(None), A.keep_largest(k, dim)
    is_kept = _largest_by_sorting(single, k, dim)
    values = single.values.masked_fill(~is_kept.view_as(single.values), 0)[is_kept.any(1)]
    assert torch.equal(result.indices, single.indices[:, is_kept.any(1)]) and result.shape == A.shape
    torch.testing.assert_close(result.values, values, atol=0, rtol=0, equal_nan=True)
    if A.requires_grad:
        assert torch.equal(*(torch.autograd.grad(x.square().sum(), A.values)[0] for x in (result.values, values)))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("kind", KINDS)
def test_keep_largest(kind, kernels):
    with forced(kernels):
        A = make(KINDS[kind])
        for k, dim in [(0, 0), (1, 0), (2, A.sparse_dim - 1), (10**20, 1)]:
            _check_largest(A.with_values(A.values.round().requires_grad_()), k, dim)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if not dtype.is_complex], ids=str)
def test_keep_largest_in_each_type_on_threads(dtype, threads):
    threads(3)
    A = skewed(dtype=dtype)
    if dtype.is_floating_point:
        A.values[:600] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]).repeat(100)
    _check_largest(A, 7, 1)


def test_keep_largest_of_huge_shapes_under_vmap_and_its_errors():
    A = sparsa.from_coo([[2**61, 2**61, 4], [1, 2**50, 0], [3, 3, 3]], [1.0, 2, -3], (2**62,) * 3)
    assert A.keep_largest(1, -2).values.tolist() == [2, -3]
    B = make(KINDS["ragged"])
    check(sparsa.vmap(lambda item: item.keep_largest(1, 1))(B), dense(B.keep_largest(1, 2)))
    with pytest.raises(ValueError, match="k must be at least 0"):
        A.keep_largest(-1, 0)
    with pytest.raises(ValueError, match="is dense"):
        make(KINDS["hybrid"]).keep_largest(1, 2)
    with pytest.raises(TypeError, match="no order"):
        A.to(torch.complex64).keep_largest(1, 0)

"""`knn` and `radius` against all pairs, by each way of searching."""

import contextlib
import math

import pytest
import torch
from scipy.spatial import KDTree
from support import Layers

import sparsa
from sparsa.graph import knn, radius
from sparsa.kernels.backends import forced
from sparsa.kernels.cpu.graphs import neighbors
from sparsa.kernels.reference.graphs import neighbors as tiled


@pytest.fixture(params=["unsorted", "tree", "tiles"], autouse=True)
def way(request, monkeypatch):
    if request.param == "tree":
        monkeypatch.setattr(neighbors, "LEAST_POINTS", 12)
        monkeypatch.setattr(neighbors, "LEAST_QUERIES", 1)
    monkeypatch.setattr(tiled, "TILE", 5000)
    with forced("reference") if request.param == "tiles" else contextlib.nullcontext():
        yield request.param


def all_pairs(x, y=None, batch_x=None, batch_y=None):
    """In float64, and infinite where a pair is not allowed."""
    queries = x if y is None else y
    distances = (queries.double()[..., None, :] - x.double()[..., None, :, :]).norm(dim=-1)
    if batch_x is not None:
        distances = distances.masked_fill((batch_x if y is None else batch_y)[:, None] != batch_x, math.inf)
    return distances.masked_fill(torch.eye(x.shape[-2], dtype=torch.bool), math.inf) if y is None else distances


def assert_nearest(A, distances, k, r=math.inf):
    """Whichever way ties fall, each row holds its least distances, at distinct and true positions."""
    least = distances.sort(-1).values[..., :k]
    least, layers = least.masked_fill(least > r, math.inf), Layers(A)
    assert A.shape == distances.shape and layers.depth == 1
    torch.testing.assert_close(A.values, distances[tuple(A.indices)].to(A.dtype), atol=0, rtol=1e-5)
    found = distances.masked_fill(~layers.stored[0], math.inf).sort(-1).values[..., :k]
    torch.testing.assert_close(found, least, atol=0, rtol=1e-6)
    assert A.nnz == least.isfinite().sum()


def _ids(count, names):
    return torch.tensor(names)[torch.randint(len(names), (count,))]


CASES = {
    "self": lambda: {"x": torch.randn(150, 3)},
    "queries": lambda: {"x": torch.randn(70, 3), "y": torch.randn(131, 3)},
    "far_and_wide": lambda: {"x": torch.randn(90, 40) / 4 + 1e5 * (torch.arange(90) % 2)[:, None]},
    "twins": lambda: {"x": torch.randint(2, (60, 3)).float()},
    "clouds": lambda: {"x": torch.randn(200, 3), "batch_x": torch.arange(200.0).sqrt().long()},
    "mixed_clouds": lambda: {
        "x": torch.randn(120, 3),
        "y": torch.randn(90, 3),
        "batch_x": _ids(120, [7, -1, 10**12, 3]),
        "batch_y": _ids(90, [7, 5, 10**12, -1]),
    },
    "batch": lambda: {"x": torch.randn(2, 1, 30, 3), "y": torch.randn(3, 9, 3)},
    "no_points": lambda: {"x": torch.randn(0, 3), "y": torch.randn(4, 3)},
    "one_point": lambda: {"x": torch.randn(1, 3)},
}


@pytest.mark.parametrize("case", CASES)
def test_against_all_pairs(case):
    points = CASES[case]()
    distances, r = all_pairs(**points), 2 if case == "far_and_wide" else 1
    for k in (0, 1, 6, 10**12):
        assert_nearest(A := knn(k=k, **points), distances, k)
        is_same_row = (A.indices[:-1].diff() == 0).all(0)
        assert (A.values[1:] >= A.values[:-1] * (1 - 1e-6))[is_same_row].all()
    for cap in (None, 3, 10**12):
        assert_nearest(A := radius(r=r, max_num_neighbors=cap, **points), distances, cap, r)
        assert A.indices[:-1].T.tolist() == sorted(A.indices[:-1].T.tolist())


def test_points_far_apart_still_have_k_neighbours():
    x = 1e5 * torch.arange(12.0)[:, None].expand(12, 3)
    assert knn(x, 4).indices[0].bincount().tolist() == [4] * 12


def test_thousands_in_range_and_a_cap_that_keeps_the_nearest():
    x, y = torch.rand(5000, 3), torch.zeros(1, 3)
    assert radius(x, 2, y).nnz == 5000
    for cap in (32, 1000):
        assert_nearest(radius(x, 2, y, max_num_neighbors=cap), all_pairs(x, y), cap)
    y = torch.cat([y, y + 9, y - 9])  # now all that are in range take less room than the cap would
    assert_nearest(radius(x, 2, y, max_num_neighbors=2000), all_pairs(x, y), 2000, 2)


def test_the_radius_itself_is_in_range():
    corners = torch.cartesian_prod(*[torch.arange(2.0)] * 3)
    assert [radius(corners, r).nnz // 8 for r in (0, 1, 2**0.5, 1.7320506, 3**0.5, math.inf)] == [0, 3, 6, 6, 7, 7]
    assert radius(corners.repeat(2, 1), 0).nnz == radius(corners.repeat(2, 1), 0, max_num_neighbors=2).nnz == 16


def test_gradients_are_right_and_finite_at_distance_zero():
    x, y = torch.randn(20, 3).requires_grad_(), torch.randn(5, 3).requires_grad_()
    twinned = torch.cat([x, x[:3]])
    for A, queries in ((knn(twinned, 3), twinned), (radius(twinned, 1.5, y), y)):
        weights, (rows, cols) = torch.randn(A.nnz), A.indices
        results = A.values, (queries[rows] - twinned[cols]).norm(dim=1)
        torch.testing.assert_close(
            *(torch.autograd.grad(out, (x, y), weights, retain_graph=True, materialize_grads=True) for out in results)
        )


@pytest.mark.full
def test_other_types_and_scales():
    x = torch.randn(50, 3)
    for points in (x.double() + 1e12, x * 1e30, x * 1e-30, (x * 100).long() + 2**40, x.T.contiguous().T):
        assert_nearest(knn(points, 4), all_pairs(points), 4)
    assert torch.equal(knn(x[:, 0], 2).to_dense(), knn(x[:, :1], 2).to_dense())
    for dtype in (torch.float16, torch.bfloat16):
        assert torch.equal(knn(x.to(dtype), 3).values, knn(x.to(dtype).float(), 3).values.to(dtype))
    leaf = x[:8].double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: knn(x, 2).values, leaf)
    torch.testing.assert_close(
        torch.func.grad(lambda x: radius(x, 2).sum())(leaf), *torch.autograd.grad(radius(leaf, 2).sum(), leaf)
    )


def test_the_threads_do_not_matter(threads):
    x, results = torch.randint(9, (600, 3)).float(), []
    for count in (1, 3):
        threads(count)
        results.append([(A.indices, A.values) for A in (knn(x, 5), radius(x, 2), radius(x, 1, x[:200] + 0.5))])
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_errors():
    x, ids = torch.randn(5, 3), torch.zeros(5).long()
    for call, error, text in [
        (lambda: knn(x, -1), ValueError, "k must be at least 0"),
        (lambda: radius(x, math.nan), ValueError, "r must be at least 0"),
        (lambda: radius(x, x), TypeError, "one number"),
        (lambda: knn(x, 1, x.log()), ValueError, "y must be finite"),
        (lambda: knn(x.cfloat(), 1), TypeError, "must be real"),
        (lambda: knn(x[:, :0], 1), ValueError, "with a dimension or more"),
        (lambda: knn(x, 1, x[:, :2]), ValueError, "3 dimensions and y has 2"),
        (lambda: knn(x, 1, x, batch_x=ids), ValueError, "batch_y too"),
        (lambda: knn(x, 1, batch_x=ids[1:]), ValueError, "each of 5 points"),
        (lambda: knn(x[None], 1, batch_x=ids), ValueError, "batch already"),
        (lambda: knn(torch.zeros(10**6, 1), 10**6), sparsa.ResultTooLargeError, "GiB"),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.full
@pytest.mark.parametrize("way", ["tree"], indirect=True)
def test_a_large_cloud_with_many_twins():
    x = torch.rand(300_000, 3) * (torch.rand(300_000, 1) < 0.5)
    expected = KDTree(x.numpy()).query(x[::1000].numpy(), 9)[0][:, 1:]
    torch.testing.assert_close(knn(x, 8).values.view(-1, 8)[::1000], torch.from_numpy(expected).float())


@pytest.mark.full
@pytest.mark.parametrize("way", ["tree"], indirect=True)
def test_more_pairs_than_memory_holds_are_refused():
    with pytest.raises(sparsa.ResultTooLargeError, match="pairs"):
        radius(torch.rand(500_000, 2), 5)

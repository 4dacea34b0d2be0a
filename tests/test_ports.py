"""Four programs written for SciPy, each beside its port. A port makes no dense matrix and does not call SciPy."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
import torch

import sparsa


def assert_close(ours, theirs):
    theirs = theirs.toarray() if sp.issparse(theirs) else theirs
    torch.testing.assert_close(ours.to_dense(), torch.from_numpy(theirs), rtol=1e-9, atol=1e-12)


def pagerank_in_scipy(sources, targets, n, damping=0.85):
    links = sp.csr_array((np.ones(len(sources)), (sources, targets)), shape=(n, n))
    links.setdiag(0)
    links.eliminate_zeros()
    degrees = links.sum(axis=1)
    is_dangling = degrees == 0
    moves = sp.diags_array(1 / np.where(is_dangling, 1, degrees)) @ links
    rank = np.full(n, 1 / n)
    for _ in range(200):
        previous, rank = rank, damping * (rank @ moves + rank[is_dangling].sum() / n) + (1 - damping) / n
        if abs(rank - previous).sum() < 1e-13:
            break
    return rank


def pagerank(sources, targets, n, damping=0.85):
    links = sparsa.from_coo([sources, targets], np.ones(len(sources)), shape=(n, n))
    links = links.with_diagonal(0)
    degrees = links.sum(axis=1)
    is_dangling = degrees == 0
    moves = sparsa.diags(1 / torch.where(is_dangling, 1, degrees)) @ links
    rank = torch.full((n,), 1 / n, dtype=torch.float64)
    for _ in range(200):
        previous, rank = rank, damping * (rank @ moves + rank[is_dangling].sum() / n) + (1 - damping) / n
        if abs(rank - previous).sum() < 1e-13:
            break
    return rank


def test_pagerank():
    sources, targets = (200 * np.random.default_rng(0).random((2, 900)) ** 2).astype(int)
    assert_close(pagerank(sources, targets, 210), pagerank_in_scipy(sources, targets, 210))


def top_of_rows_in_scipy(S, k):
    rows = []
    for start, stop in zip(S.indptr, S.indptr[1:]):
        best = start + np.argsort(-S.data[start:stop], kind="stable")[:k]
        rows.append(sp.csr_array((S.data[best], S.indices[best], [0, len(best)]), shape=(1, S.shape[1])))
    return sp.vstack(rows)


def nearest_documents_in_scipy(indptr, words, vocabulary, k):
    counts = sp.csr_array((np.ones(len(words)), words, indptr), shape=(len(indptr) - 1, vocabulary), copy=True)
    counts.sum_duplicates()
    frequencies = (counts > 0).sum(axis=0)
    is_kept = (frequencies >= 2) & (frequencies < 0.8 * counts.shape[0])
    counts = counts[:, is_kept]
    counts.data = 1 + np.log(counts.data)
    weights = counts.multiply(np.log((1 + counts.shape[0]) / (1 + frequencies[is_kept])) + 1)
    weights = weights.multiply(1 / np.maximum(scipy.sparse.linalg.norm(weights, axis=1), 1e-12)[:, None]).tocsr()
    similar = weights @ weights.T
    similar.setdiag(0)
    similar.eliminate_zeros()
    return top_of_rows_in_scipy(similar, k), weights.argmax(axis=1)


def nearest_documents(indptr, words, vocabulary, k):
    counts = sparsa.from_csr(indptr, words, np.ones(len(words)), shape=(len(indptr) - 1, vocabulary))
    counts = counts.coalesce()
    frequencies = (counts > 0).sum(axis=0).double()
    is_kept = (frequencies >= 2) & (frequencies < 0.8 * counts.shape[0])
    counts = counts[:, is_kept]
    counts = counts.with_values(1 + counts.values.log())
    weights = counts * (torch.log((1 + counts.shape[0]) / (1 + frequencies[is_kept])) + 1)
    weights = weights / sparsa.linalg.norm(weights, axis=1).clamp(min=1e-12)[:, None]
    similar = (weights @ weights.T).with_diagonal(0)
    return similar.keep_largest(k, 1), weights.argmax(axis=1)


@pytest.mark.full
def test_tf_idf_and_the_nearest_documents():
    random = np.random.default_rng(0)
    indptr = np.cumsum([0, 0, *random.integers(20, 60, 40)])  # the first document is empty
    words = (300 * random.random(indptr[-1]) ** 3).astype(int)
    for results in zip(nearest_documents(indptr, words, 300, 3), nearest_documents_in_scipy(indptr, words, 300, 3)):
        assert_close(*results)


def recommend_in_scipy(users, items, ratings, neighbours, count):
    R = sp.csr_array((ratings, (users, items)))
    R = R[(R != 0).sum(axis=1) >= 3]
    lengths = np.sqrt(R.power(2).sum(axis=0))
    unit = R @ sp.diags_array(1 / np.maximum(lengths, 1e-12))
    similar = (unit.T @ unit).tocsr()
    similar.setdiag(0)
    similar.data[similar.data < 0.05] = 0
    similar.eliminate_zeros()
    scores = (R @ top_of_rows_in_scipy(similar, neighbours).T).tolil()
    scores[R.nonzero()] = 0
    return top_of_rows_in_scipy(scores.tocsr(), count)


def recommend(users, items, ratings, neighbours, count):
    R = sparsa.from_coo([users, items], ratings)
    R = R[(R != 0).sum(axis=1) >= 3]
    lengths = (R**2).sum(axis=0).sqrt()
    unit = R @ sparsa.diags(1 / lengths.clamp(min=1e-12))
    similar = (unit.T @ unit).with_diagonal(0)
    similar = similar.select_entries(similar.values >= 0.05)
    scores = R @ similar.keep_largest(neighbours, 1).T
    scores[R.nonzero(as_tuple=True)] = 0
    return scores.keep_largest(count, 1)


@pytest.mark.full
def test_item_to_item_recommendations():
    random = np.random.default_rng(0)
    given = random.integers(0, 80, 500), (60 * random.random(500) ** 2).astype(int), 1 + 4 * random.random(500)
    assert_close(recommend(*given, 10, 5), recommend_in_scipy(*given, 10, 5))


def mesh(side):
    """Points in the unit square, and for each triangle its corners, stiffness matrix and area."""
    points = np.stack(np.meshgrid(*[np.linspace(0, 1, side) ** 1.3] * 2), -1).reshape(-1, 2)
    corner = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1, 1)
    triangles = (corner + np.array([[0, 1, side], [1, side + 1, side]])).reshape(-1, 3)
    sides = np.roll(points[triangles], 1, 1) - np.roll(points[triangles], -1, 1)
    areas = abs(np.linalg.det(sides[:, :2])) / 2
    return points, triangles, sides @ sides.transpose(0, 2, 1) / (4 * areas[:, None, None]), areas


def poisson_in_scipy(triangles, stiffness, areas, fixed, given, how):
    rows, cols, n = triangles.repeat(3, 1).ravel(), np.tile(triangles, 3).ravel(), triangles.max() + 1
    K = sp.coo_array((stiffness.ravel(), (rows, cols)), shape=(n, n)).tocsr()
    load = np.bincount(triangles.ravel(), areas.repeat(3) / 3)
    if how == "condense":
        free, u = np.setdiff1d(np.arange(n), fixed), np.zeros(n)
        u[fixed] = given
        u[free] = scipy.sparse.linalg.spsolve(K[np.ix_(free, free)], load[free] - K[free][:, fixed] @ given)
        return u
    if how == "multipliers":
        C = sp.eye_array(n, format="csr")[fixed]
        saddle = sp.block_array([[K, C.T], [C, None]], format="csc")
        return scipy.sparse.linalg.spsolve(saddle, np.concatenate([load, given]))[:n]
    K = K.tolil()
    K[fixed, :] = 0
    K[fixed, fixed] = 1
    load[fixed] = given
    return scipy.sparse.linalg.spsolve(K.tocsr(), load)


def poisson(triangles, stiffness, areas, fixed, given, how):
    rows, cols, n = triangles.repeat(3, 1).ravel(), np.tile(triangles, 3).ravel(), triangles.max() + 1
    K = sparsa.from_coo([rows, cols], stiffness.ravel(), shape=(n, n))
    load = torch.from_numpy(np.bincount(triangles.ravel(), areas.repeat(3) / 3))
    if how == "condense":
        free, u = np.setdiff1d(np.arange(n), fixed), torch.zeros(n, dtype=torch.float64)
        u[fixed] = torch.from_numpy(given)
        u[free] = sparsa.linalg.solve(K[np.ix_(free, free)], load[free] - K[free][:, fixed] @ given)
        return u
    if how == "multipliers":
        C = sparsa.eye(n)[fixed]
        return sparsa.linalg.solve(sparsa.bmat([[K, C.T], [C, None]]), np.concatenate([load.numpy(), given]))[:n]
    K[fixed, :] = 0
    K[fixed, fixed] = 1
    load[fixed] = torch.from_numpy(given)
    return sparsa.linalg.solve(K, load)


@pytest.mark.full
@pytest.mark.parametrize("how", ["condense", "multipliers", "replace rows"])
def test_finite_elements_with_boundary_conditions(how):
    points, *elements = mesh(9)
    fixed = np.flatnonzero((points[:, 0] == 0) | (points[:, 0] == 1))
    problem = *elements, fixed, np.sin(points[fixed].sum(1)), how
    assert_close(poisson(*problem), poisson_in_scipy(*problem))


@pytest.mark.full
def test_gradients_pass_through_assembly_and_boundary_conditions():
    points, triangles, stiffness, areas = mesh(4)
    fixed = np.flatnonzero(points[:, 0] == 0)
    assert torch.autograd.gradcheck(
        lambda values: poisson(triangles, values, areas, fixed, points[fixed, 1], "replace rows"),
        torch.tensor(stiffness, requires_grad=True),
        fast_mode=True,
    )

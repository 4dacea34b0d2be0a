import itertools
import math

import graph_matching
import numpy as np
import pytest
import torch

import sparsa
from sparsa.kernels.backends import forced
from sparsa.matching import affinity, hungarian, ipfp, rrwm, sinkhorn, spectral

SOLVERS = spectral, rrwm, ipfp
INF = math.inf


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def graph(*shape, nnz):
    """Unsorted, with loops and parallel edges, and the items' entries mixed together."""
    return sparsa.from_coo(torch.stack([torch.randint(size, (nnz,)) for size in shape]), shape=shape)


def by_definition(edges1, edges2, node_scores, edge_scores):
    n2 = node_scores.shape[1]
    K = torch.diag(node_scores.flatten())
    for (p, (i, j)), (q, (a, b)) in itertools.product(enumerate(edges1.T), enumerate(edges2.T)):
        K[i * n2 + a, j * n2 + b] += edge_scores[p, q]
    return K


def symmetric(n1, n2, low=0.0):
    K = sparsa.random((n1 * n2,) * 2, 0.4)
    K = K.with_values(rand(K.nnz) + low)
    return K + K.T


def padded(Ks, sizes, shape, junk):
    batch = torch.zeros(len(Ks), *shape, *shape, dtype=torch.float64)
    batch[:, -1, -1, -1, -1] = batch[:, 0, 0, -1, -1] = junk
    for item, K, (n1, n2) in zip(batch, Ks, sizes):
        item[:n1, :n2, :n1, :n2] = K.to_dense().view(n1, n2, n1, n2)
    return sparsa.from_dense(batch.flatten(3).flatten(1, 2))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("has_nodes", [True, False])
@pytest.mark.parametrize(("batch2", "nnz2"), [((), 5), ((2, 1), 7), ((), 0)])
def test_affinity_follows_its_definition(backend, has_nodes, batch2, nnz2):
    A1, A2 = graph(3, 4, 4, nnz=11), graph(*batch2, 3, 3, nnz=nnz2)
    nodes, edges = rand(4, 3) * has_nodes, rand(3, 11, nnz2)
    with forced(backend):
        K = affinity(A1, A2.T if not batch2 else A2, nodes if has_nodes else None, edges).to_dense()
    assert K.shape == (*batch2[:1], 3, 12, 12)
    for outer, item in itertools.product(range(2 if batch2 else 1), range(3)):
        edges1 = A1.indices[1:, A1.indices[0] == item]
        edges2 = A2.indices[2:, A2.indices[0] == outer] if batch2 else A2.indices.flip(0)
        torch.testing.assert_close(
            K.view(-1, 3, 12, 12)[outer, item], by_definition(edges1, edges2, nodes, edges[item])
        )


def test_sorted_graphs_give_a_coalesced_affinity():
    A1, A2 = graph(2, 4, 4, nnz=11).coalesce(), graph(3, 3, nnz=6).coalesce()
    K = affinity(A1, A2, None, rand(3, 1, A1.nnz, A2.nnz))
    assert K.is_coalesced and sparsa.Pattern(K.indices, K.shape).is_coalesced


def test_affinity_takes_blocks_channels_and_integers():
    A1, A2 = sparsa.eye(4).with_blocksize((2, 2)), sparsa.from_coo([[0, 1], [1, 0]], torch.ones(2, 3))
    nodes, edges = torch.randint(9, (4, 2)), torch.randint(9, (8, 2))
    expected = by_definition(A1.with_blocksize(None).indices, A2.indices, nodes, edges)
    torch.testing.assert_close(affinity(A1, A2.pattern, nodes, edges).to_dense(), expected)


@pytest.mark.parametrize("solver", [spectral, rrwm])
@pytest.mark.parametrize("low", [0.1, -0.5])
def test_gradients_reach_both_scores(solver, low):
    A1, A2 = graph(2, 3, 3, nnz=8), graph(2, 2, 2, nnz=5)

    def scores(nodes, edges):
        return sinkhorn(solver(affinity(A1, A2, nodes, edges), [3, 1], 2, steps=3), [3, 1], 2, steps=2)

    inputs = (rand(2, 3, 2) + 0.1).requires_grad_(), (rand(2, 8, 5) + low).requires_grad_()
    assert torch.autograd.gradcheck(scores, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(scores, inputs, fast_mode=True)
    expected = torch.autograd.grad(scores(*inputs)[0, 0, 0], inputs)
    torch.testing.assert_close(torch.func.grad(lambda *x: scores(*x)[0, 0, 0], (0, 1))(*inputs), expected)


@pytest.mark.parametrize("is_bipartite", [False, True])
def test_spectral_gives_the_leading_eigenvector(is_bipartite):
    K = symmetric(3, 4).to_dense() + 0.01
    if is_bipartite:
        K[:3, :3] = K[3:, 3:] = 0
    found = spectral(sparsa.from_dense(K), 3, 4, steps=200, tolerance=0)
    torch.testing.assert_close(found.flatten(), torch.linalg.eigh(K)[1][:, -1].abs())


def test_rrwm_follows_its_formula():
    K, x = symmetric(3, 5), torch.full((3, 5), 1 / 15, dtype=torch.float64)
    for _ in range(4):
        w = (K.to_dense() @ x.flatten()).view(3, 5)
        jump = (30 * w / w.max()).exp()
        for dim in (1, 0) * 10:
            jump = jump / jump.sum(dim, keepdim=True)
        x = 0.8 * w / w.sum() + 0.2 * jump
    torch.testing.assert_close(rrwm(K, 3, 5, steps=4), x / x.sum())


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_item_of_a_ragged_batch_gets_what_it_would_alone(solver):
    sizes = [(3, 4), (4, 2), (0, 3), (3, 3), (1, 1)]
    Ks = [symmetric(*size, low=-0.5 * (item == 1)) for item, size in enumerate(sizes)]
    n1, n2 = torch.tensor(sizes).T
    found = solver(padded(Ks, sizes, (5, 4), math.nan), n1, n2, shape=(5, 4))
    for item, K, (rows, cols) in zip(found, Ks, sizes):
        torch.testing.assert_close(item, torch.nn.functional.pad(solver(K, rows, cols), (0, 4 - cols, 0, 5 - rows)))


@pytest.mark.parametrize("solver", SOLVERS)
def test_negative_affinities_are_lifted(solver):
    K = symmetric(3, 4, low=-0.7)
    lifted = sparsa.from_dense(K.to_dense() - K.to_dense().min())
    torch.testing.assert_close(solver(K, 3, 4), solver(lifted, 3, 4))


@pytest.mark.parametrize("solver", SOLVERS)
def test_walks_with_nowhere_to_go_stay_finite(solver):
    path = sparsa.from_coo([[0, 1], [1, 2]], shape=(3, 3))
    for K in (affinity(path, path, None, torch.ones(2, 2)), sparsa.from_dense(torch.zeros(9, 9))):
        scores = solver(K, 3, 3)
        assert scores.isfinite().all() and scores.sum() > 0.99
    assert solver(sparsa.from_dense(torch.zeros(0, 6, 6)), 2, 3).shape == (0, 2, 3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.float32])
def test_solvers_find_a_planted_assignment_in_any_type(solver, dtype):
    planted = torch.eye(4)[[2, 0, 3, 1]]
    K = sparsa.from_dense((torch.outer(planted.flatten(), planted.flatten()) * 9 + 1).to(dtype)).with_blocksize((2, 2))
    scores = solver(K, 4, 4)
    assert scores.dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert torch.equal(hungarian(scores).float(), planted)


def test_ipfp_never_loses_to_its_start():
    K = symmetric(5, 5)
    start = hungarian(rrwm(K, 5, 5))
    refined = ipfp(K, 5, 5, start=start)
    assert refined.sum(0).tolist() == refined.sum(1).tolist() == [1] * 5
    assert refined.flatten() @ (K @ refined.flatten()) >= start.flatten() @ (K @ start.flatten())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sinkhorn_of_very_low_scores(dtype):
    found = sinkhorn(torch.tensor([[-1001, -1002], [-1002, -1004]], dtype=dtype), steps=100)
    torch.testing.assert_close(
        found, torch.tensor([[0.3775, 0.6225], [0.6225, 0.3775]], dtype=dtype), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("backend", "steps"), [("cpu", 200), ("reference", 201)])
@pytest.mark.parametrize("shape", [(19, 19), (5, 37), (21, 4), (1, 1)])
def test_sinkhorn_is_that_of_the_square_with_even_spare_lines(backend, steps, shape):
    scores, side = 3 * rand(*shape), max(shape)
    scores[1:2, 0] = -INF
    square = torch.nn.functional.pad(scores, (0, side - shape[1], 0, side - shape[0])).exp()
    for dim in (0, 1) * 200:
        square = square / square.sum(dim, keepdim=True)
    with forced(backend):
        torch.testing.assert_close(sinkhorn(scores + 500, steps=steps), square[: shape[0], : shape[1]])
    shorter = sinkhorn(scores, steps=1).sum(int(shape[0] <= shape[1]))
    torch.testing.assert_close(shorter, torch.ones_like(shorter))


def test_ragged_assignments_and_their_gradients():
    scores, n1, n2 = rand(2, 2, 4, 5), torch.tensor([[4, 2], [3, 0]]), torch.tensor([[2, 5], [3, 4]])
    scores[..., 0, 1], scores[0, 0, :, 2:] = -INF, math.nan
    soft, hard = sinkhorn(scores, n1, n2, temperature=0.002, steps=3000), hungarian(scores, n1, n2)
    for item in itertools.product(range(2), range(2)):
        part = scores[item][: n1[item], : n2[item]]
        wide = part if n1[item] <= n2[item] else part.T
        choices = itertools.permutations(range(wide.shape[1]), len(wide))
        best = max(sum(wide[row, col].item() for row, col in enumerate(cols)) for cols in choices)
        assert scores[item][hard[item] == 1].sum().item() == pytest.approx(best) and hard[item].sum() == len(wide)
        assert (soft[item] * scores[item].nan_to_num(0, 0, 0)).sum().item() == pytest.approx(best, abs=0.01)
    inputs = scores.requires_grad_(), torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, t: sinkhorn(x, n1, n2, temperature=t, steps=3), inputs, fast_mode=True)


@pytest.mark.parametrize("spread", [1, 300])
@pytest.mark.parametrize(("backend", "steps"), [("cpu", 7), ("reference", 8)])  # calls are kept by their steps
def test_sinkhorn_and_its_gradient_agree_with_plain_torch(spread, backend, steps):
    """A wide spread leaves lines whose every exponential underflows."""
    scores = (spread * (rand(3, 18, 18) + rand(3, 18, 1) + rand(3, 1, 18))).float().requires_grad_()
    x, weights = scores.double(), torch.rand(3, 18, 18)
    for _ in range(steps):
        x = x.log_softmax(1).log_softmax(2)
    with forced(backend):
        results = [
            (y, *torch.autograd.grad(y, scores, weights)) for y in (sinkhorn(scores, steps=steps), x.exp().float())
        ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_a_line_with_no_choice_gives_zeros():
    scores = torch.tensor([[-INF, -INF], [1, 2]], requires_grad=True)
    found = sinkhorn(scores)
    assert found[0].tolist() == [0, 0] and torch.autograd.grad(found[1, 0], scores)[0].isfinite().all()


@pytest.mark.parametrize("wrap", [torch.vmap, lambda f: torch.compile(f, backend="aot_eager")], ids=["vmap", "compile"])
@pytest.mark.full
def test_sinkhorn_under_transforms(wrap):
    scores = rand(3, 4, 6)
    torch.testing.assert_close(wrap(sinkhorn)(scores), sinkhorn(scores))


def test_the_same_bits_at_any_thread_count():
    pairs, results, threads = [graph_matching.generated(n, 9) for n in (50, 40, 45)], [], torch.get_num_threads()
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(graph_matching.solve(pairs, rrwm, graph_matching.similar_lengths)[0])
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


EDGE, EYE = sparsa.from_coo([[0, 1], [1, 0]]), sparsa.eye(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hungarian(torch.tensor([[[1, 2], [3, 4]], [[1, -INF], [2, -INF]]])), "item 1 has no full matching"),
        (lambda: hungarian(torch.full((500, 500), -INF).index_fill(1, torch.arange(499), 1)), "no full matching"),
        (lambda: hungarian(torch.tensor([[math.nan]])), "NaN"),
        (lambda: hungarian(torch.ones(2, 2), 3), "room for 2"),
        (lambda: hungarian(torch.ones(2, 2), [1, 2]), "batch shape"),
        (lambda: sinkhorn(torch.ones(2)), "shape"),
        (lambda: sinkhorn(torch.ones(2, 2), -1), "cannot be -1"),
        (lambda: sinkhorn(torch.ones(2, 2), temperature=0), "positive"),
        (lambda: sinkhorn(torch.ones(2, 2), steps=0), "at least 1"),
        (lambda: sinkhorn(torch.ones(2, 2, dtype=torch.complex64)), "real"),
        (lambda: affinity(EDGE, EDGE, None, torch.ones(1, 2)), "both directions"),
        (lambda: affinity(EDGE, EDGE, torch.ones(2, 3), torch.ones(2, 2)), "sizes"),
        (lambda: affinity(EDGE[:1], EDGE, None, torch.ones(1, 2)), "square"),
        (lambda: spectral(EYE, 2, 3), "n1 \\* n2"),
        (lambda: spectral(EYE.to_dense(), 2, 2), "from_dense"),
        (lambda: rrwm(EYE.with_values(torch.full((4,), -INF)), 2, 2), "infinity"),
        (lambda: rrwm(EYE, 2, 2, jump=2), "jump"),
        (lambda: ipfp(EYE, 2, 2, start=-torch.ones(2, 2)), "negative"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.full
def test_rrwm_stays_accurate_on_large_graphs():
    assert graph_matching.match([graph_matching.generated(700, noise=6)], rrwm)[1] > 0.93


def _theirs(name, K, n1, n2):
    solver = getattr(pytest.importorskip("pygmtools"), name)
    return solver(K.view(n1, n2, n1, n2).permute(1, 0, 3, 2).reshape(n1 * n2, -1), n1, n2, backend="pytorch")


@pytest.mark.full
@pytest.mark.parametrize(("n1", "n2"), [(30, 30), (24, 30), (30, 22)])
def test_hard_pairs_give_the_scores_of_pygmtools(data, n1, n2):
    frames = torch.from_numpy(np.load(data / "matching/cmu_house.npz")["points"])
    for first, second in zip(frames[::20], frames[50::20]):
        points = first[:n1], second[:n2] + 20 * torch.randn(n2, 2)
        (A1, lengths1, _), (A2, lengths2, _) = (graph_matching.triangulate([x]) for x in points)
        K = affinity(A1[0], A2[0], None, graph_matching.similar_lengths(lengths1.T, lengths2))
        torch.testing.assert_close(rrwm(K, n1, n2), _theirs("rrwm", K.to_dense(), n1, n2), rtol=0, atol=1e-9)
        torch.testing.assert_close(spectral(K, n1, n2), _theirs("sm", K.to_dense(), n1, n2), rtol=0, atol=1e-4)
        ours, theirs = ipfp(K, n1, n2).flatten(), _theirs("ipfp", K.to_dense(), n1, n2).flatten()
        assert ours @ (K @ ours) >= theirs @ (K @ theirs)


@pytest.mark.full
@pytest.mark.parametrize(("solver", "name"), [(spectral, "sm"), (rrwm, "rrwm"), (ipfp, "ipfp")])
def test_costs_on_qaplib_are_those_of_pygmtools(data, solver, name):
    """Rounding breaks the ties of these symmetric problems, so the costs are averaged over numberings."""
    ratios = []
    for path, _ in itertools.product(sorted(data.glob("matching/qap_*")), range(4)):
        if (n := len(np.load(path)["A"])) <= 30:
            A, B = (torch.from_numpy(np.load(path)[key]).double()[(p := torch.randperm(n))][:, p] for key in "AB")
            K = -sparsa.kron(sparsa.from_dense(A), sparsa.from_dense(B))
            found = hungarian(solver(K, n, n)), hungarian(_theirs(name, K.to_dense() - K.values.min(), n, n))
            ours, theirs = (float((A * (X @ B @ X.T)).sum()) for X in found)
            ratios.append(ours / theirs)
    assert np.mean(ratios) < 1.02


def test_large_integer_scores_are_compared_exactly():
    assert sparsa.matching.hungarian(2**60 + torch.tensor([[0, 1], [1, 0]])).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match="too far apart"):
        sparsa.matching.hungarian(torch.tensor([[0, 2**60], [1, 0]]))


def test_a_negative_temperature_is_refused_as_a_tensor_too():
    with pytest.raises(ValueError, match="must be positive"):
        sparsa.matching.sinkhorn(torch.eye(2), temperature=torch.tensor(-1.0, requires_grad=True))

"""`sample_neighbors`, `subgraph` and `A.sample`, against plain Python and exact probabilities."""

import collections
import itertools
import math

import pytest
import scipy.stats
import torch
from support import DTYPES, KINDS, Kind, make, single_entries, skewed

import sparsa
from sparsa.graph import sample_neighbors, subgraph
from sparsa.kernels.backends import forced

WAYS = [{"replace": replace, "weighted": weighted} for replace in (False, True) for weighted in (False, True)]
each_way = pytest.mark.parametrize("way", WAYS, ids=lambda way: "-".join(filter(way.get, way)) or "plain")


@pytest.fixture(params=["cpu", "reference"])
def kernels(request):
    with forced(request.param):
        yield


def graph(nodes=300, spread=1):
    """Unsorted, with repeats, empty rows, a hub and weights of 0. With `spread`, most nodes have no edge."""
    A = skewed(nodes, nodes, 10 * nodes, 2 * nodes, torch.float32)
    return sparsa.from_coo(A.indices * spread, A.values.clamp(min=-0.5) + 0.5, (nodes * spread,) * 2)


def check_record(A, sample, seeds):
    nodes, B = sample.nodes, sample.adjacency
    assert nodes[: len(seeds)].tolist() == list(seeds) and len(nodes.unique()) == len(nodes)
    assert nodes.dtype == sample.entries.dtype == torch.int64 and B.shape[:2] == (len(nodes),) * 2
    assert torch.equal(nodes[B.indices], A.indices[:, sample.entries]) and torch.equal(
        B.values, A.values[sample.entries]
    )
    assert sum(sample.num_sampled_nodes) == len(nodes) and (B.indices[0].diff() >= 0).all()
    hops = torch.repeat_interleave(torch.tensor(sample.num_sampled_nodes))
    assert torch.equal(hops[B.indices[0]], torch.repeat_interleave(torch.tensor(sample.num_sampled_edges).long()))
    first_met = dict.fromkeys([*range(len(seeds)), *B.indices[1].tolist()])
    assert list(first_met) == list(range(len(nodes)))
    return hops


@each_way
@pytest.mark.parametrize("spread", [1, 1000])
def test_each_row_gives_its_fanout_once(kernels, way, spread):
    A, seeds = graph(spread=spread), [spread * node for node in (8, 4, 1, 298)]
    for fanouts in ([3, 2], [-1, 40, 1], [0, 5], [700], []):
        sample = sample_neighbors(A, seeds, fanouts, **way)
        hops, rows = check_record(A, sample, seeds).tolist(), A.indices[0]
        assert (len(sample.num_sampled_nodes), len(sample.num_sampled_edges)) == (len(fanouts) + 1, len(fanouts))
        owners = sample.adjacency.indices[0]
        for number, (node, hop) in enumerate(zip(sample.nodes, hops)):
            fanout, taken = [*fanouts, 0][hop], sample.entries[owners == number]
            is_open = (rows == node) & ((A.values > 0) | (fanout < 0 or not way["weighted"]))
            size = int(is_open.sum())
            repeats = way["replace"] and fanout >= 0
            assert len(taken) == (size if fanout < 0 else fanout * bool(size) if repeats else min(fanout, size))
            assert is_open[taken].all() and (repeats or len(taken.unique()) == len(taken))


def probabilities(weights, k, replace):
    """Of each multiset of `k` draws, one after another."""
    found = collections.Counter()
    places = range(len(weights))
    for draws in itertools.product(places, repeat=k) if replace else itertools.permutations(places, k):
        left = [sum(weights) - (0 if replace else sum(weights[d] for d in draws[:n])) for n in range(k)]
        found[tuple(sorted(draws))] += math.prod(weights[draw] / rest for draw, rest in zip(draws, left))
    return +found


@each_way
@pytest.mark.parametrize(("weights", "k"), [([1, 2, 3, 4], 2), ([3, 0, 1, 8, 2, 5], 3), ([1, 2, 1, 2, 3], 4)])
def test_draws_have_the_exact_distribution(kernels, way, weights, k):
    count, size = 12_000, len(weights)
    indices = torch.cartesian_prod(torch.arange(size), torch.arange(count)).T.flip(0)
    A = sparsa.from_coo(indices, torch.tensor(weights).float()[indices[1]], (count, count))
    sample = sample_neighbors(A, torch.arange(count), [k], **way)
    expected = probabilities(weights if way["weighted"] else [1] * size, k, way["replace"])
    for rows, cols in (sample.adjacency.indices, A.sample(k, 1, **way).indices):
        seen = collections.Counter(map(tuple, cols[rows.argsort()].view(count, k).sort().values.tolist()))
        assert set(seen) <= set(expected)
        assert scipy.stats.chisquare([seen[key] for key in expected], [count * p for p in expected.values()])[1] > 1e-3


@each_way
def test_a_hub_is_drawn_from_evenly(way):
    A = sparsa.from_coo(torch.cartesian_prod(torch.arange(400), torch.arange(600)).T.flip(1), shape=(600, 600))
    A = A.with_values(1.0 + A.indices[1] % 2 * way["weighted"])
    cols = sample_neighbors(A, torch.arange(600), [7], **way).adjacency.indices[1]
    expected = torch.tensor([1.0, 1 + way["weighted"]], dtype=torch.float64).repeat(60)
    seen = (cols // 10 * 2 + cols % 2).bincount()
    assert scipy.stats.chisquare(seen, expected * len(cols) / expected.sum()).pvalue > 1e-3


@pytest.mark.full
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("scale", [5e-324, 5e307])
def test_weights_of_any_size_keep_their_proportions(kernels, scale, replace):
    indices = torch.cartesian_prod(torch.arange(4000), torch.arange(2)).T
    A = sparsa.from_coo(indices, (1 + 2 * indices[1].double()) * scale)
    assert A.sample(1, 1, weighted=True, replace=replace).indices[1].double().mean() == pytest.approx(0.75, abs=0.03)


@each_way
def test_a_seed_decides_the_sample_at_any_thread_count(threads, way):
    A, found = graph(6000), []
    for count, seed in ((1, 1), (2, 1), (5, 1), (2, 2)):
        threads(count)
        random = torch.Generator().manual_seed(seed)
        sample = sample_neighbors(A, torch.arange(3000), [15, 8], generator=random, **way)
        torch.manual_seed(seed)
        parts = sample.nodes, sample.entries, *A.sample(9, 1, **way).indices, subgraph(A, [4], 1).entries
        found.append(torch.cat(parts).tolist())
    assert found[0] == found[1] == found[2] != found[3]


@pytest.mark.parametrize("replace", [False, True])
def test_every_device_draws_the_same_uniform_sample(replace):
    A, found = graph(spread=1000), []
    for name in ("cpu", "reference"):
        with forced(name):
            torch.manual_seed(1)
            found.append(
                sample_neighbors(
                    sparsa.from_coo(A.indices, shape=A.shape), [4000, 2000], [500, 12, 3], replace=replace
                ).entries
            )
    assert torch.equal(*found)


@pytest.mark.parametrize("spread", [1, 1000])
@pytest.mark.parametrize(("nodes", "hops"), [([], 2), ([4, 3, 10, 12], 0), ([6], 1), ([20, 1], 2), ([6], 50)])
def test_subgraph_has_all_entries_among_the_nodes_within_reach(kernels, nodes, hops, spread):
    A, nodes = graph(spread=spread), [node * spread for node in nodes]
    (rows, cols), within = A.indices, torch.tensor(nodes).long()
    for _ in range(hops):
        within = torch.cat([within, cols[torch.isin(rows, within)]]).unique()
    piece = subgraph(A, nodes, hops)
    check_record(A, piece, nodes)
    assert sorted(piece.nodes.tolist()) == sorted(within.tolist())
    assert torch.equal(piece.entries.sort().values, torch.isin(A.indices, within).all(0).nonzero()[:, 0])


@pytest.mark.parametrize("kind", [Kind((6, 6), (2,)), Kind((6, 6), (2,), (2, 3), 4), Kind((6, 6), order="columns")])
def test_subgraph_means_indexing(kind):
    A, mask = make(kind), torch.tensor([1, 0, 1, 1, 0, 1]).bool()
    torch.testing.assert_close(subgraph(A, mask).adjacency.to_dense(), A.to_dense()[mask][:, mask])


@pytest.mark.full
def test_values_of_any_type_and_stride_come_along():
    for dtype in DTYPES:
        check_record(A := make(Kind((6, 6), nnz=20), dtype), sample_neighbors(A, [1, 0], [2, 2]), [1, 0])
    A = graph()
    strided = A.with_values(torch.stack([A.values, -A.values], 1)[:, 0])
    samples = [sample_neighbors(B, [4], [9], weighted=True, generator=torch.Generator()) for B in (A, strided)]
    assert torch.equal(samples[0].entries, samples[1].entries)


@pytest.mark.full
def test_a_sample_does_not_pay_for_the_graph():
    A = sparsa.from_coo(torch.randint(2_000_000, (2, 1_000_000)), torch.ones(1).expand(1_000_000), (2_000_000,) * 2)
    seeds = A.indices[0, :50].unique()
    sample_neighbors(A, seeds, [1])
    with torch.profiler.profile(profile_memory=True) as profile:
        sample_neighbors(A, seeds, [5, -1], weighted=True), subgraph(A, seeds, 2)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < A.nnz


def test_empty_graphs_and_no_seeds(kernels):
    for size, seeds in ((0, []), (3, []), (3, [2])):
        A = sparsa.from_coo(torch.empty(2, 0).long(), shape=(size, size))
        for way in WAYS:
            check_record(A, sample_neighbors(A, seeds, [2, -1], **way), seeds)
            assert A.sample(2, 1, **way).nnz == 0
        check_record(A, subgraph(A, seeds, 1), seeds)
    loops = sparsa.from_coo([[0, 0, 0], [0, 0, 0]])
    assert [sample_neighbors(loops, [0], [k]).adjacency.nnz for k in (0, 2, 5)] == [0, 2, 3]


@each_way
def test_gradients_reach_the_values(way):
    A = graph()
    A.requires_grad_()
    sample = sample_neighbors(A, [4, 6], [30, 30], **way)
    scale = torch.randn(sample.adjacency.nnz)
    (gradient,) = torch.autograd.grad(sample.adjacency.values @ scale, A.values)
    torch.testing.assert_close(gradient, torch.zeros(A.nnz).index_add(0, sample.entries, scale))
    B = A.sample(3, 0, **way)
    (gradient,) = torch.autograd.grad(B.values.sum(), A.values)
    torch.testing.assert_close(A.with_values(gradient * A.values).to_dense(), B.to_dense())


@pytest.mark.full
def test_it_runs_under_transforms_and_in_inference_mode():
    A = graph()

    def total(values):
        return sample_neighbors(A.with_values(values), [4], [-1], weighted=True).adjacency.values.sum()

    assert torch.equal(torch.func.grad(total)(A.values), (A.indices[0] == 4).float())
    with torch.inference_mode():
        torch.testing.assert_close(total(A.values.clone()), A.values[A.indices[0] == 4].sum())
    full = sparsa.from_dense(torch.ones(2, 3, 4))
    assert (sparsa.vmap(lambda B: B.sample(2, 0))(full).sum(1).to_dense() == 2).all()


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_sample_keeps_k_of_each_line_in_order(kind):
    A = make(kind)
    indices = single_entries(A)
    labels = torch.arange(indices.shape[1]).view(*A.values.shape[: A.values.ndim - A.dense_dim], *[1] * A.dense_dim)
    A = A.with_values(labels.expand_as(A.values).double())
    for dim, k in itertools.product(range(A.sparse_dim), (0, 2, 2**70)):
        B = A.sample(k, dim - A.ndim)
        kept = B.values[(..., *[0] * A.dense_dim)].long()
        assert B.shape == A.shape and torch.equal(B.indices, indices[:, kept]) and (kept.diff() > 0).all()
        lines = [(*entry[:dim], *entry[dim + 1 :]) for entry in indices.T.tolist()]
        wanted = {line: min(k, size) for line, size in collections.Counter(lines).items() if k}
        assert collections.Counter(lines[entry] for entry in kept) == wanted


@pytest.mark.full
def test_sample_of_a_huge_shape_follows_the_entries():
    A = sparsa.from_coo([[10**12, 10**12, 5], [0, 1, 0]])
    assert sorted(A.sample(1, 1).indices[0].tolist()) == [5, 10**12]


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
def test_only_visited_weights_are_checked_and_none_is_kept(kernels, weight):
    A = sparsa.from_coo([[2, 0, 0, 1], [0, 1, 2, 0]], torch.tensor([1.0, 1, 0, 1]))
    assert sample_neighbors(A, [0], [1], weighted=True).entries.tolist() == [1]
    A.values[:3] = torch.tensor([weight, 0, 1])
    assert sample_neighbors(A, [0], [1], weighted=True).entries.tolist() == [2]
    for fanout in (1, -1):
        with pytest.raises(ValueError, match=f"entry 0 holds {float(weight)}"):
            sample_neighbors(A, [0], [1, fanout], weighted=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda A: sample_neighbors(A, [0, 3], [1]), IndexError, "node 3 is out of range"),
        (lambda A: sample_neighbors(A, [-1], []), IndexError, "node -1 is out of range"),
        (lambda A: sample_neighbors(A, [1, 2, 1], [1]), ValueError, "node 1 is repeated"),
        (lambda A: sample_neighbors(A, [0.5], [1]), TypeError, "seeds must be integers"),
        (lambda A: sample_neighbors(A, [[0]], [1]), ValueError, "vector of nodes"),
        (lambda A: sample_neighbors(A, [0], [-2]), ValueError, "or -1 for all"),
        (lambda A: sample_neighbors(A, [0], [1.5]), TypeError, "fanouts must be integers"),
        (lambda A: sample_neighbors(A, [0], [2**70], replace=True), ValueError, "too many"),
        (lambda A: sparsa.eye(9999).sample(2**31, 1, replace=True), sparsa.ResultTooLargeError, "out of memory"),
        (lambda A: sample_neighbors(A[:2], [0], [1]), ValueError, "one square matrix"),
        (lambda A: sample_neighbors(A[None], [0], [1]), ValueError, "block_diag"),
        (lambda A: sample_neighbors(A * 1j, [0], [1], weighted=True), TypeError, "one real number"),
        (lambda A: subgraph(A.to_dense(), [0]), TypeError, "expected a SparseTensor"),
        (lambda A: subgraph(A, torch.ones(2).bool()), IndexError, "mask of nodes"),
        (lambda A: subgraph(A, [0], -1), ValueError, "hops must be"),
        (lambda A: A.sample(-1, 1), ValueError, "k must be"),
        (lambda A: A.with_dense_dim(1).sample(1, 1), ValueError, "is dense"),
    ],
)
def test_bad_input_is_refused_by_name(kernels, call, error, words):
    with pytest.raises(error, match=words):
        call(sparsa.eye(3))

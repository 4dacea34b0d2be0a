"""`random_walk` and `negative_samples`, with the CPU's kernels and with those of other devices."""

import contextlib
import math

import pytest
import torch
from scipy import stats
from support import Kind, Layers, make, skewed

import sparsa
from sparsa.graph import negative_samples, random_walk
from sparsa.kernels.backends import forced


@pytest.fixture(params=["cpu", "reference"], autouse=True)
def kernels(request):
    with contextlib.nullcontext() if request.param == "cpu" else forced(request.param):
        yield request.param


def assert_drawn_from(outcomes, chances):
    """A chi-squared test, in which outcomes too rare to count apart must be rare together."""
    seen, expected = outcomes.bincount(minlength=chances.numel()), chances.flatten().double() * len(outcomes)
    is_common = expected >= 5
    assert not seen[expected == 0].any()
    assert stats.poisson.sf(int(seen[~is_common].sum()) - 1, float(expected[~is_common].sum())) > 1e-4
    statistic = ((seen - expected) ** 2 / expected)[is_common].sum()
    assert stats.chi2.sf(float(statistic), max(int(is_common.sum()) - 1, 1)) > 1e-4


def tangle():
    """Directed and unsorted, with parallel edges, a loop, a weight of 0 and a dead end."""
    rows = [2, 0, 1, 0, 1, 0, 3, 1, 1, 2, 0, 3, 1, 2, 2, 3, 1, 4, 4]
    cols = [0, 1, 0, 2, 2, 1, 1, 3, 0, 2, 4, 5, 4, 3, 1, 0, 3, 0, 3]
    weights = torch.tensor([1, 2, 3, 0.5, 1, 1, 4, 2, 1, 1, 0, 1, 0.2, 3, 1, 2, 5, 1, 1])
    return sparsa.from_coo([rows, cols], weights, (6, 6))


def chances_of_three_steps(A, p, q, weighted):
    counts = A.with_values(torch.ones(A.nnz)).to_dense().double()
    weights, eye = A.to_dense().double() if weighted else counts, torch.eye(len(A)).double()
    weights = weights + eye * (weights.sum(1) == 0)
    factors = torch.full_like(counts, 1 / q).masked_fill(counts > 0, 1).masked_fill(eye > 0, 1 / p)
    step = weights * factors[:, None]  # by the last node, this one and the next
    step = step / step.sum(2, keepdim=True)
    return torch.einsum("a,ab,abc->abc", weights[0] / weights[0].sum(), step[0], step)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4), (3, 0.4), (1e9, 1e9), (1e-9, 2), (30, 1e-12), (20, 50)])
def test_walks_have_the_right_distribution(p, q, weighted):
    walks = random_walk(tangle(), torch.zeros(20_000).long(), 3, p=p, q=q, weighted=weighted)
    assert_drawn_from(walks @ torch.tensor([0, 36, 6, 1]), chances_of_three_steps(tangle(), p, q, weighted))


@pytest.mark.parametrize("weighted", [False, True])
def test_exact_steps_on_longer_rows(weighted):
    """With no loops, and a column that none can reach back from, nearly every proposal is refused."""
    A = sparsa.random((14, 14), nnz=80).triu(1)
    A = sparsa.from_coo(A.indices.repeat(1, 2), torch.rand(2 * A.nnz), A.shape)
    walks = random_walk(A, torch.zeros(20_000).long(), 3, p=1e-6, q=3, weighted=weighted)
    assert_drawn_from(walks @ torch.tensor([0, 196, 14, 1]), chances_of_three_steps(A, 1e-6, 3, weighted))


@pytest.mark.parametrize("options", [{"weighted": True}, {"q": 1e12}, {"p": 1e300, "q": 1e-300, "weighted": True}])
def test_a_hub_does_not_cost_its_degree_each_time(options, kernels):
    """A million visits to a row of 200,000 would take minutes."""
    leaves, count = (200_000, 20_000) if kernels == "cpu" else (50, 20)
    spokes = torch.stack([torch.zeros(leaves).long(), torch.arange(1, leaves + 1)])
    walks = random_walk(sparsa.from_coo(torch.cat([spokes, spokes.flip(0)], 1)), [1] * count, 100, **options)
    assert not walks[:, 1::2].any() and walks[:, ::2].all()
    assert (walks[:, ::2] == 1).all() == (options == {"q": 1e12})


def test_walks_stay_at_dead_ends():
    A = sparsa.from_coo([[0, 1], [1, 2]], [1.0, 0], (4, 4))
    assert random_walk(A, [3, 0], 3, q=2).tolist() == [[3, 3, 3, 3], [0, 1, 2, 2]]
    assert random_walk(A, [0], 3, weighted=True).tolist() == [[0, 1, 1, 1]]
    assert random_walk(A.cleared(), [2], 2).tolist() == [[2, 2, 2]] and random_walk(A, [2], 0).tolist() == [[2]]
    assert random_walk(A, [], 5).shape == (0, 6)
    huge = sparsa.from_coo([[2**61, 7], [7, 2**40]], shape=(2**62, 2**62))
    assert random_walk(huge, [2**61, 9], 3).tolist() == [[2**61, 7, 2**40, 2**40], [9] * 4]


def test_weights_are_read_on_each_call_and_only_where_walks_go():
    A = sparsa.from_coo([[0, 0, 3], [1, 2, 0]], [1.0, 0, math.nan], (4, 4))
    assert random_walk(A, [0], 1, weighted=True).tolist() == [[0, 1]]
    A.values[:2] = torch.tensor([0, 3e38])
    assert random_walk(A, [0], 1, weighted=True).tolist() == [[0, 2]]
    for weight in (math.nan, -1, math.inf):
        A.values[2] = weight
        with pytest.raises(ValueError, match="finite and not negative, but entry 2 holds"):
            random_walk(A, [3], 1, weighted=True)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_walks_take_blocks_transposes_and_other_weights(dtype):
    A = make(Kind((600, 600), block=(2, 3), nnz=3000), dtype).T
    A = A.with_values(A.values if dtype == torch.bool else A.values.abs())
    for count in (2, 500):  # few walks get their sums a page at a time
        walks, weights = random_walk(A, range(count), 4, p=2, q=0.5, weighted=True), A.to_dense().double()
        here, there = walks[:, :-1], walks[:, 1:]
        assert ((weights[here, there] > 0) | ((weights.sum(1)[here] == 0) & (here == there))).all()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "text"),
    [
        (([6], 2), {}, IndexError, "start 6 is out of range for 6 nodes"),
        (([-1], 2), {}, IndexError, "start -1"),
        (([0.5], 2), {}, TypeError, "integers"),
        (([0], -1), {}, ValueError, "length must be at least 0"),
        (([0], 10**15), {}, sparsa.ResultTooLargeError, "GiB"),
        (([0], 2), {"p": 0}, ValueError, "p must be positive"),
        (([0], 2), {"q": math.nan}, ValueError, "q must be positive"),
    ],
)
def test_walk_errors(arguments, options, error, text):
    with pytest.raises(error, match=text):
        random_walk(tangle(), *arguments, **options)


def test_walks_refuse_what_is_no_graph():
    with pytest.raises(ValueError, match="square"):
        random_walk(sparsa.eye(2, 3), [0], 1)
    with pytest.raises(TypeError, match="one real number for each entry"):
        random_walk(make(Kind((3, 3), (2,))), [0], 1, weighted=True)


def test_the_seed_decides_and_the_threads_do_not(threads):
    A = skewed(300, 300, dtype=torch.float32)
    A, starts = A.with_values(A.values.abs()), torch.arange(0, 6000, 2) % 300

    def draws(count, seed):
        threads(count)
        options = {"generator": torch.Generator().manual_seed(seed)}
        return [
            random_walk(A, starts, 12, **options),
            random_walk(A, starts, 3, p=0.5, q=3, weighted=True, **options),
            negative_samples(A, 20_000, **options),
            negative_samples(A, rows=(starts + 1).repeat(3), **options),
        ]

    first = draws(1, 5)
    assert all(map(torch.equal, first, draws(3, 5))) and not any(map(torch.equal, first, draws(1, 6)))
    twice = [torch.manual_seed(1) and random_walk(A, starts, 2) for _ in range(2)]
    assert torch.equal(*twice) and not torch.equal(twice[0], random_walk(A, starts, 2))


def test_all_the_negatives_that_exist():
    A = sparsa.from_coo([[0, 1, 2, 0, 1, 2, 3], [1, 2, 0, 0, 1, 2, 3]], shape=(4, 4))
    assert sorted(negative_samples(A, 9).T.tolist()) == (A.to_dense() == 0).nonzero().tolist()
    for nothing in (negative_samples(A, 0), negative_samples(sparsa.eye(1), 0), negative_samples(sparsa.eye(0), 0)):
        assert (nothing.shape, nothing.dtype) == ((2, 0), torch.int64)
    with pytest.raises(ValueError, match="only 9 positions are not stored"):
        negative_samples(A, 10)


@pytest.mark.parametrize("count", [2, 8])
def test_negatives_are_uniform_in_each_place(count):
    A = make(Kind((4, 5), nnz=8))
    is_free = ~Layers(A).stored.any(0)
    draws = torch.stack([torch.tensor([5, 1]) @ negative_samples(A, count) for _ in range(300)])
    assert all(len(draw.unique()) == count for draw in draws)
    for place in (0, -1):
        assert_drawn_from(draws[:, place], is_free / is_free.sum())


@pytest.mark.parametrize("kind", [Kind((4, 9), nnz=20), Kind((4, 9), order="columns"), Kind((4, 9), (2,), (2, 3), 2)])
def test_negatives_of_rows_are_uniform(kind):
    A, rows = make(kind), torch.arange(4).expand(3000, 4)
    is_free, cols = ~Layers(A).stored.any(0).reshape(4, 9, -1)[..., 0], negative_samples(A, rows=rows)
    assert_drawn_from((rows * 9 + cols).flatten(), is_free / is_free.sum(1, keepdim=True) / 4)


def test_negatives_of_a_nearly_full_matrix():
    cols = torch.randperm(500)
    A = sparsa.from_dense(torch.ones(500, 500).index_put_((torch.arange(500), cols), torch.tensor(0.0)))
    assert torch.equal(negative_samples(A, rows=range(500)), cols)
    found = negative_samples(A, 100)
    assert torch.equal(cols[found[0]], found[1]) and len(found[0].unique()) == 100


@pytest.mark.parametrize("shape", [(2**62, 3), (3, 2**63 - 1), (3 * 2**60, 2), (2**40, 2**40)])
def test_negatives_of_huge_shapes(shape):
    A = sparsa.from_coo([[2, 0, 2], [1, 0, 1]], shape=shape)
    found = negative_samples(A, 3000)
    assert found.unique(dim=1).shape == (2, 3000)
    for line, size in zip(found, shape):
        assert_drawn_from(line // -(-size // min(size, 3)), torch.ones(min(size, 3)) / min(size, 3))
    cols = negative_samples(A, rows=[[2] * 50, [1] * 50])
    assert (cols[0] != 1).all() and len(cols[1].unique()) == min(shape[1], 50)
    with pytest.raises(sparsa.ResultTooLargeError):
        negative_samples(A, 2**50)


def test_negative_errors():
    A = sparsa.from_dense(torch.ones(2, 2).tril())
    for options, error, text in [
        ({"rows": [0, 1]}, ValueError, "row 1 has no negative"),
        ({"rows": [2]}, IndexError, "row 2 is out of range"),
        ({"count": -1}, ValueError, "count must be at least 0"),
        ({"count": 0.5}, TypeError, "count must be"),
        ({"count": 1, "rows": [0]}, TypeError, "either"),
        ({}, TypeError, "either"),
    ]:
        with pytest.raises(error, match=text):
            negative_samples(A, **options)
    with pytest.raises(ValueError, match="one matrix"):
        negative_samples(A[None], 1)

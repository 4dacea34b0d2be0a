"""Each backend at sizes that reach every tile shape, long rows and 64-bit indices, against float64 dense torch."""

import math

import pytest
import torch
from support import Kind, Layers, check, dense, make, numbers, skewed

import sparsa
from sparsa.kernels import memory
from sparsa.kernels.backends import forced
from sparsa.kernels.cpu.schedule import schedule


def _tiered(names, values, **options):
    """`parametrize`, where all but the first value are for the full suite: each costs a compile."""
    rest = [
        pytest.param(*([value] if isinstance(names, str) else value), marks=pytest.mark.full) for value in values[1:]
    ]
    return pytest.mark.parametrize(names, [values[0], *rest], **options)


def _small(backend, **options):
    """Triton's interpreter is slow; its rows are cut at 64, the CPU's at 4,096."""
    is_interpreted = backend == "gpu" and not torch.cuda.is_available()
    return skewed(20, 15, 60, 150, **options) if is_interpreted else skewed(**options)


def _close(actual, expected, sizes=None, ulps=8):
    """Bounds each element's error by `sizes`, the sum of its own terms' sizes. By default no terms cancel."""
    limits, largest = torch.finfo(actual.dtype), expected.abs().max()
    sizes = (expected if sizes is None else sizes).abs()
    # Over a long row the errors cancel as the terms do, so the largest element is the tighter bound there.
    bound = ulps * limits.eps * torch.minimum(sizes + limits.smallest_normal, largest)
    error = (actual.to(expected.dtype) - expected).abs()
    assert (error <= bound).all(), f"an error is {(error / bound).nan_to_num().max():.3g} times its bound"


def _with_gradients(function, oracle, *inputs, sizes=None, ulps=8):
    """`sizes` is the oracle with no term cancelling another, in value or gradient, given the inputs' absolute values.

    A sum of products is its own `sizes`.
    """

    def results(out, inputs, weights):
        return out, *torch.autograd.grad(out, inputs, weights.to(out.dtype))

    inputs = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_() for x in inputs]
    absolute = [x.detach().abs().requires_grad_() for x in wide]
    actual = function(*inputs)
    weights = torch.randn_like(actual)
    for triple in zip(
        results(actual, inputs, weights),
        results(oracle(*wide), wide, weights),
        results((sizes or oracle)(*absolute), absolute, weights.abs()),
    ):
        _close(*triple, ulps)


def test_a_small_row_is_held_to_its_own_size():
    expected = torch.tensor([1e4, 1e-4], dtype=torch.float64)
    _close(expected.float(), expected)
    with pytest.raises(AssertionError, match="times its bound"):
        _close(torch.tensor([1e4, 1.001e-4]), expected)


def _dense_of(A):
    return lambda values: values.new_zeros(A.shape).index_put(tuple(A.indices), values, accumulate=True)


@_tiered("width", [37, 1, 3, 16, 128, 150, 300])
def test_product_at_each_width(backend, width):
    A = _small(backend, dtype=torch.float32)
    _with_gradients(
        lambda v, x: A.with_values(v) @ x, lambda v, x: _dense_of(A)(v) @ x, A.values, torch.randn(A.shape[1], width)
    )


@_tiered("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_product_in_each_type(backend, dtype):
    A = _small(backend, dtype=dtype)
    x = numbers((A.shape[1], 21), dtype)
    _with_gradients(
        lambda v, x: A.with_values(v) @ x,
        lambda v, x: _dense_of(A)(v) @ x,
        A.values,
        x,
        ulps=1 if dtype.itemsize == 2 else 32,
    )


@_tiered(("width", "channels"), [(5, 4), (1, 4), (40, 8), (4, 3), (2, 32), (16, 12)])
@_tiered("equation", ["ijh,jfh->ifh", "ijh,jhf->ihf"])
def test_channels(backend, width, channels, equation):
    A = _small(backend, dtype=torch.float32, dense_shape=(channels,))
    x = torch.randn(A.shape[1], *((width, channels) if equation.endswith("h") else (channels, width)))
    _with_gradients(
        lambda v, x: sparsa.einsum(equation, A.with_values(v), x),
        lambda v, x: torch.einsum(equation, _dense_of(A)(v), x),
        A.values,
        x,
    )


@_tiered(
    ("block", "width", "dtype"),
    [
        ((16, 16), 70, torch.float32),
        ((32, 32), 16, torch.float16),
        ((5, 70), 3, torch.float64),
        ((66, 1), 1, torch.float32),
    ],
)
def test_blocks(backend, block, width, dtype):
    A = make(Kind((3 * block[0], 2 * block[1]), block=block, nnz=5), dtype)
    layers, x = Layers(A), numbers((A.shape[1], width), dtype)
    _with_gradients(lambda v, x: A.with_values(v) @ x, lambda v, x: layers.dense(v) @ x, A.values, x)


def _entry_softmax(scores, rows, count):
    top = scores.new_full((count, *scores.shape[1:]), -math.inf).index_reduce(0, rows, scores.detach(), "amax")
    weights = (scores - top[rows]).exp()
    return weights / torch.zeros_like(top).index_add(0, rows, weights)[rows]


def _softmax_sizes(weights, scores, row_total):
    """`weights`, with the softmax's derivative `w * (d - Σ w d)` made `w * (d + Σ w d)`."""
    change = scores - scores.detach()
    return weights * (1 + change + row_total(weights * change))


def _entry_softmax_sizes(true_scores, scores, rows, count):
    return _softmax_sizes(
        _entry_softmax(true_scores.double(), rows, count),
        scores,
        lambda x: x.new_zeros(count, *x.shape[1:]).index_add(0, rows, x)[rows],
    )


@_tiered(("channels", "dtype"), [((), torch.float32), ((3,), torch.float64), ((20,), torch.float16)])
def test_softmax(backend, channels, dtype):
    A = _small(backend, dtype=dtype, dense_shape=channels)
    _with_gradients(
        lambda v: A.with_values(v).softmax(1).values,
        lambda v: _entry_softmax(v, A.indices[0], len(A)),
        5 * A.values,
        sizes=lambda v: _entry_softmax_sizes(5 * A.values, v, A.indices[0], len(A)),
        ulps=32,
    )


@_tiered(
    ("heads", "key_width", "value_width", "dtype"),
    [(4, 32, 32, torch.float32), (3, 5, 20, torch.float64), (8, 4, 8, torch.float16), (1, 300, 2, torch.float32)],
)
def test_attention(backend, heads, key_width, value_width, dtype):
    if backend == "gpu" and not torch.cuda.is_available():
        heads = min(heads, 2)
    A = _small(backend, dtype=dtype, dense_shape=(heads,))
    rows, cols = A.indices

    def scores(bias, q, k):
        return (q[rows] * k[cols]).sum(-1) / math.sqrt(key_width) + bias

    def mixed(weights, v):
        return v.new_zeros(len(A), *v.shape[1:]).index_add(0, rows, weights[..., None] * v[cols])

    q, k, v = (
        numbers((n, heads, width), dtype)
        for n, width in zip((*A.shape[:2], A.shape[1]), (key_width, key_width, value_width))
    )
    true_scores = scores(A.values.double(), q.double(), k.double())
    _with_gradients(
        lambda bias, *qkv: sparsa.attention(A.with_values(bias), *qkv),
        lambda bias, q, k, v: mixed(_entry_softmax(scores(bias, q, k), rows, len(A)), v),
        *(A.values, q, k, v),
        sizes=lambda bias, q, k, v: mixed(_entry_softmax_sizes(true_scores, scores(bias, q, k), rows, len(A)), v),
        ulps=32,
    )


@_tiered(("block", "width", "dtype"), [((16, 16), 16, torch.float32), ((6, 24), 20, torch.float16)])
def test_block_attention(backend, block, width, dtype):
    causal = torch.ones(48, 48, dtype=torch.bool).tril()
    mask = sparsa.from_dense(causal, blocksize=block)
    layers = Layers(mask)

    def oracle(bias, q, k, v):
        scores = layers.dense(bias).masked_fill(~causal, -math.inf)
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in (q, k, v)), scores
        ).transpose(0, 1)

    def scores(bias, q, k):
        return torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(width) + layers.dense(bias)

    def sizes(bias, q, k, v):
        weights = scores(*(x.double() for x in operands[:3])).masked_fill(~causal, -math.inf).softmax(-1)
        return torch.einsum("hij,jhd->ihd", _softmax_sizes(weights, scores(bias, q, k), lambda x: x.sum(-1, True)), v)

    operands = [numbers(mask.values.shape, dtype), *(numbers((48, 2, width), dtype) for _ in range(3))]
    _with_gradients(lambda bias, *qkv: sparsa.attention(mask, *qkv, bias=bias), oracle, *operands, sizes=sizes, ulps=32)


@_tiered("block", [None, (4, 4)])
def test_attention_dropout_has_the_gradient_of_its_own_mask(backend, block):
    pattern = sparsa.from_dense(torch.ones(8, 8).tril(), blocksize=block).pattern

    def attend(*qkv):
        torch.manual_seed(3)
        return sparsa.attention(pattern, *qkv, dropout_p=0.4)

    qkv = [torch.randn(8, 2, 4, requires_grad=True) for _ in range(3)]
    fused, composite = (
        torch.autograd.grad(attend(*qkv).square().sum(), qkv, create_graph=graph) for graph in (False, True)
    )
    torch.testing.assert_close(fused, composite)


@_tiered("name", ["max", "min"])
def test_extremes(backend, name):
    A = _small(backend, dtype=torch.float32)
    rows, cols = A.indices

    features = torch.randn(A.shape[1], 70)

    def oracle(v, x):
        return x.new_zeros(len(A), 70).index_reduce(0, rows, v[:, None] * x[cols], "a" + name, include_self=False)

    def sizes(v, x):
        values, wide = A.values.double(), features.double()
        wins = values[:, None] * wide[cols] == oracle(values, wide)[rows]
        return x.new_zeros(len(A), 70).index_add(0, rows, v[:, None] * x[cols] * wins)

    _with_gradients(lambda v, x: sparsa.spmm(A.with_values(v), x, name), oracle, A.values, features, sizes=sizes)
    poisoned = A.values.index_fill(0, (rows == 4).nonzero()[100], math.nan)
    assert A.with_values(poisoned).reduce(name, 1).isnan().tolist() == [row == 4 for row in range(len(A))]


@_tiered("masked", [False, True])
@_tiered("channels", [1, 5])
def test_sparse_products(backend, masked, channels):
    is_interpreted = backend == "gpu" and not torch.cuda.is_available()
    shape = (6, 12, 10, 10) if is_interpreted else (30, 3000, 500, 2500)
    A, B = (skewed(*shape, dense_shape=(channels,)).coalesce() for _ in range(2))
    mask = make(Kind((shape[0], shape[0]), nnz=25))
    keep = Layers(mask).stored.sum(0)[..., None] if masked else 1
    _with_gradients(
        lambda a, b: sparsa.bspspmm(A.with_values(a), B.with_values(b).T, mask if masked else None).to_dense(),
        lambda a, b: torch.einsum("ikh,jkh->ijh", _dense_of(A)(a), _dense_of(B)(b)) * keep, A.values, B.values, ulps=32,
    )  # fmt: skip


def test_symbolic_product_over_many_columns():
    A, B = sparsa.random((40, 2000), nnz=3000), sparsa.random((2000, 300_000), nnz=90_000)
    C, expected = A @ B, (A.to_scipy() @ B.to_scipy()).sorted_indices()
    assert C.indices[1].tolist() == expected.indices.tolist()
    torch.testing.assert_close(C.values, torch.from_numpy(expected.data))


@pytest.mark.full
def test_rows_cut_more_than_once(backend):
    count = 70_000 if backend == "gpu" else 17_000_000 if backend == "cpu" else 100_000
    A = sparsa.from_coo(
        torch.stack([torch.ones(count, dtype=torch.int64), torch.arange(count)]), torch.full((count,), 0.1)
    )
    _close(A @ torch.ones(count), torch.tensor([0, count * A.values[0].double()], dtype=torch.float64), ulps=64)


@_tiered(
    "name",
    ["matmul", "sddmm", "spspmm_masked", "add", "attention", "spmm_amax", "softmax", "kron", "picks", "block", "amax"],
)
def test_wide_indices(backend, name, monkeypatch):
    from test_operations import test_value_and_gradient

    monkeypatch.setattr(memory, "INT32_LIMIT", 2)
    assert sparsa.eye(4).pattern.raw_coords.dtype == torch.int64
    test_value_and_gradient(name, "repeats")


def test_large_structure_work():
    A, B = (skewed(5000, 7000, 200_000, 3000) for _ in range(2))
    for actual, expected in (
        (A.coalesce(), A.to_torch()),
        (A + B, A.to_torch() + B.to_torch()),
        (A * B, A.to_torch().coalesce() * B.to_torch().coalesce()),
    ):
        assert torch.equal(actual.indices, expected.coalesce().indices())
        torch.testing.assert_close(actual.values, expected.coalesce().values())
    x = torch.randn(3, 300, 402, 3) * (torch.rand(3, 300, 402, 1) < 0.02)
    assert torch.equal(sparsa.from_dense(x).indices, x.nonzero().T)
    for options in ({"dense_dim": 1}, {"dense_dim": 1, "blocksize": (3, 67)}, {"dense_dim": 2}):
        assert torch.equal(dense(sparsa.from_dense(x, **options).with_blocksize(None).drop_zeros()), x)


@_tiered("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(2, 131, 70), (5, 3), (16, 1000)])
def test_strided_operands(dtype, shape):
    x = numbers(shape, dtype)
    assert torch.equal(sparsa.eye(shape[-1], dtype=dtype) @ x.mT, x.mT)
    assert torch.equal(x @ sparsa.eye(shape[-1], dtype=dtype), x)
    assert torch.equal(sparsa.eye(shape[-2], dtype=dtype) @ x[..., ::2], x[..., ::2])


def test_lazy_conjugates_and_zero_tensors():
    A, x = make(Kind((4, 6)), torch.complex128), numbers((6, 2), torch.complex128)
    check(A.conj() @ x.conj(), dense(A).conj() @ x.conj())
    check(A.real @ x.conj().imag, -dense(A).real @ x.imag)
    check(A.real @ torch._efficientzerotensor(6, 2, dtype=torch.float64), torch.zeros(4, 2, dtype=torch.float64))


def test_same_bits_at_any_thread_count(threads):
    A, x = skewed(3000, 3000, 100_000, 5000, torch.float32), torch.randn(3000, 2, 16)

    def results(A):
        values, features = A.values.clone().requires_grad_(), x.clone().requires_grad_()
        A = A.with_values(values)
        outs = [A @ features.flatten(1), A @ features[:, 0, 0], A.sum(0), A.softmax(0).values, A.coalesce().values]
        outs += [
            sparsa.attention(A, features, features, features),
            sparsa.spspmm(A, A, A).values,
            sparsa.spmm(A, features[:, 0], "max"),
        ]
        return [
            *outs,
            *(
                g
                for out in outs
                for g in torch.autograd.grad(out, [values, features], out.detach(), materialize_grads=True)
            ),
        ]

    threads(1)
    first = results(A)
    for count in (2, 5):
        threads(count)
        for again in (A, A, A, sparsa.from_coo(A.indices, A.values, A.shape)):
            assert all(torch.equal(a, b) for a, b in zip(first, results(again)))


@_tiered("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_reductions_over_sorted_rows_of_single_numbers(dtype):
    A = skewed(40, 9000, 1500, dtype=dtype).coalesce()
    A = A.with_values(-A.values.abs().index_fill(0, (A.indices[0] == 6).nonzero()[:, 0], math.inf) - 1)
    (rows, _), wide = A.indices, A.values.double()
    weights = _entry_softmax(wide, rows, 40).nan_to_num()
    _close(A.softmax(1).values, weights, 4 * weights)  # as in test_softmax: a row's total has thousands of terms
    for name in ("amax", "amin"):
        assert torch.equal(
            A.reduce(name, 1).double(), wide.new_zeros(40).index_reduce(0, rows, wide, name, include_self=False)
        )
        assert torch.equal(getattr(A, name)(1), getattr(dense(A), name)(1))
    finite = A.with_values(A.values.clamp(min=-9))
    _close(finite.sum(1), dense(finite).double().sum(1))
    poisoned = A.with_values(A.values.index_fill(0, (rows == 4).nonzero()[21], math.nan))
    assert poisoned.amax(1).isnan().tolist() == [row == 4 for row in range(40)]


@_tiered("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_extremes_over_scattered_single_numbers(dtype):
    x = (torch.rand(3000, 60) + 1).to(dtype) * torch.tensor([1, -1, 0]).repeat(20)
    x[::7, 30:], x[5, 0], x[:, 1], x[9, 33] = 0, math.nan, -math.inf, math.inf
    A = sparsa.from_dense(x)
    for name in ("amax", "amin"):
        torch.testing.assert_close(getattr(A, name)(0), getattr(x, name)(0), rtol=0, atol=0, equal_nan=True)
        stored = x.new_zeros(60).scatter_reduce(0, A.indices[1], A.values, name, include_self=False)
        torch.testing.assert_close(A.reduce(name, 0), stored, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(3, 2**24 + 1, 2**25 + 1), (2**31 - 1, 2**31 + 11)])
def test_the_largest_positions_unravel_exactly(shape):
    count = math.prod(shape)
    ids = torch.tensor([0, shape[-1] - 1, shape[-1], count - shape[-1] - 1, count - shape[-1], count - 1])
    indices = sparsa.from_coo(ids[None], shape=(count,)).reshape(shape).indices
    assert torch.equal(indices, torch.stack(torch.unravel_index(ids, shape)))


@_tiered("shape", [(2**25, 2**25), (3, 5), (1, 2**40), (2**31, 2**31), (2**40, 2**40)])
def test_sorting_keys_of_any_width(shape):
    indices = torch.stack([torch.randint(size, (30_000,)) for size in shape]).repeat(1, 2)[:, :50_000]
    A = sparsa.from_coo(indices, torch.randn(50_000, dtype=torch.float64), shape).coalesce()
    distinct, ranks = indices.unique(dim=1, return_inverse=True)
    assert torch.equal(A.indices, distinct)
    assert sparsa.from_coo(indices, shape=shape).coalesce().values.tolist() == ranks.bincount().tolist()


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_large_selections_and_joins(name):
    unsorted, index = skewed(700, 900, 150_000), torch.randint(-700, 700, (400,))
    with forced(name):
        for A in (unsorted, unsorted.coalesce(), unsorted.coalesce().T):
            x = torch.zeros(A.shape, dtype=A.dtype).index_put(tuple(A.indices), A.values, accumulate=True)
            for item in (index, slice(100, 600), slice(3, None, 7), slice(4, 6)):
                for where in (item, (slice(None), item), (slice(1, 650), item)):
                    torch.testing.assert_close(A[where].to_dense(), x[where])
            torch.testing.assert_close((A - A.flip(0)).to_dense(), x - x.flip(0))
            torch.testing.assert_close(sparsa.block_diag([A, A[:0], A]).to_dense(), torch.block_diag(x, x[:0], x))


@pytest.mark.parametrize(("width", "by_length", "fetches"), [(1, True, False), (16, True, False), (37, False, True)])
def test_large_scattered_patterns_on_each_schedule(width, by_length, fetches):
    size = 20_000
    rows, cols = torch.randint(size, (2, 100_000), generator=torch.Generator().manual_seed(0))
    A = sparsa.from_coo(torch.stack([rows, cols]), torch.rand(100_000), (size, size)).coalesce().requires_grad_()
    (rows, cols), x, grad = A.indices, torch.rand(size, width, requires_grad=True), torch.rand(size, width)
    order = schedule(A.pattern.plans.rows(A.pattern.key([0]), A.pattern.key([1])), width, 4)
    assert (order.visits is not None, order.line.value > 0) == (by_length, fetches)
    terms, zeros = A.values[:, None] * x[cols], torch.zeros(size, width)
    results = A @ x, zeros.index_add(0, rows, terms)
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, [A.values, x], grad)) for y in results])
    torch.testing.assert_close(sparsa.sddmm(A.pattern, grad, x.T).values, (grad[rows] * x[cols]).sum(1))
    torch.testing.assert_close(
        sparsa.spmm(A, x, "max"), zeros.scatter_reduce(0, rows[:, None].expand_as(terms), terms, "amax")
    )

"""The kernels of a pruned linear layer, against dense torch."""

import pytest
import torch
from torch.nn.functional import linear

import sparsa
from sparsa.kernels import backends

full = pytest.mark.full
DTYPES = [
    torch.float32,
    torch.bfloat16,
    *(pytest.param(dtype, marks=full) for dtype in (torch.float64, torch.float16, torch.complex64, torch.complex128)),
]


def _layer(height=53, depth=301, density=0.3, dtype=torch.float32):
    torch.manual_seed(0)
    A = sparsa.from_dense(torch.randn(height, depth, dtype=dtype) * (torch.rand(height, depth) < density))
    return A, torch.randn(height, dtype=dtype)


def _with_gradients(function, A, x, bias, grad):
    leaves = [tensor.detach().requires_grad_() for tensor in (A.values, x, bias)]
    out = function(leaves[1], A.with_values(leaves[0]), leaves[2])
    return [out, *torch.autograd.grad(out, leaves, grad)]


def _dense(x, A, bias):
    return linear(x, A.to_dense(), bias)


def agrees(A, x, bias, function=linear):
    """The result and the three gradients are those of dense torch in double precision, rounded about once."""
    grad, wide = torch.randn(*x.shape[:-1], len(bias), dtype=x.dtype), torch.promote_types(x.dtype, torch.float64)
    ours = _with_gradients(function, A, x, bias, grad)
    assert ours[0].is_contiguous() and ours[0].dtype == x.dtype
    for got, expected in zip(ours, _with_gradients(_dense, *(tensor.to(wide) for tensor in (A, x, bias, grad)))):
        slack = torch.finfo(x.dtype).eps * (1 if x.itemsize == 2 else 16)
        torch.testing.assert_close(got.to(wide), expected, rtol=0, atol=slack * expected.abs().max().item())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_size_of_tile_and_ragged_edges(dtype):
    A, bias = _layer(dtype=dtype)
    for tokens in [(), (1,), (2,), (3,), (4,), (7,), (16,), (17,), (3, 11), (65,), (2, 5, 30)]:
        agrees(A, torch.randn(*tokens, 301, dtype=dtype), bias)


@pytest.mark.parametrize("shape", [(2100, 64, 0.2), (32, 2500, 0.01), (64, 1024, 0.1), (40, 48, 1.0)])
def test_shapes_and_densities(shape):
    A, bias = _layer(*shape)
    for tokens in (1, 2, 30, 150):
        agrees(A, torch.randn(tokens, shape[1]), bias)


def test_unsorted_repeated_and_transposed_entries_and_strided_operands():
    indices = torch.stack([torch.randint(10, 40, (900,)), torch.randint(200, (900,))])
    A = sparsa.from_coo(indices, torch.randn(900, 2)[:, 0], (48, 200))
    for tokens in (1, 20):
        agrees(A, torch.randn(200, tokens).T, torch.randn(96)[::2])
        agrees(A.coalesce().T, torch.randn(1, 48).expand(tokens, 48), torch.randn(200))


@full
def test_a_coordinate_that_repeats_very_often_is_summed_accurately():
    A = sparsa.from_coo(torch.zeros(2, 10**6, dtype=torch.int32), torch.full((10**6,), 0.1), (32, 32))
    out = linear(torch.ones(3, 32), A, torch.ones(32))
    torch.testing.assert_close(out.relu_()[:, :2], torch.tensor([[100001.0, 1]] * 3), rtol=1e-5, atol=0)


@full
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.bool])
def test_integers(dtype):
    W, x, bias = (torch.randint(-3, 4, shape).to(dtype) for shape in ((35, 150), (21, 150), (35,)))
    W *= torch.rand(35, 150) < 0.02
    assert torch.equal(linear(x, sparsa.from_dense(W), bias), linear(x.long(), W.long(), bias.long()).to(dtype))


def test_every_spelling_reaches_the_kernels(monkeypatch):
    kernels, calls = backends.layer_kernels(torch.ones(1)), []
    monkeypatch.setattr(kernels, "linear", lambda *rest, bind=kernels.linear: calls.append(1) or bind(*rest))
    for spelling in (
        lambda x, A: linear(x, A),
        lambda x, A: x @ A.T,
        lambda x, A: sparsa.einsum("bti,oi->bto", x, A),
        lambda x, A: sparsa.nn.SparseLinear(A, bias=False)(x),
    ):
        (A, _), x = _layer(), torch.randn(2, 9, 301)
        torch.testing.assert_close(spelling(x, A), x @ A.to_dense().T, rtol=1e-4, atol=1e-4)
        assert calls.pop() and not calls


def test_no_tokens_other_biases_and_wrong_shapes():
    (A, bias), x = _layer(), torch.randn(5, 301)
    out, *gradients = _with_gradients(linear, A, x[:0], bias, torch.ones(0, 53))
    assert out.shape == (0, 53) and not any(gradient.any() for gradient in gradients)
    for other in (bias[:1], torch.randn(5, 53), bias.double(), bias.half()):
        torch.testing.assert_close(linear(x, A, other), linear(x, A) + other)
    with pytest.raises(ValueError, match="cannot multiply"):
        linear(x[:, 1:], A, bias)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("tokens", [1, 2, 9, 40, 130])
def test_infinity_and_nan_reach_only_the_entries_that_read_them(dtype, tokens):
    A, bias = _layer(dtype=dtype)
    A, x, (rows, cols) = A.abs(), torch.ones(tokens, 301, dtype=dtype), A.indices
    x[-1, [0, 127, 300]], x[0, 64], A.values[-1] = torch.inf, torch.nan, torch.inf
    grad = torch.ones(tokens, 53, dtype=dtype)
    grad[-1, 7] = torch.inf
    expected = [
        torch.zeros_like(grad).index_add(1, rows, A.values * x[:, cols]),
        (grad[:, rows] * x[:, cols]).sum(0),
        torch.zeros_like(x).index_add(1, cols, A.values * grad[:, rows]),
    ]
    for got, wanted in zip(_with_gradients(linear, A, x, bias, grad), expected):
        assert torch.equal(got.isnan(), wanted.isnan()) and torch.equal(got.isinf(), wanted.isinf())


@pytest.mark.parametrize(("weight", "number"), [(-130, 100), (100, -130), (-64, -64), (-56, -56)])
def test_bfloat16_keeps_subnormal_numbers(weight, number):
    A, x = sparsa.eye(64, dtype=torch.bfloat16), torch.full((100, 64), 2.0**number).bfloat16()
    A.values.fill_(2.0**weight)
    grad = torch.zeros_like(x)
    grad[-1] = 2.0**weight
    out, of_values, *_ = _with_gradients(linear, A, x, torch.zeros_like(A.values), grad)
    assert {*out.flatten().tolist(), *of_values.tolist()} == {2.0 ** (weight + number)}


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_same_bits_at_any_thread_count_and_nothing_stale(dtype):
    (A, bias), before = _layer(520, 512, dtype=dtype), torch.get_num_threads()
    for tokens in (1, 200):
        x, grad, results = torch.randn(tokens, 512, dtype=dtype), torch.randn(tokens, 520, dtype=dtype), []
        for threads in (1, 2, 3, before):
            torch.set_num_threads(threads)
            results.append(_with_gradients(linear, A, x, bias, grad))
        assert all(torch.equal(*pair) for other in results[1:] for pair in zip(results[0], other))
        first = linear(x, A), linear(grad, A.T)
        A.values.data *= 2
        assert torch.equal(linear(x, A), 2 * first[0]) and torch.equal(linear(grad, A.T), 2 * first[1])


def test_each_thread_has_scratch_memory_when_a_tall_layer_is_little_work(monkeypatch):
    from sparsa.kernels.cpu import runtime
    from sparsa.kernels.cpu.layers import panels

    (A, bias), before, rooms, teams = _layer(3100, 32, 0.01), torch.get_num_threads(), [], []
    monkeypatch.setattr(panels, "task_count", lambda work: 1)
    monkeypatch.setattr(panels, "allocator", lambda *rest, a=panels.allocator: rooms.append(rest[0][0]) or a(*rest))
    monkeypatch.setattr(
        runtime, "run_on_threads", lambda *rest, run=runtime.run_on_threads: teams.append(rest[2]) or run(*rest)
    )
    torch.set_num_threads(4)
    try:
        out = linear(x := torch.randn(5, 32), A, bias)
    finally:
        torch.set_num_threads(before)
    assert rooms[-1] >= max(teams[-1:], default=1)
    torch.testing.assert_close(out, _dense(x, A, bias))


def test_autocast_and_writing_to_the_result():
    (A, bias), x = _layer(), torch.randn(20, 301, requires_grad=True)
    with torch.autocast("cpu"):
        out = linear(x, A.requires_grad_(), bias)
    assert torch.equal(out, linear(x.bfloat16(), A.bfloat16(), bias.bfloat16()))
    out.relu_().sum().backward()
    assert x.grad.dtype == A.values.grad.dtype == torch.float32


def test_transforms_and_second_derivatives():
    (A, bias), x = _layer(32, 40), torch.randn(3, 40)
    operands, many = (A.values, x, bias), (torch.randn(2, A.nnz), torch.randn(2, 3, 40), torch.randn(2, 32))

    def results(function):
        def layer(values, x, bias):
            return function(x, A.with_values(values), bias).tanh()

        gradient = torch.func.grad(lambda *operands: layer(*operands).sum(), (0, 1, 2))
        for dims in ((0, None, None), (None, 0, None), (0, 0, 0)):
            yield torch.vmap(gradient, dims)(*(one if d is None else two for one, two, d in zip(operands, many, dims)))
        yield torch.func.jvp(gradient, operands, operands)
        leaves = [operand.clone().requires_grad_() for operand in operands]
        first = torch.autograd.grad(layer(*leaves).sum(), leaves, create_graph=True)
        yield torch.autograd.grad(sum(part.square().sum() for part in first), leaves)
        yield torch.autograd.functional.jacobian(layer, operands, vectorize=True)

    torch.testing.assert_close(list(results(linear)), list(results(_dense)), rtol=1e-3, atol=1e-3)


@full
@pytest.mark.parametrize("shape", [(53, 301), (5, 7)])
def test_compiled(shape):
    A, bias = _layer(*shape)
    compiled = torch.compile(lambda x, A, bias: linear(x, A, bias), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 70):
        agrees(A, torch.randn(2, tokens, shape[1]), bias, compiled)

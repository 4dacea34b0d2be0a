"""`propagate` against its plain meaning: index, call the message, and reduce each row with dense torch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from message_checks import NNZ, M, N, check, derivatives, fused, graph, leaves, plainly
from torch.testing import assert_close

import sparsa
from gpu_check.compiles import compile_for
from sparsa.kernels.backends import forced
from sparsa.messages import Edges, StandIn, real, sources


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", pytest.param("min", marks=pytest.mark.full), None])
def test_reductions_with_every_kind_of_operand(backend, reduce):
    q, k, e, w = leaves((N, 2, 3), (M, 6), (NNZ, 2), (3,))

    def message(q_i, k_j):
        k_j = k_j.view(-1, 2, 3)
        return (q_i * k_j * w).sum(-1, keepdim=True).sigmoid() * k_j + 0.5 * e[..., None]

    is_on_gpu = q.is_cuda and reduce in ("max", "min")
    check(graph(), message, [q], [k], reduce, [e, w], reasons=[reduce] * is_on_gpu)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_third_derivatives(reduce):
    x, y, w = leaves((N, 2), (M, 2), (2,))
    check(graph(), lambda a, b: (a * b * w).sin(), [x], [y], reduce, [w], order=3 if reduce == "sum" else 2)


def test_ties_share_the_gradient(backend):
    A = sparsa.Pattern([[0, 0, 0, 0, 1], [0, 1, 1, 2, 3]], (3, 4)).to(torch.empty(0).device)
    x = torch.tensor([0.0, 0.0, -1.0, -math.inf], requires_grad=True)
    out = sparsa.propagate(A, lambda x_j: x_j, cols=x, reduce="max")
    assert out.tolist() == [0, -math.inf, 0]
    assert_close(torch.autograd.grad(out, x, torch.ones(3))[0], torch.tensor([1 / 3, 2 / 3, 0, 1]))
    x.data[2] = math.nan
    assert sparsa.propagate(A, lambda x_j: x_j, cols=x, reduce="max").isnan().tolist() == [True, False, False]


UNARY = {
    name: getattr(torch, name)
    for name in """exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal square tanh sigmoid sin cos erf abs neg sign
    floor ceil relu""".split()
} | {
    name: getattr(F, name)
    for name in "leaky_relu hardtanh relu6 elu celu selu softplus logsigmoid silu mish gelu".split()
} | {
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus beta": lambda x: F.softplus(x, 2.0, 3.0),
    "clamp": lambda x: x.clamp(-1, 0.5) + x.clamp(min=0) + x.clamp_max(1),
    "powers": lambda x: x**3 + x**-2 + x**4 + x**0,
    "root": lambda x: x**1.7,
    "exponential": lambda x: 1.5**x,
    "reflected": lambda x: 2 / (3 - x),
    "tests": lambda x: x.masked_fill(x.isinf() | (x == 1) ^ ~(x >= -1), 2.0) * (x != 0.5),
}  # fmt: skip
SPECIAL = [0, 1, -1, 0.5, 6, 1e-30, -1e-6, 30, -30, 88.5, -100, 1e10, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.full)])
@pytest.mark.parametrize("part", range(4))
def test_each_function_at_ordinary_and_special_values(dtype, part):
    x = torch.cat([torch.tensor(SPECIAL, dtype=dtype), torch.linspace(-7, 7, 201, dtype=dtype)])
    functions = dict(list(UNARY.items())[part::4])
    edges = Edges(sparsa.eye(len(x)).pattern)
    copies = [x.clone().requires_grad_() for _ in functions]
    outs = edges.reduce_all([(f(edges.cols(copy)), "sum") for f, copy in zip(functions.values(), copies)])
    grads = torch.autograd.grad(outs, copies, [torch.ones_like(x)] * len(outs), materialize_grads=True)
    assert not edges.reasons
    unit = torch.finfo(dtype).eps
    for (name, function), copy, out, grad in zip(functions.items(), copies, outs, grads):
        expected = function(copy)
        is_exact = name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "sqrt")
        rtol, atol = (4 * unit, torch.finfo(dtype).tiny) if is_exact else (64 * unit, 8 * unit)
        usual = x.isfinite() | is_exact
        assert_close(
            out[usual], expected[usual], rtol=rtol, atol=atol, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}"
        )
        usual = x.isfinite() & expected.isfinite() & (x.abs() < 80)
        (expected,) = torch.autograd.grad(expected.sum(), copy)
        usual &= expected.isfinite()
        assert_close(grad[usual], expected[usual], rtol=64 * unit, atol=64 * unit, msg=lambda m, n=name: f"{n}': {m}")


SMOOTH = [torch.tanh, torch.sigmoid, torch.sin, F.silu, F.elu, F.relu, torch.abs, F.gelu, lambda x: 0.3 * x - 1]
BINARY = [
    torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > b + 0.01, a, 2 * b), lambda a, b: torch.lerp(a, b, 0.25),
]  # fmt: skip


def random_message(seed, heads, width, closed):
    """Combines operands of shape `(nnz, heads, width)`, and of shapes that broadcast to it."""

    def message(*operands):
        choose = random.Random(seed).choice
        shape = (-1, heads, width)
        rearrangements = [
            lambda x: x.sum(-1, keepdim=True),
            lambda x: x.mean(1).unsqueeze(1),
            lambda x: x.sum((1, 2))[:, None, None],
            lambda x: x.expand(shape).flatten(1).tanh().view(shape),
            lambda x: x[..., -1:],
            lambda x: torch.cat([x.expand(shape)[..., 1:], x.expand(shape)[..., :1].cos()], -1),
            lambda x: x.norm(dim=-1, keepdim=True),
            lambda x: x.detach() * x,
            lambda x: F.linear(x.expand(shape), closed[-1]),
            lambda x: x.cumsum(-1),
        ]
        pool = list(operands)
        for _ in range(4):
            combined = choose(BINARY)(choose(pool[-2:]), choose(pool + closed[:-1]))
            pool.append(choose(choose([SMOOTH, rearrangements]))(combined))
        return pool[-1] + pool[-2] * operands[0]

    return message


def check_random(seed, order):
    choose = random.Random(seed).choice
    heads, width = choose([1, 2, 3, 5]), choose([1, 2, 3, 4, 8, 11, 20])
    x, y, z, *closed = leaves(
        (N, heads, width), (M, heads, width), (M, heads, 1), (NNZ, 1, width), (heads, 1), (), (width, width)
    )
    expression, reduce = random_message(seed, heads, width, closed), choose(["sum", "mean", "max", "min", None])
    noise = torch.rand(NNZ, 1, 1)  # or rounding would decide between messages that are equal in exact arithmetic

    def message(*operands):
        return expression(*operands) + noise

    A = graph(seed=seed)
    if seed % 2:  # as PyG's graphs come
        A = sparsa.Pattern(A.indices[:, A.indices[1].argsort()], A.shape)
    check(A, message, [x], [y, z], reduce, closed, order, reasons=None, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("seed", [*range(4), *[pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 40)]])
def test_random_expressions(seed):
    check_random(seed, order=2 if seed % 8 == 7 else 1)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("seed", [40, *[pytest.param(seed, marks=pytest.mark.full) for seed in range(41, 52)]])
def test_random_expressions_in_triton(backend, seed):
    check_random(seed, order=1)


def test_linear_layers_leave_nothing_per_entry():
    x, y, e, first, second, bias = leaves((N, 5), (M, 5), (NNZ, 3), (4, 13), (4, 2), (4,))

    def message(x_i, y_j):
        hidden = F.linear(torch.cat([x_i, y_j - x_i, e], -1), first, bias)
        return torch.stack([hidden.relu() @ second, hidden[:, 1:3]], 1)

    check(graph(), message, [x], [y], "max", [e, first, second, bias])


@pytest.mark.parametrize("shape", [(20, 9), pytest.param((64, 16), marks=pytest.mark.full)])
def test_the_gradient_of_a_matrix_too_large_for_the_registers(shape):
    x, y, w = leaves((N, shape[1]), (M, shape[1]), shape)
    check(graph(1100), lambda a, b: F.linear(a * b, w).tanh(), [x], [y], "mean", [w])


def test_a_weighted_sum_of_a_linear_layer_is_one_narrower_layer():
    A, (e, w, attention) = graph(), leaves((NNZ, 3), (8, 3), (1, 2, 4))
    edges = Edges(A)
    scores = [(F.linear(x, w).view(-1, 2, 4) * attention).sum(-1) for x in (edges.entries(e), e)]
    assert [x.shape for x in sources(scores[0])] == [e.shape, (3, 2)]
    assert_close(*[derivatives(real(x), [e, w, attention], 1) for x in scores])


def test_a_sum_of_linear_layers_of_one_operand_is_one_layer():
    A, (x, e, key, query) = graph(), leaves((M, 2), (NNZ, 3), (4, 5), (4, 5))

    def message(x_j):
        return F.linear(torch.cat([x_j, e], 1), key) + F.linear(torch.cat([e, x_j], 1), query)

    assert [x.shape for x in sources(message(Edges(A).cols(x)))].count((3, 4)) == 1
    check(A, message, cols=[x], others=[e, key, query])


def test_towers_of_linear_layers_and_several_reductions_in_one_pass():
    A, (x, e, encoder, towers) = graph(shape=(N, N)), leaves((N, 2, 4), (NNZ, 3), (4, 3), (2, 4, 12))

    def message(x_i, x_j, e):
        h = torch.cat([x_i, x_j, F.linear(e, encoder).view(-1, 1, 4).repeat(1, 2, 1)], -1)
        return torch.stack([F.linear(h[:, n], tower) for n, tower in enumerate(towers)], 1)

    edges = Edges(A)
    m = message(edges.rows(x), edges.cols(x), edges.entries(e))
    ours = edges.reduce_all([(m, "min"), (m * m, "mean")])
    expected = [
        plainly(A, lambda *xs, n=n: message(*xs, e) ** n, [x], [x], how) for n, how in [(1, "min"), (2, "mean")]
    ]
    assert_close(*[derivatives(torch.stack(outs), [x, e, encoder, towers], 1) for outs in (ours, expected)])
    assert not edges.reasons


def test_a_long_chain_is_computed_in_stages():
    def message(b):
        for _ in range(40):
            b = b * 0.99 + 0.01
        return b

    check(graph(), message, cols=leaves((M,)), reasons=["mul"])


@pytest.mark.parametrize("width", [pytest.param(1433, marks=pytest.mark.full), 20_000])
def test_wide_messages(width):
    x, y = leaves((N, width), (M, width))
    check(graph(), lambda a, b: (a * b).mean(1, keepdim=True).tanh() * b, [x], [y], "max")


def test_hub_rows_and_columns_give_the_same_bits_on_any_threads(threads):
    i, j = torch.randint(50, (2, 9000))
    i[:5000], j[3000:8000] = 3, 4
    A, (x, y, w) = sparsa.Pattern(torch.stack([i, j]), (51, 51)), leaves((51, 5), (51, 5), (5,))
    results = []
    for reduce in ("sum", "max"):
        check(A, lambda a, b: a * b * w, [x], [y], reduce, [w], rtol=1e-10, atol=1e-8)
    for count in (1, 2, 5):
        threads(count)
        results.append(derivatives(fused(A, lambda a, b: a * b * w, [x], [y]), [x, y, w], 1))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("reduce", ["sum", "min"])
def test_hub_rows_in_triton(backend, reduce):
    x, y, w = leaves((3, 2), (3, 2), (2,))
    check(graph(nnz=150, shape=(3, 3)), lambda a, b: a * b * w, [x], [y], reduce, [w])


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)])
def test_half_types_accumulate_in_float32(dtype):
    A, x = sparsa.Pattern(torch.zeros(2, 3000, dtype=torch.int64), (1, 1)), torch.full((1, 3), 40, dtype=dtype)
    assert torch.equal(sparsa.propagate(A, lambda b: b, cols=x, reduce="mean"), x)
    x, y = leaves((N, 5), (M, 5), dtype=dtype)
    check(graph(), lambda a, b: a * b, [x], [y], "max", rtol=4 * torch.finfo(dtype).eps, atol=0.02)


def test_promotion_and_types_without_kernels():
    A, (x,), (y,) = graph(), leaves((N, 2), dtype=torch.float32), leaves((M, 2))
    check(A, lambda a, b: a * b + b.float(), [x], [y], rtol=1e-5, atol=1e-5)
    check(A, lambda a, b: a * b, [torch.arange(N)[:, None]], [y])
    check(A, lambda a, b: a > b, [x], [y], None, order=0)
    check(A, lambda a: a * 2, [torch.arange(N)], reduce="max", order=0)
    check(A, lambda b: (b * 1j).exp(), cols=[y], reduce="mean", order=0, reasons=["mul"])


def test_autocast_lowers_a_linear_layer():
    x, y, w = leaves((N, 4), (M, 4), (3, 4), dtype=torch.float32)
    with torch.autocast("cpu"):
        check(graph(), lambda a, b: F.linear(a + b, w).tanh(), [x], [y], None, [w], rtol=0.05, atol=0.2)


def test_batches_blocks_and_transposes():
    dense = (torch.rand(2, 4, 6) < 0.5).double()
    x, y = leaves((2, 4, 3), (2, 6, 3))
    expected = x * (dense @ y)
    assert_close(sparsa.propagate(sparsa.from_dense(dense), torch.mul, rows=x, cols=y), expected)
    assert_close(sparsa.propagate(sparsa.from_dense(dense.mT).mT, torch.mul, rows=x, cols=y), expected)
    A = sparsa.from_dense(dense).with_blocksize((2, 3))
    assert_close(sparsa.propagate(A, lambda a, b: a * b * A.values.reshape(-1, 1), rows=x, cols=y), expected)
    scores = sparsa.propagate(A, lambda a, b: a * b, rows=x, cols=y, reduce=None)
    assert scores.pattern is A.pattern
    stored = A.with_values(torch.ones_like(A.values)).to_dense()
    assert_close(scores.to_dense(), stored[..., None] * x[:, :, None] * y[:, None])


@pytest.mark.parametrize("nnz", [0, 1])
def test_few_entries(nnz):
    x, y, e = leaves((N, 3), (M, 3), (nnz, 1))
    check(graph(nnz), lambda a, b: a * b * e, [x], [y], "max", [e])


def test_no_array_of_entries_by_features_is_made():
    A, (q, k, w) = graph(4000, (20, 20)), leaves((20, 2, 32), (20, 2, 32), (2, 32), dtype=torch.float32)
    with torch.profiler.profile(profile_memory=True) as profile:
        scores = sparsa.propagate(A, lambda a, b: (F.leaky_relu(a + b) * w).sum(-1), rows=q, cols=k, reduce=None)
        weights = scores.softmax(1).values
        sparsa.propagate(A, lambda b: weights[..., None] * b, cols=k).square().sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 4 * 4000 * 2 <= largest <= 4 * 4000 * 8


def _gated(way, A, w, reduce="max"):
    return lambda x, y: way(A, lambda a, b: (a * w + b).sigmoid() * b, [x], [y], reduce)


def test_function_transforms():
    A, (x, y, w) = graph(), leaves((N, 2), (M, 2), (2,))
    for transform in (
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.hessian(lambda *xs: f(*xs).square().sum()),
        lambda f: lambda x, y: torch.vmap(f, (0, None))(torch.stack([x, 2 * x]), y),
        lambda f: lambda *xs: torch.autograd.functional.jacobian(f, xs, vectorize=True),
    ):
        assert_close(*[transform(_gated(way, A, w))(x, y) for way in (fused, plainly)])


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compile(fullgraph):
    A, (x, y, w), kinds = graph(), leaves((N, 2), (M, 2), (2,)), []

    def layer(x, y):
        def message(a, b):
            kinds.append(isinstance(a, StandIn))
            return (a * w + b).sigmoid() * b

        return sparsa.propagate(A, message, rows=2 * x, cols=y, reduce="max") + 1

    torch.compiler.reset()
    out = torch.compile(layer, backend="aot_eager", fullgraph=fullgraph)(x, y)
    assert_close(*[derivatives(z, [x, y, w], 1) for z in (out, _gated(plainly, A, w)(2 * x, y) + 1)])
    assert kinds == [not fullgraph]


def test_a_difference_of_far_coordinates_keeps_its_digits():
    points, weight = 1e5 + torch.randn(N, 3), torch.randn(8, 3)
    check(graph(shape=(N, N)), lambda a, b: F.linear(b - a, weight), [points], [points], order=0, rtol=1e-5, atol=1e-5)


def test_errors():
    A, x = graph(), torch.ones(M, 2)

    def overwriting(b):
        w = torch.ones(2)
        out = b * w
        torch.autograd.graph.increment_version(w)  # as compiled code does when it writes
        return out

    for error, words, message, options in [
        (ValueError, r"must start with \(7,\)", torch.sin, {"rows": x}),
        (TypeError, "dense torch.Tensor", torch.sin, {"cols": [1.0]}),
        (TypeError, "must be a function", None, {}),
        (ValueError, "reduce must be", torch.sin, {"cols": x, "reduce": "prod"}),
        (ValueError, "one for each entry", lambda b: b.sum(0), {"cols": x}),
        (TypeError, "not tuple", lambda b: (b, b), {"cols": x}),
        (TypeError, "mean needs", lambda b: b, {"cols": x.long(), "reduce": "mean"}),
        (TypeError, "no order", lambda b: b, {"cols": x * 1j, "reduce": "max"}),
        (RuntimeError, "must match", lambda b: b + torch.ones(3), {"cols": x}),
        (ValueError, "written to in place", overwriting, {"cols": x}),
    ]:
        with pytest.raises(error, match=words):
            sparsa.propagate(A, message, **options)


def test_plain_torch_serves_other_devices():
    with forced("reference"):
        assert not isinstance(Edges(graph()).cols(torch.ones(M)), StandIn)


@pytest.mark.full
def test_generated_triton_compiles_for_sm_80():
    pytest.importorskip("triton")
    found = compile_for(80, "^message")
    assert len([needs for needs in found if needs.kernel == "messages.message"]) >= 6
    assert not any(needs.spilled or needs.has_atomics for needs in found)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_node_that_no_entry_reads_reaches_no_gradient(bad):
    A, (x, y, w) = graph(), leaves((N, 3), (M, 3), (2, 6))
    x.data[-1] = y.data[-1] = bad

    def gradients(run):
        out = run(A, lambda x_i, y_j: F.linear(torch.cat([x_i, y_j], 1), w), [x], [y])
        return torch.autograd.grad(out.square().sum(), [x, y, w])

    assert_close(gradients(fused), gradients(plainly))


def test_operands_may_be_numpy_arrays():
    (x,) = leaves((M, 3))
    assert_close(sparsa.propagate(graph(), torch.sin, cols=x.detach().numpy()), plainly(graph(), torch.sin, cols=(x,)))

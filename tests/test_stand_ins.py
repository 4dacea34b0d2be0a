"""The stand-ins that record a message behave as the tensors that they stand for."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from message_checks import NNZ, M, N, check, derivatives, fused, graph, leaves, plainly
from support import Reversed
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparsa
from sparsa.messages import Edges, real


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def _hooked(a, b):
    c = a * b
    c.register_hook(lambda grad: 2 * grad)
    return c.sin()


def _in_place(a, b):
    a += b
    return Doubled.apply(F.relu(a, inplace=True))


def _through_a_view(a, b):
    c = a * b
    before = c + 1
    c[:, :1].mul_(2)
    c[c > 1] = 0
    return c * before


def _without_gradients(a, b):
    c = a * b
    with torch.no_grad():
        scale = c.abs()
    return c * scale + c.cumsum(1)


@pytest.mark.parametrize(
    ("message", "reasons"),
    [
        (lambda a, b: (a * b).softmax(1) * b, ["softmax"]),
        (lambda a, b: a - b.mean(0) + b.flip(0), ["mean"]),
        (lambda a, b: Doubled.apply(torch.cat([a * b, b], 1)), ["mul"]),
        (lambda a, b: a[:, 0] * b.T[1], ["T"]),
        (lambda a, b: a * b.new_ones(b.size(1)) + torch.ones(1, 3).expand_as(b) * len(a) / a.numel(), []),
        (lambda a, b: torch.max(F.normalize(a - b), b) + F.prelu(a, torch.ones(3, dtype=a.dtype) / 3), []),
        (lambda a, b: torch.mul(*(a * b).chunk(3, -1)[1:]) + sum(b.unbind(1))[:, None] + a.split([1, 2], 1)[0], []),
        (lambda a, b: Reversed.apply(b) * b.cumsum(1), ["contiguous"]),
        (lambda a, b: checkpoint(lambda c: (c * b).cumsum(1).sin(), a + b, use_reentrant=False), None),
        (_hooked, ["register_hook"]),
        (_in_place, ["mul"]),
        (_through_a_view, ["mul", "a write to its operand"]),
        (_without_gradients, ["abs"]),
    ],
)
def test_what_cannot_be_fused_is_still_right(message, reasons):
    x, y = leaves((N, 3), (M, 3))
    check(graph(), message, [x], [y], reasons=reasons)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_within_a_message():
    code = torch.jit.CompilationUnit("def f(x: Tensor):\n    return x.sin() * 2\ndef g(x: Tensor):\n    x.zero_()\n")
    x, y = leaves((N, 3), (M, 3))
    check(graph(), lambda a, b: code.f(a * b), [x], [y], reasons=None)
    with pytest.raises(RuntimeError, match="failed in the TorchScript"):
        sparsa.propagate(graph(), code.g, cols=y)


def test_numbers_and_branches_are_never_stale_and_compile_nothing_new():
    from sparsa.kernels.cpu.messages import _compiled

    A, x = graph(), torch.randn(M, 3, dtype=torch.float64)
    check(A, lambda b: b * 0.5, cols=[x], order=0)
    compiled = _compiled.cache_info().misses
    for scale in (2, -0.0, math.inf, 1e-300):
        check(A, lambda b, scale=scale: b * scale, cols=[x], order=0)
    assert _compiled.cache_info().misses == compiled
    for sign in (1, -1):
        check(A, lambda b, sign=sign: b.exp() if sign > 0 else b * sign, cols=[x], order=0)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_stand_in_passes_for_a_tensor(mode):
    A, (x,) = graph(), leaves((M, 3))
    with mode():
        edges = Edges(A)
        x_j = edges.cols(x) * 2
        assert isinstance(x_j, torch.Tensor)
        assert (x_j.shape, x_j.ndim, x_j.dtype, x_j.device) == ((NNZ, 3), 2, x.dtype, x.device)
        assert x_j.requires_grad == torch.is_grad_enabled()
        assert not edges.reasons
        assert real(x_j) is real(x_j)
        real(x_j).add_(1)
        assert_close(edges.values(x_j * 3), (x[A.indices[1]] * 2 + 1) * 3)


def test_a_stand_in_that_is_kept_outlives_its_inputs():
    A, x, kept = graph(), torch.ones(M, 2), []
    sparsa.propagate(A, lambda b: kept.append(b * 2) or b, cols=x)
    x.zero_()
    assert_close(kept[0].sum(0), torch.full((2,), 2.0 * NNZ))


def test_an_input_that_no_gradient_reads_may_be_written_to():
    A, (x,), results = graph(shape=(N, N)), leaves((N, 2)), []
    for way in (fused, plainly):
        hidden = 2 * x
        hidden += way(A, lambda b: b, cols=[hidden], reduce="mean")
        results.append(derivatives(hidden, [x], 2))
    assert_close(*results)


def test_copies_let_any_gathered_tensor_be_written_to():
    A, (x,) = graph(shape=(N, N)), leaves((N, 2))
    hidden, edges = 2 * x, Edges(A, copies=True)
    hidden += edges.reduce(edges.cols(hidden).sin(), "sum")
    assert_close(*[derivatives(y, [x], 1) for y in (hidden, 2 * x + plainly(A, torch.sin, cols=[2 * x]))])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.data[1:].zero_(),
        lambda w: torch.add(w, 1, out=w),
        lambda w: torch.nn.init.constant_(w, 3),
        lambda w: torch.ops.aten.add_.Tensor(w, w),
        lambda w: F.batch_norm(torch.eye(3).to(w), w, w.abs(), training=True),
    ],
)
def test_a_write_leaves_earlier_steps_as_they_were(mode, write):
    A, (x,) = graph(), leaves((M, 3))

    def message(x_j):
        w = torch.arange(3.0).to(x)
        early = x_j * w
        write(w)
        x_j[:, 0] = 1  # makes it real
        later = early + x_j
        x_j.mul_(2)
        return later + x_j * w

    with mode():
        assert_close(fused(A, message, cols=[x]), plainly(A, message, cols=[x]))


@pytest.mark.parametrize(
    "write",
    [
        lambda k: (k.data.mul_(2), k),
        lambda k: (setattr(k, "data", k.data * 2), k),
        lambda k: (k.detach().numpy().fill(1), k),
        lambda k: (k.view(-1, 2, 2).contiguous().add_(1), k),
        lambda k: (k[:, :2].contiguous().add_(1), k),
        lambda k: ((copy := k.view(-1, 2, 2)[:, :, :1].expand(-1, 2, 2).flatten(1)).add_(1), copy + k),
        lambda k: (k.to(k.dtype, False, True).add_(1), k + torch.ones_like(input=k)),
        lambda k: ((view := k[:, :2]).register_hook(lambda grad: grad * 2), view),
    ],
)
def test_aliases_and_copies_of_a_step_are_torchs(write):
    A, (x,) = graph(), leaves((M, 4))
    results = [run(A, lambda x_j: write(x_j * 2)[1] + 1, cols=[x]) for run in (fused, plainly)]
    assert_close(*[derivatives(out, [x], 1) for out in results])


@pytest.mark.parametrize(
    "watch",
    [
        lambda step, _: step.register_hook(torch.neg),
        lambda step, _: step.retain_grad(),
        lambda step, out: torch.autograd.grad(out.sum(), step, allow_unused=True),
    ],
)
def test_the_gradient_of_a_step_that_was_fused_is_refused(watch):
    A, (x,) = graph(), leaves((M, 4))
    with pytest.raises(ValueError, match="already fused"):
        sparsa.propagate(A, lambda x_j: watch(x_j, x_j * 2), cols=x)

"""A canary for each private torch call: if one fails on a new torch, mend `torch_internals.py`."""

import ctypes
import sys

import pytest
import torch
from support import run_python
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from sparsa import torch_internals as internals
from sparsa.torch_internals.openmp import openmp_parallel


def _seen_inside(transform, probe):
    seen = []
    transform(lambda x: (seen.append(probe(x)), x.sum())[1])(torch.ones(2))
    return seen[0]


def test_interception_is_noticed():
    assert internals.nothing_intercepts() and not internals.in_dual_level() and not internals.any_autocast()
    assert _seen_inside(torch.func.grad, lambda x: internals.in_transform() and not internals.nothing_intercepts())
    with forward_ad.dual_level():
        assert internals.in_dual_level() and not internals.nothing_intercepts()
    with FlopCounterMode(display=False):
        assert not internals.nothing_intercepts()
    with torch.autocast("cpu"):
        assert internals.any_autocast()


def test_wrappers_are_told_from_memory():
    assert internals.is_plain(torch.ones(1)) and not _seen_inside(torch.vmap, internals.is_plain)
    assert internals.is_plain(_seen_inside(torch.func.grad, internals.structural(internals.unwrapped)))
    assert _seen_inside(torch.func.grad, internals.transform_level) == 1
    assert internals.is_plain(_seen_inside(torch.vmap, internals.under_vmap))
    assert _seen_inside(torch.func.grad, internals.under_vmap) is None
    with pytest.raises(ValueError, match="vmap cannot map"):
        _seen_inside(torch.vmap, internals.unwrapped)


def test_batched_gradients_are_noticed():
    x, seen = torch.ones(2, requires_grad=True), []
    (y := x * 2).register_hook(lambda grad: seen.append(internals.is_transformed(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True]


def test_structural_work_leaves_every_mode():
    with torch.inference_mode(), FlopCounterMode(display=False):
        assert internals.structural(lambda: internals.nothing_intercepts() and not torch.ones(1).is_inference())()


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch may have another OpenMP runtime")
def test_openmp_runs_a_function_on_each_thread():
    calls = []
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)
    openmp_parallel()(ctypes.cast(function, ctypes.c_void_p).value, 7, 2, 0)
    assert calls == [7, 7]


def test_small_accessors():
    x = torch.ones(1)
    assert internals.version_of(x) != internals.version_of(x.add_(1))
    assert internals.parse_to("cpu", torch.half, True) == (torch.device("cpu"), torch.half, True)
    assert [part.tolist() for part in internals.coo_parts(torch.sparse_coo_tensor([[1, 1]], [2, 3]))] == [
        [[1, 1]],
        [2, 3],
    ]
    assert not internals.cuda_allows_tf32() and torch.Tensor in internals.collate_functions


def test_dynamo_is_prepared_when_it_is_imported_later():
    code = """
        import sys, torch, sparsa
        assert "torch._dynamo" not in sys.modules

        class OldFinder:  # it has no find_spec
            def find_module(self, name, path):
                return None

        sys.meta_path.insert(1, OldFinder())
        A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        print(torch.compile(lambda A, x: A @ x, backend="eager", fullgraph=True)(A, torch.ones(2)).tolist())
    """
    assert run_python(code) == "[1.0, 5.0]"


@pytest.mark.full
def test_a_hook_that_raises_stops_only_the_compiling_of_sparsa():
    code = """
        import contextlib, pytest, torch, sparsa
        from sparsa.torch_internals import dynamo_import
        dynamo_import._hooks[:] = [lambda: 1 / 0] * len(dynamo_import._hooks)
        A, x = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]])), torch.ones(2, requires_grad=True)
        (A @ x).sum().backward()
        torch.optim.SGD([x], lr=1).step()
        print(x.tolist(), torch.compile(lambda x: -x, backend="eager", fullgraph=True)(x).tolist())
        with pytest.raises(Exception, match="refused a hook"):
            torch.compile(lambda A, x: A @ x, backend="eager", fullgraph=True)(A, x)
        with contextlib.suppress(RuntimeError):  # it may fail, but may not compute x @ A
            assert torch.compile(lambda A, x: A @ x, backend="eager")(A, x).tolist() == [-2, -10]
    """
    assert run_python(code) == "[-2.0, -2.0] [2.0, 2.0]"


def test_dynamo_stays_out_of_a_function_kept_whole():
    def helper(x):
        return x + torch.compiler.is_dynamo_compiling()

    def whole(x):
        return helper(x)

    internals.keep_whole(whole)
    skipped = torch.compiler.disable(lambda x: whole(x), recursive=False)
    assert torch.compile(lambda x: skipped(x), backend="eager")(torch.zeros(())) == 0


def test_a_guard_notices_whatever_a_kernel_depends_on():
    x, y = torch.ones(2, 2, dtype=torch.complex64), torch.ones(3)
    fits = internals.guard([x, y])
    assert fits(x.clone(), y) and internals.guard([y, None, y])(y, None, y.clone())
    others = [x.T, x[:1], x.conj(), x._neg_view(), x.cdouble(), x.to("meta"), x.clone().requires_grad_(), None]
    others += [torch._efficientzerotensor(2, 2, dtype=x.dtype), torch.nn.Parameter(x, False)]
    assert not any(fits(other, y) for other in others) and not internals.guard([y, None])(y, y)
    for mode in (torch.autocast("cpu"), torch.inference_mode(), FlopCounterMode(display=False)):
        with mode:
            assert not fits(x, y)
    assert not any(_seen_inside(transform, lambda _: fits(x, y)) for transform in (torch.func.grad, torch.vmap))


def test_quick_allocation_and_quick_apply():
    made = internals.empty_on_cpu((2, 3), (3, 1), torch.int16)
    assert (made.shape, made.dtype, made.is_contiguous()) == ((2, 3), torch.int16, True)

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(internals.quick_apply(Twice)(x), x)[0] == 2
    assert internals.is_lazy_zero(torch._efficientzerotensor(1)) and not internals.is_lazy_zero(torch.zeros(1))


def test_an_outer_forward_mode_sees_a_jvp_only_when_it_is_let():
    from sparsa.torch_internals.tangents import outer_tangents

    class Square(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * x)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_forward(*inputs))

        @staticmethod
        def jvp(ctx, tangent):
            with outer_tangents(ctx.saved_tensors) as (x,):
                return 2 * x * tangent

    one = torch.ones(())
    assert torch.func.jvp(lambda x: torch.func.jvp(Square.apply, (x,), (one,))[1], (3 * one,), (one,)) == (6, 2)


def test_a_batched_gradient_can_be_taken_whole():
    from sparsa.torch_internals.batched_gradients import is_batched_gradient, over_batch

    x, grads, seen = torch.ones(2, requires_grad=True), torch.arange(6.0).view(3, 2), []
    y = x * 1
    y.register_hook(lambda grad: is_batched_gradient(grad) and over_batch(lambda g: seen.append(g) or -g, grad, 1))
    assert torch.equal(torch.autograd.grad(y, x, grads, is_grads_batched=True)[0], -grads)
    assert torch.equal(seen[0], grads.T) and not is_batched_gradient(seen[0])

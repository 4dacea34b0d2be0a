"""What is kept between calls: it is found again, it is bounded, and it is never stale."""

import gc
import sys
import weakref

import pytest
import torch
from support import check, dense, skewed

import sparsa
from sparsa.kernels import keeping


@pytest.fixture(autouse=True)
def _empty_cache_and_no_collector():
    """Nothing may wait for the cycle collector, which does not know how large a tensor is."""
    sparsa.clear_cache()
    gc.disable()
    yield
    gc.enable()
    sparsa.set_cache_budget(keeping.DEFAULT_BUDGET)


def _pair(size=200):
    return [sparsa.random((size, size), 0.05) for _ in range(2)]


@pytest.mark.parametrize("derive", [torch.add, torch.matmul, sparsa.kron, lambda A, B: A.tril(), torch.mul])
def test_a_result_is_found_while_the_budget_or_the_user_holds_it(derive):
    A, B = _pair(30)
    watched = weakref.ref(derive(A, B).pattern)
    assert derive(A, B).pattern is watched()
    held = derive(A, B)
    sparsa.set_cache_budget(0)
    assert derive(A, B).pattern is held.pattern
    expected = dense(held)
    del held
    assert watched() is None and keeping.cache.size == 0
    assert torch.equal(dense(derive(A, B)), expected)


def test_the_least_recently_used_go_first():
    A, _ = _pair()
    watched = [weakref.ref(A.tril(k).pattern) for k in range(3)]
    A.tril(0)
    sparsa.set_cache_budget(keeping.cache.size - 1)
    assert [pattern() is not None for pattern in watched] == [True, False, True]


def test_what_a_kept_pattern_comes_to_keep_counts_too():
    A, B = _pair(1000)
    C = A + B
    before = keeping.cache.size
    C.T @ torch.ones(1000)
    assert keeping.cache.size - before >= 2 * 4 * C.nnz  # the transpose's order and columns


def test_a_result_over_the_budget_pushes_out_nothing():
    (A, B), (small, _) = _pair(1000), _pair(10)
    sparsa.set_cache_budget(100_000)
    watched = weakref.ref(small.tril().pattern), weakref.ref((A + B).pattern)
    assert [pattern() is not None for pattern in watched] == [True, False]


def test_a_moving_average_keeps_one_pattern():
    X, B = _pair()
    patterns = [(X := 0.9 * X + 0.1 * B).pattern for _ in range(5)]
    assert all(pattern is patterns[0] for pattern in patterns)


def test_a_long_chain_is_freed_with_its_first_link():
    first = X = sparsa.from_coo([[0, 1], [1, 0]])
    for _ in range(2 * sys.getrecursionlimit()):
        X = X.flip(0)
    watched = weakref.ref(X.pattern)
    del X
    assert watched() is not None
    del first
    assert watched() is None


@pytest.mark.parametrize("budget", [-1, 1.5, "1 GB"])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises((TypeError, ValueError), match="bytes"):
        sparsa.set_cache_budget(budget)


def test_prepared_calls_are_bounded_and_die_with_their_pattern():
    A = skewed(30, 20, 100, 10).requires_grad_()
    for count in range(1, 3 * keeping.MOST_CALLS):
        q, k = torch.ones(30, 1, 4).double(), torch.ones(20, 1, 4).double()
        out = sparsa.attention(A, q, k, k, scale=count).sum() + A.amax(1).sum() + A.softmax(0).prod(1).sum()
        torch.autograd.grad(out + (A @ k[:, 0].requires_grad_()).sum(), A.values)
        torch.autograd.grad((A.T @ (A @ k[:, 0])).square().sum(), A.values, create_graph=True)[0].sum().backward()
    assert len(A.pattern.plans.calls) <= keeping.MOST_CALLS
    watched = weakref.ref(A.pattern.plans), weakref.ref(A.pattern.plans.ids(A.pattern.key([0])))
    del A, out
    assert watched[0]() is None and watched[1]() is None


def test_a_prepared_call_is_never_stale(threads):
    A = skewed(3000, 20, 5000, 10, torch.float32)
    D, x = dense(A), torch.randn(20, 20)
    for count in (1, 2, 1):
        threads(count)
        for operand in (
            x,
            x.T,
            x[:, ::2],
            x[:, :10],
            x._neg_view(),
            x[:1].expand(20, 20),
            x[:, 0],
            x[None],
            x.double(),
        ):
            check(A @ operand, D.to(operand.dtype) @ operand, atol=1e-4, rtol=1e-4)
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                assert (A @ x).dtype == (A.bfloat16() @ x.bfloat16()).dtype == dtype
        x.requires_grad_()
        with torch.no_grad():
            assert not (A @ x).requires_grad
        check(torch.autograd.grad((A @ x).sum(), x)[0], D.sum(0)[:, None].expand(20, 20), atol=1e-3, rtol=1e-4)
        x.requires_grad_(False)
        check(torch.func.jvp(A.matmul, (x,), (x,))[1], D @ x, atol=1e-4, rtol=1e-4)
        with torch.autograd.forward_ad.dual_level():
            out = torch.autograd.forward_ad.unpack_dual(A @ torch.autograd.forward_ad.make_dual(x, x))
            assert torch.equal(out.tangent, out.primal)
    x.data = torch.ones(20, 3)
    check(A @ x, D @ x, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="as many columns"):
        A @ x.resize_(2, 3)
    x.resize_(20, 3).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        A @ x


def _python_calls(call):
    call()
    events = []
    sys.setprofile(lambda frame, event, _: event == "call" and events.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return events[1:]


@pytest.mark.parametrize("size", [60, 5000])
def test_a_warm_call_is_short(size, threads):
    threads(2)
    A, x, index = sparsa.random((size, size), nnz=20 * size), torch.ones(size, 16), torch.arange(0, size, 3)
    for call in (lambda: A @ x, lambda: A.sum(0), lambda: A.softmax(1)):
        assert len(calls := _python_calls(call)) <= 12, calls
    assert len(calls := _python_calls(lambda: A[index])) <= 40, calls

"""torch's transforms across the operation table. Each must give what it gives on the dense oracle."""

import pytest
import torch
from support import KINDS, check, make, matrix
from table import HARD_CASES, Case
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import sparsa


def _dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def _backward(f, x):
    return torch.autograd.grad(f(x := x.clone().requires_grad_()).sum(), x)


def _inference_then_backward(f, x):
    with torch.inference_mode():
        first = f(x)
    return first.clone(), _backward(f, x)


TRANSFORMS = {
    "inference_mode": _inference_then_backward,
    "grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x.cos()),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "dual": _dual,
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x.cos(), -x])),
    "vmap_vmap": lambda f, x: torch.vmap(torch.vmap(f), 1)(torch.stack([x, x.cos()]).expand(3, 2, 2)),
    "vmap_grad": lambda f, x: torch.vmap(func.grad(lambda x: f(x).sum()))(torch.stack([x, x.cos()])),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(f)(x),
    "jacfwd_jacfwd": lambda f, x: func.jacfwd(func.jacfwd(f))(x),
    "jacrev_jacfwd": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "vectorised_jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "checkpoint": lambda f, x: _backward(lambda x: checkpoint(f, x, use_reentrant=False), x),
    "make_fx": lambda f, x: make_fx(f)(x)(x * 1.01),
}


def _of_two_numbers(case, function):
    """`function` with two numbers in and two out, which bend all its operands."""
    generator = torch.Generator().manual_seed(1)
    directions = [torch.randn(*x.shape, 2, dtype=x.dtype, generator=generator) for x in case.inputs]
    mix = torch.randn(case.oracle(*case.inputs).numel(), 2, dtype=torch.float64, generator=generator)
    return lambda t: function(*(x + d @ t.sin() for x, d in zip(case.inputs, directions))).reshape(-1) @ mix


POINT = torch.tensor([0.3, -0.2], dtype=torch.float64)


def _cases(quick, *others):
    """A hard case of each row. Those not named in `quick` wait for the full run."""
    return [
        pytest.param(name, kind, marks=() if name in quick.split() else pytest.mark.full)
        for name, kind in (*HARD_CASES, *others)
    ]


@pytest.mark.parametrize(
    ("name", "kind"),
    _cases(
        "matmul sddmm spspmm attention softmax spmm_amax amax prod add picks",
        *(("attention", "repeats"), ("matmul", "blocked"), ("sddmm", "blocked")),
    ),
)
def test_transforms(name, kind):
    for label, transform in TRANSFORMS.items():
        torch.manual_seed(0)
        case = Case(name, kind)  # a new pattern, so that its plans are first built under this transform
        actual, expected = (transform(_of_two_numbers(case, f), POINT) for f in (case.run, case.oracle))
        torch.testing.assert_close(actual, expected, msg=lambda message, label=label: f"{label}: {message}")


# How the names of the products start. Autocast lowers them, as it does torch's, and nothing else.
PRODUCTS = tuple("mat rmat vecmat spmm spspmm sddmm bs bilinear diagonal_ attention dot_general einsum linear".split())


@pytest.mark.parametrize(("name", "kind"), _cases("matmul sddmm spspmm attention linear sum_first scale_rows"))
def test_autocast(name, kind):
    case, dtype = Case(name, kind, torch.float32), torch.bfloat16 if name.startswith(PRODUCTS) else torch.float32
    inputs = [x.to(dtype).float().requires_grad_() for x in case.inputs]  # so that lowering them loses nothing
    wide = [x.detach().double().requires_grad_() for x in inputs]
    expected = case.oracle(*wide)
    weights = torch.randn_like(expected).to(dtype)
    with torch.autocast("cpu"):
        actual = case.run(*inputs)
        assert actual.dtype == dtype
        inside = torch.autograd.grad(actual, inputs, weights, retain_graph=True, materialize_grads=True)
    outside = torch.autograd.grad(actual, inputs, weights, materialize_grads=True)
    gradients = torch.autograd.grad(expected, wide, weights.double(), materialize_grads=True)
    tolerance = 4 * torch.finfo(dtype).eps
    for ours, theirs in zip((actual, *inside, *outside), (expected, *gradients, *gradients), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["matmul", "sddmm", "spspmm", "sum_first", "softmax", "attention"])
def test_linearize(name):
    case = Case(name, "ragged")
    actual, expected = (func.linearize(_of_two_numbers(case, f), POINT)[1](POINT) for f in (case.run, case.oracle))
    torch.testing.assert_close(actual, expected)


def test_sparse_tensor_as_the_argument():
    A, X = make(KINDS["repeats"]), torch.randn(6, 2, dtype=torch.float64)
    gradient = func.grad(lambda A: (A @ X).sum())(A)
    assert gradient.pattern is A.pattern
    torch.testing.assert_close(gradient.values, X.sum(1)[A.indices[1]])
    check(func.jvp(lambda A: A * 2, (A,), (gradient,))[1], 2 * gradient.to_dense())


def test_torch_vmap_over_a_sparse_tensor_is_refused():
    A = sparsa.from_coo([[0, 1], [1, 0]], torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"sparsa\.vmap"):
        torch.vmap(lambda A: A.sum())(A)
    with pytest.raises(ValueError, match=r"sparsa\.vmap"):
        torch.vmap(lambda x: sparsa.from_dense(x).sum())(torch.ones(3, 2, 2))


def test_a_missing_tangent_is_not_a_zero():
    A, x = matrix([[float("inf"), 1.0]]), torch.tensor([float("inf"), 1.0])
    _, tangent = func.jvp(lambda v: A.with_values(v) @ torch.ones(2), (A.values,), (torch.ones(2),))
    assert tangent.tolist() == [2]
    assert func.jvp(lambda x: matrix([[1.0, 1.0]]) @ x, (x,), (torch.ones(2),))[1].tolist() == [2]

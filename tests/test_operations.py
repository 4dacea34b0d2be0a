"""Each row of the operation table against the dense result."""

import pytest
import torch
from support import DTYPES, check
from table import ALL_CASES, HARD_CASES, TABLE, Case


def _tiered(cases, quick):
    return [pytest.param(*case, marks=[] if case in quick else [pytest.mark.full]) for case in cases]


@pytest.mark.parametrize(("name", "kind"), ALL_CASES)
def test_value_and_gradient(name, kind):
    case = Case(name, kind)
    check(case.result(*case.inputs), case.oracle(*case.inputs))
    inputs = [x.clone().requires_grad_() for x in case.inputs]
    actual, expected = case.run(*inputs), case.oracle(*inputs)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(out, inputs, weights, materialize_grads=True) for out in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("name", "kind"), _tiered(ALL_CASES, HARD_CASES))
def test_gradcheck(name, kind):
    case = Case(name, kind)
    inputs = [x.requires_grad_(x.numel() > 0) for x in case.inputs]
    if any(x.requires_grad for x in inputs):
        assert torch.autograd.gradcheck(case.run, inputs, fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(case.run, inputs, fast_mode=True)
    else:
        assert torch.equal(case.run(*inputs), case.oracle(*inputs))


@pytest.mark.parametrize(("name", "kind"), HARD_CASES)
@pytest.mark.parametrize("backend", ["gpu", "reference"], indirect=True)
def test_other_backends(name, kind, backend):
    test_value_and_gradient(name, kind)


@pytest.mark.full
@pytest.mark.parametrize(("name", "kind"), [case for case in HARD_CASES if TABLE[case[0]].dtypes in ("all", "inexact")])
def test_complex_gradient(name, kind):
    case = Case(name, kind, torch.complex128)
    assert torch.autograd.gradcheck(case.run, [x.requires_grad_() for x in case.inputs], fast_mode=True)


def _accepts(group, dtype):
    is_real, is_complex = dtype.is_floating_point, dtype.is_complex
    return {"all": True, "ordered": not is_complex, "inexact": is_real or is_complex, "real": is_real}[group]


@pytest.mark.parametrize(
    ("name", "kind", "dtype"),
    [
        pytest.param(*case, dtype, marks=[] if case[0] in ("matmul", "add", "sum_first") else [pytest.mark.full])
        for case in HARD_CASES
        for dtype in (torch.bfloat16, torch.complex128, torch.int32)
        if _accepts(TABLE[case[0]].dtypes, dtype)
    ],
    ids=str,
)
def test_dtypes(name, kind, dtype):
    case = Case(name, kind, dtype)
    if dtype == torch.bfloat16:  # sums of quarters are exact, so repeats and ties mean the same in both types
        case.inputs = tuple((4 * x).round() / 4 for x in case.inputs)
    actual, expected = case.run(*case.inputs), case.oracle(*case.inputs)
    assert actual.dtype == expected.dtype
    if dtype == torch.bfloat16:
        expected = case.oracle(*(x.double() for x in case.inputs))
        # Each element may be off by a rounding of the sum of its own terms' sizes.
        sizes = torch.maximum(expected.abs(), case.oracle(*(x.double().abs() for x in case.inputs)).abs())
        bound = 2 * torch.finfo(dtype).eps * sizes.clamp(max=expected.abs().max())
        assert ((actual.double() - expected).abs() <= bound).all()
    else:
        torch.testing.assert_close(actual, expected)


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["matmul", "sddmm", "spspmm", "add"])
def test_every_dtype(name, dtype):
    case = Case(name, "repeats", torch.bool if dtype == torch.bool else torch.uint8)
    actual = case.run(*(x.to(dtype) for x in case.inputs))
    assert actual.dtype == dtype
    assert torch.equal(actual, case.oracle(*(x.long() for x in case.inputs)).to(dtype))

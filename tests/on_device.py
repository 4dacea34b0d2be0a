"""The operation table on a GPU, or else on the stand-in. `test_gpu.py` runs this file in a process of its own."""

import pytest
import torch
from table import HARD_CASES, TABLE, Case

from gpu_check import checks, standin

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else standin.install()
# These check the caller's indices, or find anew how many entries there are, on every call.
SELECTIONS = {"squeeze", "item", "slices", "last", "picks", "pairs", "index_select", "unbind"}


def _moved(case):
    case.operands = [x.to(DEVICE) for x in case.operands]
    return [x.to(DEVICE) for x in case.inputs]


@pytest.mark.parametrize(("name", "kind"), HARD_CASES)
def test_table(name, kind):
    case = Case(name, kind)
    inputs = [x.clone().requires_grad_() for x in case.inputs]
    expected = case.oracle(*inputs)
    weights = torch.randn_like(expected)
    expected = expected, *torch.autograd.grad(expected, inputs, weights, materialize_grads=True)
    inputs, weights = [x.requires_grad_() for x in _moved(case)], weights.to(DEVICE)
    for _ in range(2):
        with checks.waits(DEVICE) as found:
            actual = case.run(*inputs)
            actual = actual, *torch.autograd.grad(actual, inputs, weights, materialize_grads=True)
        assert all(x.device == DEVICE for x in actual)
        torch.testing.assert_close([x.cpu() for x in actual], expected)
    assert name in SELECTIONS or not found, "\n".join(found)


@pytest.mark.parametrize("dtype", [torch.int32, torch.complex128], ids=str)
@pytest.mark.parametrize(("name", "kind"), [case for case in HARD_CASES if TABLE[case[0]].dtypes == "all"])
def test_table_in_other_types(name, kind, dtype):
    case = Case(name, kind, dtype)
    expected, inputs = case.oracle(*case.inputs), _moved(case)
    torch.testing.assert_close(case.run(*inputs).cpu(), expected)
    with checks.waits(DEVICE) as found:
        case.run(*inputs)
    assert name in SELECTIONS or not found, "\n".join(found)

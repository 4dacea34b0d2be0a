"""The operation table itself: a row that compares zeros with zeros checks nothing."""

import pytest
import torch
from table import TABLE, Case, kinds_for

READ_ONLY_POSITIONS = "outer_sum", "extract"  # of their first operand


@pytest.mark.parametrize("name", TABLE)
def test_no_oracle_or_gradient_is_all_zeros(name):
    for kind in kinds_for(name):
        if kind == "empty":
            continue
        torch.manual_seed(0)  # the operands that the table's other tests get
        case = Case(name, kind)
        inputs = [x.clone().requires_grad_() for x in case.inputs]
        expected = case.oracle(*inputs)
        gradients = torch.autograd.grad(expected, inputs[name in READ_ONLY_POSITIONS :], torch.randn_like(expected))
        assert all((x.abs() > 1e-4).any() for x in (expected, *gradients)), kind

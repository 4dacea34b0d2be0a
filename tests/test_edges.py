"""Extreme sizes, steps and values."""

import math

import pytest
import torch
from support import matrix

import sparsa


def test_sizes_whose_sum_overflows_are_refused():
    with pytest.raises(ValueError, match="node counts"):
        sparsa.pool(torch.ones(3, 2), [2**63 - 1, 2**63 - 1, 5])


def test_reductions_over_nothing():
    assert sparsa.from_coo([[0, 1]], torch.ones(2, 0), (3, 0)).prod(1).tolist() == [1, 1, 1]
    for name in ("prod", "mean"):
        with pytest.raises(sparsa.SparseEfficiencyError, match="size 0"):
            getattr(sparsa.eye(2, 0), name)(1, sparse=True)


def test_an_infinite_extreme_takes_the_gradient():
    A = matrix([[1, math.inf, -math.inf, math.inf]]).requires_grad_()
    (out := torch.cat([A.amax(1), A.reduce("min", 1)])).backward(torch.ones(2))
    assert (out.tolist(), A.values.grad.tolist()) == ([math.inf, -math.inf], [0, 0.5, 1, 0.5])


@pytest.mark.parametrize("step", [10**20, -(10**20)])
def test_huge_steps(step):
    A = sparsa.from_coo([[0, 1]], [[1.0, 2], [3, 4]])
    assert (A[:, 1::step].to_dense().tolist(), A[1::step].to_dense().tolist()) == ([[2], [4]], [[3, 4]])
    assert A.select_entries(slice(1, None, step)).values.tolist() == [[3, 4]]


def test_extracted_values_have_memory_of_their_own():
    for n in (1, 3):
        D = torch.ones(1, 1)
        assert sparsa.extract(sparsa.eye(n), D).values.mul_(2).tolist() == [2] * n and D == 1


def test_expanded_operands_are_not_copied():
    huge, twos = sparsa.from_coo([[5], [7]], shape=(10**12, 10**12)), torch.tensor(2.0).expand(10**12)
    results = sparsa.extract(huge, twos[:, None]), sparsa.outer_sum(huge, twos, twos), huge * twos
    assert [result.values.tolist() for result in results] == [[2], [4], [2]]


def test_integer_repeats_wrap_as_the_dense_tensor_does():
    A = sparsa.from_coo([[0, 0]], torch.full((2,), 30_000, dtype=torch.int16))
    assert A.sum() == A.to_dense().sum() == -5536


def test_odd_arguments_name_their_fault():
    A = sparsa.eye(2)
    with pytest.raises(IndexError, match=r"2\*\*63"):
        A[torch.tensor([2**64 - 1], dtype=torch.uint64)]
    for call in (lambda: A.sum(dtype="x"), lambda: A.softmax(1, torch.float8_e4m3fn), lambda: A.bool() - A.bool()):
        with pytest.raises(TypeError):
            call()

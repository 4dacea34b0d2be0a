"""`sparsa.vmap` against a loop over the items."""

import pytest
import torch
from support import KINDS, Kind, check, dense, make, numbers
from table import TABLE, Case
from torch import func

import sparsa
from sparsa.kernels import cpu


@pytest.mark.parametrize("name", [name for name in TABLE if TABLE[name].maps and not name.startswith("diagonal_")])
def test_every_operation(name):
    cases = [Case(name, "hybrid" if TABLE[name].only == "hybrid" else "repeats") for _ in range(3)]
    for case, count in zip(cases, (9, 0, 5)):
        case.operands[0] = case.operands[0].select_entries(slice(count))
    expected = torch.stack([dense(TABLE[name].run(*case.operands)) for case in cases])
    check(sparsa.vmap(TABLE[name].run)(*map(torch.stack, zip(*(case.operands for case in cases)))), expected)
    shared = cases[0].operands[1:]
    expected = torch.stack([dense(TABLE[name].run(case.operands[0], *shared)) for case in cases])
    batch = sparsa.stack([case.operands[0] for case in cases])
    check(sparsa.vmap(TABLE[name].run, (0, *[None] * len(shared)))(batch, *shared), expected)


def _loss(A, x, w):
    h = torch.tanh((A * w[0, 0]) @ (x @ w))
    return (A.T @ h).square().sum() + (A * A).sum()


def test_per_sample_gradients():
    A, x, w = make(KINDS["ragged"]), numbers((3, 6, 2)), numbers((2, 5))
    for transform in (lambda f: func.grad(f, (1, 2)), lambda f: func.jacfwd(f, 2), lambda f: func.hessian(f, 2)):
        actual = sparsa.vmap(transform(_loss), (0, 0, None))(A, x, w)
        torch.testing.assert_close(actual, torch.vmap(transform(_loss), (0, 0, None))(A.to_dense(), x, w))
    by_item = sparsa.vmap(func.grad(_loss), (0, 0, None))(A, x, w)
    expected = torch.vmap(func.grad(_loss), (0, 0, None))(A.to_dense(), x, w)
    torch.testing.assert_close(by_item.values, expected[tuple(A.indices)])


def test_gradient_through_vmap():
    A, x, w = make(KINDS["ragged"]), numbers((3, 6, 2)), numbers((2, 5))
    inputs = [t.requires_grad_() for t in (A.values, x, w)]
    assert torch.autograd.gradcheck(lambda v, x, w: sparsa.vmap(_loss, (0, 0, None))(A.with_values(v), x, w), inputs)
    gradient = func.grad(lambda w: sparsa.vmap(_loss, (0, 0, None))(A.detach(), x, w).sum())(w)
    torch.testing.assert_close(
        gradient, func.grad(lambda w: torch.vmap(_loss, (0, 0, None))(A.to_dense(), x, w).sum())(w)
    )


@pytest.mark.parametrize("outer", [(0, 0), (0, None), (None, 0), (1, 1)])
@pytest.mark.parametrize("inner", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("both_sparse", [False, True])
def test_nesting(outer, inner, both_sparse):
    def batch(side):
        sizes = [3] * (inner[side] is not None) + [4, 4]
        return sizes if outer[side] is None else [*sizes[: outer[side]], 2, *sizes[outer[side] :]]

    A = make(Kind(batch(0), nnz=30))
    B = make(Kind(batch(1), nnz=30)) if both_sparse else numbers(batch(1))
    f = lambda a, b: (a @ b) * b  # noqa: E731
    check(sparsa.vmap(sparsa.vmap(f, inner), outer)(A, B), torch.vmap(torch.vmap(f, inner), outer)(dense(A), dense(B)))


def test_dimensions_and_sizes():
    A, x = make(KINDS["ragged"]), numbers((1, 6))
    check(sparsa.vmap(lambda A, x: A @ x)(A, x), A.to_dense() @ x[0])
    check(sparsa.vmap(lambda A: A * 2, 2, 1)(A), 2 * A.to_dense().movedim(2, 1))
    out = sparsa.vmap(lambda item: {"sum": item["A"].sum()}, ({"A": 0, "n": None},))({"A": A, "n": 3})
    check(out["sum"], A.to_dense().sum((1, 2)))
    hybrid = make(KINDS["hybrid"])
    check(sparsa.vmap(lambda A: A @ x[0], -1)(hybrid), (hybrid.to_dense().movedim(-1, 0) @ x[0]))
    with pytest.raises(ValueError, match=r"\[3, 2\]"):
        sparsa.vmap(lambda A, x: A @ x)(A, numbers((2, 6)))


def test_mapped_values_of_one_pattern():
    A, values = make(KINDS["repeats"]), numbers((3, 14))
    check(sparsa.vmap(A.with_values)(values), torch.stack([A.with_values(v).to_dense() for v in values]))
    check(sparsa.vmap(lambda d: sparsa.diag(d) @ A)(values[:, :4]), values[:, :4, None] * A.to_dense())


def test_values_of_an_item():
    equal = sparsa.stack([make(KINDS["repeats"]) for _ in range(3)])
    check(sparsa.vmap(lambda A: A.values.mean())(equal), equal.values.view(3, -1).mean(1))
    check(sparsa.vmap(lambda A: A.with_values(A.values.exp()))(equal), equal.with_values(equal.values.exp()).to_dense())
    for read in (lambda A: A.values, lambda A: A.indices, lambda A: A.csr()[0]):
        with pytest.raises(ValueError, match="vmap"):
            sparsa.vmap(read)(make(KINDS["ragged"]))


def test_one_launch(monkeypatch):
    launches, spmm = [], cpu.spmm

    def counted(*arguments):
        launch = spmm(*arguments)
        return lambda *tensors: launches.append(launch(*tensors))

    monkeypatch.setattr(cpu, "spmm", counted)
    sparsa.vmap(lambda A, x: A @ x)(make(Kind((50, 4, 6), nnz=200)), numbers((50, 6, 3)))
    assert len(launches) == 1

import pytest
import torch
from support import KINDS, Kind, make, run_python
from table import HARD_CASES, Case
from torch import func

import sparsa
from sparsa.kernels import plans


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _value_and_gradients(f, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    out = f(*inputs)
    return out, torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)


@pytest.mark.full
@pytest.mark.parametrize(("name", "kind"), HARD_CASES)
def test_every_operation(name, kind):
    case = Case(name, kind)
    compiled = torch.compile(case.run, backend="aot_eager")
    torch.testing.assert_close(*(_value_and_gradients(f, case.inputs) for f in (compiled, case.oracle)))


WHOLE = """matmul matvec rmatmul matmul_broadcast sddmm softmax attention outer_sum spmm_mean spmm_amax scale_rows
    scale sum_first mean amax mT tanh add_itself sub_dense to_dense dot_general linear bspmm bsddmm extract
    var log_softmax""".split()


@pytest.mark.parametrize("name", WHOLE)
def test_without_graph_breaks(name):
    case = Case(name, "hybrid" if name in ("bspmm", "bsddmm") else "coalesced")
    compiled = torch.compile(case.run, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(_value_and_gradients(f, case.inputs) for f in (compiled, case.oracle)))


@pytest.mark.full
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.hessian])
@pytest.mark.parametrize("name", ["matmul", "sddmm", "attention"])
def test_compiled_transforms(name, transform):
    case = Case(name, "coalesced")
    compiled = torch.compile(transform(case.run), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*case.inputs), transform(case.oracle)(*case.inputs))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_operands_are_not_swapped(fullgraph):
    def f(A, x):
        return A @ x, x @ A, torch.matmul(A, x), x.matmul(A), A - x, x - A, (A / x).to_dense(), (2 * A).to_dense()

    A, x = make(Kind((4, 4), order="sorted")), torch.randn(4, 4, dtype=torch.float64)
    torch.testing.assert_close(torch.compile(f, backend="eager", fullgraph=fullgraph)(A, x), f(A.to_dense(), x))


def test_indices_are_validated_inside_a_graph():
    f = torch.compile(lambda i, v, x: sparsa.from_coo(i, v, (3, 3)) @ x, backend="aot_eager", fullgraph=True)
    values, x = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 10.0, 100.0])
    assert f(torch.tensor([[0, 2], [1, 0]]), values, x).tolist() == [10, 0, 2]
    assert f(torch.tensor([[1, 1], [2, 0]]), values, x).tolist() == [0, 102, 0]  # no plan outlives its indices
    with pytest.raises(IndexError, match="outside shape"):
        f(torch.tensor([[0, 3], [1, 0]]), values, x)


@pytest.mark.full
def test_inductor_reuses_plans(monkeypatch):
    A, x = make(KINDS["repeats"], torch.float32), torch.randn(6, 4)
    f = torch.compile(lambda v, x: (A.with_values(v * 2) @ x).relu(), fullgraph=True)
    expected = _value_and_gradients(lambda v, x: (A.with_values(v * 2).to_dense() @ x).relu(), (A.values, x))
    torch.testing.assert_close(_value_and_gradients(f, (A.values, x)), expected)
    monkeypatch.setattr(plans.Plans, "__init__", lambda *_, **__: pytest.fail("planned again"))
    torch.testing.assert_close(_value_and_gradients(f, (A.values, x)), expected)


def test_export_keeps_gradients():
    class Layer(torch.nn.Module):
        def forward(self, v, x):
            return A.with_values(v) @ x

    A, x = make(KINDS["repeats"]), torch.randn(6, 2, dtype=torch.float64)
    exported = torch.export.export(Layer(), (A.values.clone(), x)).module()
    torch.testing.assert_close(*(_value_and_gradients(f, (A.values, x)) for f in (exported, Layer())))


def test_modules():
    layer, x = sparsa.nn.SparseLinear(make(KINDS["coalesced"], torch.float32), blocksize=2), torch.randn(3, 6)
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.full
def test_what_loads_on_first_use_is_there_for_a_saved_program_and_a_trace(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, values, x):
            return A.with_values(values) @ x

    A = sparsa.eye(2)
    torch.export.save(torch.export.export(Layer(), (torch.ones(2), torch.ones(2))), tmp_path / "layer.pt2")
    code = """
        import sys, torch, sparsa
        assert not {"sparsa.io", "sparsa.nn", "numba", "scipy", "torch._dynamo"} & set(sys.modules)
        values, x = torch.tensor([2.0, 3], requires_grad=True), torch.tensor([5.0, 7])
        torch.export.load(sys.argv[1]).module()(values, x).sum().backward()
        A = sparsa.eye(2)
        traced = torch.compile(lambda x: sparsa.propagate(A, torch.neg, cols=x), backend="eager", fullgraph=True)
        print(values.grad.tolist(), traced(x).tolist())
    """
    assert run_python(code, tmp_path / "layer.pt2") == "[5.0, 7.0] [-5.0, -7.0]"

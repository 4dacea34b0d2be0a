"""`sparsa.pyg`: what an accelerated model keeps, and the conversions."""

import copy
import gc
import pickle
import re
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch
from pyg_layers import Own, graph, product, states
from test_pyg_layers import METADATA, NODES, assert_unchanged, inputs, multigraph, outputs_and_gradients
from test_pyg_layers import float64 as float64
from torch_geometric import EdgeIndex, nn
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.utils import to_torch_csr_tensor

import sparsa
from sparsa import pyg

pytestmark = pytest.mark.usefixtures("float64")
full = pytest.mark.full


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.SAGEConv(4, 4), nn.GraphConv(4, 4)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


def unit_gcn(**options):
    layer = nn.GCNConv(1, 1, bias=False, **options)
    torch.nn.init.ones_(layer.lin.weight)
    return pyg.accelerate(layer)


@pytest.mark.parametrize(
    ("flow", "expected"), [("source_to_target", [1, 5.707, 37.993]), ("target_to_source", [62.151, 75.711, 100])]
)
def test_gcn_follows_the_flow(flow, expected):
    layer = unit_gcn(flow=flow)
    out = layer(torch.tensor([[1.0], [10], [100]]), torch.tensor([[0, 0, 1], [1, 2, 2]]))
    assert out.flatten().tolist() == pytest.approx(expected, abs=1e-3)
    assert states(layer) == {"fused"}


def test_edge_weights_count_and_get_gradients():
    layer, weights = unit_gcn(normalize=False), torch.tensor([2.0, 3], requires_grad=True)
    out = layer(torch.tensor([[1.0], [10], [100]]), torch.tensor([[0, 1], [2, 2]]), weights)
    out.sum().backward()
    assert (out.flatten().tolist(), weights.grad.tolist(), states(layer)) == ([0, 0, 32], [1, 10], {"fused"})


def test_a_maximum_of_zero_keeps_its_whole_gradient():
    x = torch.tensor([[0.0], [-1], [5]], requires_grad=True)
    pyg.accelerate(nn.SimpleConv("max"))(x, torch.tensor([[0, 1], [2, 2]])).sum().backward()
    assert x.grad.flatten().tolist() == [1, 0, 0]


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_bipartite_inputs(flow):
    x, edges = (torch.randn(NODES, 4), torch.randn(NODES + 3, 4)), multigraph()
    assert states(assert_unchanged(Own(product, flow=flow), x, edges)) == {"fused"}


def test_a_size_with_no_features_for_the_targets():
    x, edges = graph()
    assert states(assert_unchanged(nn.SAGEConv(4, 4), (x, None), edges, size=(NODES, NODES + 5))) == {"fused"}


@pytest.mark.parametrize(
    "aggr",
    [
        "max",
        "softmax",
        "median",
        *(pytest.param(name, marks=full) for name in ("mean", "min", "mul", "var", "std", "powermean")),
        pytest.param(["sum", "mean", "min", "max", "mul", "std"], marks=full),
        pytest.param(nn.aggr.VarAggregation(semi_grad=True), marks=full),
        pytest.param(nn.aggr.SoftmaxAggregation(semi_grad=True), marks=full),
        pytest.param(nn.aggr.VariancePreservingAggregation(), marks=full),
        pytest.param(nn.aggr.AttentionalAggregation(torch.nn.Linear(4, 1)), marks=full),
        pytest.param(nn.aggr.DeepSetsAggregation(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), marks=full),
        pytest.param(nn.aggr.LSTMAggregation(4, 4), marks=full),
        pytest.param(nn.aggr.SortAggregation(2), marks=full),
    ],
    ids=str,
)
def test_aggregations(aggr):
    x, edges = graph()
    edges[1, 0] = 0  # PyG's median fails if the first node has no edge
    assert_unchanged(Own(product, aggr=aggr).double(), x, edges[:, edges[1].argsort()])


def test_the_input_may_be_written_to_afterwards():
    class Residual(Own):
        def forward(self, x, edge_index):
            x = x.clone()
            x += self.propagate(edge_index, x=x)
            return x

    assert states(assert_unchanged(Residual(product), *graph())) == {"fused"}


@pytest.mark.parametrize("layer", [nn.TransformerConv, pytest.param(nn.GATConv, marks=full)])
def test_attention_weights_with_dropout(layer):
    assert_unchanged(layer(4, 3, heads=2, dropout=0.3), *graph(), return_attention_weights=True)


@pytest.mark.parametrize("order", [None, "col", pytest.param("row", marks=full)])
@pytest.mark.parametrize("layer", [nn.GCNConv, nn.GraphConv, pytest.param(nn.TransformerConv, marks=full)])
def test_edge_index_class(layer, order):
    x, edges = graph()
    edges = EdgeIndex(edges, sparse_size=(NODES, NODES))
    fast = assert_unchanged(layer(4, 4), x, edges.sort_by(order)[0] if order else edges)
    assert states(fast) == {"fused"} or (layer, order) == (nn.GraphConv, "col")  # PyG has its own product for that


def test_int32_indices():
    (x, edges), layer = graph(), nn.SAGEConv(4, 4)
    fast = pyg.accelerate(copy.deepcopy(layer))
    torch.testing.assert_close(outputs_and_gradients(fast, x, edges.int()), outputs_and_gradients(layer, x, edges))
    assert states(fast) == {"fused"}


def test_graphs_with_no_edges():
    assert_unchanged(nn.GATConv(4, 4, add_self_loops=False), torch.randn(3, 4), torch.zeros(2, 0, dtype=torch.long))


@pytest.mark.parametrize(
    "write",
    [
        lambda edges: edges.copy_(multigraph()),
        lambda edges: edges.data.copy_(multigraph()),
        lambda edges: edges.numpy().__setitem__((0, 7), 0),
    ],
)
def test_a_changed_edge_index_is_never_missed(write):
    (x, edges), model = graph(), Stack()
    fast = pyg.accelerate(copy.deepcopy(model))
    before = fast(x, edges)
    write(edges)
    assert not torch.allclose(before, model(x, edges))
    torch.testing.assert_close(fast(x, edges), model(x, edges))


def test_cached_keeps_the_first_graph():
    (x, edges), layer = graph(), pyg.accelerate(nn.GCNConv(4, 4, cached=True))
    assert torch.equal(layer(x, edges), layer(x, multigraph()))


def test_patterns_are_shared_by_contents_and_not_kept_for_ever():
    from sparsa.pyg.patterns import pattern_of

    edges = multigraph()
    first = pattern_of(edges, (NODES, NODES))
    assert pattern_of(edges.clone(), (NODES, NODES)) is first
    first = weakref.ref(first)
    for _ in range(200):
        pattern_of(multigraph(), (NODES, NODES))
    gc.collect()
    assert first() is None
    last = weakref.ref(pattern_of(edges, (NODES, NODES)))
    assert last() is not None
    sparsa.clear_cache()
    assert last() is None


@pytest.mark.parametrize("bad", [NODES, -1])
def test_bad_indices_raise_pygs_own_error(bad):
    x, edges = graph()
    edges[0, 3] = bad
    with pytest.raises(IndexError, match="Please ensure that all indices in 'edge_index'"):
        pyg.accelerate(Stack())(x, edges)


def test_hooks_run_and_see_tensors():
    (x, edges), model, seen = graph(), Stack(), []
    model.first.register_propagate_forward_pre_hook(lambda _, given: (given[0].flip(0), *given[1:]))
    model.first.register_propagate_forward_hook(lambda _, given, out: 2 * out)
    model.second.register_message_forward_hook(lambda _, given, out: seen.append(type(out)) or out + 1)
    report = pyg.report(assert_unchanged(model, x, edges))
    assert seen == [torch.Tensor] * 2
    assert (report["second"].state, "hook" in str(report["second"])) == ("not fused", True)


def test_explainers():
    (x, edges), model = graph(), Stack()
    fast, masks = pyg.accelerate(copy.deepcopy(model)), []
    for each in (model, fast):
        torch.manual_seed(0)
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(each, GNNExplainer(epochs=3), "model", config, "attributes", "object")
        masks.append(explainer(x, edges, index=2).edge_mask)
    torch.testing.assert_close(*masks)
    assert states(fast) == {"fused"}
    assert states(assert_unchanged(model, x, edges)) == {"fused"}  # accelerated after it was explained


@pytest.mark.parametrize("convert", [nn.to_hetero, pytest.param(lambda *x: nn.to_hetero_with_bases(*x, 2), marks=full)])
def test_to_hetero_before_and_after(convert):
    given, model = inputs(), Stack()
    arguments = given["x_dict"], given["edge_dict"]
    plain, fast = convert(model, METADATA), convert(pyg.accelerate(copy.deepcopy(model)), METADATA)
    fast.load_state_dict(plain.state_dict())
    torch.testing.assert_close(fast(*arguments), plain(*arguments))
    assert states(fast) == states(assert_unchanged(plain, *arguments))
    assert states(fast) == {"fused" if convert is nn.to_hetero else "not fused"}


def test_copies_stay_accelerated_and_other_models_are_untouched():
    (x, edges), model, other = graph(), Stack(), Stack()
    classes = {cls: dict(vars(cls)) for cls in (nn.MessagePassing, nn.SAGEConv)}
    expected, keys, text = model(x, edges), list(model.state_dict()), repr(model)
    assert pyg.accelerate(pyg.accelerate(model)) is model
    model(x, edges)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert states(each) == {"not run"}
        torch.testing.assert_close(each(x, edges), expected)
        assert (states(each), list(each.state_dict()), repr(each)) == ({"fused"}, keys, text)
    other(x, edges)
    assert states(other) == {"not accelerated"}
    assert all(vars(cls)[name] is value for cls, before in classes.items() for name, value in before.items())


def test_layers_that_cannot_be_helped_say_why():
    (x, edges), layer = graph(), nn.SAGEConv(4, 4)
    assert "node_dim" in str(pyg.report(assert_unchanged(layer, torch.stack([x, x]), edges)))
    adjacency, fast = to_torch_csr_tensor(edges, size=NODES), pyg.accelerate(copy.deepcopy(layer))
    torch.testing.assert_close(fast(x, adjacency), layer(x, adjacency))
    assert "sparse" in str(pyg.report(fast))
    assert "cumsum" in str(pyg.report(assert_unchanged(Own(lambda _, x_i, x_j: x_j.cumsum(1) * x_i), x, edges)))


def test_decomposed_layers():
    assert states(assert_unchanged(nn.GCNConv(4, 4, decomposed_layers=2), *graph())) == {"fused"}


@full
def test_compile_and_script_still_work():
    (x, edges), model = graph(), Stack()
    fast = pyg.accelerate(copy.deepcopy(model))
    torch.testing.assert_close(torch.compile(fast, fullgraph=True, backend="aot_eager")(x, edges), model(x, edges))
    assert "whole graph" in str(pyg.report(fast))
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(fast, backend="aot_eager")(x, edges), model(x, edges))
    assert states(fast) == {"fused"}
    exported = torch.export.export(fast, (x, edges)).module()
    torch.testing.assert_close(exported(x, edges.flip(0)), model(x, edges.flip(0)))
    torch.testing.assert_close(torch.jit.trace(fast, (x, edges))(x, edges.flip(0)), model(x, edges.flip(0)))
    torch.testing.assert_close(torch.jit.script(fast)(x, edges), model(x, edges))


@full
def test_second_derivatives_transforms_and_autocast():
    (x, edges), layer = graph(), nn.GATv2Conv(4, 2, heads=2)
    fast = pyg.accelerate(copy.deepcopy(layer))

    def results(model):
        def loss(x):
            return model(x, edges).square().sum()

        with torch.inference_mode():
            inferred = model(x, edges.clone())
        product = torch.autograd.functional.hvp(loss, x, x)
        return inferred, product, torch.func.grad(loss)(x), torch.vmap(loss)(torch.stack([x, -x]))

    torch.testing.assert_close(results(fast), results(layer))
    exact = layer(x, edges)
    with torch.autocast("cpu"):
        ours, theirs = (each.float()(x.float(), edges) for each in (fast, layer))
    assert ours.dtype == theirs.dtype
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.parametrize(
    "layer", [nn.GATv2Conv, *(pytest.param(x, marks=full) for x in (nn.GATConv, nn.TransformerConv))]
)
def test_attention_makes_nothing_larger_than_edges_by_heads(layer):
    nodes, count, heads = 20, 2000, 4
    edges, attr = torch.randint(nodes, (2, count)), torch.randn(count, 3)
    fast = pyg.accelerate(layer(4, 8, heads=heads, edge_dim=3))
    with torch.profiler.profile(profile_memory=True) as profile:
        fast(torch.randn(nodes, 4), edges, attr).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events() if event.name.startswith("aten::")) // 8
    assert count <= largest <= (count + nodes) * heads


def test_private_names_of_pyg_and_torch():
    from sparsa.pyg import internals
    from sparsa.torch_internals.modules import has_hooks

    for register in ("message_forward_pre", "message_forward", "aggregate_forward_pre", "aggregate_forward"):
        layer = Own(product)
        assert not internals.has_message_hooks(layer)
        getattr(layer, f"register_{register}_hook")(print)
        assert internals.has_message_hooks(layer)
    for register in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        module = nn.SumAggregation()
        assert not has_hooks(module)
        getattr(module, f"register_{register}_hook")(print)
        assert has_hooks(module)
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert has_hooks(nn.SumAggregation())
    assert sorted(internals.argument_names(Own(product), "propagate")) == ["x_i", "x_j"]
    assert "alpha_i" in internals.argument_names(nn.GATConv(4, 4), "edge_updater")


@pytest.mark.parametrize("has_loops", [True, False])
def test_the_quicker_preparation_of_large_graphs(has_loops, monkeypatch):
    monkeypatch.setattr("sparsa.pyg.preparation.LEAST_EDGES", 1)
    x, edges = graph()
    edges = edges if has_loops else edges[:, edges[0] != edges[1]]
    assert_unchanged(nn.GATv2Conv(4, 3, heads=2, edge_dim=3), x, edges, torch.randn(edges.shape[1], 3))
    assert_unchanged(nn.GCNConv(4, 6), x, edges, torch.rand(edges.shape[1]))
    with pyg.preparation.Preparation():
        assert torch.arange(5)[torch.tensor([-1, 2])].tolist() == [4, 2]
        assert edges[:, torch.ones(edges.shape[1], dtype=torch.bool)].data_ptr() != edges.data_ptr()


def test_accelerate_refuses_what_is_no_module():
    with pytest.raises(TypeError, match="Module"):
        pyg.accelerate(nn.GCNConv)


@full
def test_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", "pyg_model.py --nodes 500 --epochs 20".split())
    runpy.run_path(str(Path(__file__).parent.parent / "examples/pyg_model.py"), run_name="__main__")
    figures = re.findall(r"([\d.]+) MB .* accuracy: ([\d.]+)", capsys.readouterr().out)
    (their_memory, theirs), (our_memory, ours) = ([float(figure) for figure in line] for line in figures)
    assert ours == theirs > 60
    assert our_memory < their_memory / 4

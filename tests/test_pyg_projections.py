"""Accelerated layers against PyG's own, on graphs whose last nodes receive nothing and matter to no loss."""

import copy

import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, GINConv, SAGEConv

import sparsa
from sparsa.pyg import preparation, projections


@pytest.fixture(autouse=True)
def _every_graph_is_large(monkeypatch):
    monkeypatch.setattr(preparation, "LEAST_FEATURES", 1)
    monkeypatch.setattr(projections, "_ROWS_AT_ONCE", 3)


def operands(targets=12, width=4):
    edges = torch.stack([torch.randint(20, (40,)), torch.randint(7, (40,))])
    return [torch.randn(size, dtype=torch.float64).requires_grad_() for size in ((20, 4), (targets, width))], edges


def is_shortened(out):
    nodes = [out.grad_fn]
    for node in nodes:
        nodes += [before for before, _ in node.next_functions if before is not None]
    return any("Projection" in type(node).__name__ for node in nodes)


def compare(layer, inputs, call, rows=(0, 3, 9, None)):
    layer = layer.double()
    rivals = layer, sparsa.pyg.accelerate(copy.deepcopy(layer))
    for used in rows:
        outs = [call(each) for each in rivals]
        scale = torch.randn_like(outs[0][:used])
        grads = [
            torch.autograd.grad(out[:used], [*inputs, *each.parameters()], scale) for out, each in zip(outs, rivals)
        ]
        torch.testing.assert_close(*zip(outs, grads))
    return outs[1]


LAYERS = {
    "SAGE": lambda: SAGEConv(4, 3),
    "SAGE sum": lambda: SAGEConv(4, 3, aggr="sum", bias=False),
    "GCN": lambda: GCNConv(4, 3),
    "GIN": lambda: GINConv(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU(inplace=True))),
    "GAT": lambda: GATConv(4, 3),
}


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_outputs_and_gradients_are_pygs(build):
    (x, _), edges = operands()
    assert is_shortened(compare(build(), [x], lambda layer: layer(x, edges)))


def test_two_sides_and_normalised_results():
    pair, edges = operands(width=6)
    assert is_shortened(compare(SAGEConv((4, 6), 3), pair, lambda layer: layer(tuple(pair), edges, (20, 12))))
    compare(SAGEConv(4, 3, normalize=True), pair[:1], lambda layer: layer((pair[0], pair[0][:8]), edges))


def test_second_derivatives_reach_rows_whose_gradient_is_zero():
    (x, _), edges = operands()
    layer = sparsa.pyg.accelerate(SAGEConv(4, 2).double())
    names, grad = (
        [name for name, _ in layer.named_parameters()],
        torch.randn(20, 2).double() * (torch.arange(20) < 3)[:, None],
    )

    def call(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters)), (x, edges))

    assert is_shortened(call(x, *layer.parameters()))
    assert torch.autograd.gradgradcheck(call, (x, *layer.parameters()), grad.requires_grad_(), fast_mode=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_may_be_batched():
    (x, _), edges = operands()
    layer = SAGEConv(4, 2).double()
    rivals = layer, sparsa.pyg.accelerate(copy.deepcopy(layer))
    outs, grads = [each(x, edges) for each in rivals], torch.randn(3, 20, 2).double()
    found = [torch.vmap(lambda g, out=out: torch.autograd.grad(out, x, g, retain_graph=True))(grads) for out in outs]
    torch.testing.assert_close(*found)


def test_a_wrong_width_is_reported_as_before():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        sparsa.pyg.accelerate(SAGEConv(4, 3))(torch.randn(20, 5), operands()[1])

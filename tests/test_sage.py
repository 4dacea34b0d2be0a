"""An accelerated `SAGEConv` against PyG's own, on graphs whose last nodes receive nothing and matter to no loss."""

import copy

import pytest
import torch
from torch_geometric.nn import SAGEConv

import sparsa


def operands(targets=12, width=4):
    edges = torch.stack([torch.randint(20, (40,)), torch.randint(7, (40,))])
    return [torch.randn(size, dtype=torch.float64).requires_grad_() for size in ((20, 4), (targets, width))], edges


def is_shortened(out):
    return "Sage" in type(out.grad_fn).__name__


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


@pytest.mark.parametrize("options", [{}, {"aggr": "sum", "bias": False}, {"flow": "target_to_source"}], ids=str)
def test_outputs_and_gradients_are_pygs(options):
    (x, _), edges = operands()
    edges = edges.flip(0) if "flow" in options else edges
    assert is_shortened(compare(SAGEConv(4, 3, **options), [x], lambda layer: layer(x, edges)))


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


CHANGES = {
    "linear hook": lambda layer: layer.lin_l.register_forward_hook(lambda _, given, out: out + 1),
    "propagate hook": lambda layer: layer.register_propagate_forward_hook(lambda _, given, out: out + 1),
    "propagate pre-hook": lambda layer: layer.register_propagate_forward_pre_hook(lambda _, given: None),
    "message hook": lambda layer: layer.register_message_forward_hook(lambda _, given, out: out + 1),
    "own update": lambda layer: setattr(layer, "update", lambda inputs: inputs + 1),
    "other projection": lambda layer: setattr(layer, "lin_r", torch.nn.Linear(4, 3)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_layer_runs_its_own_code(change):
    (x, _), edges = operands()
    change(layer := SAGEConv(4, 3))
    assert not is_shortened(compare(layer, [x], lambda layer: layer(x, edges), rows=[3]))


@pytest.mark.parametrize("edges", [[[0], [20]], [[20], [0]], [[-1], [0]], [[0], [-1]]])
def test_a_bad_index_is_reported_as_before(edges):
    with pytest.raises((IndexError, RuntimeError, ValueError), match=r"index|indices|dim_size"):
        sparsa.pyg.accelerate(SAGEConv(4, 3))(torch.randn(20, 4), torch.tensor(edges))

"""`accelerate` on layers that users write themselves."""

import pytest
import torch
from pyg_layers import Own, graph, product, states
from support import Reversed
from test_pyg_layers import assert_unchanged
from test_pyg_layers import float64 as float64
from torch_geometric import nn
from torch_geometric.utils import scatter, softmax

from sparsa import pyg

pytestmark = pytest.mark.usefixtures("float64")
CALLS, SCALE = 0, 1.0


def written_in_place(layer, x_i, x_j):
    x_j += x_i
    x_j[:, 0] = 1
    return x_j


def without_gradient(layer, x_i, x_j):
    with torch.no_grad():
        gate = layer.lin(x_i)
    return gate * x_j


def source_written_after_use(layer, x_i, x_j):
    offset = torch.ones(4)
    shifted = x_j + offset
    offset.mul_(3)
    return shifted * offset


@pytest.mark.parametrize(
    "function",
    [
        written_in_place,
        without_gradient,
        source_written_after_use,
        lambda layer, x_i, x_j: Reversed.apply(x_i * x_j),
        lambda layer, x_i, x_j: torch.nn.functional.dropout(x_j, 0.5),
        lambda layer, x_i, x_j: x_j - x_j.mean(0),
        lambda layer, x_i, x_j: layer.lin(torch.cat([x_i[:, :2], (x_j - x_i)[:, 2:]], 1)).relu_(),
        lambda layer, x_i, x_j: torch.cat([x_i, x_j], -1),
        lambda layer, x_i, x_j: torch.ones(len(x_j), 2) * layer.lin.bias[0],
        lambda layer, x_i, x_j: torch.utils.checkpoint.checkpoint(layer.lin, x_i * x_j, use_reentrant=False),
    ],
)
def test_any_message_keeps_its_meaning(function):
    assert_unchanged(Own(function), *graph())


def test_an_own_softmax_sees_and_changes_its_globals(monkeypatch):
    class Scaling(Own):
        def message(self, x_i, x_j, index):
            weights = softmax((x_i * x_j).sum(1) * SCALE, index)
            weights *= SCALE
            return x_j * weights[:, None]

    class Counting(Own):
        def message(self, x_i, x_j, index, size_i):
            global CALLS
            CALLS += 1
            return x_j * softmax((x_i * x_j).sum(1), index, num_nodes=size_i)[:, None]

    for scale in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert states(assert_unchanged(Scaling(None), *graph())) == {"fused"}
    before = CALLS
    assert states(assert_unchanged(Counting(None), *graph())) == {"fused"}
    assert before + 2 == CALLS


def test_an_own_propagate_keeps_its_signature():
    class Reordered(Own):
        def forward(self, x, edge_index):
            return self.propagate(x, edge_index=edge_index)

        def propagate(self, x, edge_index):
            return 2 * nn.MessagePassing.propagate(self, edge_index, x=x)

    assert_unchanged(Reordered(product), *graph())


def test_an_own_aggregate_is_fused():
    class Scattering(Own):
        def aggregate(self, inputs, index, edge_index_j, dim_size):
            into = torch.ones(dim_size, 4)
            into.index_add_(0, index, inputs)
            return into + scatter(inputs, edge_index_j, 0, dim_size) + scatter(inputs, index, 0, dim_size, "min")

    assert_unchanged(Scattering(product), *graph())


def test_messages_that_a_layer_keeps_are_those_of_its_call():
    def keep(layer, x_i, x_j):
        layer.kept = x_j * layer.lin.bias
        elsewhere.append(x_i * layer.lin.bias)
        return x_i * x_j

    elsewhere, (x, edges), layer = [], graph(), pyg.accelerate(Own(keep))
    layer(x, edges)
    expected = x[edges] * layer.lin.bias
    layer.lin.bias.data.zero_()
    assert type(layer.kept) is torch.Tensor
    torch.testing.assert_close(torch.stack([layer.kept, elsewhere[0]]), expected)


def test_a_message_may_ask_for_the_gradients_of_its_steps():
    class Forces(nn.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

        def message(self, x_i, x_j):
            gap = x_i - x_j
            return torch.autograd.grad(gap.sin().sum(), gap, create_graph=True)[0]

    x, edges = graph()
    x.requires_grad_()
    torch.testing.assert_close(pyg.accelerate(Forces())(x, edges), Forces()(x, edges))

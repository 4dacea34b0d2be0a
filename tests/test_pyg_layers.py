"""Every layer of `torch_geometric.nn.conv` that runs without PyG's compiled extras, against its unchanged self."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch.nn import Linear, Sequential, Tanh
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_geometric.nn import conv

from sparsa import pyg

NODES, EDGES = 12, 40
METADATA = ["a", "b"], [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]
NEED_EXTRAS = {"DynamicEdgeConv", "FusedGATConv", "GravNetConv", "PANConv", "SplineConv", "XConv"}
QUICK = {"GCNConv", "GATv2Conv", "TransformerConv", "PNAConv", "EdgeConv", "GINEConv", "RGATConv"}


def mlp(inputs, outputs):
    return Sequential(Linear(inputs, 5), Tanh(), Linear(5, outputs))


def multigraph():
    """Directed and unsorted, with parallel edges, loops (one stored twice) and two isolated nodes."""
    edges = torch.randint(1, NODES - 1, (2, EDGES - 6))
    return torch.cat([edges, edges[:, :3], torch.tensor([[2, 2, 5], [2, 2, 5]])], 1)


def inputs():
    x, pos, edges = torch.randn(NODES, 4), torch.randn(NODES, 3), multigraph()
    sides = torch.arange(NODES).repeat_interleave(4)
    return {
        "x": x, "x0": torch.randn(NODES, 4), "edges": edges, "other_edges": multigraph(), "pos": pos,
        "normal": torch.randn(NODES, 3), "weight": torch.rand(EDGES) + 0.5, "attr": torch.randn(EDGES, 3),
        "edge_type": torch.randint(2, (EDGES,)), "node_type": torch.randint(2, (NODES,)), "none": None,
        "layers": torch.randn(NODES, 2, 4), "colors": torch.randint(3, (NODES,)),
        "mesh": torch.stack([(sides + torch.arange(1, 5).repeat(NODES)) % NODES, sides]),
        "x_dict": {"a": x, "b": torch.randn(NODES + 1, 4)}, "edge_dict": {kind: multigraph() for kind in METADATA[1]},
        "hyperedge_attr": torch.randn(int(edges[1].max()) + 1, 4),
    }  # fmt: skip


def pna():
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    return conv.PNAConv(4, 6, aggregators, scalers, torch.tensor([2, 3, 4, 3]), edge_dim=3, towers=2)


PLAIN, WEIGHTED, FEATURED = "x edges", "x edges weight", "x edges attr"
LAYERS = {
    "AGNNConv": (lambda: conv.AGNNConv(), PLAIN),
    "APPNP": (lambda: conv.APPNP(2, 0.1), WEIGHTED),
    "ARMAConv": (lambda: conv.ARMAConv(4, 6, num_stacks=2, num_layers=2), WEIGHTED),
    "AntiSymmetricConv": (lambda: conv.AntiSymmetricConv(4, num_iters=2), PLAIN),
    "CGConv": (lambda: conv.CGConv(4, 3), FEATURED),
    "ChebConv": (lambda: conv.ChebConv(4, 6, 3), WEIGHTED),
    "ClusterGCNConv": (lambda: conv.ClusterGCNConv(4, 6, 0.5), PLAIN),
    "DNAConv": (lambda: conv.DNAConv(4, heads=2), "layers edges weight"),
    "DirGNNConv": (lambda: conv.DirGNNConv(conv.SAGEConv(4, 6)), PLAIN),
    "EGConv": (lambda: conv.EGConv(4, 6, ["symnorm", "max", "std"], num_heads=2, num_bases=2), PLAIN),
    "EdgeConv": (lambda: conv.EdgeConv(Sequential(Linear(8, 6), Tanh())), PLAIN),
    "FAConv": (lambda: conv.FAConv(4), "x x0 edges"),
    "FastRGCNConv": (lambda: conv.FastRGCNConv(4, 6, 2), "x edges edge_type"),
    "FeaStConv": (lambda: conv.FeaStConv(4, 6, heads=2), PLAIN),
    "FiLMConv": (lambda: conv.FiLMConv(4, 6, 2), "x edges edge_type"),
    "GATConv": (lambda: conv.GATConv(4, 3, heads=2, edge_dim=3), FEATURED),
    "GATv2Conv": (lambda: conv.GATv2Conv(4, 3, heads=2, edge_dim=3), FEATURED),
    "GCN2Conv": (lambda: conv.GCN2Conv(4, 0.1), "x x0 edges weight"),
    "GCNConv": (lambda: conv.GCNConv(4, 6), WEIGHTED),
    "GENConv": (lambda: conv.GENConv(4, 6, learn_t=True, edge_dim=3), FEATURED),
    "GINConv": (lambda: conv.GINConv(mlp(4, 6), train_eps=True), PLAIN),
    "GINEConv": (lambda: conv.GINEConv(mlp(4, 6), edge_dim=3), FEATURED),
    "GMMConv": (lambda: conv.GMMConv(4, 6, 3, 2), FEATURED),
    "GPSConv": (lambda: conv.GPSConv(4, conv.GINConv(mlp(4, 4)), heads=2), PLAIN),
    "GatedGraphConv": (lambda: conv.GatedGraphConv(6, 2), WEIGHTED),
    "GeneralConv": (lambda: conv.GeneralConv(4, 6, 3, heads=2, attention=True), FEATURED),
    "GraphConv": (lambda: conv.GraphConv(4, 6), WEIGHTED),
    "HANConv": (lambda: conv.HANConv(4, 6, METADATA, heads=2), "x_dict edge_dict"),
    "HEATConv": (lambda: conv.HEATConv(4, 6, 2, 2, 3, 3, 5, heads=2), "x edges node_type edge_type attr"),
    "HGTConv": (lambda: conv.HGTConv(4, 6, METADATA, heads=2), "x_dict edge_dict"),
    "HeteroConv": (lambda: conv.HeteroConv({kind: conv.SAGEConv(4, 6) for kind in METADATA[1]}), "x_dict edge_dict"),
    "HypergraphConv": (lambda: conv.HypergraphConv(4, 3, use_attention=True, heads=2), "x edges none hyperedge_attr"),
    "LEConv": (lambda: conv.LEConv(4, 6), WEIGHTED),
    "LGConv": (lambda: conv.LGConv(), WEIGHTED),
    "MFConv": (lambda: conv.MFConv(4, 6), PLAIN),
    "MeshCNNConv": (lambda: conv.MeshCNNConv(4, 6), "x mesh"),
    "MixHopConv": (lambda: conv.MixHopConv(4, 6), WEIGHTED),
    "NNConv": (lambda: conv.NNConv(4, 6, mlp(3, 24)), FEATURED),
    "PDNConv": (lambda: conv.PDNConv(4, 6, 3, 5), FEATURED),
    "PNAConv": (pna, FEATURED),
    "PPFConv": (lambda: conv.PPFConv(mlp(8, 6), add_self_loops=False), "x pos normal edges"),
    "PointGNNConv": (lambda: conv.PointGNNConv(mlp(4, 3), mlp(7, 6), mlp(6, 4)), "x pos edges"),
    "PointNetConv": (lambda: conv.PointNetConv(mlp(7, 6)), "x pos edges"),
    "PointTransformerConv": (lambda: conv.PointTransformerConv(4, 6), "x pos edges"),
    "RGATConv": (lambda: conv.RGATConv(4, 3, 2, heads=2, edge_dim=3), "x edges edge_type attr"),
    "RGCNConv": (lambda: conv.RGCNConv(4, 6, 2), "x edges edge_type"),
    "ResGatedGraphConv": (lambda: conv.ResGatedGraphConv(4, 6, edge_dim=3), FEATURED),
    "SAGEConv": (lambda: conv.SAGEConv(4, 6), PLAIN),
    "SGConv": (lambda: conv.SGConv(4, 6, K=2), WEIGHTED),
    "SSGConv": (lambda: conv.SSGConv(4, 6, 0.1, K=2), WEIGHTED),
    "SignedConv": (lambda: conv.SignedConv(4, 6, first_aggr=True), "x edges other_edges"),
    "SimpleConv": (lambda: conv.SimpleConv(combine_root="self_loop"), WEIGHTED),
    "SuperGATConv": (lambda: conv.SuperGATConv(4, 3, heads=2), "x edges other_edges"),
    "TAGConv": (lambda: conv.TAGConv(4, 6, K=2), WEIGHTED),
    "TransformerConv": (lambda: conv.TransformerConv(4, 3, heads=2, edge_dim=3, beta=True), FEATURED),
    "WLConv": (lambda: conv.WLConv(), "colors edges"),
    "WLConvContinuous": (lambda: conv.WLConvContinuous(), WEIGHTED),
}


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def outputs_and_gradients(model, *args, **kwargs):
    """Each floating-point argument and each parameter gets a gradient."""
    torch.manual_seed(1)
    args = tree_map_only(torch.Tensor, lambda x: x.clone().requires_grad_() if x.is_floating_point() else x, args)
    outputs = [out for out in tree_leaves(model(*args, **kwargs)) if out is not None]
    leaves = [x for x in (*tree_leaves(args), *model.parameters()) if getattr(x, "requires_grad", False)]
    losses = [(out * torch.randn(out.shape)).sum() for out in outputs if out.requires_grad]
    return outputs, losses and torch.autograd.grad(losses, leaves, allow_unused=True, materialize_grads=True)


def assert_unchanged(model, *args, **kwargs):
    """Compare `model` with an accelerated copy, and give that copy."""
    fast = pyg.accelerate(copy.deepcopy(model))
    ours, theirs = (outputs_and_gradients(each, *args, **kwargs) for each in (fast, model))
    assert [type(out) for out in ours[0]] == [type(out) for out in theirs[0]]
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)
    return fast


def documented_as(heading):
    """The layers in one row of the manual's table."""
    page = (Path(__file__).parent.parent / "docs/pyg.md").read_text()
    return set(re.findall(r"`(\w+)`", re.findall(rf"^\| {heading}.*\|(.*)\|$", page, re.M)[0]))


def test_every_layer_is_listed():
    names = {getattr(conv, name).__name__ for name in conv.__all__ if not name.startswith("CuGraph")}
    assert names - {"MessagePassing"} == set(LAYERS) | NEED_EXTRAS


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.full) for name in LAYERS]
)
def test_layer_agrees_with_its_unchanged_self(name, float64):
    build, arguments = LAYERS[name]
    given = inputs()
    fast = assert_unchanged(build(), *[given[argument] for argument in arguments.split()])
    states = {layer.state for layer in pyg.report(fast).values()}
    for state in ("fused", "partly fused", "not fused"):
        assert (states == {state}) == (name in documented_as(state.capitalize())), pyg.report(fast)

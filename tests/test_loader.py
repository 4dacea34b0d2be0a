"""`sparsa.pyg.NeighborLoader`, and models on sampled graphs against the full graph."""

import copy
import inspect

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_geometric.loader
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import filter_data
from torch_geometric.nn import GCN, GraphSAGE
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import subgraph, to_undirected

import sparsa
from sparsa.pyg import NeighborLoader


def graph(nodes=200, edges=500):
    return Data(
        x=torch.randn(nodes, 5, dtype=torch.float64),
        edge_index=torch.randint(nodes, (2, edges)),
        edge_attr=torch.randn(edges, 2),
        y=torch.randint(3, (nodes,)),
    )


def star(leaves=500):
    return Data(edge_index=torch.stack([torch.arange(leaves), torch.zeros(leaves).long()]), num_nodes=leaves)


def test_it_takes_the_arguments_of_pygs_loader():
    ours, theirs = (
        inspect.signature(kind).parameters for kind in (NeighborLoader, torch_geometric.loader.NeighborLoader)
    )
    assert [(name, p.default) for name, p in ours.items()] == [(name, p.default) for name, p in theirs.items()]


def test_a_batch_is_what_pyg_makes_of_the_same_sample():
    data, mask = graph(), torch.arange(200) % 3 == 0
    data.update({"title": "all", "table": torch.ones(7), "array": np.arange(200), "pair_index": torch.ones(2, 200)})
    loader, seen = NeighborLoader(data, [3, 2], mask, batch_size=16, shuffle=True), []
    assert len(loader) == 5
    for batch in loader:
        expected = filter_data(data, batch.n_id, *batch.edge_index, batch.e_id)
        added = {"n_id", "e_id", "input_id", "batch_size", "num_sampled_nodes", "num_sampled_edges"}
        assert set(batch.keys()) == set(expected.keys()) | added and batch.title == "all"
        assert all(torch.equal(batch[name], value) for name, value in expected if name != "title")
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        assert torch.equal(batch.input_id, batch.n_id[: batch.batch_size])
        assert (sum(batch.num_sampled_nodes), sum(batch.num_sampled_edges)) == (batch.num_nodes, batch.num_edges)
        seen += batch.input_id.tolist()
    assert sorted(seen) == list(range(0, 200, 3)) != seen


def test_node_data_goes_by_node_and_edge_data_by_edge_on_a_ring():
    ring = torch.tensor([[0, 1, 2, 3, 4], [1, 2, 3, 4, 0]])
    data = Data(torch.arange(5.0), ring, 10 + torch.arange(5), names=list("abcde"), words=sparsa.eye(5))
    batch = NeighborLoader(data, [1, 1], [4, 2])([1])
    assert (batch.x.tolist(), batch.edge_attr.tolist(), batch.names) == ([2, 1, 0], [11, 10], list("cba"))
    assert batch.input_id.tolist() == [1] and torch.equal(batch.words.to_dense(), torch.eye(5)[[2, 1, 0]])


def outputs_and_gradients(model, outputs):
    return outputs, torch.autograd.grad(outputs.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("disjoint", [False, True])
def test_graphsage_on_all_neighbours_equals_the_full_graph(layers, disjoint):
    data, model, seeds = graph(), GraphSAGE(5, 8, layers).double(), [7, 3, 7, 150]
    expected = outputs_and_gradients(model, model(data.x, data.edge_index)[seeds])
    (batch,) = NeighborLoader(data, [-1] * layers, seeds, disjoint=disjoint, batch_size=4)
    model = sparsa.pyg.accelerate(copy.deepcopy(model))
    hops = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes, "num_sampled_edges_per_hop": batch.num_sampled_edges}
    for trimming in ({}, hops):
        out = model(batch.x, batch.edge_index, **trimming)[: batch.batch_size]
        torch.testing.assert_close(outputs_and_gradients(model, out), expected)
    if disjoint:
        assert batch.batch[:4].tolist() == [0, 1, 2, 3] and torch.equal(*batch.batch[batch.edge_index])


def test_gcn_normalised_before_sampling_equals_the_full_graph():
    data, model, seeds = graph(), GCN(5, 8, 2, normalize=False).double(), [7, 3, 150]
    data.edge_attr, (data.edge_index, weights) = None, gcn_norm(data.edge_index, num_nodes=200, dtype=torch.float64)
    data.edge_weight = weights.requires_grad_()
    (batch,) = NeighborLoader(data, [-1, -1], seeds, batch_size=3)
    sample = sparsa.graph.sample_neighbors(sparsa.pyg.from_pyg(data), seeds, [-1, -1])
    full, *parts = (
        (out, torch.autograd.grad(out.square().sum(), [weights, *model.parameters()]))
        for out in (
            model(data.x, data.edge_index, weights)[seeds],
            model(batch.x, batch.edge_index, batch.edge_weight)[:3],
            model(data.x[sample.nodes], *sparsa.pyg.to_pyg(sample.adjacency))[:3],
        )
    )
    torch.testing.assert_close(parts, [full, full])


def test_the_kinds_of_subgraph():
    data = graph(50)

    def batch(**options):
        return NeighborLoader(data, [2, 2], generator=torch.Generator(), **options)([0, 1])

    def pairs(edge_index):
        return sorted(edge_index.T.tolist())

    drawn = batch()
    assert pairs(batch(subgraph_type="bidirectional").edge_index) == pairs(to_undirected(drawn.edge_index))
    for induced in (batch(subgraph_type="induced"), batch(directed=False)):
        assert pairs(induced.edge_index) == pairs(subgraph(drawn.n_id, data.edge_index, relabel_nodes=True)[0])
        assert torch.equal(induced.n_id[induced.edge_index], data.edge_index[:, induced.e_id])
    assert batch(transform=lambda batch: batch.batch_size) == 2


def test_a_trainer_can_build_it_again_with_another_sampler():
    first = NeighborLoader(data := graph(), [2])
    second = NeighborLoader(data, [2], dataset=first.dataset, collate_fn=first.collate_fn, sampler=[5, 3], batch_size=2)
    assert [batch.input_id.tolist() for batch in second] == [[5, 3]]


def test_weights_and_replacement():
    data = star()
    data.odds = torch.zeros(500).index_fill_(0, torch.tensor([5, 9]), 1)
    assert sorted(NeighborLoader(data, [3], weight_attr="odds")([0]).e_id.tolist()) == [5, 9]
    drawn = NeighborLoader(data, [50], weight_attr="odds", replace=True)([0]).e_id
    assert len(drawn) == 50 and drawn.unique().tolist() == [5, 9]


class Watched(NeighborLoader):
    def filter_fn(self, out):
        rows = self.node_sampler.rows
        arrays = [(array.is_shared(), array.data_ptr()) for array in (rows.indptr, rows.cols)]
        return super().filter_fn(out).e_id.tolist(), arrays


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.full)])
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_workers_share_the_graph_and_draw_different_numbers(start):
    options = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": start == "spawn"}
    loader = Watched(star(), [10], [0] * 4, generator=torch.Generator(), **options)
    own = loader([0])[1]
    first, second = list(loader), list(loader)
    assert len({tuple(drawn) for drawn, _ in first + second}) == 8
    for _, arrays in first:  # a fork sees the parent's own pages
        assert arrays == own if start == "fork" else all(is_shared for is_shared, _ in arrays)
    if start == "fork":
        loader.generator.manual_seed(1)
        first = list(loader)
        loader.generator.manual_seed(1)
        assert list(loader) == first


def _train_on_a_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    torch.manual_seed(0)
    data, plain = graph(), GraphSAGE(5, 8, 2, 3).double()
    model = torch.nn.parallel.DistributedDataParallel(sparsa.pyg.accelerate(copy.deepcopy(plain)))
    share = torch.utils.data.DistributedSampler(range(200))
    for batch in NeighborLoader(data, [-1, -1], batch_size=25, sampler=share):
        out, labels = model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]
        (torch.nn.functional.cross_entropy(out, labels) / 4).backward()
    torch.nn.functional.cross_entropy(plain(data.x, data.edge_index), data.y).backward()
    torch.testing.assert_close(*([weight.grad for weight in net.parameters()] for net in (model, plain)))
    torch.manual_seed(0)
    torch.save(NeighborLoader(star(), [10])([0]).e_id, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.full
def test_ranks_share_an_epoch_and_draw_different_numbers_from_one_seed(tmp_path):
    torch.multiprocessing.spawn(_train_on_a_rank, (tmp_path,), 2)
    assert not torch.equal(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"time_attr": "y"}, ValueError, "time_attr"),
        ({"input_time": torch.ones(200)}, ValueError, "input_time"),
        ({"temporal_strategy": "last"}, ValueError, "temporal_strategy"),
        ({"neighbor_sampler": object()}, ValueError, "neighbor_sampler"),
        ({"collate_fn": list}, ValueError, "collate_fn"),
        ({"batchsize": 3}, TypeError, "batchsize"),
        ({"subgraph_type": "other"}, ValueError, "SubgraphType"),
        ({"subgraph_type": "induced", "disjoint": True}, ValueError, "disjoint"),
        ({"weight_attr": "edge_attr"}, ValueError, "weight_attr"),
        ({"weight_attr": "absent"}, ValueError, "weight_attr"),
        ({"input_nodes": [200]}, IndexError, "node 200 is out of range"),
        ({"input_nodes": ("paper", None)}, TypeError, "input_nodes"),
        ({"num_neighbors": {("a", "to", "a"): [1]}}, TypeError, "num_neighbors"),
        ({"num_neighbors": [-3]}, ValueError, "num_neighbors"),
        ({"data": HeteroData()}, TypeError, "HeteroData"),
        ({"data": Data(adj_t=torch.eye(2).to_sparse())}, ValueError, "adj_t"),
        ({"data": Data(torch.ones(2))}, ValueError, "edge_index"),
        ({"data": Data(torch.ones(2), torch.tensor([[0], [2]]))}, IndexError, "outside shape"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(options, error, words):
    with pytest.raises(error, match=words):
        NeighborLoader(**{"data": graph(), "num_neighbors": [2]} | options)

"""`from_pyg` and `to_pyg`."""

import pytest
import torch
from test_pyg_layers import EDGES, NODES, multigraph
from test_pyg_layers import float64 as float64
from torch_geometric import EdgeIndex, nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import to_dense_adj

import sparsa
from sparsa import pyg

pytestmark = pytest.mark.usefixtures("float64")


def test_conversions_keep_direction_order_and_gradients():
    edges, weight = multigraph(), torch.rand(EDGES, requires_grad=True)
    data = Data(torch.randn(NODES, 4), edges, edge_weight=weight)
    A = pyg.from_pyg(data)
    torch.testing.assert_close(A @ data.x, nn.SimpleConv()(data.x, edges, weight))
    assert (pyg.to_pyg(A)[0].tolist(), pyg.to_pyg(A)[1] is weight) == (edges.tolist(), True)
    batch = Batch.from_data_list([data, data])
    torch.testing.assert_close(pyg.from_pyg(batch).to_dense(), torch.block_diag(A.to_dense(), A.to_dense()))
    assert torch.equal(pyg.to_pyg(sparsa.stack([A, A]))[0], batch.edge_index)
    attr = torch.randn(EDGES, 3)
    torch.testing.assert_close(pyg.from_pyg(edges, attr).to_dense(), to_dense_adj(edges, None, attr)[0].transpose(0, 1))
    assert pyg.from_pyg(edges, num_nodes=(20, 30)).shape == (30, 20)
    assert pyg.from_pyg(EdgeIndex(edges, sparse_size=(20, 30))).shape == (30, 20)
    assert pyg.from_pyg(edges[:, :0]).shape == (0, 0)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (HeteroData(), TypeError, "one edge type"),
        (Data(num_nodes=3), ValueError, "no edge_index"),
        (torch.zeros(5, 2, dtype=torch.long), ValueError, r"\(2, edges\)"),
        (torch.zeros(2, 5), TypeError, "integers"),
        (Data(edge_index=torch.tensor([[0], [3]]), num_nodes=3), IndexError, "3"),
    ],
)
def test_conversion_errors(given, error, message):
    with pytest.raises(error, match=message):
        pyg.from_pyg(given)

"""PyG's graphs as sparse tensors, and back. PyG lists an edge as (source, target); row `i` holds the edges into `i`."""

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

from sparsa.arguments import as_indices
from sparsa.create import from_coo
from sparsa.entries import check_matrix, check_sparse
from sparsa.pattern import smallest_shape
from sparsa.tensor import SparseTensor


def from_pyg(
    data_or_edge_index: Data | Tensor,
    edge_weight: Tensor | None = None,
    *,
    num_nodes: int | tuple[int, int] | None = None,
) -> SparseTensor:
    """The tensor with `A[target, source] = weight` for each edge, so that `A @ x` sums what flows into each node.

    Its shape is `(targets, sources, *features)`, and its entries keep the order of the edges.

    Args:
        data_or_edge_index: A `Data`; a `Batch`, which gives one block-diagonal matrix; or a `(2, edges)` tensor.
        edge_weight: `(edges, *features)`, such as `data.edge_attr`. By default, `data.edge_weight` or else ones.
        num_nodes: A count, or `(sources, targets)` for a bipartite graph. By default, what the `Data` or `EdgeIndex`
            says, or else the fewest that the edges need.

    Examples:
        >>> A = sparsa.pyg.from_pyg(torch.tensor([[0, 1], [2, 2]]), torch.tensor([2.0, 3.0]))
        >>> A @ torch.tensor([1.0, 10.0, 100.0])
        tensor([ 0.,  0., 32.])
    """
    edges = data_or_edge_index
    if isinstance(edges, Data):
        if edges.edge_index is None:
            raise ValueError("this Data has no edge_index; for one that holds an adj_t, use sparsa.from_torch(adj_t)")
        edge_weight = edges.edge_weight if edge_weight is None else edge_weight
        num_nodes = edges.num_nodes if num_nodes is None else num_nodes
        edges = edges.edge_index
    if not isinstance(edges, Tensor) or edges.layout != torch.strided:
        raise TypeError(
            f"expected a Data, a Batch or a dense edge_index, not {type(edges).__name__}: pass one edge type of a "
            "HeteroData as data[edge_type].edge_index, and a sparse adj_t to sparsa.from_torch"
        )
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(f"edge_index must have shape (2, edges), not {tuple(edges.shape)}")
    if isinstance(edges, EdgeIndex):
        if num_nodes is None and edges.sparse_size() != (None, None):
            num_nodes = edges.get_sparse_size()
        edges = edges.as_tensor()
    edges = as_indices(edges, "edge_index")
    if num_nodes is None:
        num_nodes = max(smallest_shape(edges))
    sizes = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
    if len(sizes) != 2:
        raise ValueError(f"num_nodes must be a count or (sources, targets), not {num_nodes}")
    return from_coo(edges.flip(0), edge_weight, sizes[::-1])


def to_pyg(A: SparseTensor) -> tuple[Tensor, Tensor]:
    """`edge_index (2, nnz)` with an edge from `j` to `i` for each entry `A[i, j]`, and the values `(nnz, *features)`.

    Args:
        A: A sparse matrix. In a batch of them, nodes are numbered item after item, as in PyG's `Batch`.

    Examples:
        >>> sparsa.pyg.to_pyg(sparsa.from_dense(torch.tensor([[0.0, 5.0], [0.0, 0.0]])))
        (tensor([[1],
                [0]]), tensor([5.]))
    """
    check_sparse(A)
    check_matrix(A, "a graph")
    A = A.with_blocksize(None)
    *batch, targets, sources = A.indices
    items = torch.zeros_like(targets)
    for size, index in zip(A.shape, batch):
        items = items * size + index
    rows, cols = A.pattern.shape[-2:]
    return torch.stack([items * cols + sources, items * rows + targets]), A.values

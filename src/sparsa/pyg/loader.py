"""`NeighborLoader`: PyG's own loader of nodes, on sparsa's sampler."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.loader.utils import index_select
from torch_geometric.sampler import NumNeighbors, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from sparsa.graph.adjacency import as_nodes
from sparsa.graph.sampling import as_fanouts
from sparsa.kernels.memory import empty
from sparsa.kernels.sampling import refuse_outside
from sparsa.primitives import is_untracked
from sparsa.primitives.sampling import as_weights
from sparsa.pyg.sampler import NeighborSampler, incoming_edges
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import is_plain


def _refuse(**is_given: bool) -> None:
    for name, given in is_given.items():
        if given:
            raise ValueError(f"sparsa.pyg.NeighborLoader does not support the argument {name}: use PyG's loader for it")


def _edges_of(data: Data) -> Tensor:
    if not isinstance(data, Data):
        raise TypeError(f"data must be one homogeneous Data, not {type(data).__name__}: see to_homogeneous()")
    for name in ("adj_t", "adj"):
        if name in data:
            raise ValueError(f"data.{name} is not supported: give the graph as data.edge_index alone")
    edges = data.edge_index
    if not isinstance(edges, Tensor) or edges.layout != torch.strided or edges.shape[:-1] != (2,):
        raise ValueError("data.edge_index must be a dense tensor of shape (2, edges)")
    return edges.as_tensor() if isinstance(edges, EdgeIndex) else edges


def _weights_of(data: Data, name: str) -> Tensor:
    weights = data[name] if name in data else None  # noqa: SIM401, as `get` finds methods too
    if not isinstance(weights, Tensor) or weights.shape != (data.num_edges,):
        raise ValueError(f"weight_attr must name a vector in data with one weight for each edge, but {name!r} does not")
    return weights.detach()


def _selected(value: Any, index: Tensor, dim: int) -> Any:
    if isinstance(value, (list, tuple)):
        return [value[position] for position in index.tolist()]
    index = index.to(value.device if isinstance(value, Tensor) else "cpu")
    is_ordinary = isinstance(value, Tensor) and is_plain(value) and is_untracked(value)
    if not is_ordinary or torch.utils.data.get_worker_info() is not None:
        return index_select(value, index, dim)  # in a worker, it writes straight to shared memory
    shape = list(value.shape)
    shape[dim] = len(index)
    return torch.index_select(value, dim, index, out=empty(shape, value))  # page faults would take most of the time


class _Collate:
    """What a worker runs. A spawned one gets the loader without its ordering, as torch cannot send it a generator."""

    def __init__(self, loader: NodeLoader) -> None:
        self.loader = loader

    def __call__(self, index: Tensor | list[int]) -> Any:
        return type(self.loader).collate_fn(self.loader, index)

    def __reduce__(self) -> tuple:
        bare = copy.copy(self.loader)
        vars(bare).update(dict.fromkeys(["generator", "sampler", "batch_sampler", "collate_fn"]))
        return _Collate, (bare,)


class NeighborLoader(NodeLoader):
    """PyG's `NeighborLoader` for a homogeneous graph, with no compiled extra. It yields the same kind of `Data`.

    A batch has its nodes' and edges' attributes, the seeds first, and `n_id`, `e_id`, `input_id`, `batch_size`,
    `num_sampled_nodes` and `num_sampled_edges`. A seed that is repeated gets a row, and neighbours, for each time.

    Args:
        data: A `Data` with an `edge_index`, which is read once. It is sampled on its device; by workers, on the CPU.
        num_neighbors: How many of the edges into each node every hop takes, at most. -1 takes all.
        input_nodes: The seeds, or a mask of them; by default, all nodes.
        replace: Draw with replacement.
        subgraph_type: `"directional"` keeps the edges drawn, `"bidirectional"` adds their reverses, and `"induced"`
            takes all edges among the nodes. The last two have no counts for each hop. `directed=False` is `"induced"`.
        disjoint: Give each seed a sample of its own, whose nodes `batch.batch` marks. It cannot be `"induced"`.
        weight_attr: The name of the edges' weights, to draw in proportion to.
        transform: A function of each batch. `transform_sampler_output` is one of PyG's `SamplerOutput`.
        is_sorted: Makes no difference: the order of the edges is found out.
        filter_per_worker: Whether workers gather the attributes too. By default they do, unless `data` is on a GPU.
        input_time: Refused, as are `time_attr`, `temporal_strategy` and `neighbor_sampler`.
        **kwargs: Those of torch's `DataLoader`, such as `batch_size`, `shuffle`, `sampler` and `num_workers`, but for
            `collate_fn`. A `generator` decides the neighbours too.

    Examples:
        >>> from torch_geometric.data import Data
        >>> data = Data(x=torch.arange(4.0), edge_index=torch.tensor([[1, 2, 3], [0, 1, 2]]))
        >>> batch = next(iter(sparsa.pyg.NeighborLoader(data, [5, 5], input_nodes=[1])))
        >>> batch.x.tolist(), batch.edge_index.tolist(), batch.e_id.tolist()
        ([1.0, 2.0, 3.0], [[1, 2], [0, 1]], [1, 2])
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: Sequence[int] | NumNeighbors,
        input_nodes: Tensor | Sequence[int] | None = None,
        input_time: None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: None = None,
        weight_attr: str | None = None,
        transform: Callable[[Data], Any] | None = None,
        transform_sampler_output: Callable[[SamplerOutput], SamplerOutput] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        _refuse(
            input_time=input_time is not None,
            time_attr=time_attr is not None,
            temporal_strategy=temporal_strategy != "uniform",
            neighbor_sampler=neighbor_sampler is not None,
            custom_cls=kwargs.get("custom_cls") is not None,
            # A trainer that builds a loader again, to give it another sampler, hands it back its own two.
            collate_fn=not isinstance(kwargs.get("collate_fn"), _Collate | None),
            dataset="dataset" in kwargs and "collate_fn" not in kwargs,
        )
        edges, kind = _edges_of(data), SubgraphType(subgraph_type if directed else "induced")
        if disjoint and kind == SubgraphType.induced:
            raise ValueError("disjoint=True cannot be combined with subgraph_type='induced'")
        fanouts = num_neighbors.values if isinstance(num_neighbors, NumNeighbors) else num_neighbors
        fanouts, count, has_workers = as_fanouts(fanouts, "num_neighbors"), data.num_nodes, kwargs.get("num_workers")
        if input_nodes is not None:
            refuse_outside(seeds := as_nodes(input_nodes, count, "input_nodes").long(), count)
            if getattr(input_nodes, "dtype", None) in (torch.bool, "bool") and kwargs.get("input_id") is None:
                kwargs["input_id"] = seeds  # as in PyG, a position in the mask
            input_nodes = seeds
        rows = incoming_edges(edges.cpu() if has_workers else edges, count)
        weights = (
            None if weight_attr is None else as_weights(_weights_of(data, weight_attr).to(rows.indptr.device), rows)
        )
        generator = None if has_workers else kwargs.get("generator")
        super().__init__(
            data,
            NeighborSampler(rows, fanouts, bool(replace), kind, bool(disjoint), weights, generator),
            input_nodes,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            **kwargs,
        )
        self.collate_fn = _Collate(self)

    def filter_fn(self, out: SamplerOutput) -> Any:
        """The batch of a sample: `data`, cut down to its nodes and edges."""
        out = self.transform_sampler_output(out) if self.transform_sampler_output else out
        data, batch = self.data, copy.copy(self.data)
        for name, value in data:
            if name == "num_nodes":
                batch.num_nodes = len(out.node)
            elif name == "edge_index":
                batch.edge_index = torch.stack([out.row, out.col]).to(value.device)
            elif isinstance(value, SparseTensor) and value.shape[:1] == (data.num_nodes,):
                batch[name] = value[out.node.to(value.device)]
            elif (is_of_nodes := data.is_node_attr(name)) or data.is_edge_attr(name):
                batch[name] = _selected(value, out.node if is_of_nodes else out.edge, data.__cat_dim__(name, value))
        for name, ids in (("n_id", out.node), ("e_id", out.edge)):
            if name not in batch:
                batch[name] = ids
        batch.batch = out.batch
        batch.num_sampled_nodes, batch.num_sampled_edges = out.num_sampled_nodes, out.num_sampled_edges
        batch.input_id, batch.batch_size = out.metadata[0], len(out.metadata[0])
        return batch if self.transform is None else self.transform(batch)

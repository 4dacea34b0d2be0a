"""Neighbour sampling as PyG's loader of nodes calls for it."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch_geometric.sampler import NodeSamplerInput, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from sparsa.graph.adjacency import compressed_rows
from sparsa.kernels.compressed import Rows
from sparsa.kernels.randomness import draw_seed
from sparsa.kernels.sampling import INDUCED, OPEN, Draw, Hops
from sparsa.pattern import Pattern
from sparsa.primitives.sampling import as_weights, sampler
from sparsa.torch_internals import structural


@structural
def incoming_edges(edge_index: Tensor, nodes: int) -> Rows:
    """The edges into each node, as three bare arrays: workers share those, where a pattern would be copied to each."""
    rows = compressed_rows(Pattern(edge_index, (nodes, nodes)).permuted((1, 0)))
    return Rows(rows.indptr, rows.order, rows.cols, rows.nnz, nodes)


@dataclass
class NeighborSampler:
    """Draws the pieces of one graph that `NeighborLoader` makes its batches of."""

    rows: Rows
    num_neighbors: tuple[int, ...]
    replace: bool
    subgraph_type: SubgraphType
    disjoint: bool
    weights: Tensor | None
    generator: torch.Generator | None  # with workers there is none: it seeds their own generators

    def __post_init__(self) -> None:
        # The ranks of a job often share one seed, and should still draw different numbers.
        self.rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0

    @structural
    def sample_from_nodes(self, index: NodeSamplerInput) -> SamplerOutput:
        seeds, copies = index.node.to(self.rows.indptr.device, torch.int64).contiguous(), 1
        if self.disjoint and len(seeds):
            seeds, copies = seeds + self.rows.count * torch.arange(len(seeds), device=seeds.device), len(seeds)
        hops = Hops(self.num_neighbors, INDUCED if self.subgraph_type == SubgraphType.induced else OPEN, copies)
        weights = None if self.weights is None else as_weights(self.weights, self.rows)
        how = Draw(draw_seed(self.generator) ^ self.rank, self.replace, weights)
        # It is prepared anew, as the graph moves to shared memory when a worker is spawned.
        found = sampler(self.rows, len(seeds), hops, how)(seeds, how)
        targets, sources = found.coords.long()
        out = SamplerOutput(found.nodes, sources, targets, found.entries, metadata=(index.input_id, None))
        if self.disjoint:
            out.batch, out.node = found.nodes // self.rows.count, found.nodes % self.rows.count
        if self.subgraph_type == SubgraphType.directional:  # only then may a layer be trimmed by hops
            out.num_sampled_nodes, out.num_sampled_edges = found.node_counts, found.entry_counts
        return out.to_bidirectional() if self.subgraph_type == SubgraphType.bidirectional else out

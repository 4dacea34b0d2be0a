"""What graph matching needs of the kernels: the pairs of two graphs' edges, and Sinkhorn's iteration."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsa.kernels import matching as kernels
from sparsa.kernels.backends import matching_kernels
from sparsa.kernels.memory import as_dtype, empty, index_dtype
from sparsa.kernels.records import EdgePairs, Edges
from sparsa.kernels.reference.matching import balanced
from sparsa.primitives.indices import fill_ranges, offsets_of, unravel
from sparsa.primitives.wiring import constant, fused


def pair_edges(
    first: Edges, second: Edges, batch: Sequence[int], has_node_scores: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """An affinity matrix's coordinates and row pointers, and each value's place among the node and edge scores."""
    items, size = math.prod(batch), first.nodes * second.nodes
    degrees = first.indptr.diff().long().view(items, first.nodes, 1), second.indptr.diff().view(items, 1, second.nodes)
    indptr = offsets_of(torch.mul(*degrees).view(-1).add_(has_node_scores))
    nnz, node_scores = int(indptr[-1]), has_node_scores * items * size
    coords = empty((len(batch) + 2, nnz), indptr, index_dtype(max((*batch, size))))
    origins = empty((nnz,), indptr, index_dtype(node_scores + items * first.width * second.width))
    indptr = as_dtype(indptr, index_dtype(nnz))
    if nnz:
        matching_kernels(indptr).pair_edges(EdgePairs(first, second, indptr, node_scores), coords[-2:], origins)
        if len(batch) == 1:
            fill_ranges(indptr[::size].contiguous(), coords[0])
        elif batch:
            unravel(
                fill_ranges(indptr[::size].contiguous(), empty((nnz,), indptr, index_dtype(items))), batch, coords[:-2]
            )
    return coords, indptr, origins


_balance_gradient = constant(
    "balance_gradient(Tensor grad, Tensor logits, Tensor shifts, Tensor weights) -> Tensor",
    kernels.balance_gradient,
    lambda grad, *_: grad.new_empty(grad.shape),
)

# The weights are constants. See `reference.matching.balanced`.
balance: Callable[..., Tensor] = fused(
    "balance(Tensor logits, Tensor weights, SymInt steps) -> (Tensor, Tensor)",
    kernels.balance,
    lambda logits, _, steps: (logits.new_empty(logits.shape), logits.new_empty(kernels.shifts_shape(logits, steps))),
    composite=lambda *arguments: balanced(*arguments)[0],
    backward=lambda grad, outputs, needs, logits, weights, steps: [_balance_gradient(grad, *outputs, weights), None],
)

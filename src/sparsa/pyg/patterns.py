"""Finding the pattern of an `edge_index` again by its contents, as a tensor can be written to unseen."""

import weakref
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

from sparsa.kernels.keeping import Result, cache
from sparsa.pattern import Pattern
from sparsa.torch_internals import structural, unwrapped

MOST_GRAPHS = 64  # enough for the edge types of a heterogeneous model; mini-batches push one another out
MOST_COMPARED = 4  # of one size, so that a stream of equally large batches stays cheap


class _Graph(Result):
    def __init__(self, indices: Tensor, shape: tuple[int, ...]) -> None:
        self.pattern = Pattern(indices, shape)
        self.indices = indices.clone(memory_format=torch.contiguous_format)  # of the caller's type, to compare quickly


class _Sighting:
    """A recent graph. The cache holds it, within its budget, for as long as this lives."""

    def __init__(self, size: tuple, graph: _Graph) -> None:
        self.size, self.graph = size, weakref.ref(graph)


_recent: deque[_Sighting] = deque(maxlen=MOST_GRAPHS)


def _first_equal(indices: Tensor, graphs: list[_Graph]) -> int | None:
    matches: Iterable[bool]
    if indices.is_cpu:
        matches = (torch.equal(graph.indices, indices) for graph in graphs)
    else:  # one wait for all of them
        matches = torch.stack([(graph.indices == indices).all() for graph in graphs]).tolist() if graphs else []
    return next((number for number, is_equal in enumerate(matches) if is_equal), None)


@structural
def pattern_of(indices: Tensor, shape: tuple[int, ...]) -> Pattern:
    """`Pattern(indices, shape)`: the same object, with its plans, if these indices were seen lately."""
    indices = unwrapped(indices)
    size = shape, indices.shape, indices.dtype, indices.device
    alike = [(seen, graph) for seen in _recent.copy() if seen.size == size and (graph := seen.graph()) is not None]
    del alike[MOST_COMPARED:]
    if (number := _first_equal(indices, [graph for _, graph in alike])) is None:
        graph = _Graph(indices, shape)
        _recent.appendleft(seen := _Sighting(size, graph))
    else:
        seen, graph = alike[number]
    return cache.get([seen], _Graph, lambda: graph).pattern

"""Connected components."""

from torch import Tensor

from sparsa.entries import check_square, pattern_of
from sparsa.graph.adjacency import IF_BIPARTITE, edges
from sparsa.ops.convert.storage import unblocked_pattern
from sparsa.ops.mapping import on_matrix
from sparsa.ops.operation import operation
from sparsa.pattern import Pattern
from sparsa.primitives.graphs import components
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import structural


@structural
def _labels(pattern: Pattern) -> Tensor:
    labels = components(*edges(pattern)).view(pattern.grid[:-1])
    return labels if labels.ndim == 1 else labels - labels[..., :1]


@operation(on_matrix)
def connected_components(A: SparseTensor | Pattern) -> Tensor:
    """A label for each node: `(*batch, N)` in int64. Each graph's components are numbered by their lowest nodes.

    Components are weak: an entry joins its row and its column, whatever its direction and its value.

    Args:
        A: The positions, of shape `(*batch, N, N)`.

    Examples:
        >>> sparsa.graph.connected_components(sparsa.from_coo([[3], [1]], shape=(4, 4))).tolist()
        [0, 1, 2, 1]
    """
    check_square(pattern := pattern_of(A), "connected_components", IF_BIPARTITE)
    return _labels(unblocked_pattern(pattern))

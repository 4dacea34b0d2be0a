"""Matrices that are scaled by the degrees: the normalised adjacency and the Laplacians."""

import math
from typing import Literal

import torch
from torch import Tensor

from sparsa.entries import check_matrix, check_sparse, check_square, wrap
from sparsa.graph.adjacency import IF_BIPARTITE, compacted, edges
from sparsa.kernels.memory import empty, require_room
from sparsa.ops.convert.storage import in_blocks_of, unblocked
from sparsa.ops.mapping import on_matrix
from sparsa.ops.operands import cast
from sparsa.ops.operation import operation
from sparsa.ops.structure import is_modest, selected
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather, normalized, segment_sum
from sparsa.primitives.graphs import loopless
from sparsa.primitives.indices import IndexMap, arange, true_positions, unravel
from sparsa.tensor import SparseTensor

Kind = Literal["sym", "rw"]


def _loops(nodes: Tensor, grid: tuple[int, ...]) -> Tensor:
    """The coordinates of the loops of some nodes."""
    if len(grid) == 2:
        return nodes.expand(2, -1)
    rows = unravel(nodes, grid[:-1])
    return torch.cat([rows, rows[-1:]])


def _with_missing_loops(pattern: Pattern) -> Pattern:
    coords, loops = pattern.columns(), _loops(loopless(*edges(pattern)), pattern.grid)
    extended = empty((pattern.sparse_dim, pattern.nnz + loops.shape[1]), coords)
    return trusted_pattern(torch.cat([coords, loops], 1, out=extended), pattern.grid, increasing=False)


def _diagonal(pattern: Pattern) -> Pattern:
    count = pattern.line_keys()[0][-1]
    require_room(f"a diagonal of {count:,} entries", count * 4 * pattern.sparse_dim, pattern.device)
    return trusted_pattern(_loops(arange(count, pattern.raw_coords), pattern.grid), pattern.grid, increasing=True)


def _off_diagonal(pattern: Pattern) -> tuple[Pattern, IndexMap] | None:
    """The entries that are not loops, or `None` if that is all of them."""
    rows, cols = (pattern.raw_coords[axis] for axis in pattern.axes[-2:])
    others = true_positions(rows != cols)
    return None if len(others) == pattern.nnz else selected(pattern, others)


def _inexact(A: SparseTensor) -> SparseTensor:
    return A if A.dtype.is_floating_point or A.dtype.is_complex else cast(A, torch.get_default_dtype())


def _scaled(pattern: Pattern, values: Tensor, kind: Kind) -> Tensor:
    if not is_modest(math.prod(pattern.grid[:-1]), pattern.nnz):
        pattern = pattern.derive(compacted)[0]
    return normalized(values, pattern.raw_coords, *pattern.line_keys(), kind == "sym")


@operation(on_matrix)
def normalize(A: SparseTensor, kind: Kind = "sym", *, self_loops: bool = False) -> SparseTensor:
    """`D^-½ A D^-½` or `D^-1 A`, where `D` holds the row sums. A node whose sum is 0 is scaled by 0.

    The result is on the pattern of `A`. Integers and bools become the default floating-point type.

    Args:
        A: `(*batch, N, N, *channels)`. "rw" without loops also takes a matrix that is not square.
        kind: "sym" for the first formula, and "rw" for the second, whose rows sum to 1.
        self_loops: First give each node that stores no loop one of weight 1, as PyG's `gcn_norm` does. These follow
            the entries of `A`, and blocks become single entries.

    Examples:
        >>> A = sparsa.from_coo([[0, 1], [1, 0]], [3.0, 3.0])
        >>> sparsa.graph.normalize(A, self_loops=True).to_dense().tolist()
        [[0.25, 0.75], [0.75, 0.25]]
    """
    check_sparse(A)
    if kind not in ("sym", "rw"):
        raise ValueError(f"kind must be 'sym' or 'rw', not {kind!r}")
    if kind == "sym" or self_loops:
        check_square(A.pattern, "normalize", IF_BIPARTITE)
    else:
        check_matrix(A.pattern, "normalize")
    A = _inexact(A)
    single = unblocked(A)
    if not self_loops:
        return in_blocks_of(A.pattern, _scaled(single.pattern, single.values, kind))
    pattern = single.pattern.derive(_with_missing_loops)
    values = torch.cat([single.values, A.values.new_ones(pattern.nnz - single.nnz, *A.dense_shape)])
    return wrap(pattern, _scaled(pattern, values, kind))


@operation(on_matrix)
def laplacian(A: SparseTensor, kind: Kind | None = None) -> SparseTensor:
    """`D - A`, or `I - normalize(A, kind)`, once the loops of `A` are dropped. `D` holds the row sums.

    The result is coalesced, in single entries, and stores the whole diagonal. As in PyG, an isolated node has 1 there
    in the normalised kinds. Integers and bools become the default floating-point type.

    Args:
        A: `(*batch, N, N, *channels)`.
        kind: `None`, "sym" or "rw".

    Examples:
        >>> sparsa.graph.laplacian(sparsa.from_coo([[0, 1], [1, 0]], [3.0, 3.0])).to_dense().tolist()
        [[3.0, -3.0], [-3.0, 3.0]]
    """
    check_sparse(A)
    if kind not in (None, "sym", "rw"):
        raise ValueError(f"kind must be None, 'sym' or 'rw', not {kind!r}")
    check_square(A.pattern, "laplacian", IF_BIPARTITE)
    A = unblocked(_inexact(A))
    pattern, values, diagonal = A.pattern, A.values, A.pattern.derive(_diagonal)
    if (others := pattern.derive(_off_diagonal)) is not None:
        pattern, values = others[0], gather(values, *others[1])
    if kind is None:
        own = segment_sum(values, pattern.raw_coords, pattern.line_keys()[0])
    else:
        own, values = values.new_ones(diagonal.nnz, *A.dense_shape), _scaled(pattern, values, kind)
    return (wrap(diagonal, own) - wrap(pattern, values)).coalesce()

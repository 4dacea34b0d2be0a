"""All the slices along a dimension at once, so that the values and their gradient move once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from sparsa.arguments import as_dim
from sparsa.entries import wrap
from sparsa.kernels.plans import take
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.mapping import shifted_dim
from sparsa.ops.operands import require_items
from sparsa.ops.operation import operation
from sparsa.ops.shape.dimensions import value_dim
from sparsa.ops.shape.slicing import in_stored_order
from sparsa.pattern import Pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import IndexMap, index_map, rows_of
from sparsa.torch_internals import require_data, structural, untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


@structural
def _slices(pattern: Pattern, dim: int) -> tuple[list[Pattern], IndexMap | None]:
    """The pattern of each slice, and the order that lays their entries end to end."""
    require_data(pattern.raw_coords)
    groups = pattern.plans.groups(pattern.key([dim]))
    dims = sorted(set(range(pattern.sparse_dim)) - {dim}, key=pattern.axes.__getitem__)
    coords = rows_of(pattern.raw_coords, [pattern.axes[other] for other in dims])
    coords = coords if groups.order is None else take(coords, groups.order)
    holding = in_stored_order([pattern.grid[other] for other in dims], dims, pattern.block, pattern.is_increasing)
    patterns = [holding(coords[:, start:stop]) for start, stop in itertools.pairwise(groups.indptr.tolist())]
    return patterns, None if groups.order is None else index_map(groups.order, pattern.nnz, distinct=True)


@operation(lambda axis, call, A, dim=0: call(A.whole, shifted_dim(dim, A.ndim)), [torch.unbind])
@untraced
def unbind(A: SparseTensor, dim: int = 0) -> tuple[SparseTensor, ...]:
    """The slices of `A` along `dim`.

    Args:
        dim: Sparse or dense; the slices lack it.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> [row.nnz for row in A.unbind()]
        [1, 2]
    """
    dim = as_dim(dim, A.ndim)
    require_items(A.shape[dim])
    if dim >= A.sparse_dim:
        return tuple([wrap(A.pattern, values) for values in A.values.unbind(value_dim(A, dim))])
    A = unblocked(A) if dim >= A.sparse_dim - 2 else A
    patterns, order = _slices(A.pattern, dim)
    values = A.values if order is None else gather(A.values, *order)
    return tuple(map(wrap, patterns, values.split_with_sizes([pattern.nnz for pattern in patterns])))


def one_by_one(A: SparseTensor, count: int) -> Iterator[SparseTensor]:
    """The `count` items of `A`, split off in runs that double, as a loop may stop early."""
    start = 0
    while start < count:
        yield from unbind(A[start : (start := 2 * start + 16)])

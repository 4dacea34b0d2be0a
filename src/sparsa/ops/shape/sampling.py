"""Keeping random entries of each line."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sparsa.arguments import as_count
from sparsa.entries import as_sparse_dim, wrap
from sparsa.kernels.plans import take
from sparsa.kernels.randomness import draw_seed
from sparsa.kernels.sampling import Draw
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.mapping import Axis, shifted_dim
from sparsa.ops.operation import operation
from sparsa.ops.structure import lines, selected
from sparsa.pattern import Pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import IndexMap, sorted_columns
from sparsa.primitives.sampling import as_weights, drawn_entries
from sparsa.torch_internals import structural, untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


@structural
def _choose(pattern: Pattern, k: int, dim: int, how: Draw) -> tuple[Pattern, IndexMap]:
    rows = lines(pattern, dim)
    how = how if how.weights is None else how._replace(weights=as_weights(how.weights, rows))
    distinct, _, ranks = sorted_columns(drawn_entries(rows, k, how)[None], [pattern.nnz])
    return selected(pattern, distinct[0] if ranks is None else take(distinct[0], ranks), in_order=not how.replace)


def _map_sample(axis: Axis, call: Callable, A: Any, k: int, dim: int, **options: Any) -> SparseTensor:
    return call(A.whole, k, shifted_dim(dim, A.ndim), **options)


@operation(_map_sample)
@untraced
def sample(
    A: SparseTensor,
    k: int,
    dim: int,
    *,
    replace: bool = False,
    weighted: bool = False,
    generator: torch.Generator | None = None,
) -> SparseTensor:
    """`k` stored entries of each line along `dim`, drawn at random, or all of a shorter line. They keep their order.

    A repeat counts on its own, and so does each element of a block. An entry's channels stay together.

    Args:
        k: How many to keep.
        dim: A sparse dimension. In a matrix, 1 keeps `k` of each row.
        replace: Draw with replacement, so that a line with any entries gives exactly `k`, some of them repeats.
        weighted: Draw in proportion to the values, which must be finite and not negative. A 0 is never drawn.
        generator: The source of randomness; by default, torch's.

    Examples:
        >>> sparsa.from_dense(torch.ones(3, 3).tril()).sample(2, dim=1).sum(1)
        tensor([1., 2., 2.])
    """
    k, dim = as_count(k, "k"), as_sparse_dim(A, dim, "sample")
    A = unblocked(A)
    pattern, positions = _choose(
        A.pattern, k, dim, Draw(draw_seed(generator), bool(replace), A.values if weighted else None)
    )
    return wrap(pattern, gather(A.values, *positions))

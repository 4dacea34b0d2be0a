"""Diagonals of products, computed without the products."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.arguments import broadcast
from sparsa.entries import Entries, check_dense, check_sparse
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.mapping import broadcasting
from sparsa.ops.multiply.contraction import contract_any, product_operands
from sparsa.ops.multiply.dense_contraction import Labels, contract
from sparsa.ops.multiply.products import batch_labels, matmul_labels, refuse_hybrid
from sparsa.ops.multiply.sparse_contraction import contract_sparse
from sparsa.ops.operands import check_dense_result, for_product
from sparsa.ops.operation import operation
from sparsa.ops.shape.slicing import part_of
from sparsa.ops.shape.triangles import diagonal_pattern
from sparsa.pattern import Pattern
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

_PAIRS_AT_ONCE = 1 << 24


def _rows(x: Any, part: slice, dim: int) -> Any:
    """A slice of dimension -2 or -1."""
    if part.stop - part.start == x.shape[dim]:
        return x
    return part_of(x, dim, part) if isinstance(x, Entries) else x.narrow(dim, part.start, part.stop - part.start)  # type: ignore[arg-type]


def _checked(name: str, *operands: Any) -> tuple[tuple[int, ...], list[Labels]]:
    """The shape of the diagonal, and the batch labels of each operand."""
    refuse_hybrid(name, "a loop", *operands)
    for left, right in itertools.pairwise(operands):
        if min(left.ndim, right.ndim) < 2:
            raise ValueError(f"{name} needs matrices, not shapes {tuple(left.shape)} and {tuple(right.shape)}")
        matmul_labels(left.shape, right.shape)
    batch = broadcast(*[operand.shape[:-2] for operand in operands])
    shape = (*batch, min(operands[0].shape[-2], operands[-1].shape[-1]))
    check_dense_result(shape, "select the rows you need first", *operands)
    return shape, [batch_labels(operand.shape[:-2], batch, str(n)) for n, operand in enumerate(operands)]


@operation(broadcasting(2, 2))
@untraced
def matmul_diag(a: Any, b: Any) -> Tensor:
    """The diagonal of a product without the product: `out[..., i] = Σ a[..., i, k] * b[..., k, i]`, dense.

    Args:
        a: `(..., N, K)`, sparse or dense.
        b: `(..., K, M)`, sparse or dense. The result is `(..., min(N, M))`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.matmul_diag(A, A).tolist()
        [1.0, 9.0]
    """
    a, b = product_operands(a, b)
    shape, (a_batch, b_batch) = _checked("matmul_diag", a, b)
    a, b, batch = _rows(a, slice(0, shape[-1]), -2), _rows(b, slice(0, shape[-1]), -1), range(1 - len(shape), 0)
    if isinstance(a, Entries) and isinstance(b, Entries):
        mask = diagonal_pattern((*shape, shape[-1]), a.values)
        product = contract_sparse(a, (*a_batch, "i", "k"), b, (*b_batch, "k", "j"), (*batch, "i", "j"), mask)  # type: ignore[arg-type]
        return product.values.view(shape)
    if isinstance(a, Entries) or isinstance(b, Entries):
        a, b = (unblocked(x) if isinstance(x, Entries) else x for x in (a, b))  # type: ignore[arg-type]
        return contract_any(a, b, ((*a_batch, "i", "k"), (*b_batch, "k", "i"), (*batch, "i")))
    return (a * b.mT).sum(-1, dtype=a.dtype)


def _row_ranges(left: Pattern, right: Pattern, shape: tuple[int, ...]) -> list[slice]:
    """Runs of the diagonal that each pair up a bounded number of entries."""
    counts = [
        pattern.plans.groups(pattern.key([*range(pattern.sparse_dim - 2), dim]))
        .lengths.long()
        .view(*pattern.grid[:-2], shape[-1])
        for pattern, dim in ((left, -2), (right, -1))
    ]
    pairs = (
        (counts[0] * counts[1]).reshape(math.prod(broadcast(*(count.shape[:-1] for count in counts))), shape[-1]).sum(0)
    )
    stops = ((pairs.cumsum(0) - pairs) // _PAIRS_AT_ONCE).unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops)] or [slice(0, 0)]


@operation(broadcasting(2, 2, 2))
@untraced
def bilinear_diag(S1: SparseTensor, D: Tensor, S2: SparseTensor) -> Tensor:
    """The diagonal of `S1 @ D @ S2`, as a dense tensor. It reads only the elements of `D` that contribute.

    Args:
        S1: `(..., N, K)`.
        D: `(..., K, L)`.
        S2: `(..., L, M)`. The result is `(..., min(N, M))`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.bilinear_diag(A, torch.ones(2, 2), A).tolist()
        [3.0, 15.0]
    """
    check_sparse(S1, S2)
    check_dense(D, "D", S1.device)
    S1, D, S2 = for_product(S1, D, S2)
    shape, (left, middle, right) = _checked("bilinear_diag", S1, D, S2)
    S1, S2 = unblocked(_rows(S1, slice(0, shape[-1]), -2)), unblocked(_rows(S2, slice(0, shape[-1]), -1))
    batch, parts = range(1 - len(shape), 0), []
    labels = (*[label for label in batch if label in left + right], "i", "j", "k")
    for part in S1.pattern.derive(_row_ranges, shape, others=[S2.pattern]):
        pairs = contract_sparse(_rows(S1, part, -2), (*left, "i", "j"), _rows(S2, part, -1), (*right, "k", "i"), labels)
        parts.append(contract(pairs, labels, D, (*middle, "j", "k"), (*batch, "i")))
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

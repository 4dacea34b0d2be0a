"""`einsum` over any mix of sparse and dense operands, as a sequence of pairwise contractions."""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sparsa.arguments import unpacked
from sparsa.entries import Entries, check_dense, check_device, wrap
from sparsa.ops.arithmetic.binary import mul
from sparsa.ops.convert.storage import to_dense, with_dense_dim
from sparsa.ops.mapping import Axis
from sparsa.ops.multiply.contraction import dense_einsum, in_order
from sparsa.ops.multiply.dense_contraction import Labels, contract, contract_to_hybrid, sample
from sparsa.ops.multiply.einsum_plan import Operand, Step, is_sparse_by_default, parse, plan
from sparsa.ops.multiply.sparse_contraction import contract_sparse
from sparsa.ops.operands import for_product
from sparsa.ops.operation import operation
from sparsa.ops.shape.dimensions import permute
from sparsa.ops.shape.triangles import diagonal
from sparsa.torch_internals import untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

Labelled = tuple[Any, Labels]


def _without_repeated_labels(x: Any, labels: Labels) -> Labelled:
    while len(set(labels)) < len(labels):
        label = next(label for label in labels if labels.count(label) > 1)
        pair = [dim for dim, other in enumerate(labels) if other == label][:2]
        rest = [dim for dim in range(len(labels)) if dim not in pair]
        x = diagonal(permute(with_dense_dim(x, 0), rest + pair)) if isinstance(x, Entries) else x.diagonal(0, *pair)  # type: ignore[arg-type]
        labels = (*[labels[dim] for dim in rest], label)
    return x, labels


def _summed(x: Any, labels: Labels, kept: Labels, sparse: bool) -> Labelled:
    dims = [dim for dim, label in enumerate(labels) if label not in kept]
    if dims:
        x = x.sum(dims, dtype=x.dtype, **({"sparse": sparse} if isinstance(x, Entries) else {}))
    return x, tuple([label for label in labels if label in kept])


def _sampled(step: Step, S: SparseTensor, labels: Labels, x: Labelled, y: Labelled) -> SparseTensor:
    """`S * Σ x * y`, with new dense dimensions for the labels that `S` lacks."""
    values = sample(S.pattern, step.labels, *x, *y)
    return wrap(S.pattern, S.values[(..., *[None] * (len(step.labels) - len(labels)))] * values)


def _run(step: Step, operands: list[Labelled]) -> Any:
    (a, a_labels), (b, b_labels) = operands[:2]
    if step.kind == "sampled":
        return _sampled(step, a, a_labels, *operands[1:])
    if step.kind == "dense":
        return dense_einsum(step.labels, *operands)
    if step.kind == "sparse":
        return contract_sparse(with_dense_dim(a, 0), a_labels, with_dense_dim(b, 0), b_labels, step.labels)
    if step.kind == "scaled":
        present = tuple([label for label in a_labels if label in b_labels])
        return mul(
            a, dense_einsum(present, operands[1])[tuple([slice(None) if n in present else None for n in a_labels])]
        )
    if step.kind == "hybrid":
        return contract_to_hybrid(a, a_labels, b, b_labels, step.labels)[0]
    return contract(a, a_labels, b, b_labels, step.labels)


def _describe(x: Any, labels: Labels) -> Operand:
    if isinstance(x, Entries):
        # Rounded, so that patterns of like size share a plan.
        return Operand(labels, x.sparse_dim, 1 << (x.nnz * math.prod(x.blocksize or ())).bit_length())
    return Operand(labels, None, 0)


def _map_einsum(axis: Axis, call: Callable, equation: str, *operands: Any, sparse: bool | None = None) -> Any:
    operands = unpacked(operands)
    terms, out, _ = parse(equation, tuple(operand.shape for operand in operands))
    if sparse is None:
        sparse = is_sparse_by_default(
            [term[: x.sparse_dim] if isinstance(x, Entries) else None for term, x in zip(terms, operands)], out
        )
    letters = dict(zip(dict.fromkeys(label for term in terms for label in term), string.ascii_letters[1:]))
    *left, right = ("a" + "".join(letters[label] for label in term) for term in (*terms, out))
    return call(",".join(left) + "->" + right, *(axis.whole_of(x, True) for x in operands), sparse=sparse)


@operation(_map_einsum, [torch.einsum])
@untraced
def einsum(equation: str, *operands: Any, sparse: bool | None = None) -> Any:
    """`torch.einsum` for any mix of sparse and dense operands, in the order that costs least given their sparsity.

    Args:
        equation: Such as `"ij,jk->ik"`: labels that the result lacks are summed.
        *operands: With a dimension for each of their labels.
        sparse: Whether the result is sparse. By default it is if it keeps every sparse dimension of some operand,
            or is a product of sparse operands alone with a dimension left.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.einsum("ij,i,j->", A, torch.ones(2), torch.ones(2)).item()
        6.0
    """
    operands = tuple(unpacked(operands))
    if not operands:
        raise ValueError("einsum needs at least one operand")
    for position, operand in enumerate(operands):
        if not isinstance(operand, Entries):
            check_dense(operand, f"operand {position}")
        check_device(operands[0].device, operand.device)
    all_labels, out_labels, sizes = parse(equation, tuple([operand.shape for operand in operands]))
    labelled = [_without_repeated_labels(x, labels) for x, labels in zip(for_product(*operands), all_labels)]
    steps, is_sparse = plan(tuple([_describe(*operand) for operand in labelled]), out_labels, sizes, sparse)
    for step in steps:
        made = _run(step, [labelled[n] for n in step.inputs]), step.labels
        labelled = [*(operand for n, operand in enumerate(labelled) if n not in step.inputs), made]
    result, labels = _summed(*labelled[0], out_labels, is_sparse)
    if isinstance(result, Entries):
        if is_sparse:
            return in_order(result, labels, out_labels)  # type: ignore[arg-type]
        result = to_dense(result)  # type: ignore[arg-type]
    return result if labels == out_labels else result.permute([labels.index(label) for label in out_labels])

"""Assertions for tests of code that uses sparse tensors."""

from typing import Any

import torch

from sparsa.ops.arithmetic.binary import add
from sparsa.tensor import SparseTensor


def _check_form(A: SparseTensor) -> None:
    indices = A.indices
    if A.is_coalesced and A.nnz > 1 and not (A.sparse_dim and torch.equal(indices, indices.unique(dim=1))):
        raise AssertionError("the tensor claims to be coalesced, but its entries are unsorted or repeat")


def assert_close(actual: Any, expected: Any, **options: Any) -> None:
    """`torch.testing.assert_close` on what sparse tensors mean, however they are held.

    Args:
        actual: A sparse tensor or a dense one.
        expected: Likewise. Two sparse tensors are compared without making them dense.
        **options: Those of torch's function, such as `rtol` and `atol`.

    Examples:
        >>> sparsa.testing.assert_close(sparsa.eye(2).with_blocksize(2), torch.eye(2))
    """
    sparse = [x for x in (actual, expected) if isinstance(x, SparseTensor)]
    for A in sparse:
        _check_form(A)
    if len(sparse) < 2:
        return torch.testing.assert_close(
            *(x.to_dense() if isinstance(x, SparseTensor) else x for x in (actual, expected)), **options
        )
    if actual.shape != expected.shape:
        raise AssertionError(f"the shapes differ: {tuple(actual.shape)} != {tuple(expected.shape)}")
    first, second = (A.detach().with_blocksize(None).with_dense_dim(0).coalesce() for A in sparse)
    second = second if options.get("check_device", True) else second.to(first.device)
    if first.device != second.device:
        raise AssertionError(f"the devices differ: {first.device} != {second.device}")
    first, second = (add(A, B.with_values(A.values.new_zeros(B.nnz))) for A, B in ((first, second), (second, first)))
    note = "\nIndices above count the entries stored in either tensor, in sorted order."
    torch.testing.assert_close(first.values, second.values, **{"msg": lambda message: message + note, **options})

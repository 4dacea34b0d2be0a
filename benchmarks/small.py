"""Calls on a 60 × 60 matrix, whose time is all overhead."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

import sparsa
from benchmarks import inputs, peers
from benchmarks.harness import Contest, row
from benchmarks.peers import each, gradients

SIDE, WIDTH = 60, 16


def _operands(device: str) -> tuple[scipy.sparse.csr_array, Tensor]:
    is_stored = np.random.default_rng(inputs.SEED).random((SIDE, SIDE)) < 0.08
    return inputs.with_random_values(*is_stored.nonzero(), is_stored.shape), torch.randn(SIDE, WIDTH, device=device)


@row("60 × 60: A @ X, A @ v, A.sum(1), A[rows]", 1, headline=True)
def everyday(device: str) -> Iterator[Contest]:
    matrix, x = _operands(device)
    A, v, rows = inputs.ours(matrix, device), x[:, 0].contiguous(), torch.randperm(SIDE, device=device)[:10]
    layouts = peers.torch_layouts(matrix, device, coo=True)
    coo, (x_array, v_array, row_array) = layouts["torch coo"], (t.numpy(force=True) for t in (x, v, rows))
    for label, ours, with_torch, with_scipy in (
        ("A @ X", lambda: A @ x, peers.torch_products(matrix, x), lambda: matrix @ x_array),
        ("A @ v", lambda: A @ v, each(layouts, lambda S: S @ v), lambda: matrix @ v_array),
        ("A.sum(1)", lambda: A.sum(1), each(layouts, lambda S: S.sum(1, keepdim=True)), lambda: matrix.sum(1)),
        ("A[rows]", lambda: A[rows], {"torch coo": lambda: coo.index_select(0, rows)}, lambda: matrix[row_array]),
    ):
        yield Contest(label, ours, with_torch | ({"SciPy": with_scipy} if device == "cpu" else {}))


@row("60 × 60: from_coo, then @", 0.5, headline=True)
def built(device: str) -> Iterator[Contest]:
    matrix, x = _operands(device)
    (indices, values), shape = inputs.shuffled(matrix, device), matrix.shape
    rivals = {"torch coo": lambda: torch.sparse_coo_tensor(indices, values, shape) @ x}
    yield Contest("unsorted", lambda: sparsa.from_coo(indices, values, shape) @ x, rivals)


@row("60 × 60: forward and backward, against dense", 0.7, headline=True)
def training(device: str) -> Iterator[Contest]:
    matrix, x = _operands(device)
    A, grad = inputs.ours(matrix, device), torch.randn_like(x)
    dense, values, _ = (t.requires_grad_() for t in (A.to_dense(), A.values, x))
    yield Contest(
        "both gradients",
        lambda: gradients(A @ x, [values, x], grad),
        {"dense": lambda: gradients(dense @ x, [dense, x], grad)},
        comparable={"dense": lambda result: (result[0], result[1][tuple(A.indices)], result[2])},
    )

"""Tensors of every kind, and oracles that use dense torch alone."""

import itertools
import math
import os
import subprocess
import sys
import textwrap
from typing import NamedTuple

import torch

import sparsa


class Kind(NamedTuple):
    sparse: tuple
    dense: tuple = ()
    block: tuple | None = None
    nnz: int = 9
    order: str = "messy"  # or "sorted", or "columns"


KINDS = {
    "coalesced": Kind((4, 6), order="sorted"),
    "repeats": Kind((4, 6), nnz=14),
    "by_columns": Kind((4, 6), order="columns"),
    "ragged": Kind((3, 4, 6), nnz=15),
    "hybrid": Kind((4, 6), (2,)),
    "blocked": Kind((4, 6), block=(2, 3), nnz=3, order="sorted"),
    "everything": Kind((2, 4, 6), (2,), (2, 2), nnz=6),
    "empty": Kind((2, 4, 6), nnz=0),
}
DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool),
]


def numbers(shape, dtype=torch.float64):
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    return torch.randint(0 if dtype in (torch.uint8, torch.bool) else -3, 2 if dtype == torch.bool else 4, shape).to(
        dtype
    )


def make(kind, dtype=torch.float64):
    grid = (
        kind.sparse
        if kind.block is None
        else (*kind.sparse[:-2], *(s // b for s, b in zip(kind.sparse[-2:], kind.block)))
    )
    count = kind.nnz if math.prod(grid) else 0
    indices = (
        torch.stack([torch.randint(max(size, 1), (count,)) for size in grid]) if grid else torch.empty(0, count).long()
    )
    if kind.order != "messy" and indices.numel():
        indices = indices.unique(dim=1)
    values = numbers((indices.shape[1], *(kind.block or ()), *kind.dense), dtype)
    if kind.order == "columns":
        return sparsa.from_coo(indices.flip(0).unique(dim=1), values, kind.sparse[::-1]).T
    return sparsa.from_coo(indices, values, kind.sparse, blocksize=kind.block)


def single_entries(A):
    """The indices of each element of each block."""
    indices = A.indices
    if A.blocksize is None:
        return indices
    inside = torch.cartesian_prod(*map(torch.arange, A.blocksize)).T
    indices = indices.repeat_interleave(inside.shape[1], 1)
    indices[-2:] = indices[-2:] * torch.tensor(A.blocksize)[:, None] + inside.repeat(1, A.nnz)
    return indices


class Layers:
    """A sparse tensor as a stack of dense ones, with the n-th repeat of a position in layer n."""

    def __init__(self, A):
        self.indices, self.sparse_dim, self.shape, seen, ranks = single_entries(A), A.sparse_dim, A.shape, {}, []
        for position in map(tuple, self.indices.T.tolist()):
            ranks.append(seen.setdefault(position, 0))
            seen[position] += 1
        self.where, self.depth = (torch.tensor(ranks).long(), *self.indices), max(ranks, default=0) + 1
        self.stored = self.of(torch.ones_like(A.values, dtype=torch.bool))

    def of(self, values):
        values = values.reshape(self.indices.shape[1], *self.shape[self.sparse_dim :])
        return values.new_zeros(self.depth, *self.shape).index_put(self.where, values)

    def dense(self, values):
        return self.of(values).sum(0, dtype=values.dtype)


def dense(x):
    """The meaning of a result, without the help of `to_dense`."""
    return Layers(x).dense(x.values) if isinstance(x, sparsa.SparseTensor) else x


def check(actual, expected, **tolerances):
    if isinstance(actual, sparsa.SparseTensor) and actual.is_coalesced:
        columns = actual.indices.T.tolist()
        assert all(a < b for a, b in itertools.pairwise(columns)), "wrongly claims to be coalesced"
    torch.testing.assert_close(
        dense(actual), torch.as_tensor(expected, dtype=getattr(expected, "dtype", actual.dtype)), **tolerances
    )


def matrix(rows, **options):
    return sparsa.from_dense(torch.tensor(rows, dtype=options.pop("dtype", torch.float32)), **options)


def skewed(rows=300, cols=200, nnz=3000, longest=4500, dtype=torch.float64, dense_shape=()):
    """Unsorted, with repeats, empty rows, one long row and one long column."""
    indices = torch.stack(
        [torch.randint(rows // 2, (nnz + 2 * longest,)) * 2, torch.randint(cols, (nnz + 2 * longest,))]
    )
    indices[0, :longest], indices[1, longest : 2 * longest] = 4, 3
    indices = indices[:, torch.randperm(indices.shape[1])]
    return sparsa.from_coo(indices, numbers((indices.shape[1], *dense_shape), dtype), (rows, cols))


def run_python(code, *arguments, **environment):
    """Runs code in a fresh interpreter, and returns what it printed."""
    environment = {name: value for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout.strip()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.contiguous()

    @staticmethod
    def backward(ctx, grad):
        return -grad

"""The rows of a batch of square matrices, as a factorization reads them; and what one pass over the values shows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.arguments import Memory
from sparsa.kernels.cpu.runtime import Kernel, share, task_count, words
from sparsa.kernels.keeping import Keeper
from sparsa.kernels.memory import empty


class Traits(NamedTuple):
    """The first item of which each of these is true, or `None`."""

    asymmetric: int | None
    nonpositive_diagonal: int | None
    zero_diagonal: int | None


class Entries(NamedTuple):
    """A `Structure` as a kernel takes it. `mirror` and `diagonal` are positions of entries, or -1 for none."""

    size: int
    nnz: int
    indptr: Memory
    cols: Memory
    mirror: Memory
    diagonal: Memory


@Kernel
def _find_mirrors(task: int, A: Entries, cursor: Memory, facts: Memory) -> None:
    for row in range(A.size):
        cursor[row], A.diagonal[row] = A.indptr[row], -1
    unmatched, missing, envelope, operations = 0, 0, 0, 0.0
    for row in range(A.size):
        reach = 0
        for entry in range(A.indptr[row], A.indptr[row + 1]):
            col = A.cols[entry]
            at, end = cursor[col], A.indptr[col + 1]
            while at < end and A.cols[at] < row:
                at += 1
            cursor[col] = at
            if at == end or A.cols[at] != row:
                at, unmatched = -1, unmatched + 1
            A.mirror[entry], reach = at, max(reach, row - col)
            if col == row:
                A.diagonal[row] = entry
        missing, envelope = missing + (A.diagonal[row] < 0), envelope + reach
        operations += reach * float(reach)
    facts[0], facts[1], facts[2], facts[3] = unmatched, missing, envelope, int(min(operations, 1e18))


class Structure(Keeper):
    """One block-diagonal matrix with sorted rows, which a batch holds in `copies` with different values.

    Attributes:
        unmatched: The number of entries whose mirror image is not stored.
        missing_diagonal: The number of rows that store no diagonal entry.
        envelope: The positions from the start of each row to its diagonal, which a factor in this order may fill.
        envelope_operations: About what it takes to factor those.
    """

    def __init__(self, indptr: Tensor, cols: Tensor, copies: int) -> None:
        super().__init__()
        size, nnz, facts = indptr.shape[0] - 1, cols.shape[0], words(4)
        self.copies, self.size, self.nnz = copies, size, nnz
        self.entries = Entries(size, nnz, indptr, cols, empty((nnz,), indptr), empty((size,), indptr))
        _find_mirrors(1, self.entries, empty((size,), indptr), facts)
        self.unmatched, self.missing_diagonal, self.envelope, self.envelope_operations = facts

    def symmetrised(self) -> tuple[Structure, Tensor | None]:
        """The structure of `A + A.T`; and where this one's entries lie in it, unless it is this one."""
        return self.kept(_symmetrised) if self.unmatched else (self, None)


def _symmetrised(structure: Structure) -> tuple[Structure, Tensor]:
    A = structure.entries
    ones = scipy.sparse.csr_array((np.ones(A.nnz, np.int8), A.cols.numpy(), A.indptr.numpy()), (A.size, A.size))
    union = ones + 2 * ones.T
    whole = Structure(torch.from_numpy(union.indptr), torch.from_numpy(union.indices), structure.copies)
    return whole, torch.from_numpy(np.flatnonzero(union.data & 1))


def structure_of(rows: Rows, items: int) -> Structure:
    """The structure of `items` coalesced matrices along a diagonal: that of the first, if all have the same."""
    indptr, cols = rows.indptr, rows.cols
    assert cols is not None and rows.order is None
    size, nnz = rows.count // items, rows.nnz // items
    if items > 1 and nnz * items == rows.nnz:
        starts, places = indptr[:-1].view(items, size), cols.view(items, nnz)
        shifts = torch.arange(items, dtype=indptr.dtype, device="cpu")[:, None]
        if torch.equal(starts[:1] + nnz * shifts, starts) and bool((places[:1] + size * shifts == places).all()):
            return Structure(indptr[: size + 1], cols[:nnz], items)
    return Structure(indptr, cols, 1)


@helper
def _value_at(values: Memory, position: int) -> complex:
    return values[position] if position >= 0 else 0.0


@Kernel
def _inspect(task: int, tasks: int, A: Entries, copies: int, values: Memory, tolerance: float, found: Memory) -> None:
    start, stop = share(task, tasks, copies * A.size)
    copy = start // A.size
    row, own, found = start - copy * A.size, values + copy * A.nnz, found + 3 * task
    for unknown in range(start, stop):
        pivot = _value_at(own, A.diagonal[row])
        if not pivot.real > 0:
            found[1] = min(found[1], unknown)
            if pivot == 0:
                found[2] = min(found[2], unknown)
        for entry in range(A.indptr[row], A.indptr[row + 1]):
            value, image = own[entry], _value_at(own, A.mirror[entry]).conjugate()
            if value != image and unknown < found[0]:
                scale = abs(pivot) ** 0.5 * abs(_value_at(own, A.diagonal[A.cols[entry]])) ** 0.5
                if not abs(value - image) < tolerance * (abs(value) + abs(image) + scale):
                    found[0] = min(found[0], unknown)
        row += 1
        if row == A.size:
            row, own = 0, own + A.nnz


def traits(structure: Structure, values: Tensor, size: int, tolerance: float) -> Traits:
    """What holds of items of `size` unknowns. `tolerance` is relative to two mirror images and their diagonals."""
    tasks, unknowns = task_count(values.shape[0]), structure.copies * structure.size
    found = words([unknowns] * (3 * tasks))
    _inspect(tasks, tasks, structure.entries, structure.copies, values, tolerance, found)
    return Traits(*[None if (first := min(found[kind::3])) == unknowns else first // size for kind in range(3)])

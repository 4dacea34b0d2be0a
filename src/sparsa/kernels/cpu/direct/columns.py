"""A batch as SuperLU takes it: by columns, scaled, and known to have a pivot for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.direct.arguments import Memory
from sparsa.kernels.cpu.direct.structure import Entries, Structure
from sparsa.kernels.cpu.runtime import Kernel, words
from sparsa.kernels.memory import empty


class Columns(NamedTuple):
    """All copies along a diagonal. Row and column `k` are those of unknown `order[k]`; slot `s` has `entries[s]`."""

    size: int
    order: Memory
    indptr: Memory
    rows: Memory
    entries: Memory


@Kernel
def _transpose(task: int, A: Entries, copies: int, order: Memory, out: Columns, scratch: Memory) -> None:
    rank, cursor = scratch, scratch + A.size
    for row in range(A.size):
        rank[order[row]], cursor[row] = row, 0
    for entry in range(A.nnz):
        cursor[rank[A.cols[entry]]] += 1
    out.indptr[0] = 0
    for col in range(A.size):
        out.indptr[col + 1], cursor[col] = out.indptr[col] + cursor[col], out.indptr[col]
    for row in range(A.size):
        out.order[row] = unknown = order[row]
        for entry in range(A.indptr[unknown], A.indptr[unknown + 1]):
            col = rank[A.cols[entry]]
            out.rows[cursor[col]], out.entries[cursor[col]] = row, entry
            cursor[col] += 1
    for row in range(A.size, copies * A.size):
        out.order[row], out.indptr[row + 1] = out.order[row - A.size] + A.size, out.indptr[row + 1 - A.size] + A.nnz
    for slot in range(A.nnz, copies * A.nnz):
        out.rows[slot], out.entries[slot] = out.rows[slot - A.nnz] + A.size, out.entries[slot - A.nnz] + A.nnz


def by_columns(structure: Structure, order: Tensor) -> Columns:
    """The batch with the unknowns of each copy in `order`."""
    size, nnz = structure.copies * structure.size, structure.copies * structure.nnz
    out = Columns(size, *[empty((count,), order, torch.int32) for count in (size, size + 1, nnz, nnz)])
    _transpose(1, structure.entries, structure.copies, order, out, empty((2 * structure.size,), out.order))
    return out


@helper
def _magnitude(number: complex) -> float:
    return abs(number.real) + abs(number.imag)


class Scaled(NamedTuple):
    """`data` is the matrix with each row and column multiplied by its scale."""

    data: Memory
    rows: Memory
    cols: Memory


@Kernel
def _equilibrate(task: int, A: Columns, values: Memory, out: Scaled, least: float, facts: Memory) -> None:
    for row in range(A.size):
        out.rows[row] = 1e-300
    for col in range(A.size):
        for slot in range(A.indptr[col], A.indptr[col + 1]):
            out.data[slot] = value = values[A.entries[slot]] * out.cols[col]
            out.rows[A.rows[slot]] = max(out.rows[A.rows[slot]], _magnitude(value))
    for row in range(A.size):
        out.rows[row] = 1 / out.rows[row]
    weak = broken = 0
    for col in range(A.size):
        largest, diagonal = 1e-300, 0.0
        for slot in range(A.indptr[col], A.indptr[col + 1]):
            size = _magnitude(out.data[slot]) * out.rows[A.rows[slot]]
            largest, diagonal = max(largest, size), size if A.rows[slot] == col else diagonal
            broken += not size <= 2
        scale, weak = 1 / largest, weak + (diagonal < least * largest)
        out.cols[col] *= scale
        for slot in range(A.indptr[col], A.indptr[col + 1]):
            out.data[slot] = out.data[slot] * out.rows[A.rows[slot]] * scale
    facts[0], facts[1] = weak, broken


def equilibrated(columns: Columns, values: Tensor, cols: Tensor, least: float) -> tuple[Scaled, int, bool]:
    """Scale so that the largest of each row and column is about 1, starting from the scales `cols`, which change.

    Also gives the number of diagonal entries that are then under `least`, and whether all values are finite.
    """
    out, facts = Scaled(empty(values.shape, values), empty(cols.shape, cols), cols), words(2)
    _equilibrate(1, columns, values, out, least, facts)
    return out, facts[0], not facts[1]


@helper
def _augment(A: Entries, root: int, phase: int, scratch: Memory) -> bool:
    """Search depth first from a row for a free column, looking ahead for one at each step, and shift along the path."""
    size = A.size
    holder, seen, unlooked = scratch, scratch + size, scratch + 2 * size
    path, untried = scratch + 3 * size, scratch + 4 * size
    depth, path[0], untried[0] = 0, root, A.indptr[root]
    while depth >= 0:
        row = path[depth]
        while unlooked[row] < A.indptr[row + 1] and holder[A.cols[unlooked[row]]] >= 0:
            unlooked[row] += 1
        if unlooked[row] < A.indptr[row + 1]:
            holder[A.cols[unlooked[row]]] = row
            for step in range(depth):
                holder[A.cols[untried[step] - 1]] = path[step]
            return True
        at = untried[depth]
        while at < A.indptr[row + 1] and seen[A.cols[at]] == phase:
            at += 1
        if at == A.indptr[row + 1]:
            depth -= 1
        else:
            untried[depth], seen[A.cols[at]], row = at + 1, phase, holder[A.cols[at]]
            depth += 1
            path[depth], untried[depth] = row, A.indptr[row]
    return False


@Kernel
def _match(task: int, A: Entries, scratch: Memory, lacking: Memory) -> None:
    """Pothen and Fan's algorithm: the searches of one phase share their marks, so a phase reads each entry once."""
    holder, seen, unlooked, waiting = scratch, scratch + A.size, scratch + 2 * A.size, scratch + 5 * A.size
    count = phase = 0
    for row in range(A.size):
        holder[row], seen[row], unlooked[row] = row if A.diagonal[row] >= 0 else -1, -1, A.indptr[row]
        waiting[count] = row
        count += A.diagonal[row] < 0
    while count:
        left = 0
        for turn in range(count):
            if not _augment(A, waiting[turn], phase, scratch):
                waiting[left] = waiting[turn]
                left += 1
        if left == count:
            lacking[0] = waiting[0]
            return
        count, phase = left, phase + 1


def unmatched_row(structure: Structure) -> int | None:
    """A row that is left over however the others are given a column each, if there is one.

    SciPy's `maximum_bipartite_matching` can take several times as long as the factorization.
    """
    lacking = words([-1])
    _match(1, structure.entries, empty((6 * structure.size,), structure.entries.indptr, torch.int64), lacking)
    return None if lacking[0] < 0 else lacking[0]

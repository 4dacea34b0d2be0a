"""An order of elimination that keeps the fill low, from SuperLU.

SciPy offers SuperLU's orderings only inside a factorization. So they are run on a triangular matrix with the right
graph and the values of the identity, whose incomplete factorization drops everything and takes little time.
"""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import spilu
from torch import Tensor

from sparsa.errors import ResultTooLargeError
from sparsa.kernels.cpu.direct.arguments import Memory
from sparsa.kernels.cpu.direct.structure import Entries, Structure
from sparsa.kernels.cpu.runtime import Kernel, words
from sparsa.kernels.memory import empty

SUPERLU_LIMIT = 2**31 - 1
# Exact degrees give a tenth less fill than approximate ones, in half the time, on a graph with small separators. On
# others their time grows as the square of the widest breadth-first level, so they are used up to this many times nnz.
_WIDE = 16
_HUB = 10  # times the mean degree


@Kernel
def _upper_triangle(task: int, A: Entries, indptr: Memory, cols: Memory) -> None:
    """Each row starts with its diagonal, whether or not that is stored."""
    count = 0
    for row in range(A.size):
        indptr[row], cols[count] = count, row
        count += 1
        for entry in range(A.indptr[row], A.indptr[row + 1]):
            if A.cols[entry] > row:
                cols[count] = A.cols[entry]
                count += 1
    indptr[A.size] = count


@Kernel
def _widest_level(task: int, A: Entries, queue: Memory, seen: Memory, facts: Memory) -> None:
    """Of a breadth-first search. A hub would widen it far more than it does a separator, so each counts once."""
    head = tail = hubs = widest = degree = 0
    for node in range(A.size):
        own = A.indptr[node + 1] - A.indptr[node]
        seen[node], degree = own * A.size > _HUB * A.nnz, max(degree, own)
        hubs += seen[node]
    for root in range(A.size):
        if not seen[root]:
            queue[tail], seen[root] = root, 1
            tail += 1
        while head < tail:
            widest, end = max(widest, tail - head), tail
            for node in range(head, end):
                for entry in range(A.indptr[queue[node]], A.indptr[queue[node] + 1]):
                    if not seen[A.cols[entry]]:
                        queue[tail], seen[A.cols[entry]] = A.cols[entry], 1
                        tail += 1
            head = end
    facts[0], facts[1] = widest + hubs, degree


def _widths(structure: Structure) -> tuple[int, int]:
    A, facts = structure.entries, words(2)
    _widest_level(1, A, empty((A.size,), A.cols), empty((A.size,), A.cols, torch.bool), facts)
    return facts[0], facts[1]


def separator_size(structure: Structure) -> int:
    """A guess at how many unknowns it takes to cut the graph in two, in one pass. It is far too high for a tree."""
    return structure.symmetrised()[0].kept(_widths)[0]


def require_superlu_size(count: int) -> None:
    """Refuse more entries than SuperLU's 32-bit indices reach."""
    if count > SUPERLU_LIMIT:
        raise ResultTooLargeError(f"a direct method cannot index {count:,} entries: use an iterative one, such as cg")


def _ranks(indptr: np.ndarray, rows: np.ndarray, method: str) -> np.ndarray:
    """When each column is eliminated, in a lower triangle whose columns start with their diagonal."""
    values = np.zeros(len(rows), np.float32)
    values[indptr[:-1]] = 1
    triangle = scipy.sparse.csc_array((values, rows, indptr), (len(indptr) - 1,) * 2)
    triangle.has_canonical_format = True
    settings = {"SymmetricMode": True, "Equil": False, "RowPerm": "NOROWPERM"}
    return spilu(triangle, 1, 1, "basic", method, diag_pivot_thresh=0, relax=1, panel_size=1, options=settings).perm_c


def _approximate_ranks(indptr: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """COLAMD orders `MᵀM`, which has the wanted graph if `M` has a row for each edge. The identity makes `M` square."""
    size = len(indptr) - 1
    rows = np.repeat(np.arange(size, dtype=np.int32), np.diff(indptr))
    ends = np.stack([rows, cols])[:, rows != cols]
    own = np.arange(size + ends.shape[1], dtype=np.int32)
    at = np.concatenate([own, own[size:], own[size:]]), np.concatenate([own, *ends])
    incidence = scipy.sparse.csc_array((np.ones(len(at[0]), np.int8), at))
    return _ranks(incidence.indptr, incidence.indices, "COLAMD")[:size]


def minimum_degree(structure: Structure) -> Tensor:
    """The unknowns of a symmetric structure, in the order in which to eliminate them."""
    A, size = structure.entries, structure.size
    require_superlu_size(2 * A.nnz + size)
    indptr, cols = empty((size + 1,), A.cols, torch.int32), empty((A.nnz // 2 + size,), A.cols, torch.int32)
    _upper_triangle(1, A, indptr, cols)
    triangle = indptr.numpy(), cols.numpy()[: int(indptr[-1])]
    if max(structure.kept(_widths)) ** 2 > _WIDE * A.nnz:
        order = np.argsort(_approximate_ranks(*triangle))
    else:
        order = np.empty(size, np.int64)
        order[_ranks(*triangle, "MMD_AT_PLUS_A")] = np.arange(size)
    return torch.from_numpy(order).to(A.cols.dtype)

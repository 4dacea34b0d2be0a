"""LU with pivoting, by SuperLU. A batch is one block-diagonal matrix, whose rows and columns are scaled first."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csgraph
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

from sparsa.errors import ResultTooLargeError
from sparsa.linalg.direct import SquareFactors, negligible
from sparsa.linalg.systems import Options, Systems
from sparsa.primitives.factoring import Structure, require_superlu_size, tree_of

_DIAGONAL_PIVOT = 0.01  # of its column's largest, which keeps a symmetric order. Refinement makes up for the growth
_BALANCING_SWEEPS = 20


class _Layout(NamedTuple):
    """A structure by columns, with its rows and columns in `order`. Slot `s` holds entry `entries[s]`."""

    order: Tensor
    indptr: Tensor
    rows: Tensor
    entries: Tensor
    is_symmetric: bool
    unmatched_row: int | None  # one that no choice of pivots reaches


def _lay_out(structure: Structure) -> _Layout:
    matrix, order = structure.as_scipy(np.arange(structure.nnz)), np.arange(structure.size)
    has_diagonal = structure.entries.diagonal.min().item() >= 0
    lacking = [] if has_diagonal else np.flatnonzero(csgraph.maximum_bipartite_matching(matrix, "column") < 0)
    if is_symmetric := has_diagonal and 2 * structure.unmatched <= structure.nnz - structure.size:
        order = tree_of(structure, reorders=True).order.numpy()
        matrix = matrix[order][:, order]
    matrix = matrix.tocsc()
    arrays = map(torch.from_numpy, (order, matrix.indptr, matrix.indices, matrix.data))
    return _Layout(*arrays, is_symmetric, int(lacking[0]) if len(lacking) else None)  # type: ignore[call-arg]


def _tiled(indices: Tensor, step: int, copies: int) -> np.ndarray:
    """The indices of one copy, for all along a diagonal."""
    return (indices.numpy() + step * np.arange(copies)[:, None]).ravel()


def _reciprocal_powers(largest: np.ndarray) -> np.ndarray:
    """Powers of two, so that scaling rounds nothing."""
    return np.ldexp(1.0, (1 - np.frexp(largest)[1]).clip(-1000, 1000))


def _equilibrated(matrix: scipy.sparse.csc_array, cols: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scales for rows and columns that bring the largest of each near 1, starting from `cols`."""
    counts, largest = np.diff(matrix.indptr), np.zeros(matrix.shape[0])
    sizes = np.abs(matrix.data) * np.repeat(cols, counts)
    np.maximum.at(largest, matrix.indices, sizes)
    rows = _reciprocal_powers(largest)
    return rows, cols * _reciprocal_powers(np.maximum.reduceat(sizes * rows[matrix.indices], matrix.indptr[:-1]))


def _balancing(matrix: scipy.sparse.csc_array) -> np.ndarray:
    """Column scales that bring the geometric mean of each row and column near 1, whatever their units were."""
    present, exponents = (
        scipy.sparse.csc_array((data, matrix.indices, matrix.indptr), matrix.shape, dtype=float)
        for data in (matrix.data != 0, np.frexp(np.abs(matrix.data))[1])
    )
    (in_cols, in_rows), (col_sums, row_sums) = ([part.sum(axis) for axis in (0, 1)] for part in (present, exponents))
    cols = np.zeros(matrix.shape[0])
    for _ in range(_BALANCING_SWEEPS):
        rows = (row_sums - present @ cols) / in_rows.clip(1)
        cols = (col_sums - rows @ present) / in_cols.clip(1)
    return np.exp2(-cols.round().clip(-500, 500))


def _superlu(matrix: scipy.sparse.csc_array, keeps_order: bool) -> SuperLU | None:
    """The factors, unless a pivot is exactly zero."""
    ordered = {"permc_spec": "NATURAL", "diag_pivot_thresh": _DIAGONAL_PIVOT, "options": {"SymmetricMode": True}}
    matrix.has_canonical_format = True
    try:
        return splu(matrix, relax=1, panel_size=4, **ordered if keeps_order else {})
    except (MemoryError, RuntimeError) as error:
        if "singular" in str(error):
            return None
        raise ResultTooLargeError(
            f"out of memory: SuperLU has no room for the factors of {matrix.shape[0]:,} rows; use an iterative method"
        ) from error


class LUFactors(SquareFactors):
    """The factors of any square matrices that are not singular."""

    is_stable = False

    def __init__(self, systems: Systems, rtol: float | None = None) -> None:
        super().__init__(systems, rtol)
        structure, values, least = self.systems.structure, self.systems.values.numpy(), negligible(systems)
        require_superlu_size(len(values))
        if not np.isfinite(values).all():
            self.systems.require_finite()
        layout, copies = structure.kept(_lay_out), structure.copies
        if layout.unmatched_row is not None:  # SuperLU may crash on such a matrix
            raise systems.error(layout.unmatched_row // systems.size, "is singular whatever its stored values are")
        self._order = _tiled(layout.order, structure.size, copies)
        indptr = np.append(_tiled(layout.indptr[:-1], structure.nnz, copies), len(values)).astype(np.int32)
        rows = _tiled(layout.rows, structure.size, copies).astype(np.int32)
        data = values.reshape(copies, -1).take(layout.entries.numpy(), 1).ravel()
        matrix = scipy.sparse.csc_array((data, rows, indptr), (len(self._order),) * 2)
        # Scaling by the largest entries is quick, but it can leave a sound matrix looking singular.
        if self._factor(matrix, np.ones(len(self._order)), layout.is_symmetric, least) is None:
            return
        if (item := self._factor(matrix, _balancing(matrix), False, least)) is not None:
            raise systems.error(item, f"is singular to the precision of {systems.values.dtype}: a pivot is negligible")

    def _factor(self, matrix: scipy.sparse.csc_array, cols: np.ndarray, is_ordered: bool, least: float) -> int | None:
        """Scale and factor. Gives an item with a negligible pivot, if there is one."""
        self._scales = rows, cols = _equilibrated(matrix, cols)
        data = matrix.data * rows[matrix.indices] * np.repeat(cols, np.diff(matrix.indptr))
        scaled = scipy.sparse.csc_array((data, matrix.indices, matrix.indptr), matrix.shape)
        keeps_order = is_ordered and np.mean(np.abs(scaled.diagonal()) < _DIAGONAL_PIVOT) < 0.01
        if (factors := _superlu(scaled, keeps_order)) is None:
            return self._exactly_singular_item(scaled)
        self._factors, self._pivots = factors, factors.U.diagonal()[factors.perm_c]
        failed = self._order[~(np.abs(self._pivots) > least)]
        return int(failed.min()) // self.systems.size if len(failed) else None

    def _exactly_singular_item(self, matrix: scipy.sparse.csc_array) -> int:
        """SuperLU does not say where it stopped, so halve the batch."""
        low, high, items = 0, self.systems.items, self._order // self.systems.size
        while high - low > 1:
            middle = (low + high) // 2
            chosen = np.flatnonzero((low <= items) & (items < middle))
            factors = _superlu(matrix[chosen][:, chosen].sorted_indices(), False)
            is_sound = factors is not None and np.abs(factors.U.diagonal()).min() > negligible(self.systems)
            low, high = (middle, high) if is_sound else (low, middle)
        return low

    def substitute(self, b: Tensor, adjoint: bool = False) -> Tensor:
        before, after = self._scales[::-1] if adjoint else self._scales
        given = b.numpy().reshape(-1, b.shape[-1])
        x = np.empty_like(given)
        with np.errstate(all="ignore"):
            solved = self._factors.solve(given[self._order] * before[:, None], "H" if adjoint else "N")
            x[self._order] = solved * after[:, None]
        return torch.from_numpy(x).view(b.shape)

    def logdet(self) -> Tensor:
        (rows, cols), size, count = self._scales, self.systems.size, len(self._order)
        # Each column is paired with the row of its pivot. A cycle of `k` such pairs takes `k - 1` swaps.
        pairs = np.argsort(self._factors.perm_r)[self._factors.perm_c]
        cycles = csgraph.connected_components(scipy.sparse.csr_array((np.ones(count), pairs, np.arange(count + 1))))[1]
        signs = -self._pivots / np.abs(self._pivots)
        signs[np.unique(cycles, return_index=True)[1]] *= -1
        by_item = np.argsort(self._order).reshape(-1, size)
        logs = (np.log(np.abs(self._pivots)) - np.log(rows) - np.log(cols))[by_item].sum(1)
        return torch.from_numpy(logs) + torch.from_numpy(signs[by_item].prod(1)).sgn().log()


def lu_factors(systems: Systems, rtol: float | None = None) -> LUFactors:
    """The factors, if no matrix is singular."""
    return LUFactors(systems, rtol)


def lu(systems: Systems, options: Options) -> LUFactors:
    """The method."""
    return LUFactors(systems, options.rtol)

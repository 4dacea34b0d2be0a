"""LU with pivoting, by SuperLU. A batch is one block-diagonal matrix, whose rows and columns are scaled first."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csgraph
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

from sparsa.errors import ResultTooLargeError
from sparsa.kernels.memory import require_room
from sparsa.linalg.direct import SquareFactors
from sparsa.linalg.systems import Options, Systems
from sparsa.primitives.factoring import (
    Columns,
    Structure,
    by_columns,
    equilibrated,
    negligible,
    require_superlu_size,
    tree_of,
    unmatched_row,
)

_DIAGONAL_PIVOT = 0.01  # of its column's largest, which keeps a symmetric order. Refinement makes up for the growth
_BALANCING_SWEEPS = 20
_KEPT_ORDER = 2048  # unknowns. SuperLU orders fewer in about the time that it takes to hand it an order


class _Layout(NamedTuple):
    """`ordering` is SuperLU's name for what the columns still need, if the diagonal gives the pivots."""

    columns: Columns
    ordering: str
    unmatched_row: int | None


def _lay_out(structure: Structure) -> _Layout:
    order, ordering = torch.arange(structure.size, dtype=torch.int32, device="cpu"), "COLAMD"
    if not structure.missing_diagonal and 2 * structure.unmatched <= structure.nnz - structure.size:
        ordering = "MMD_AT_PLUS_A"
        if structure.copies * structure.size > _KEPT_ORDER:
            tree = tree_of(structure, reorders=True)
            order, ordering, fill = tree.order, "NATURAL", structure.copies * tree.fill
            what = f'a pair of factors of {fill:,} entries, which method="gmres" does without,'
            require_room(what, 2 * fill * 12, order.device)  # a value and an index for each
    lacking = unmatched_row(structure) if structure.missing_diagonal else None
    return _Layout(by_columns(structure, order), ordering, lacking)


def _as_scipy(columns: Columns, data: np.ndarray) -> scipy.sparse.csc_array:
    return scipy.sparse.csc_array((data, columns.rows.numpy(), columns.indptr.numpy()), (columns.size,) * 2)


def _balancing(columns: Columns, values: Tensor) -> Tensor:
    """Column scales that bring the geometric mean of each row and column near 1, whatever their units were."""
    sizes = values.abs().numpy()[columns.entries.numpy()]
    present, exponents = (_as_scipy(columns, data.astype(float)) for data in (sizes != 0, np.frexp(sizes)[1]))
    (in_cols, in_rows), (col_sums, row_sums) = ([part.sum(axis) for axis in (0, 1)] for part in (present, exponents))
    cols = np.zeros(columns.size)
    for _ in range(_BALANCING_SWEEPS):
        rows = (row_sums - present @ cols) / in_rows.clip(1)
        cols = (col_sums - rows @ present) / in_cols.clip(1)
    return torch.from_numpy(np.exp2(-cols.round().clip(-500, 500)))


def _superlu(matrix: scipy.sparse.csc_array, ordering: str = "COLAMD", threshold: float = 1.0) -> SuperLU | None:
    """The factors, unless a pivot is exactly zero. The diagonal is taken down to `threshold` times the largest."""
    matrix.has_canonical_format = True
    try:
        return splu(matrix, ordering, threshold, relax=1, panel_size=2, options={"SymmetricMode": ordering != "COLAMD"})
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "alloc" not in str(error).lower():
            return None
        raise ResultTooLargeError(
            f"out of memory: SuperLU has no room for the factors of {matrix.shape[0]:,} rows; use an iterative method"
        ) from error


def _pivots_of(factors: SuperLU) -> np.ndarray:
    """That of each column."""
    return factors.U.diagonal()[factors.perm_c]


class LUFactors(SquareFactors):
    """The factors of any square matrices that are not singular."""

    is_stable = False

    def __init__(self, systems: Systems, rtol: float | None = None) -> None:
        super().__init__(systems, rtol)
        values = self.systems.values
        require_superlu_size(len(values))
        columns, ordering, lacking = self.systems.structure.kept(_lay_out)
        if lacking is not None:  # SuperLU may crash on such a matrix
            raise systems.error(lacking // systems.size, "is singular whatever its stored values are")
        self._order = columns.order.numpy()
        thresholds = (1.0, _DIAGONAL_PIVOT) if ordering == "COLAMD" else (_DIAGONAL_PIVOT, 1.0)
        if self._factor(columns, values.new_ones(columns.size, dtype=torch.float64), ordering, thresholds[0]) is None:
            return
        # Scaling by the largest entries can leave a sound matrix looking singular, and so can either way of pivoting.
        if (item := self._factor(columns, _balancing(columns, values), "COLAMD", thresholds[1])) is not None:
            raise systems.error(item, f"is singular to the precision of {systems.values.dtype}: a pivot is negligible")

    def _factor(self, columns: Columns, col_scales: Tensor, ordering: str, threshold: float) -> int | None:
        """Scale and factor. Gives an item with a negligible pivot, if there is one."""
        scaled, weak, is_finite = equilibrated(columns, self.systems.values, col_scales, _DIAGONAL_PIVOT)
        if not is_finite:
            self.systems.require_finite()
        self._scales, matrix = (scaled.rows.numpy(), scaled.cols.numpy()), _as_scipy(columns, scaled.data.numpy())
        factors = _superlu(matrix, ordering, threshold) if 100 * weak < columns.size else _superlu(matrix)
        if factors is None:
            return self._exactly_singular_item(matrix)
        self._factors, self._pivots = factors, _pivots_of(factors)
        failed = self._order[self._negligible_pivots(matrix, self._pivots)]
        return int(failed.min()) // self.systems.size if len(failed) else None

    def _negligible_pivots(self, matrix: scipy.sparse.csc_array, pivots: np.ndarray) -> np.ndarray:
        """A pivot depends at most on the unknowns that are connected to its own."""
        found = ~(np.abs(pivots) > negligible(self.systems.size, self.eps))
        if found.any():
            labels = csgraph.connected_components(matrix != 0, directed=False)[1]
            found = ~(np.abs(pivots) > negligible(np.bincount(labels)[labels], self.eps))
        return found

    def _exactly_singular_item(self, matrix: scipy.sparse.csc_array) -> int:
        """SuperLU does not say where it stopped, so halve the batch."""
        low, high, items = 0, self.systems.items, self._order // self.systems.size
        while high - low > 1:
            middle = (low + high) // 2
            chosen = np.flatnonzero((low <= items) & (items < middle))
            factors = _superlu(part := matrix[chosen][:, chosen].sorted_indices())
            is_sound = factors is not None and not self._negligible_pivots(part, _pivots_of(factors)).any()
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


def lu(systems: Systems, options: Options) -> LUFactors:
    """The method."""
    return LUFactors(systems, options.rtol)

"""The kernels of direct solves, which run on the host. They have no derivative: `linalg` writes one for all methods."""

from sparsa.kernels.cpu.direct.cholesky import Cholesky, tree_of
from sparsa.kernels.cpu.direct.columns import Columns, by_columns, equilibrated, unmatched_row
from sparsa.kernels.cpu.direct.ordering import require_superlu_size, separator_size
from sparsa.kernels.cpu.direct.rows import relative_residuals, substitute_triangular
from sparsa.kernels.cpu.direct.structure import Structure, Traits, structure_of, traits
from sparsa.kernels.cpu.direct.supernodal import negligible

__all__ = [
    "Cholesky", "Columns", "Structure", "Traits", "by_columns", "equilibrated", "negligible", "relative_residuals",
    "require_superlu_size", "separator_size", "structure_of", "substitute_triangular", "traits", "tree_of",
    "unmatched_row",
]  # fmt: skip

"""The Matrix Market format."""

import math
from collections.abc import Callable
from typing import TextIO

import numpy as np
import torch
from torch import Tensor

from sparsa.create import from_coo
from sparsa.io import note
from sparsa.io.table import Columns, Table, write_records
from sparsa.kernels.memory import empty
from sparsa.kernels.plans import take
from sparsa.primitives.indices import numbered, true_positions, unravel
from sparsa.tensor import SparseTensor

_FIELDS: dict[str, tuple[int, type[np.generic]]] = {  # how many values a line has, and their type
    "real": (1, np.float64),
    "double": (1, np.float64),
    "integer": (1, np.int64),
    "unsigned-integer": (1, np.int64),
    "complex": (2, np.float64),
    "pattern": (0, np.float64),
}
_MIRRORS: dict[str, Callable[[Tensor], Tensor]] = {
    "symmetric": torch.positive,
    "skew-symmetric": torch.neg,
    "hermitian": torch.conj_physical,
}
_BANNER = {
    "object": ["matrix", "vector"],
    "format": ["coordinate", "array"],
    "field": [*_FIELDS],
    "symmetry": ["general", *_MIRRORS],
}


def _banner(table: Table) -> list[str]:
    words: list[str] = []
    while not words and (text := table.file.readline(1000)):
        table.line, words = table.line + 1, text.removeprefix("\ufeff").lower().split()
    if len(words) != 5 or words[0].lstrip("%") != "matrixmarket":
        found = " ".join(words)[:60]
        raise table.error(
            f"expected the banner '%%MatrixMarket matrix FORMAT FIELD SYMMETRY' in UTF-8 text, not {found!r}"
        )
    for word, (name, known) in zip(words[1:], _BANNER.items()):
        if word not in known:
            raise table.error(f"unknown {name} {word!r}: expected one of {', '.join(known)}")
    if words[2:4] == ["array", "pattern"]:
        raise table.error("an array has no positions to list, so its field cannot be 'pattern'")
    return words[1:]


def _array_indices(shape: list[int], symmetry: str, positions: Tensor) -> Tensor:
    """Arrays are listed by columns; symmetric ones by the columns of the lower triangle."""
    if symmetry == "general":
        return unravel(positions, shape[::-1]).flip(0)
    return take(torch.triu_indices(shape[0], shape[0], int(symmetry == "skew-symmetric")), positions).flip(0)


def _mirrored(indices: Tensor, values: Tensor, shape: list[int], symmetry: str) -> tuple[Tensor, Tensor]:
    rows, cols = indices
    gaps = rows - cols
    if len(gaps) and math.prod(map(int, gaps.aminmax())) < 0:
        lower, upper = indices[:, rows > cols], indices[:, rows < cols].flip(0)
        is_twice = torch.isin(*numbered([lower, upper], shape)[1])
        if is_twice.any():
            row, col = (lower[:, is_twice][:, 0] + 1).tolist()
            raise ValueError(
                f"a {symmetry} file lists one triangle, but this has both ({row}, {col}) and ({col}, {row}): "
                "remove one triangle, or write 'general' in the banner on line 1"
            )
    if symmetry == "skew-symmetric" and values[rows == cols].any():
        raise ValueError("a skew-symmetric matrix has a zero diagonal, but this does not: check the banner on line 1")
    off_diagonal = true_positions(gaps)
    both = empty((2, len(gaps) + len(off_diagonal)), indices)
    for target, own, other in zip(both, (rows, cols), (cols, rows)):
        torch.cat([own, take(other, off_diagonal)], out=target)
    return both, torch.cat([values, _MIRRORS[symmetry](take(values, off_diagonal))], out=empty(both.shape[1:], values))


def read(file: TextIO) -> SparseTensor:
    """Every field and symmetry, as coordinates or as an array."""
    table = Table(file, "%")
    kind, layout, field, symmetry = _banner(table)
    dims = 2 if kind == "matrix" else 1
    sizes = table.sizes(dims + (layout == "coordinate"))
    shape = sizes[:dims]
    if symmetry != "general" and shape != [shape[0]] * 2:
        raise table.error(f"a {symmetry} matrix must be square, not of shape {tuple(shape)}")
    if layout == "coordinate":
        count = sizes[-1]
    elif symmetry == "general":
        count = math.prod(shape)
    else:
        count = shape[0] * (shape[0] + (-1 if symmetry == "skew-symmetric" else 1)) // 2
    indices, parts = table.records(Columns(shape if layout == "coordinate" else [], *_FIELDS[field]), count)
    values = torch.complex(*parts) if field == "complex" else parts[0] if len(parts) else parts.new_ones(count)
    if layout == "array":
        positions = true_positions(values)
        indices, values = _array_indices(shape, symmetry, positions), take(values, positions)
    if symmetry != "general":
        indices, values = _mirrored(indices, values, shape, symmetry)
    return note.restored(from_coo(indices, values, shape), note.parse(table.comments))


def write(file: TextIO, A: SparseTensor) -> None:
    """A general matrix, as coordinates."""
    if A.ndim != 2:
        raise ValueError(f"Matrix Market holds one matrix, not shape {tuple(A.shape)}: write a .tns or .npz file")
    A, comment = note.flattened(A)
    field = "complex" if A.dtype.is_complex else "real" if A.dtype.is_floating_point else "integer"
    file.write(f"%%MatrixMarket matrix coordinate {field} general\n% {comment}\n{A.shape[0]} {A.shape[1]} {A.nnz}\n")
    write_records(file, A, torch.view_as_real(A.values.resolve_conj()) if A.dtype.is_complex else A.values[:, None])

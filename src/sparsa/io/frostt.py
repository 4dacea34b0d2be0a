"""FROSTT's `.tns` format: a line for each entry, with its indices from 1 and then its value."""

from typing import TextIO

import numpy as np
import torch

from sparsa.create import from_coo
from sparsa.io import note
from sparsa.io.table import Table, write_records
from sparsa.tensor import SparseTensor


def read(file: TextIO) -> SparseTensor:
    """The shape is the smallest that holds the entries, unless `write` recorded it."""
    table = Table(file, "#")
    first = table.next_line()
    facts = note.parse(table.comments)
    if facts is None and len((first or "").split()) < 2:
        raise table.error(f"expected indices and then a value, separated by spaces, not {(first or '').strip()[:60]!r}")
    dtype = facts["dtype"] if facts else torch.float64
    column = np.complex128 if dtype.is_complex else np.float64 if dtype.is_floating_point else np.int64
    sizes = facts["shape"] if facts else [2**63 - 1] * (len((first or "").split()) - 1)
    indices, (values,) = table.records(sizes, [column], None, first)
    return note.restored(from_coo(indices.long(), values, sizes if facts else None), facts)


def write(file: TextIO, A: SparseTensor) -> None:
    """Any number of dimensions."""
    A, comment = note.flattened(A)
    file.write(f"# {comment}\n")
    write_records(file, A, [A.values])

"""FROSTT's `.tns` format: a line for each entry, with its indices from 1 and then its value."""

from typing import TextIO

import numpy as np
import torch

from sparsa.create import from_coo
from sparsa.io import note
from sparsa.io.table import Columns, Table, whole_number, write_records
from sparsa.tensor import SparseTensor


def _has_header(table: Table) -> bool:
    """Whether the order comes first, as in ParTI, or the order and the count, as in extended FROSTT.

    Two numbers may also be an entry of a vector, but then every line has two.
    """
    lines = table.peek(3)
    if len(lines) < 2 or len(lines[0]) > 2 or whole_number(lines[0][0]) != len(lines[1]):
        return False
    if len(lines) == 2 and lines[0] == ["2", "0"]:
        raise table.error("this is an empty matrix or a vector of two entries: start with '2' alone, or with '2 0.0'")
    return any(len(words) != 2 for words in lines)


def read(file: TextIO) -> SparseTensor:
    """The shape is the header's, or the one that `write` recorded, or else the smallest that holds the entries."""
    table = Table(file, "#")
    first = next(iter(table.peek(1)), [])
    facts, shape, count = note.parse(table.comments), None, None
    if facts:
        shape = facts.shape
    elif _has_header(table):
        order, *counts = table.sizes(len(first))
        shape, count = table.sizes(order), counts[0] if counts else None
    elif len(first) < 2:
        table.next_words()
        raise table.error(f"expected indices and then a value, separated by spaces, not {' '.join(first)[:60]!r}")
    dtype = facts.dtype if facts else torch.float64
    column = np.complex128 if dtype.is_complex else np.float64 if dtype.is_floating_point else np.int64
    sizes = [2**63 - 1] * (len(first) - 1) if shape is None else shape
    indices, (values,) = table.records(Columns(sizes, 1, column), count)
    if facts and len(values) < facts.entries:
        raise table.cut_short(f"it has {len(values)} of the {facts.entries} entries that were written")
    return note.restored(from_coo(indices, values, shape), facts)


def write(file: TextIO, A: SparseTensor) -> None:
    """Any number of dimensions."""
    A, comment = note.flattened(A)
    file.write(f"# {comment}\n")
    write_records(file, A, A.values[:, None])

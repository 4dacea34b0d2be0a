"""Lines of indices and values. NumPy parses the numbers, strictly; errors name the line."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

import numpy as np
import torch

from sparsa.tensor import SparseTensor

_CHUNK_CHARACTERS = 1 << 20
_FORTRAN_EXPONENTS = str.maketrans("Dd", "ee")
_KINDS = {"i": "an integer that fits 64 bits", "f": "a number", "c": "a complex number"}


class Table:
    """The lines of a text file, counted. Nothing is allocated on a header's word."""

    def __init__(self, file: TextIO, comment: str) -> None:
        self.file, self.comment, self.line = file, comment, 0
        self.comments: list[str] = []

    def error(self, cause: str, line: int | None = None) -> ValueError:
        return ValueError(f"line {line or max(self.line, 1)}: {cause}")

    def next_line(self) -> str | None:
        """The next line with more than a comment in it."""
        while text := self.file.readline():
            self.line += 1
            content, _, comment = text.partition(self.comment)
            if content.strip():
                return content
            self.comments.append(comment.strip())
        return None

    def _parse(self, lines: Iterable[str], dtype: np.dtype) -> np.ndarray:
        return np.loadtxt(lines, dtype, comments=self.comment, ndmin=1)

    def _numbered(self, lines: list[str], first: int) -> Iterator[tuple[int, list[str]]]:
        return ((n, words) for n, text in enumerate(lines, first) if (words := text.partition(self.comment)[0].split()))

    def _diagnose(self, lines: list[str], first: int, columns: Sequence[type]) -> ValueError:
        for number, words in self._numbered(lines, first):
            if len(words) != len(columns):
                return self.error(
                    f"expected {len(columns)} columns, but found {len(words)}: {' '.join(words)[:80]!r}", number
                )
            for word, column in zip(words, map(np.dtype, columns)):
                try:
                    self._parse([word.translate(_FORTRAN_EXPONENTS)], column)
                except ValueError:
                    hint = ": write decimals with a point, not a comma, and no separators" if "," in word else ""
                    return self.error(f"{word[:40]!r} is not {_KINDS[column.kind]}{hint}", number)
        return self.error("the numbers from here on cannot be read", first)

    def records(
        self, sizes: Sequence[int], value_columns: Sequence[type], count: int | None, pending: str | None = None
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The remaining lines, after `pending`: indices from 0, and each column of values. There must be `count`."""
        columns = [np.int64] * len(sizes) + list(value_columns)
        dtype = np.dtype([("", column) for column in columns])
        names, chunks, found = dtype.names or (), [np.empty(0, dtype)], 0
        self.line -= pending is not None
        lines = [pending] if pending else self.file.readlines(_CHUNK_CHARACTERS)
        while lines:
            first, self.line = self.line + 1, self.line + len(lines)
            if next(self._numbered(lines, first), None):
                chunk = self._chunk(lines, first, dtype, columns)
                if fault := _first_fault(chunk, sizes, None if count is None else count - found, count):
                    raise self.error(fault[1], list(self._numbered(lines, first))[fault[0]][0])
                chunks.append(chunk)
                found += len(chunk)
            lines = self.file.readlines(_CHUNK_CHARACTERS)
        if count is not None and found < count:
            raise self.error(f"the file ends after {found} entries, but its header promises {count}")
        arrays = [torch.from_numpy(np.concatenate([chunk[name] for chunk in chunks])) for name in names]
        return torch.stack(arrays[: len(sizes)]) - 1 if sizes else torch.empty(0, found), arrays[len(sizes) :]

    def _chunk(self, lines: list[str], first: int, dtype: np.dtype, columns: Sequence[type]) -> np.ndarray:
        for attempt in (lines, (text.translate(_FORTRAN_EXPONENTS) for text in lines)):
            try:
                return self._parse(attempt, dtype)
            except ValueError:
                continue
        raise self._diagnose(lines, first, columns)


def _first_fault(
    chunk: np.ndarray, sizes: Sequence[int], room: int | None, count: int | None
) -> tuple[int, str] | None:
    faults = (
        []
        if room is None or len(chunk) <= room
        else [(room, f"more entries than the {count} that the header promises")]
    )
    for name, size in zip(chunk.dtype.names or (), sizes):
        for position in np.flatnonzero((chunk[name] < 1) | (chunk[name] > size))[:1]:
            index = chunk[name][position]
            faults.append(
                (
                    int(position),
                    f"index {index} is out of range: indices start at 1" + f" and end at {size}" * bool(index > 0),
                )
            )
    return min(faults, default=None)


def write_records(file: TextIO, A: SparseTensor, columns: Sequence[torch.Tensor]) -> None:
    """A line for each entry: indices from 1, then values, with the digits that give them back exactly."""
    indices, template = A.indices + 1, " ".join(["%r"] * (A.sparse_dim + len(columns))) + "\n"
    columns = [column.long() if column.dtype == torch.bool else column for column in (*indices, *columns)]
    for start in range(0, A.nnz, 1 << 16):
        file.write(
            "".join(map(template.__mod__, zip(*(column[start : start + (1 << 16)].tolist() for column in columns))))
        )

"""Lines of indices and values. Errors name the line.

A kernel reads a stretch of plain lines. NumPy reads any other stretch, strictly, and finds its faults. SciPy's reader
would not do: it takes `2,5` and `1.5D+03` for 2 and 1.5, skips extra columns, and can crash on an open last line.
"""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple, TextIO

import numpy as np
import torch
from torch import Tensor

from sparsa.io.note import is_note
from sparsa.kernels.memory import as_dtype, empty, index_dtype
from sparsa.primitives.text import parse_lines, print_lines
from sparsa.tensor import SparseTensor

_CHUNK_CHARACTERS = 1 << 20
_FORTRAN_EXPONENTS = str.maketrans("Dd", "ee")
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([EeDd][+-]?[0-9]{1,4})?")
_KINDS = {"i": "an integer that fits 64 bits", "f": "a number", "c": "a complex number"}


def whole_number(word: str) -> int | None:
    """The exact value of `3`, `3.0` or `1e+05`, as R and NumPy write integers; `None` unless it fits int64."""
    if not _DECIMAL.fullmatch(word):
        return None
    number = Decimal(word.translate(_FORTRAN_EXPONENTS))
    return int(number) if -(2**63) <= number < 2**63 and number == int(number) else None


class Columns(NamedTuple):
    """What a line holds: an index within each of `sizes`, then `width` values of a NumPy type."""

    sizes: Sequence[int]
    width: int
    type: type[np.generic]


Records = tuple[Tensor, Tensor]  # indices `(dims, count)`, from 0, and values `(width, count)`


class Table:
    """The lines of a text file, counted. Nothing is allocated on a header's word."""

    def __init__(self, file: TextIO, comment: str) -> None:
        self.file, self.comment, self.line = file, comment, 0
        self.comments: list[str] = []  # those on lines of their own, before the entries
        self._ahead: list[str] = []  # read, but not yet counted

    def error(self, cause: str, line: int | None = None) -> ValueError:
        return ValueError(f"line {line or max(self.line, 1)}: {cause}")

    def cut_short(self, sign: str, line: int | None = None) -> ValueError:
        return self.error(f"the file is cut short: {sign}. If you edited it, delete its 'sparsa' comment", line)

    def _check_end(self, last: str, line: int) -> None:
        """`write` ends every line, so in its files an open one may have lost digits. Other writers leave one open."""
        if last.strip() and not last.endswith(("\n", "\r")) and any(map(is_note, self.comments)):
            raise self.cut_short("its last line has no end", line)

    def _words(self, text: str) -> list[str]:
        return text.partition(self.comment)[0].split()

    def _numbered(self, lines: list[str], first: int) -> Iterator[tuple[int, list[str]]]:
        return ((number, words) for number, text in enumerate(lines, first) if (words := self._words(text)))

    def peek(self, count: int) -> list[list[str]]:
        """The words of the next lines with more than a comment in them, which stay to be read."""
        found = [words for _, words in self._numbered(self._ahead, 0)]
        while len(found) < count and (text := self.file.readline().removeprefix("\ufeff")):
            self._ahead.append(text)
            if words := self._words(text):
                found.append(words)
            else:
                self.comments.append(text.partition(self.comment)[2].strip())
            self._check_end(text, self.line + len(self._ahead))
        return found[:count]

    def next_words(self) -> list[str]:
        """The words of the next line with more than a comment in it; none at the end of the file."""
        self.peek(1)
        taken, words = next(self._numbered(self._ahead, 1), (len(self._ahead), []))
        self.line, self._ahead = self.line + taken, self._ahead[taken:]
        return words

    def sizes(self, count: int) -> list[int]:
        """The next line, as so many sizes."""
        words = self.next_words()
        if not words:
            raise self.error("the file is cut short: it ends before its line of sizes")
        sizes = [size for size in map(whole_number, words) if size is not None and size >= 0]
        if not len(words) == len(sizes) == count:
            raise self.error(
                f"expected a line of {count} sizes, each from 0 to 2**63 - 1, not {' '.join(words)[:60]!r}"
            )
        return sizes

    def records(self, columns: Columns, count: int | None) -> Records:
        """The remaining lines. There must be `count`, if it is given."""
        parts, found = list[Records](), 0
        while text := "".join(self._ahead) or self.file.read(_CHUNK_CHARACTERS) + self.file.readline():
            self._ahead, room = [], math.inf if count is None else count - found
            parts.append(self._plain(text, columns, room) or self._any(text, columns, room, count))
            found += parts[-1][0].shape[1]
        if count is not None and found < count:
            raise self.error(f"the file is cut short: it ends after {found} entries, but its header promises {count}")
        indices, values = zip(*parts or [self._any("", columns, 0, count)])
        return _joined(indices, found), _joined(values, found)

    def _plain(self, text: str, columns: Columns, room: float) -> Records | None:
        """The records of lines that are all plain and right."""
        if columns.type is np.complex128:
            return None
        body = text.rstrip("\r\n")
        records = parse_lines(body, columns.sizes, columns.width, columns.type is np.float64)
        if records is None or (count := records[0].shape[1]) > room:
            return None
        self.line += count + max(text.count("\n", len(body)) - 1, 0)
        self._check_end(text[text.rfind("\n") + 1 :], self.line)
        return records

    def _any(self, text: str, columns: Columns, room: float, count: int | None) -> Records:
        """The records of lines in any spelling, with comments among them; or else the first fault."""
        (sizes, width, kind), lines = columns, io.StringIO(text, newline=None).readlines()
        first, self.line = self.line + 1, self.line + len(lines)
        self._check_end("".join(lines[-1:]), self.line)
        chunk = np.empty(0, np.dtype([("", column) for column in (*[np.int64] * len(sizes), *[kind] * width)]))
        if next(self._numbered(lines, first), None):
            chunk = self._chunk(lines, first, chunk.dtype, is_pattern=not width)
            if fault := _first_fault(chunk, sizes, room, count):
                raise self.error(fault[1], list(self._numbered(lines, first))[fault[0]][0])
        fields = [chunk[name] for name in chunk.dtype.names or ()]
        indices = torch.from_numpy(np.array(fields[: len(sizes)], np.int64).reshape(len(sizes), len(chunk)) - 1)
        values = torch.from_numpy(np.array(fields[len(sizes) :], kind).reshape(width, len(chunk)))
        return indices.to(index_dtype(max(sizes, default=0))), values

    def _chunk(self, lines: list[str], first: int, dtype: np.dtype, is_pattern: bool) -> np.ndarray:
        with contextlib.suppress(ValueError):
            return _parsed(lines, dtype, self.comment)
        rows = [(number, _respelled(words, dtype, is_pattern)) for number, words in self._numbered(lines, first)]
        try:
            return _parsed([" ".join(words) for _, words in rows], dtype)
        except ValueError:
            for (number, words), (_, written) in zip(rows, self._numbered(lines, first)):
                if cause := _why_unreadable(words, written, dtype, is_pattern):
                    raise self.error(cause, number) from None
            raise


def _joined(parts: Sequence[Tensor], count: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), 1, out=empty((len(parts[0]), count), parts[0]))


def _parsed(lines: list[str], dtype: np.dtype, comment: str | None = None) -> np.ndarray:
    with warnings.catch_warnings():
        # Before 2.3, NumPy only warns as it reads 2.5 as the integer 2. This makes it raise, as later ones do.
        warnings.filterwarnings("error", "loadtxt.*integer via a float", DeprecationWarning)
        return np.loadtxt(lines, dtype, comments=comment, ndmin=1)


def _respelled(words: list[str], dtype: np.dtype, is_pattern: bool) -> list[str]:
    """A line as NumPy takes it: integers as digits, exponents with `e`, and no value of 1 after a pattern's indices."""
    columns = len(dtype.names or ())
    if is_pattern and len(words) == columns + 1 and whole_number(words[-1]) == 1:
        words = words[:-1]
    words = [word.translate(_FORTRAN_EXPONENTS) for word in words]
    for column, word in enumerate(words[:columns]):
        if not word.isdecimal() and dtype[column].kind == "i" and (number := whole_number(word)) is not None:
            words[column] = str(number)
    return words


def _why_unreadable(words: list[str], written: list[str], dtype: np.dtype, is_pattern: bool) -> str | None:
    columns = len(dtype.names or ())
    if len(words) != columns:
        hint = ": a pattern has no values but 1, so write 'real' in the banner" * (is_pattern and len(words) > columns)
        return f"expected {columns} columns, but found {len(words)}: {' '.join(written)[:80]!r}{hint}"
    for column, word in enumerate(words):
        try:
            _parsed([word], dtype[column])
        except ValueError:
            hint = ": write decimals with a point, not a comma, and no separators" * ("," in word)
            return f"{written[column][:40]!r} is not {_KINDS[dtype[column].kind]}{hint}"
    return None


def _first_fault(chunk: np.ndarray, sizes: Sequence[int], room: float, count: int | None) -> tuple[int, str] | None:
    faults = [(int(room), f"more entries than the {count} that the header promises")] if len(chunk) > room else []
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


def write_records(file: TextIO, A: SparseTensor, values: Tensor) -> None:
    """A line for each entry: indices from 1, then a row of `values`, with the digits that give them back exactly."""
    dtype = torch.complex128 if values.is_complex() else torch.float64 if values.is_floating_point() else torch.int64
    for piece in print_lines(A.pattern.columns(), as_dtype(values, dtype)):
        file.write(piece)

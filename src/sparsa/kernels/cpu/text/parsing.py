"""Reads lines that hold plain decimal numbers and nothing else. What it is not sure of, it declines."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy import int64, uint64
from torch import Tensor

from sparsa.kernels.cpu.bits import leading_zeros, trailing_zeros
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.runtime import Kernel, share, task_count, words
from sparsa.kernels.cpu.text.powers import (
    FRACTION_BITS,
    GREATEST,
    LEAST,
    SLACK,
    Powers,
    load_word,
    log2_of_power,
    powers,
    top_of_product,
)
from sparsa.kernels.memory import empty, index_dtype

_SPACE, _TAB, _RETURN, _NEWLINE, _PLUS, _MINUS, _POINT, _ZERO, _D, _E = b" \t\r\n+-.0de"
_LOWER_CASE = 0x20
_DECLINED = -1
_EACH_BYTE = 0x0101010101010101
_MOST_DIGITS = 19  # that a word holds


@helper
def _digits(text: Any, at: int, number: Any, tens: Powers) -> tuple[Any, int]:
    """`number` with a run of digits appended, modulo 2**64, and where the run ends. It takes eight at a time."""
    while True:
        word = load_word(text + at) ^ uint64(_ZERO * _EACH_BYTE)
        over_nine = (word + uint64(0x76 * _EACH_BYTE)) & uint64(0x80 * _EACH_BYTE)  # ASCII carries nothing over
        count = trailing_zeros(over_nine) >> 3 if over_nine else 8
        if count == 0:
            return number, at
        word <<= uint64(64 - 8 * count)
        word = (word * uint64(10) + (word >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
        word = (word * uint64(100) + (word >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
        word = (word * uint64(10000) + (word >> uint64(32))) & uint64(0xFFFFFFFF)
        number, at = number * uint64(tens.small[count]) + word, at + count
        if count < 8:
            return number, at


@helper
def _sign(text: Any, at: int) -> tuple[bool, int]:
    return text[at] == _MINUS, at + ((text[at] == _MINUS) | (text[at] == _PLUS))


@helper
def _integer(text: Any, at: int, tens: Powers) -> tuple[int | int64, int]:
    """An integer of up to 18 digits, and where it ends."""
    is_negative, start = _sign(text, at)
    size, at = _digits(text, start, uint64(0), tens)
    if not 0 < at - start < _MOST_DIGITS:
        return 0, _DECLINED
    return -int64(size) if is_negative else int64(size), at


@helper
def _nearest(number: Any, exponent: int, tens: Powers) -> int:
    """The bits of the double nearest to `number * 10**exponent`, by the method of Eisel and Lemire."""
    if not number:
        return 0
    if not LEAST <= exponent <= GREATEST:
        return _DECLINED
    spare, power = leading_zeros(number), tens.wide + 2 * (exponent - LEAST)
    high, low = top_of_product(number << uint64(spare), power[0], power[1])
    dropped = 10 + int64(high >> uint64(63))
    kept, rest, half = int64(high >> uint64(dropped)), int64(high) & (1 << dropped) - 1, 1 << dropped - 1
    kept += rest >= half
    # The product is short by under 2 in `low`, which matters only beside a tie. Up to 10**27 it is exact.
    is_tie = rest == half and not low
    if 0 <= exponent <= 27:
        kept -= kept & is_tie
    elif is_tie or (rest == half - 1 and not ~low):
        return _DECLINED
    biased = 1023 + FRACTION_BITS + 1 + log2_of_power(exponent) + dropped - spare
    if not 0 < biased < 2047:
        return _DECLINED
    return (biased - 1 << FRACTION_BITS) + kept  # the leading bit adds 1 to the exponent, or 2 after a carry


@helper
def _first_digits(text: Any, start: int, stop: int) -> tuple[Any, int]:
    """As many significant digits as a word holds, and how many more there are."""
    number, left_out = uint64(0), 0
    for at in range(start, stop):
        if text[at] != _POINT:
            if number < uint64(10 ** (_MOST_DIGITS - 1)):
                number = number * uint64(10) + uint64(text[at] - _ZERO)
            else:
                left_out += 1
    return number, left_out


@helper
def _real(text: Any, at: int, tens: Powers) -> tuple[int | int64, int]:
    """The bits of a double, and where it ends."""
    is_negative, start = _sign(text, at)
    number, at = _digits(text, start, uint64(0), tens)
    count, exponent, left_out = at - start, 0, 0
    if text[at] == _POINT:
        number, stop = _digits(text, at + 1, number, tens)
        exponent, at = at + 1 - stop, stop
        count -= exponent
    if count > _MOST_DIGITS:
        number, left_out = _first_digits(text, start, at)
    if text[at] | _LOWER_CASE == _E or text[at] | _LOWER_CASE == _D:
        written, at = _integer(text, at + 1, tens)
        exponent += int(written)
    bits = _nearest(number, exponent + left_out, tens)
    if left_out and bits != _nearest(number + uint64(1), exponent + left_out, tens):
        bits = _DECLINED
    return bits | int64(is_negative) << 63, at if count and bits != _DECLINED else _DECLINED


@helper
def _past_blanks(text: Any, at: int) -> int:
    while text[at] == _SPACE or text[at] == _TAB:
        at += 1
    return at


class _Table(NamedTuple):
    lines: int
    dims: int
    sizes: Any
    indices: Any
    width: int
    is_real: int
    values: Any


@helper
def _line(text: Any, at: int, line: int, table: _Table, tens: Powers) -> int:
    """Read a line into the table, and give the start of the next."""
    for column in range(table.dims + table.width):
        start = _past_blanks(text, at)
        if column and start == at:
            return _DECLINED
        number, at = _real(text, start, tens) if column >= table.dims and table.is_real else _integer(text, start, tens)
        if at == _DECLINED:
            return _DECLINED
        if column >= table.dims:
            table.values[(column - table.dims) * table.lines + line] = number
        elif 0 < number <= table.sizes[column]:
            table.indices[column * table.lines + line] = number - 1
        else:
            return _DECLINED
    at = _past_blanks(text, at)
    at += text[at] == _RETURN
    return at + 1 if text[at] == _NEWLINE else _DECLINED


def _count(task: int, tasks: int, length: int, text: Any, counts: Any) -> None:
    start, stop = share(task, tasks, length)
    total = 0
    for at in range(start, stop):
        total += text[at] == _NEWLINE
    counts[task] = total


def _parse(task: int, tasks: int, length: int, text: Any, firsts: Any, table: _Table, tens: Powers, ends: Any) -> None:
    """A task reads the lines that end in its share of the text."""
    at = share(task, tasks, length)[0]
    while at and firsts[task] < firsts[task + 1] and text[at - 1] != _NEWLINE:
        at -= 1
    for line in range(firsts[task], firsts[task + 1]):
        at = _line(text, at, line, table, tens)
        if at == _DECLINED:
            break
    ends[task] = at


_count_kernel, _parse_kernel = Kernel(_count), Kernel(_parse)


def parse_lines(text: str, sizes: Sequence[int], width: int, is_real: bool) -> tuple[Tensor, Tensor] | None:
    """The indices `(dims, lines)`, from 0, and the values `(width, lines)` in float64 or int64.

    `None` unless each line is indices from 1 within `sizes` and then `width` numbers, all in their usual spelling.
    """
    if not text.isascii():
        return None
    data = bytearray(text, "ascii")
    data += b"\n" + bytes(SLACK)
    characters, length = torch.frombuffer(data, dtype=torch.uint8), len(text) + 1
    _count_kernel(tasks := task_count(length), tasks, length, characters, counts := words(tasks))
    firsts, ends = words(itertools.accumulate(counts, initial=0)), words(tasks)
    indices = empty((len(sizes), lines := firsts[-1]), characters, index_dtype(max(sizes, default=0)))
    values = empty((width, lines), characters, torch.int64)
    table = _Table(lines, len(sizes), words(sizes), indices, width, int(is_real), values)
    _parse_kernel(tasks, tasks, length, characters, firsts, table, powers(), ends)
    return None if _DECLINED in ends else (indices, values.view(torch.float64) if is_real else values)

"""Prints lines of numbers as Python's `repr` does: with the fewest digits that give each back exactly."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from numpy import int64, uint64
from torch import Tensor

from sparsa.kernels.cpu.bits import leading_zeros
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.runtime import Kernel, words
from sparsa.kernels.cpu.text.powers import (
    FRACTION_BITS,
    LEAST,
    SLACK,
    Powers,
    distance,
    log2_of_power,
    powers,
    store_word,
    top_of_product,
)
from sparsa.kernels.memory import empty, packed

_SPACE, _NEWLINE, _PLUS, _MINUS, _POINT, _E, _J = b" \n+-.ej"
_EIGHT_ZEROS, _INF, _NAN, _NOUGHT = (int.from_bytes(word, "little") for word in (b"0" * 8, b"inf", b"nan", b"0.0"))
_INFINITY = 2047 << FRACTION_BITS
_LONGEST = len("-2.2250738585072014e-308j ")
_LINES, _TASKS = 4096, 16  # in a task, and in a launch: the text stays in the cache until it is written


@helper
def _eight_digits(number: Any) -> Any:
    """A word of characters. Halves, quarters and then bytes are divided side by side."""
    high = number // uint64(10000)
    word = high | (number - high * uint64(10000)) << uint64(32)
    high = (word * uint64(10486) >> uint64(20)) & uint64(0x0000007F0000007F)
    word = high | (word - high * uint64(100)) << uint64(16)
    high = (word * uint64(103) >> uint64(10)) & uint64(0x000F000F000F000F)
    return high | (word - high * uint64(10)) << uint64(8) | uint64(_EIGHT_ZEROS)


@helper
def _put_digits(out: Any, number: Any, count: int) -> Any:
    """Write `number` as up to 24 digits, with zeros in front. Like all that write, it gives where it ends."""
    if count > 16:
        store_word(out, _eight_digits(number // uint64(10**16)) >> uint64(8 * (24 - count)))
        out, number, count = out + (count - 16), number % uint64(10**16), 16
    if count > 8:
        store_word(out, _eight_digits(number // uint64(10**8)) >> uint64(8 * (16 - count)))
        out, number, count = out + (count - 8), number % uint64(10**8), 8
    store_word(out, _eight_digits(number) >> uint64(8 * (8 - count)))
    return out + count


@helper
def _digit_count(number: Any, tens: Powers) -> int:
    number |= uint64(1)
    estimate = (64 - leading_zeros(number)) * 1233 >> 12  # times log10(2)
    return estimate + (number >= uint64(tens.small[estimate]))


@helper
def _put_unsigned(out: Any, number: Any, tens: Powers) -> Any:
    return _put_digits(out, number, _digit_count(number, tens))


@helper
def _scaled(quarters: int, shift: int, exponent: int, tens: Powers) -> int:
    """A number of quarter steps times `10**exponent`, made odd if it is not whole, so that comparisons are exact."""
    power = tens.wide + 2 * (exponent - LEAST)
    is_inexact = uint64(not 0 <= exponent <= 55)  # then the power is rounded up
    high, low = top_of_product(quarters << shift, power[0], uint64(power[1]) + is_inexact)
    return int64(high) | (low > uint64(1))


@helper
def _shortest(bits: int, tens: Powers) -> tuple[int | int64, int]:
    """The digits and exponent of the shortest decimal that rounds to a positive double, by Giulietti's Schubfach."""
    biased, fraction = bits >> FRACTION_BITS, bits & (1 << FRACTION_BITS) - 1
    steps, binary = fraction | (biased > 0) << FRACTION_BITS, max(biased, 1) - 1023 - FRACTION_BITS
    is_lopsided = fraction == 0 and biased > 1  # the double below is half a step away
    # With 10**exponent at most the gap between doubles, one or two of its multiples round to this one.
    exponent = binary * 1262611 - 524031 * is_lopsided >> 22
    shift, is_odd = binary + log2_of_power(-exponent) + 1, steps & 1
    lower = _scaled(4 * steps - 2 + is_lopsided, shift, -exponent, tens) + is_odd
    upper = _scaled(4 * steps + 2, shift, -exponent, tens) - is_odd
    value = _scaled(4 * steps, shift, -exponent, tens)
    down = value >> 2
    fewer = int64(uint64(down) // uint64(10))
    if down >= 10 and (lower <= 40 * fewer) != (40 * fewer + 40 <= upper):
        return fewer + (lower > 40 * fewer), exponent + 1
    if (lower <= 4 * down) != (4 * down + 4 <= upper):
        return down + (lower > 4 * down), exponent
    return down + (value + (down & 1) > 4 * down + 2), exponent


@helper
def _put_positive(out: Any, bits: int, tens: Powers) -> Any:
    if bits >= _INFINITY or bits == 0:
        store_word(out, _NOUGHT if bits == 0 else _INF if bits == _INFINITY else _NAN)
        return out + 3
    shortest, exponent = _shortest(bits, tens)
    digits = uint64(shortest)
    while not digits % uint64(10000):
        digits, exponent = digits // uint64(10000), exponent + 4
    while not digits % uint64(10):
        digits, exponent = digits // uint64(10), exponent + 1
    count = _digit_count(digits, tens)
    magnitude = exponent + count - 1
    is_fixed = -4 <= magnitude < 16
    places = -exponent if is_fixed else count - 1
    if is_fixed and places < 1:
        digits, places = digits * uint64(tens.small[1 - places]), 1
    unit = uint64(tens.small[min(places, 19)])
    out = _put_unsigned(out, digits // unit, tens)
    if places:
        out[0] = _POINT
        out = _put_digits(out + 1, digits % unit, places)
    if not is_fixed:
        out[0], out[1] = _E, _MINUS if magnitude < 0 else _PLUS
        out = _put_digits(out + 2, uint64(abs(magnitude)), 2 + (abs(magnitude) > 99))
    return out


class _Table(NamedTuple):
    lines: int
    dims: int
    indices: Any
    width: int
    values: Any  # `(lines, width)`
    is_real: int
    is_complex: int


@helper
def _put_line(out: Any, line: int, table: _Table, tens: Powers) -> Any:
    for dim in range(table.dims):
        out = _put_unsigned(out, uint64(table.indices[dim * table.lines + line]) + uint64(1), tens)
        out[0], out = _SPACE, out + 1
    for column in range(table.width):
        number = table.values[line * table.width + column]
        size = number & (1 << 63) - 1
        is_negative = number < 0 and not (table.is_real and size > _INFINITY)
        out[0] = _MINUS if is_negative else _PLUS
        out = out + int64(is_negative or (table.is_complex > 0 and column > 0))
        if table.is_real:
            out = _put_positive(out, size, tens)
        else:
            out = _put_unsigned(out, uint64(0) - uint64(number) if is_negative else uint64(number), tens)
        if column or not table.is_complex:
            out[0], out = _J if table.is_complex else _SPACE, out + 1
    out = out + table.is_complex
    out[-1] = _NEWLINE
    return out


def _print(task: int, first: int, table: _Table, tens: Powers, room: int, text: Any, lengths: Any) -> None:
    start = out = text + task * room
    for line in range(first + task * _LINES, min(first + (task + 1) * _LINES, table.lines)):
        out = _put_line(out, line, table, tens)
    lengths[task] = distance(start, out)


_kernel = Kernel(_print)


def print_lines(indices: Tensor, values: Tensor) -> Iterator[str]:
    """The text, in pieces, of a line for each entry: its indices from 1, and then its values.

    `indices` is `(dims, lines)`. `values` is `(lines, width)` in float64 or int64, or `(lines, 1)` in complex128.
    """
    (dims, lines), is_complex, values = indices.shape, values.is_complex(), packed(values)
    if not lines:
        return
    bits, is_real = values.reshape(-1).view(torch.int64), values.dtype != torch.int64
    table = _Table(lines, dims, packed(indices), len(bits) // lines, bits, int(is_real), int(is_complex))
    room, most = min(lines, _LINES) * (dims + table.width) * _LONGEST + SLACK, min(-(-lines // _LINES), _TASKS)
    text = empty((most, room), values, torch.uint8)
    for first in range(0, lines, _LINES * _TASKS):
        tasks = min(-(-(lines - first) // _LINES), _TASKS)
        _kernel(tasks, first, table, powers(), room, text, lengths := words(tasks))
        for piece, length in zip(text.numpy(), lengths):
            yield str(piece[:length].data, "ascii")

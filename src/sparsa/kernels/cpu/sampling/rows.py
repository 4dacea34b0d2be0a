"""The ways to draw from one row. Each writes its slots to `out`."""

import math
from typing import Any, NamedTuple

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import through
from sparsa.kernels.cpu.randomness import random_below, random_unit


class Row(NamedTuple):
    """`wanted` draws by `stream` from the `length` slots that begin at `start`."""

    start: int
    length: int
    wanted: int
    stream: int


class Weights(NamedTuple):
    """The weight of slot `s` is `values[order[s] * stride]`. `keys` has room for a float64 for each draw from a row."""

    stride: int
    order: Any
    values: Any
    keys: Any


@helper
def weight_of(weights: Weights, slot: int) -> float:
    return float(weights.values[through(weights.order, slot) * weights.stride])


@helper
def uniform_with_replacement(row: Row, out: Any) -> None:
    for draw in range(row.wanted):
        out[draw] = row.start + random_below(row.stream, draw, row.length)


@helper
def _cell(table: Any, mask: int, base: int, key: int) -> int:
    cell = key & mask
    while (table[cell] >= base) & (table[cell] != key):
        cell = (cell + 1) & mask
    return cell


@helper
def uniform(row: Row, table: Any, mask: int, base: int, out: Any) -> None:
    """Floyd's algorithm, whose time follows the draws and not the row.

    `table` is the set of offsets drawn, each plus `base`. What earlier rows left there is smaller, so is free.
    """
    spare, shift = row.length - row.wanted, row.start - base
    if row.length <= mask:  # no two offsets share a cell, so no address need wait for what a cell holds
        for draw in range(row.wanted):
            top, key = base + spare + draw, base + random_below(row.stream, draw, spare + draw + 1)
            is_gone = -(table[key & mask] == key)
            table[top & mask] = top & is_gone
            table[key & mask] = key
            out[draw] = shift + key + ((top - key) & is_gone)
        return
    for draw in range(row.wanted):
        top, key = base + spare + draw, base + random_below(row.stream, draw, spare + draw + 1)
        key = top if table[_cell(table, mask, base, key)] == key else key
        table[_cell(table, mask, base, key)] = key
        out[draw] = shift + key


@helper
def _heaviest(row: Row, weights: Weights) -> float:
    """Weights are divided by this, so that neither their sum nor a reciprocal overflows."""
    top = 0.0
    for slot in range(row.start, row.start + row.length):
        weight = weight_of(weights, slot)
        top = weight if weight > top else top
    return top


@helper
def weighted_with_replacement(row: Row, weights: Weights, out: Any) -> None:
    """One sweep along the row's running sum meets uniform numbers that are made in increasing order."""
    top, total, last = _heaviest(row, weights), 0.0, row.start
    for slot in range(row.start, row.start + row.length):
        total += weight_of(weights, slot) / top
        last = slot if weight_of(weights, slot) > 0 else last
    slot, reached, above = row.start, weight_of(weights, row.start) / top, 1.0
    for draw in range(row.wanted):
        above *= math.exp(math.log(random_unit(row.stream, draw)) / (row.wanted - draw))
        while reached <= (1 - above) * total and slot < last:
            slot += 1
            reached += weight_of(weights, slot) / top
        out[draw] = slot


@helper
def _sink(keys: Any, slots: Any, size: int, place: int) -> None:
    key, slot = keys[place], slots[place]
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += keys[min(child + 1, size - 1)] > keys[child]
        if keys[child] <= key:
            break
        keys[place], slots[place], place = keys[child], slots[child], child
    keys[place], slots[place] = key, slot


@helper
def weighted(row: Row, weights: Weights, out: Any) -> None:
    """The slots with the least `-log(u) / weight` (Efraimidis and Spirakis), kept in a heap whose greatest is first."""
    top, keys, size = _heaviest(row, weights), weights.keys, 0
    for offset in range(row.length):
        weight, unit = weight_of(weights, row.start + offset), random_unit(row.stream, offset)
        if size < row.wanted:
            if weight > 0:
                keys[size], out[size], size = -math.log(unit) * (top / weight), row.start + offset, size + 1
                for place in range(size // 2 - 1 if size == row.wanted else -1, -1, -1):
                    _sink(keys, out, size, place)
        elif 1 - unit < keys[0] * (weight / top):  # as 1 - u <= -log(u), most slots need no logarithm
            key = -math.log(unit) * (top / weight)
            if key < keys[0]:
                keys[0], out[0] = key, row.start + offset
                _sink(keys, out, size, 0)

"""The sum of one run of entries, each times its feature in a panel, for tiles of every size."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.layers.pairs import add_pair
from sparsa.kernels.cpu.layers.panels import hidden, opaque, register_at
from sparsa.kernels.cpu.pointers import I64, Pointer
from sparsa.kernels.cpu.processor import REGISTER_BYTES
from sparsa.kernels.cpu.simd import Tile, Vector, add_registers, first_lanes, load, multiply_add, register_count, size
from sparsa.kernels.cpu.spmm import add_weighted

_CHAINS = 4  # sums that are kept going, lest a narrow one wait for its own additions
_GROUP = 8  # entries that are taken together, at most


class Terms(NamedTuple):
    """The term of a slot is `values[slot]` times feature `cols[slot]` of a panel."""

    cols: Any
    values: Any
    panel: Any


@helper
def _add_term(total: Any, slot: int, terms: Terms) -> Any:
    return add_weighted(total, load(terms.panel, terms.cols[slot] * size(total), total, 0), terms.values, slot)


@helper
def sum_wide(slot: int, end: int, zero: Any, terms: Terms) -> Any:
    """For a tile of several registers."""
    total = second = zero
    if register_count(zero) > _CHAINS:
        while slot < end:
            total, slot = _add_term(total, slot, terms), opaque(slot + 1)
        return total
    while slot + 2 <= end:
        total, second, slot = _add_term(total, slot, terms), _add_term(second, slot + 1, terms), opaque(slot + 2)
    return (_add_term(total, slot, terms) if slot < end else total) + second


@helper
def sum_in_pairs(slot: int, end: int, zero: Any, terms: Terms) -> Any:
    """For a paired panel."""
    (cols, values, panel), words, total = terms, size(zero) // 2, zero
    while slot + 2 <= end:
        total = add_pair(total, values + slot, (panel + cols[slot] * words, panel + cols[slot + 1] * words))
        slot = opaque(slot + 2)
    return add_pair(total, values + slot, (panel + cols[slot] * words,)) if slot < end else total


def _entries_in_register(like: Vector) -> int:
    return max(REGISTER_BYTES * 8 // (like.dtype.bitwidth * like.tile.lanes), 1)


@intrinsic
def _chains(typing: Any, like: Any) -> Any:
    """Zeros for the sums of a group of entries, each laid out like `like`; and zeros for the group's weights."""
    each, element = _entries_in_register(like), like.tile.element
    chains = min(_CHAINS, _GROUP // each)
    sums, weights = Tile(element, each * like.tile.lanes, chains), Tile(element, each * chains)
    result = types.Tuple([Vector(tile) for tile in (sums, weights, weights._replace(ragged=True))])
    return result(like), lambda context, *_: context.get_constant_null(result)


def _columns(builder: ir.IRBuilder, cols: Pointer, base: ir.Value, most: int, count: ir.Value | None) -> list[ir.Value]:
    """So many columns. If there is a `count`, the first stands for those past it."""
    slots = [I64(slot) for slot in range(most)]
    if count is not None:
        slots = [builder.select(builder.icmp_signed("<", slot, count), slot, I64(0)) for slot in slots]
    return [cols.widen(builder, builder.load(cols.at(builder, base, slot))) for slot in slots]


@intrinsic
def _add_group(typing: Any, sums: Any, weights: Any, cols: Any, count: Any, panel: Any, like: Any) -> Any:
    """Add a group of terms, or the first `count` if the weights are ragged."""
    each, lanes = _entries_in_register(like), like.tile.lanes

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (factors,), results = weights.split(builder, args[1]), []
        numbers = _columns(builder, cols, args[2], weights.tile.lanes, args[3] if weights.tile.ragged else None)
        places = [register_at(builder, panel, like, args[4], builder.mul(col, I64(lanes))) for col in numbers]
        if REGISTER_BYTES == 64 and like.dtype == types.float32:
            factors = hidden(builder, factors, "v")  # or LLVM loads each weight by itself after all
        for chain, total in enumerate(sums.split(builder, args[0])):
            parts = [builder.load(place, align=1) for place in places[chain * each : (chain + 1) * each]]
            while len(parts) > 1:
                both = list(range(2 * each * lanes // len(parts)))
                parts = [like.pick(builder, *pair, both) for pair in zip(parts[::2], parts[1::2])]
            entries = [chain * each + lane // lanes for lane in range(each * lanes)]
            added = multiply_add(builder, like.parts, like.pick(builder, factors, factors, entries), parts[0], total)
            if weights.tile.ragged:  # a zero weight would not do: the feature may be infinite
                exists = first_lanes(builder, [entry for entry in entries for _ in range(like.parts)], args[3])
                added = builder.select(exists, added, total)
            results.append(added)
        return sums.join(builder, results)

    return sums(sums, weights, cols, types.int64, panel, like), generate


@intrinsic
def _joined(typing: Any, sums: Any, like: Any) -> Any:
    """The sum of all the chains."""
    lanes = like.tile.lanes

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = sums.split(builder, args[0])
        while len(parts) > 1:
            parts.append(add_registers(builder, parts.pop(0), parts.pop(0)))
        width = sums.tile.lanes
        while (width := width // 2) >= lanes:
            halves = [like.pick(builder, *parts * 2, list(range(start, start + width))) for start in (0, width)]
            parts = [add_registers(builder, *halves)]
        return like.join(builder, parts)

    return like(sums, like), generate


@helper
def sum_narrow(slot: int, end: int, zero: Any, terms: Terms) -> Any:
    """For a tile of one register or less. Loads are scarce, so one serves the weights of several entries."""
    (cols, values, panel), (sums, whole, ragged) = terms, _chains(zero)
    while slot + size(whole) < end:
        sums = _add_group(sums, load(values, slot, whole, 0), cols + slot, 0, panel, zero)
        slot = opaque(slot + size(whole))
    if slot < end:
        sums = _add_group(sums, load(values, slot, ragged, end - slot), cols + slot, end - slot, panel, zero)
    return _joined(sums, zero)

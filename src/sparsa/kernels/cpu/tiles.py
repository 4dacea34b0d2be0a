"""How the rows of dense operands are cut into tiles that fit the registers."""

import functools
from typing import NamedTuple

import torch

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.processor import REGISTER_BYTES
from sparsa.kernels.cpu.simd import Tile
from sparsa.kernels.memory import accumulator

TILE_REGISTERS = 8  # half of AVX2's registers, and enough independent sums to hide the latency of an addition


class Tiling(NamedTuple):
    """A row is `groups` runs of `width` numbers. Each run takes `tiles` tiles, of which the last starts at `last`."""

    tile: Tile
    groups: int
    width: int
    tiles: int
    last: int


def element_of(dtype: torch.dtype) -> str:
    """The element of a `Tile` that holds sums of `dtype`."""
    return str(accumulator(dtype)).removeprefix("torch.")


def lanes_of(dtype: torch.dtype) -> int:
    """How many sums of `dtype` one register holds."""
    return REGISTER_BYTES // accumulator(dtype).itemsize


def is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


def covering(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


@helper
def doubled(size: int, least: int) -> int:
    """`size`, doubled until it is at least `least`."""
    while size < least:
        size *= 2
    return size


@functools.lru_cache(1024)
def whole(dtype: torch.dtype, width: int, channels: int = 1, repeat: int = 1) -> Tile:
    """One tile that covers `width` numbers."""
    lanes = min(lanes_of(dtype), covering(width))
    return Tile(element_of(dtype), lanes, -(-width // lanes), width % lanes != 0, channels, repeat)


@functools.cache
def one_register(dtype: torch.dtype) -> Tile:
    """A register for up to as many consecutive numbers as it holds."""
    return Tile(element_of(dtype), lanes_of(dtype), ragged=True)


def channel_group(dtype: torch.dtype, channels: int, width: int) -> int:
    """How many leading channels of `width` numbers share a tile."""
    if not is_power_of_two(width):
        return 1
    return max(1, min(channels & -channels, lanes_of(dtype), TILE_REGISTERS * lanes_of(dtype) // width))


def interleaves(dtype: torch.dtype, channels: int) -> bool:
    """Whether trailing channels repeat evenly within a register."""
    return lanes_of(dtype) % channels == 0


@functools.lru_cache(1024)
def tiling(dtype: torch.dtype, width: int, channels: int = 1, trailing: int = 0, most: int = TILE_REGISTERS) -> Tiling:
    """Equal tiles of at most `most` registers. The last overlaps its neighbour if it must."""
    group = channels if trailing else channel_group(dtype, channels, width)
    tile = whole(dtype, width * group, group, 1 if trailing or group == 1 else width)
    tiles = -(-tile.registers // most)
    each = -(-tile.registers // tiles)
    last = (tile.registers - each) * tile.lanes
    return Tiling(tile._replace(registers=each), channels // group, width * group, tiles, last)


@helper
def locate(index: int, tiles: int, last: int, width: int, size: int) -> tuple[int, int, int]:
    """The group of tile `index`, where it starts in the row, and how many numbers it holds."""
    group = index // tiles
    start = min(index % tiles * size, last)
    return group, group * width + start, min(size, width - start)

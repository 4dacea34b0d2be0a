"""The named records in which kernels take and give their arguments."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Launch = Callable[..., None]  # a bound kernel: it takes the contiguous operands that are not `None`, then the results
Pick = Callable[..., tuple[Tensor, Tensor] | None]  # see `reference.pick`


class Sizes(NamedTuple):
    """The dense axes of a product. Each entry is a `height × depth` block of `channels` values.

    A row of a dense operand is `(channels, width)`, or `(width, channels)` when `trailing`.
    """

    width: int
    channels: int = 1
    trailing: int = 0
    height: int = 1
    depth: int = 1


class Types(NamedTuple):
    """The dtypes of a product's values, or `None` for ones; of its dense operand; and of its result."""

    values: torch.dtype | None
    x: torch.dtype
    out: torch.dtype
    winners: torch.dtype | None = None  # of the entries that give an extreme, if they are wanted


class Sorted(NamedTuple):
    """The distinct `coords` in order. Entry `order[s]` is at `coords[:, ranks[s]]`; `None` stands for the identity."""

    coords: Tensor
    order: Tensor | None
    ranks: Tensor | None


class Heads(NamedTuple):
    """The dense axes of attention."""

    count: int  # type: ignore[assignment]
    key_width: int
    value_width: int


class Edges(NamedTuple):
    """Graphs as compressed rows. Slot `s` leads to node `targets[s]`, and is edge `numbers[s]` of its item."""

    nodes: int
    width: int  # how many edges each item is padded to
    indptr: Tensor
    targets: Tensor
    numbers: Tensor


class EdgePairs(NamedTuple):
    """Two batches of graphs, the row pointers of their affinity matrix, and how many node scores come first."""

    first: Edges
    second: Edges
    indptr: Tensor
    node_scores: int


UNSORTED, SORTED, INCREASING = range(3)  # how coordinates are ordered; the last has no repeats
OUTSIDE = -1  # in the place of an ordering: a coordinate is out of range

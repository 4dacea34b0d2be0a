"""What the kernels that sample entries take and give, on any device."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

from torch import Tensor

ALL = -1  # as a count: every entry of the row
OPEN, CLOSED, INDUCED = range(3)  # after its hops, a sample takes the entries among its nodes of: no row, the rest, all


class Draw(NamedTuple):
    """How to draw from a row. The row that is numbered `r` takes its random numbers from stream `r` of `seed`."""

    seed: int
    replace: bool = False
    weights: Tensor | None = None  # one for each entry, with any stride


class Hops(NamedTuple):
    """How a sample grows from its seeds. Each hop draws its fanout from each node that the last one reached.

    With `copies`, the graph stands for so many disjoint copies of itself, and node `i` of copy `c` is `c * n + i`.
    """

    fanouts: tuple[int, ...]
    ending: int = OPEN
    copies: int = 1


class Found(NamedTuple):
    """A sample. A repeated seed has a number and a row of its own, but entries lead to its first.

    Attributes:
        nodes: In the order met, which numbers them; int64.
        coords: The numbers of each entry's row and column, sorted by row.
        entries: The position of each entry; int64.
        node_counts: How many seeds there are, and how many nodes each hop added.
        entry_counts: How many entries each hop drew, and then, unless it is `OPEN`, how many the ending took.
        is_distinct: Whether no seed is repeated.
    """

    nodes: Tensor
    coords: Tensor
    entries: Tensor
    node_counts: list[int]
    entry_counts: list[int]
    is_distinct: bool


Sampler = Callable[[Tensor, Draw], Found]  # of int64 seeds; they and the draw are like those that it was prepared for


def refuse_weight(weights: Tensor, entry: int) -> NoReturn:
    """Raise the error for an entry whose weight is no finite number of at least 0."""
    raise ValueError(
        f"weights must be finite and not negative, but entry {entry} holds {weights[entry].item()}: "
        "mend the values, or sample without weights"
    )


def checked_weights(weights: Tensor, entries: Tensor) -> Tensor:
    """The weights of `entries` in float64, once each is known to be finite and not negative."""
    read = weights[entries].double()
    if len(faults := entries[~((read >= 0) & read.isfinite())]):
        refuse_weight(weights, int(faults[0]))
    return read


def refuse_outside(nodes: Tensor, count: int) -> None:
    """Raise an error that names the first of `nodes` that is not in `range(count)`, if there is one."""
    if len(outside := nodes[(nodes.long() < 0) | (nodes.long() >= count)]):
        raise IndexError(f"node {int(outside[0])} is out of range: the graph has {count} nodes, numbered from 0")

"""What the kernels that sample entries take and give, on any device."""

from abc import ABC, abstractmethod
from typing import NamedTuple, NoReturn

from torch import Tensor

from sparsa.kernels.compressed import Rows

ALL = -1  # as a count: every entry of the row


class Lines(NamedTuple):
    """The rows `nodes[first:stop]`, where `None` is the identity.

    With `copies`, the graph stands for so many disjoint copies of itself, and node `i` of copy `c` is `c * n + i`.
    """

    nodes: Tensor | None
    first: int
    stop: int
    copies: int = 1


class Draw(NamedTuple):
    """How to draw from a row. Line `l` takes its numbers from stream `l` of `seed`."""

    seed: int
    replace: bool = False
    weights: Tensor | None = None  # one for each entry, with any stride


class Drawn(NamedTuple):
    """Entries, line after line: `coords` holds each one's line above its column, and `entries` its int64 position."""

    coords: Tensor
    entries: Tensor


class Numbering(ABC):
    """Numbers the nodes of a graph in the order in which they are met. Its size follows theirs, not the graph's.

    Attributes:
        nodes: The node with each number, in int64. Only the first `count` mean anything.
        is_inside: Whether the seeds, which come first, are all nodes of the graph. If not, it must not be used.
        is_distinct: Whether no seed is repeated. A repeat has a number of its own, but its node goes by the first.
    """

    nodes: Tensor
    count: int
    is_inside: bool
    is_distinct: bool

    @abstractmethod
    def renumber(self, coords: Tensor) -> None:
        """Replace the nodes in `coords[1]` by their numbers, giving the next ones to those that are new."""

    @abstractmethod
    def among(self, rows: Rows, first: int) -> Drawn:
        """The entries that lead from the nodes numbered `first` and up to numbered nodes."""


def refuse_weight(weights: Tensor, entry: int) -> NoReturn:
    """Raise the error for an entry whose weight is no finite number of at least 0."""
    raise ValueError(
        f"weights must be finite and not negative, but entry {entry} holds {weights[entry].item()}: "
        "mend the values, or sample without weights"
    )

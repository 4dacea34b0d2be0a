"""Random entries of rows, and the neighbourhoods that they span, on any device. None of it has a derivative."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.backends import sampling_kernels
from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import as_dtype, packed, require_fit
from sparsa.kernels.sampling import ALL, Draw, Drawn, Lines
from sparsa.torch_internals import is_lazy_zero, require_data, unwrapped


def as_weights(values: Tensor, rows: Rows) -> Tensor:
    """`values` as the weights of the entries of `rows`. They are checked as they are read."""
    if values.ndim != 1 or values.is_complex():
        raise TypeError(
            f"weighted sampling needs one real number for each entry, not {values.dtype} of shape "
            f"{tuple(values.shape)}: pass A.with_values(weights)"
        )
    require_data(values := unwrapped(values).detach())
    require_fit(rows.indptr, (values, rows.nnz))
    return packed(values) if values.is_neg() or is_lazy_zero(values) else values


def _drawn(rows: Rows, lines: Lines, count: int, how: Draw) -> Drawn:
    if not how.replace:
        count = min(count, rows.nnz)
    elif count * max(lines.stop - lines.first, 1) >= 2**62:
        raise ValueError(f"{count:,} draws with replacement from each row cannot be held: ask for fewer")
    return sampling_kernels(rows.indptr).draw(rows, lines, count, how)


def drawn_entries(rows: Rows, count: int, how: Draw) -> Tensor:
    """`count` entries of every row, row after row."""
    return _drawn(rows, Lines(None, 0, rows.count), count, how).entries


class Found(NamedTuple):
    """Nodes in the order met, the entries among them by their numbers, and how many of each every hop added."""

    nodes: Tensor
    coords: Tensor
    entries: Tensor
    node_counts: list[int]
    entry_counts: list[int]


class Neighbourhood:
    """A sample of a square matrix that grows from some seeds, hop by hop.

    Args:
        rows: The matrix.
        seeds: A vector of integers on its device.
        disjoint: Give each seed a copy of the graph, in which node `i` of copy `c` is `c * n + i`.
    """

    def __init__(self, rows: Rows, seeds: Tensor, disjoint: bool = False) -> None:
        starts, self.copies = packed(as_dtype(seeds, torch.int64)), max(len(seeds), 1) if disjoint else 1
        if disjoint:
            starts = starts + rows.count * torch.arange(len(starts), device=starts.device)
        self.rows, self.numbering = rows, sampling_kernels(rows.indptr).numbering(starts, rows.count * self.copies)
        if not self.numbering.is_inside:
            refuse_outside(seeds, rows.count)
        self.visited = 0  # the nodes before this have had their turn
        self.parts, self.node_counts, self.entry_counts = list[Drawn](), [self.numbering.count], list[int]()

    def expand(self, fanouts: Sequence[int], how: Draw) -> None:
        """For each fanout, draw so many entries of each node that has not had its turn."""
        numbering = self.numbering
        for hop, fanout in enumerate(fanouts):
            lines = Lines(numbering.nodes, self.visited, numbering.count, self.copies)
            if lines.first == lines.stop:
                self.node_counts += [0] * (len(fanouts) - hop)
                self.entry_counts += [0] * (len(fanouts) - hop)
                return
            self.parts.append(part := _drawn(self.rows, lines, fanout, how))
            numbering.renumber(part.coords)
            self.visited = lines.stop
            self.node_counts.append(numbering.count - lines.stop)
            self.entry_counts.append(part.entries.shape[0])

    def close(self) -> None:
        """Add the entries that lead from the outermost nodes to nodes of the sample."""
        self.parts.append(part := self.numbering.among(self.rows, self.visited))
        self.entry_counts.append(part.entries.shape[0])

    def induce(self) -> None:
        """Take all entries among the nodes, in the place of those that were drawn."""
        self.visited, self.parts, self.entry_counts = 0, [], []
        self.close()

    def found(self) -> Found:
        """The sample so far."""
        nodes = self.numbering.nodes[: self.numbering.count].clone()
        coords, entries = zip(*(self.parts or [_drawn(self.rows, Lines(nodes, 0, 0), ALL, Draw(0))]))
        if len(entries) > 1:
            coords, entries = (torch.cat(coords, 1),), (torch.cat(entries),)
        return Found(nodes, coords[0], entries[0], self.node_counts, self.entry_counts)


def refuse_outside(nodes: Tensor, count: int) -> None:
    """Raise an error that names the first of `nodes` that is not in `range(count)`, if there is one."""
    if len(outside := nodes[(nodes.long() < 0) | (nodes.long() >= count)]):
        raise IndexError(f"node {int(outside[0])} is out of range: the graph has {count} nodes, numbered from 0")

"""Random walks, a step at a time for all of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.graphs import Bias, Walks
from sparsa.kernels.memory import empty
from sparsa.kernels.randomness import random_below, random_unit, stream_of
from sparsa.kernels.reference.graphs.draws import leading_slots
from sparsa.kernels.reference.structure import expand_ranges
from sparsa.kernels.sampling import checked_weights

_PATIENCE = 16  # rounds of proposals before the walks that are left weigh their whole rows
_MOST_SLOTS = 1 << 24  # that those weigh at once, beyond one row


class _Ranges(NamedTuple):
    """Rows laid end to end: where each starts, and for each place its row's number and its slot."""

    offsets: Tensor
    owners: Tensor
    slots: Tensor

    def totals(self, weights: Tensor) -> Tensor:
        """Running sums from 0 of `weights` as integers, since those add up alike in any order."""
        tops = weights.new_zeros(len(self.offsets) - 1).scatter_reduce_(0, self.owners, weights, "amax")
        shares = (weights / tops[self.owners]).nan_to_num_(0) * 2.0 ** (62 - len(weights).bit_length())
        return torch.cat([self.offsets[:1], shares.ceil_().long().cumsum(0)])

    def draw(self, totals: Tensor, which: Tensor, streams: Tensor, draw: int) -> Tensor:
        """A slot of each of the rows `which`, or -1 if it has no weight."""
        low, high = totals[self.offsets[which]], totals[self.offsets[which + 1]]
        places = torch.searchsorted(totals, low + random_below(streams, draw, high - low), right=True) - 1
        return torch.cat([self.slots, self.slots.new_zeros(1)])[places].masked_fill_(low == high, -1)


def _ranges(rows: Rows, nodes: Tensor) -> _Ranges:
    offsets = torch.cat([nodes.new_zeros(1), rows.lengths[nodes].cumsum(0)])
    owners, slots = expand_ranges(rows.indptr[nodes], offsets)
    return _Ranges(offsets, owners.long(), slots.long())


def _weights_at(rows: Rows, weights: Tensor, slots: Tensor) -> Tensor:
    return checked_weights(weights, slots if rows.order is None else rows.order[slots])


class _Proposals:
    """Draws slots for walks that stand at `nodes`. A row's weights are read once, however many stand there."""

    def __init__(self, rows: Rows, weights: Tensor | None, nodes: Tensor) -> None:
        self.rows, self.nodes, self.totals = rows, nodes, None
        if weights is not None:
            distinct, self.places = nodes.unique(return_inverse=True)
            self.ranges = _ranges(rows, distinct)
            self.totals = self.ranges.totals(_weights_at(rows, weights, self.ranges.slots))

    def draw(self, walks: Tensor | slice, streams: Tensor, draw: int) -> Tensor:
        if self.totals is not None:
            return self.ranges.draw(self.totals, self.places[walks], streams[walks], draw)
        starts, lengths = self.rows.indptr[self.nodes[walks]], self.rows.lengths[self.nodes[walks]]
        return (starts + random_below(streams[walks], draw, lengths)).masked_fill_(lengths == 0, -1)


def _factors(rows: Rows, bias: Bias, before: Tensor, slots: Tensor) -> Tensor:
    assert rows.cols is not None
    nodes = rows.cols[slots]
    passed = leading_slots(rows, before, lambda cols, _: cols <= nodes)
    is_near = rows.cols[rows.indptr[before] + (passed - 1).clamp(min=0)] == nodes
    factors = torch.full_like(slots, bias.far, dtype=torch.float64)
    return factors.masked_fill_(is_near, bias.near).masked_fill_(nodes == before, bias.back)


def _apply_bias(proposals: _Proposals, walks: Walks, before: Tensor, streams: Tensor, slots: Tensor) -> None:
    """Replace the proposed `slots` that node2vec refuses."""
    assert walks.bias is not None
    rows, nodes, waiting = proposals.rows, proposals.nodes, (slots >= 0).nonzero()[:, 0]
    for tries in range(1, _PATIENCE + 1):
        chances = random_unit(streams[waiting], 2 * tries)
        waiting = waiting[chances >= _factors(rows, walks.bias, before[waiting], slots[waiting])]
        if not len(waiting):
            return
        slots[waiting] = proposals.draw(waiting, streams, 2 * tries + 1)
    _, sizes = (rows.lengths[nodes[waiting]].cumsum(0) // _MOST_SLOTS).unique_consecutive(return_counts=True)
    for part in waiting.split(sizes.tolist()):
        ranges = _ranges(rows, nodes[part])
        weights = _factors(rows, walks.bias, before[part][ranges.owners], ranges.slots)
        if walks.weights is not None:
            weights *= ranges.totals(_weights_at(rows, walks.weights, ranges.slots)).diff()
        which = torch.arange(len(part), device=part.device)
        slots[part] = ranges.draw(ranges.totals(weights), which, streams[part], 0)


def walk(rows: Rows, walks: Walks) -> Tensor:
    """`(starts, length + 1)` nodes of a graph that has an entry. A walk stays at a row with none, or with no weight."""
    assert rows.cols is not None
    nodes = walks.starts.long()
    out = empty((len(nodes), walks.length + 1), nodes)
    out[:, 0], streams = nodes, stream_of(walks.seed, torch.arange(len(nodes), device=nodes.device))
    for step in range(walks.length):
        proposals = _Proposals(rows, walks.weights, nodes)
        slots = proposals.draw(slice(None), streams, step)
        if walks.bias is not None and step:
            _apply_bias(proposals, walks, out[:, step - 1], stream_of(streams, ~step), slots)
        out[:, step + 1] = nodes = torch.where(slots >= 0, rows.cols[slots], nodes)
    return out

"""Random entries of rows, and the neighbourhoods that they span. Uniform draws equal those of the CPU kernels."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import require_room
from sparsa.kernels.randomness import random_below, random_unit, stream_of
from sparsa.kernels.sampling import (
    ALL,
    INDUCED,
    OPEN,
    Draw,
    Found,
    Hops,
    Sampler,
    checked_weights,
    refuse_outside,
)


class _Runs(NamedTuple):
    """Runs laid end to end: the run that each place belongs to, its rank there, and where each run ends."""

    owners: Tensor
    ranks: Tensor
    ends: Tensor


def _runs(lengths: Tensor) -> _Runs:
    ends = lengths.cumsum(0)
    total = int(ends[-1]) if len(ends) else 0
    require_room(f"a sample of {total:,} entries", 8 * total, lengths.device)
    owners = torch.repeat_interleave(lengths, output_size=total)
    return _Runs(owners, torch.arange(total, device=lengths.device) - (ends - lengths)[owners], ends)


def _through(table: Tensor | None, positions: Tensor) -> Tensor:
    return positions if table is None else table[positions].long()


def _uniform(lengths: Tensor, streams: Tensor, count: int, replace: bool) -> tuple[Tensor, Tensor]:
    """Each draw's row, and its offset there."""
    wanted = lengths if count == ALL else (lengths > 0) * count if replace else lengths.clamp(max=count)
    owners, ranks, ends = _runs(wanted)
    if count == ALL:
        return owners, ranks
    if replace:
        return owners, random_below(streams[owners], ranks, lengths[owners])
    # Floyd's algorithm, all draws at once. A draw takes its top if its offset is gone: to an earlier draw of the same
    # offset, or to the draw whose top it is, if that took its own top. Doubling follows those chains.
    spare, places = (lengths - wanted)[owners], torch.arange(len(owners), device=owners.device)
    offsets = random_below(streams[owners], ranks, spare + ranks + 1)
    keys, order = ((lengths.cumsum(0) - lengths)[owners] + offsets).sort(stable=True)
    is_gone = torch.zeros_like(owners, dtype=torch.bool).index_put_((order[1:],), keys[1:] == keys[:-1])
    earlier = torch.where(offsets >= spare, (ends - wanted)[owners] + offsets - spare, places)
    for _ in range(count.bit_length()):
        is_gone, earlier = is_gone | is_gone[earlier], earlier[earlier]
    return owners, torch.where(is_gone | (spare == 0), spare + ranks, offsets)


def _weighted(slots: _Runs, weights: Tensor, streams: Tensor, count: int, replace: bool) -> tuple[Tensor, Tensor]:
    """Likewise, given the weight of each slot of the rows."""
    if count == ALL:
        return slots.owners, slots.ranks
    (positive,) = weights.nonzero(as_tuple=True)
    rows, offsets, weights = slots.owners[positive], slots.ranks[positive], weights[positive]
    ends = torch.searchsorted(positive, slots.ends)
    starts = torch.cat([ends.new_zeros(1), ends])[:-1]
    owners, ranks, _ = _runs((ends > starts) * count if replace else (ends - starts).clamp(max=count))
    if not replace:
        order = ((-random_unit(streams[rows], offsets).log()).log() - weights.log()).argsort(stable=True)
        return owners, offsets[order[rows[order].argsort(stable=True)][starts[owners] + ranks]]
    # A running sum of integers is exact, and so the same in whatever order a device adds them.
    tops = weights.new_zeros(len(ends)).scatter_reduce_(0, rows, weights, "amax")
    tickets = (weights / tops[rows] * 2.0 ** (62 - len(rows).bit_length())).long()
    sums = torch.cat([tickets.new_zeros(1), tickets.cumsum(0)])
    low, high = sums[starts][owners], sums[ends][owners]
    return owners, offsets[
        torch.searchsorted(sums, low + random_below(streams[owners], ranks, high - low), right=True) - 1
    ]


def _drawn(rows: Rows, nodes: Tensor, first: int, count: int, how: Draw) -> Tensor:
    """The number of each draw's node, counted from `first`, above the node that it leads to and its entry."""
    streams = stream_of(how.seed, torch.arange(first, first + len(nodes), device=nodes.device))
    own = nodes % max(rows.count, 1)
    starts = rows.indptr[own].long()
    lengths = rows.indptr[own + 1] - starts
    if how.weights is None:
        owners, offsets = _uniform(lengths, streams, count, how.replace)
    else:
        slots = _runs(lengths)
        weights = checked_weights(how.weights, _through(rows.order, starts[slots.owners] + slots.ranks))
        owners, offsets = _weighted(slots, weights, streams, count, how.replace)
    chosen = starts[owners] + offsets
    cols = _through(rows.cols, chosen) + (nodes - own)[owners]
    return torch.stack([owners + first, cols, _through(rows.order, chosen)])


def draw(rows: Rows, count: int, how: Draw) -> Tensor:
    """`count` entries of every row, or all that it has. An entry of weight 0 is drawn only by a count of `ALL`."""
    return _drawn(rows, torch.arange(rows.count, device=rows.indptr.device), 0, count, how)[2]


def _numbers(nodes: Tensor, met: Tensor) -> tuple[Tensor, Tensor]:
    """`nodes` followed by the new ones of `met`, and the place there of each of `met`."""
    both = torch.cat([nodes, met])
    keys, order = both.sort(stable=True)
    firsts, places = order[torch.searchsorted(keys, both)], torch.arange(len(both), device=both.device)
    is_numbered = (firsts == places) | (places < len(nodes))
    return both[is_numbered], is_numbered.cumsum(0)[firsts[len(nodes) :]] - 1


def _among(rows: Rows, nodes: Tensor, first: int) -> Tensor:
    """The entries that lead from `nodes[first:]` to any of `nodes`."""
    part, (keys, order) = _drawn(rows, nodes[first:], first, ALL, Draw(0)), nodes.sort(stable=True)
    places = torch.searchsorted(keys, part[1]).clamp_(max=len(nodes) - 1)
    return torch.stack([part[0], order[places], part[2]])[:, keys[places] == part[1]]


def sampler(rows: Rows, count: int, hops: Hops, like: Draw) -> Sampler:
    """Prepare to grow samples from `count` seeds."""
    return partial(_grown, rows, hops)


def _grown(rows: Rows, hops: Hops, seeds: Tensor, how: Draw) -> Found:
    refuse_outside(seeds, rows.count * hops.copies)
    has_repeats = bool((seeds.sort().values.diff() == 0).any())
    nodes, visited, parts, node_counts = seeds.clone(), 0, [none := seeds.new_empty(3, 0)], [len(seeds)]
    for fanout in hops.fanouts:
        part, first, visited = none, visited, len(nodes)
        if first < visited:
            part = _drawn(rows, nodes[first:], first, fanout, how)
            nodes, part[1] = _numbers(nodes, part[1])
        parts.append(part)
        node_counts.append(len(nodes) - visited)
    if hops.ending != OPEN:
        parts.append(_among(rows, nodes, 0 if hops.ending == INDUCED else visited))
    whole = parts[-1] if hops.ending == INDUCED else torch.cat(parts, 1)
    return Found(
        nodes, whole[:2], whole[2].clone(), node_counts, [part.shape[1] for part in parts[1:]], not has_repeats
    )

"""Drawing entries from rows, and numbering the nodes that they reach. Uniform draws equal the CPU kernels'."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.memory import require_room
from sparsa.kernels.randomness import random_below, random_unit, stream_of
from sparsa.kernels.sampling import ALL, Draw, Drawn, Lines, Numbering, refuse_weight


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


def draw(rows: Rows, lines: Lines, count: int, how: Draw) -> Drawn:
    """`count` entries of each line, or all that it has. An entry of weight 0 is drawn only by a count of `ALL`."""
    numbers = torch.arange(lines.first, lines.stop, device=rows.indptr.device)
    nodes, streams = _through(lines.nodes, numbers), stream_of(how.seed, numbers)
    own = nodes % max(rows.count, 1)
    starts = rows.indptr[own].long()
    lengths = rows.indptr[own + 1] - starts
    if how.weights is None:
        owners, offsets = _uniform(lengths, streams, count, how.replace)
    else:
        slots = _runs(lengths)
        visited = _through(rows.order, starts[slots.owners] + slots.ranks)
        weights = how.weights[visited].double()
        if len(bad := visited[~((weights >= 0) & weights.isfinite())]):
            refuse_weight(how.weights, int(bad[0]))
        owners, offsets = _weighted(slots, weights, streams, count, how.replace)
    chosen = starts[owners] + offsets
    cols = _through(rows.cols, chosen) + (nodes - own)[owners]
    return Drawn(torch.stack([owners + lines.first, cols]), _through(rows.order, chosen))


class _Sorted(Numbering):
    def __init__(self, seeds: Tensor, universe: int) -> None:
        self.nodes, self.count = seeds, len(seeds)
        outside, repeats = (seeds < 0) | (seeds >= universe), seeds.sort().values.diff() == 0
        self.is_inside, self.is_distinct = (~torch.stack([outside.any(), repeats.any()])).tolist()

    def renumber(self, coords: Tensor) -> None:
        met = torch.cat([self.nodes, coords[1]])
        keys, order = met.sort(stable=True)
        firsts = order[torch.searchsorted(keys, met)]  # where each was first met
        places = torch.arange(len(met), device=met.device)
        is_numbered = (firsts == places) | (places < self.count)
        coords[1] = is_numbered.cumsum(0)[firsts[self.count :]] - 1
        self.nodes = met[is_numbered]
        self.count = len(self.nodes)

    def among(self, rows: Rows, first: int) -> Drawn:
        (lines, cols), entries = draw(rows, Lines(self.nodes, first, self.count), ALL, Draw(0))
        keys, order = self.nodes.sort(stable=True)
        places = torch.searchsorted(keys, cols).clamp_(max=self.count - 1)
        (kept,) = (keys[places] == cols).nonzero(as_tuple=True)
        return Drawn(torch.stack([lines[kept], order[places[kept]]]), entries[kept])


def numbering(seeds: Tensor, universe: int) -> Numbering:
    """A numbering of `range(universe)` that starts with the int64 `seeds`."""
    return _Sorted(seeds, universe)

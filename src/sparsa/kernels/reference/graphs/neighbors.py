"""Neighbour search by tiles of matrix products, and the least keys of each row.

Products lose digits for points far from the centre. So they only propose pairs, with a margin that covers their
error, and differences decide.
"""

import bisect
from collections.abc import Iterator

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.graphs import Clouds
from sparsa.kernels.memory import empty, index_dtype, require_room

TILE = 1 << 24  # numbers in a tile, unless one query needs more


def _ranked(owners: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """For increasing `owners`: the stable order by owner and key, and the rank of each in it within its owner."""
    order = keys.argsort(stable=True)
    ranks = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
    return order[owners[order].argsort(stable=True)], ranks


def is_among_least(rows: Rows, keys: Tensor, k: int) -> Tensor:
    """Whether each entry's integer key is among the `k` least of its row, for `k > 0`. The first wins a tie."""
    entries = torch.arange(rows.nnz, device=keys.device) if rows.order is None else rows.order.long()
    order, ranks = _ranked(rows.row_of_slot(), keys[entries])
    return empty(keys.shape, keys, torch.bool).scatter_(0, entries[order], ranks < min(k, rows.nnz))


def _tiles(clouds: Clouds) -> Iterator[tuple[slice, slice]]:
    """Runs of queries, each with the points of all its clouds."""
    x_bounds, y_bounds = clouds.x_bounds.tolist(), clouds.y_bounds.tolist()
    first = 0
    while count := min(len(clouds.y) - first, TILE):
        start = x_bounds[bisect.bisect_right(y_bounds, first) - 1]
        while count * ((stop := x_bounds[bisect.bisect_left(y_bounds, first + count)]) - start) > TILE and count > 1:
            count //= 2
        yield slice(first, first + count), slice(start, stop)
        first += count


def _candidates(clouds: Clouds, k: int | None, reach: float) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tile: sorted pairs within `reach`, among which are each query's `k` nearest; their squared distances."""
    centre, dims = clouds.x.mean(0, dtype=torch.float64), clouds.x.shape[1]
    x, y = clouds.x - centre, clouds.y - centre
    x_norms, y_norms, slack = x.square().sum(1), y.square().sum(1), (dims + 8) * 2.0**-50
    x_cloud = torch.repeat_interleave(clouds.x_bounds.diff(), output_size=len(x))
    y_cloud = torch.repeat_interleave(clouds.y_bounds.diff(), output_size=len(y))
    for queries, points in _tiles(clouds):
        norms = y_norms[queries, None] + x_norms[points]
        most = torch.addmm(norms, y[queries], x[points].T, beta=1 + slack, alpha=-2)
        most.masked_fill_(y_cloud[queries, None] != x_cloud[points], torch.inf)
        if clouds.is_self:
            most.diagonal(queries.start - points.start).fill_(torch.inf)
        limit = most.new_full((), min(reach * reach, torch.finfo(most.dtype).max))
        if k is not None and k <= most.shape[1]:
            limit = most.topk(k, largest=False, sorted=False).values.amax(1, keepdim=True).minimum(limit)
        pairs = (most.sub_(norms, alpha=2 * slack) <= limit).nonzero().T
        pairs = torch.stack([pairs[0] + queries.start, pairs[1] + points.start])
        parts = pairs.split(TILE // max(dims, 1) + 1, 1)
        squares = torch.cat([(clouds.y[rows] - clouds.x[cols]).square().sum(1) for rows, cols in parts])
        kept = (squares <= reach * reach).nonzero()[:, 0]
        yield pairs[:, kept], squares[kept]


def _named(ids: Tensor | None, rows: Tensor) -> Tensor:
    return rows if ids is None else ids[rows]


def nearest(clouds: Clouds, reach: float, out: Tensor) -> None:
    """Fill each query's row of `out` with the points within `reach`, nearest first, and then with `len(x)`."""
    out.fill_(len(clouds.x))
    for (rows, cols), squares in _candidates(clouds, out.shape[1], reach):
        order, ranks = _ranked(rows, squares)
        kept = (ranks < out.shape[1]).nonzero()[:, 0]
        out[_named(clouds.y_ids, rows[kept]), ranks[kept]] = _named(clouds.x_ids, cols[order[kept]]).to(out.dtype)


def within(clouds: Clouds, reach: float, most: float) -> Tensor | None:
    """`(2, pairs)`, query by query: it, and a point within its `reach`. `None` if there are over `most`."""
    parts, total, dtype = [], 0, index_dtype(max(len(clouds.x), len(clouds.y)))
    for (rows, cols), _ in _candidates(clouds, None, reach):
        if (total := total + len(rows)) > most:
            return None
        require_room(f"a list of at least {total:,} pairs", 4 * total * dtype.itemsize, rows.device)
        parts.append(torch.stack([_named(clouds.y_ids, rows), _named(clouds.x_ids, cols)]).to(dtype))
    pairs = torch.cat(parts, 1)
    return pairs if clouds.y_ids is None else pairs[:, pairs[0].argsort(stable=True)]

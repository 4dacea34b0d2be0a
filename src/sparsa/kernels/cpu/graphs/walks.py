"""Random walks. A step waits for memory twice, so a task moves many walks together and fetches ahead for each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.graphs.weights import blank_totals, is_dead_end, mass, slot_at
from sparsa.kernels.cpu.pointers import prefetch, stack_zeros
from sparsa.kernels.cpu.randomness import random_below, random_unit, stream_of
from sparsa.kernels.cpu.runtime import Compressed, Kernel, compressed, share, task_count, words
from sparsa.kernels.graphs import Bias, Walks
from sparsa.kernels.memory import empty
from sparsa.kernels.sampling import refuse_weight

_LANES = 64  # walks that move together
_TWO_LISTS = 2 * _LANES  # of lanes: those that wait for a slot, and those of them that need a search
_PATIENCE = 8  # refused proposals that any step is allowed


class _Graph(NamedTuple):
    rows: Compressed
    weights: Any


class _Paths(NamedTuple):
    """`count` rows of `length + 1` nodes."""

    count: int  # type: ignore[assignment]
    length: int
    starts: Any
    seed: int
    out: Any


class _Lanes(NamedTuple):
    """For each walk: its stream and that of this step's tries, where it is and was, and its next slot."""

    count: int  # type: ignore[assignment]
    streams: Any
    tries: Any
    nodes: Any
    before: Any
    slots: Any  # -1 at a dead end


@helper
def _draw_among(weights: Any, start: int, first: int, last: int, stream: int, draw: int) -> int:
    """One of the slots `first:last` of the row that begins at `start`, by weight."""
    if weights is None:
        return first + random_below(stream, draw, last - first)
    low, high = mass(weights, start, first), mass(weights, start, last)
    return slot_at(weights.sums, first, last, low + random_unit(stream, draw) * (high - low))


@helper
def _propose(graph: _Graph, node: int, stream: int, draw: int) -> int:
    start, end = graph.rows.indptr[node], graph.rows.indptr[node + 1]
    if is_dead_end(graph.weights, start, end):
        return -1
    slot = _draw_among(graph.weights, start, start, end, stream, draw)
    prefetch(graph.rows.cols, slot)
    return slot


@helper
def _seek(cols: Any, first: int, last: int, node: int) -> int:
    """The first of the slots `first:last` whose column is at least `node`, without a branch on the data."""
    left = last - first
    while left:
        half = (left + 1) >> 1
        first, left = first + half * (cols[first + half - 1] < node), left - half
    return first


@helper
def _gallop(cols: Any, first: int, last: int, node: int) -> int:
    """`_seek`, in a time that follows the distance gone."""
    reach = 1
    while first + reach < last and cols[first + reach - 1] < node:
        first, reach = first + reach, 2 * reach
    return _seek(cols, first, min(first + reach, last), node)


@helper
def _keep_refused(rows: Compressed, bias: Bias, lanes: _Lanes, waiting: Any, count: int, draw: int) -> int:
    """Cut the `waiting` lanes down to those whose slot is refused. Most draws decide that without a search."""
    unsure, refused, searches, (back, near, far) = waiting + _LANES, 0, 0, bias
    for turn in range(count):
        lane = waiting[turn]
        chance, is_back = random_unit(lanes.tries[lane], draw), rows.cols[lanes.slots[lane]] == lanes.before[lane]
        is_unsure = ~is_back & ((chance < near) != (chance < far))
        is_refused = (is_back & (chance >= back)) | (~is_back & (chance >= max(near, far)))
        unsure[searches], searches = lane, searches + is_unsure
        waiting[refused], refused = lane, refused + is_refused
    for turn in range(searches):
        lane = unsure[turn]
        node, before = rows.cols[lanes.slots[lane]], lanes.before[lane]
        is_near = rows.cols[_seek(rows.cols, rows.indptr[before], rows.indptr[before + 1] - 1, node)] == node
        waiting[refused], refused = lane, refused + (is_near == (near < far))
    return refused


@helper
def _draw_exactly(graph: _Graph, bias: Bias, before: int, node: int, stream: int) -> int:
    """A biased step with no refusals. The row falls into runs with one factor; each in turn may displace the choice.

    There are few runs if either row is short, so a hub does not cost its degree.
    """
    (_, indptr, cols, _), weights = graph
    start, end, other, other_end = indptr[node], indptr[node + 1], indptr[before], indptr[before + 1]
    first, total, chosen = start, 0.0, (start, end)
    while first < end:
        col = cols[first]
        other = _gallop(cols, other, other_end, col)
        shared = cols[other] if other < other_end else 2**63 - 1
        if (col == before) | (col == shared):
            factor, following = bias.back if col == before else bias.near, col + 1
        else:
            factor, following = bias.far, min(shared, before) if col < before else shared
        last = _gallop(cols, first, end, following)
        weight = factor * (mass(weights, start, last) - mass(weights, start, first))
        total += weight
        if random_unit(stream, first) * total < weight:
            chosen = first, last
        first = last
    return _draw_among(weights, start, chosen[0], chosen[1], stream, end)


@helper
def _apply_bias(graph: _Graph, bias: Any, lanes: _Lanes, step: int) -> None:
    """Refuse proposed slots, and propose others, until each walk has one that is drawn as node2vec would.

    A walk that has lost as much time as an exact draw costs makes that instead. Both have the same distribution.
    """
    if bias is None:
        return
    indptr, waiting, count, tries = graph.rows.indptr, stack_zeros(_TWO_LISTS), 0, 1
    for lane in range(lanes.count if step else 0):
        lanes.tries[lane] = stream_of(lanes.streams[lane], ~step)
        waiting[count], count = lane, count + (lanes.slots[lane] >= 0)
    while count:
        refused, count = _keep_refused(graph.rows, bias, lanes, waiting, count, 2 * tries), 0
        for turn in range(refused):
            lane = waiting[turn]
            node, before, stream = lanes.nodes[lane], lanes.before[lane], lanes.tries[lane]
            shorter = min(indptr[node + 1] - indptr[node], indptr[before + 1] - indptr[before])
            if tries > _PATIENCE + shorter // 2:
                lanes.slots[lane] = _draw_exactly(graph, bias, before, node, stream_of(stream, 0))
            else:
                lanes.slots[lane] = _propose(graph, node, stream, 2 * tries + 1)
                waiting[count], count = lane, count + 1
        tries += 1


def _walk(task: int, tasks: int, graph: _Graph, bias: Any, paths: _Paths) -> None:
    first, last = share(task, tasks, paths.count)
    streams, nodes, before, slots = stack_zeros(_LANES), stack_zeros(_LANES), stack_zeros(_LANES), stack_zeros(_LANES)
    tries, width = stack_zeros(_LANES), paths.length + 1
    for group in range(first, last, _LANES):
        count, out = min(_LANES, last - group), paths.out + group * width
        for lane in range(count):
            streams[lane], nodes[lane] = stream_of(paths.seed, group + lane), paths.starts[group + lane]
            out[lane * width] = nodes[lane]
            prefetch(graph.rows.indptr, nodes[lane])
        for step in range(paths.length):
            for lane in range(count):
                slots[lane] = _propose(graph, nodes[lane], streams[lane], step)
            _apply_bias(graph, bias, _Lanes(count, streams, tries, nodes, before, slots), step)
            for lane in range(count):
                node = graph.rows.cols[slots[lane]] if slots[lane] >= 0 else nodes[lane]
                before[lane], nodes[lane], out[lane * width + step + 1] = nodes[lane], node, node
                prefetch(graph.rows.indptr, node)


_kernel = Kernel(_walk)


def walk(rows: Rows, walks: Walks) -> Tensor:
    """`(starts, length + 1)` nodes."""
    starts, length, seed, values, bias = walks
    count, fault = len(starts), words([-1])
    out = empty((count, length + 1), starts, torch.int64)
    weights = None if values is None else blank_totals(rows, values, count * length, fault)
    tasks = min(task_count(out.numel() * (2 if bias is None and values is None else 16)), -(-count // _LANES))
    _kernel(tasks, tasks, _Graph(compressed(rows), weights), bias, _Paths(count, length, starts, seed, out))
    if values is not None and fault[0] >= 0:
        refuse_weight(values, fault[0])
    return out

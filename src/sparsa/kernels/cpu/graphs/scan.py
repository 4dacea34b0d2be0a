"""The kernel of a neighbour search. Queries go together, one in each lane, through the boxes that any can reach."""

import math
from typing import Any, NamedTuple

from sparsa.kernels.cpu.bits import bits_below, count_bits, trailing_zeros
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.coordinates import lower_bound
from sparsa.kernels.cpu.graphs.boxes import Boxes, to_box, to_points, where_below
from sparsa.kernels.cpu.pointers import prefetch, stack_zeros
from sparsa.kernels.cpu.runtime import Kernel
from sparsa.kernels.cpu.simd import load, size, splat, store

QUERIES = 128  # in a task
MOST_IN_LEAF = 64
_EXACT_BITS = 16  # of a mask that a floating-point lane adds up


class Given(NamedTuple):
    """`Clouds`, searched for the `k` least squared distances under `limit`. Each thread has `room` of `scratch`."""

    tile: Any
    boxes: Boxes
    y: Any
    clouds: int
    x_bounds: Any
    y_bounds: Any
    x_ids: Any
    y_ids: Any
    is_self: int
    k: int
    limit: float
    scratch: Any
    room: int


class Lists(NamedTuple):
    """A pass that `is_filled` writes each query's points to `out` from its start on. Any other counts into `starts`."""

    starts: Any
    is_filled: int
    out: Any


class _Lanes(NamedTuple):
    """Vectors for the `count` queries from `first` on: their coordinates, their `k` sorted neighbours, and a leaf.

    A search for all within the limit has one neighbour that stays at the limit, and counts in the place of its id.
    """

    first: int
    count: int  # type: ignore[assignment]
    queries: Any
    squares: Any
    ids: Any
    measured: Any


def scratch_vectors(dims: int, k: int) -> int:
    """How many vectors a thread needs."""
    return dims + 2 * k + MOST_IN_LEAF


@helper
def _lanes(given: Given, worker: int, run: range, blank: int) -> _Lanes:
    """Lanes that are left over get a query at infinity, which finds nothing."""
    width, dims, queries = size(given.tile), given.boxes.dims, given.scratch + worker * given.room
    first, count, squares = run.start, run.stop - run.start, queries + dims * width
    for lane in range(width):
        for dim in range(dims):
            queries[dim * width + lane] = given.y[(first + lane) * dims + dim] if lane < count else math.inf
    for at in range(0, given.k * width, width):
        store(squares, at, splat(given.limit, given.tile), width)
        store(squares, given.k * width + at, splat(blank, given.tile), width)
    return _Lanes(first, count, queries, squares, squares + given.k * width, squares + 2 * given.k * width)


@helper
def _insert(lanes: _Lanes, k: int, new: Any, point: int) -> None:
    """Put a point in its place in each lane's list. Those after it move down."""
    width, squares, ids, new_id = size(new), lanes.squares, lanes.ids, splat(point, new)
    held, held_id = load(squares, (k - 1) * width, new, width), load(ids, (k - 1) * width, new, width)
    for at in range((k - 1) * width, 0, -width):
        above, above_id = load(squares, at - width, new, width), load(ids, at - width, new, width)
        store(squares, at, where_below(new, above, above, where_below(new, held, new, held)), width)
        store(ids, at, where_below(new, above, above_id, where_below(new, held, new_id, held_id)), width)
        held, held_id = above, above_id
    store(squares, 0, where_below(new, held, new, held), width)
    store(ids, 0, where_below(new, held, new_id, held_id), width)


@helper
def _measure(given: Given, lanes: _Lanes, start: int, stop: int) -> None:
    """The squared distances to the points of a leaf. A query is infinitely far from itself."""
    width = size(given.tile)
    for first in range(start, stop, 4):
        (a, b, c, d), out = to_points(given.boxes, first, stop - 1, lanes.queries, given.tile), lanes.measured
        store(out, (first - start) * width, a, width)
        store(out, (first - start + 1) * width, b, width)
        store(out, (first - start + 2) * width, c, width)
        store(out, (first - start + 3) * width, d, width)
    for point in range(max(start, lanes.first), min(stop, lanes.first + lanes.count) if given.is_self else 0):
        lanes.measured[(point - start) * width + point - lanes.first] = math.inf


@helper
def _tally(given: Given, lanes: _Lanes, first: int, last: int, growth: int) -> Any:
    """For each lane, the sum of `growth ** n` over the measured points `first + n` that are within the limit."""
    zero, width = given.tile, size(given.tile)
    total, term, limits = zero, splat(1, zero), splat(given.limit, zero)
    for point in range(first, last):
        total = total + where_below(load(lanes.measured, point * width, zero, width), limits, term, zero)
        term = term * splat(growth, zero)
    return total


@helper
def _list(given: Given, lanes: _Lanes, lists: Lists, start: int, count: int) -> None:
    """Add a leaf's points to the lists of the queries in reach, a query at a time."""
    for first in range(0, count, _EXACT_BITS):
        masks = _tally(given, lanes, first, min(first + _EXACT_BITS, count), 2)
        store(lanes.ids, 0, masks, size(masks))
        finders, ids = bits_below(given.tile, masks), given.x_ids + (start + first)
        while finders:
            lane, finders = trailing_zeros(finders), finders & finders - 1
            bits, query = int(lanes.ids[lane]), given.y_ids[lanes.first + lane]
            slot = lists.starts[query]
            while bits:
                lists.out[slot], slot, bits = ids[trailing_zeros(bits)], slot + 1, bits & bits - 1
            lists.starts[query] = slot


@helper
def _scan_leaf(given: Given, lanes: _Lanes, lists: Any, start: int, stop: int) -> None:
    _measure(given, lanes, start, stop)
    zero, width = given.tile, size(given.tile)
    if lists is None:
        for point in range(start, stop):
            new = load(lanes.measured, (point - start) * width, zero, width)
            if bits_below(new, load(lanes.squares, (given.k - 1) * width, zero, width)):
                _insert(lanes, given.k, new, point)
    elif lists.is_filled:
        _list(given, lanes, lists, start, stop - start)
    else:
        store(lanes.ids, 0, load(lanes.ids, 0, zero, width) + _tally(given, lanes, 0, stop - start, 1), width)


@helper
def _is_right_nearer(given: Given, lanes: _Lanes, node: int) -> bool:
    left = to_box(given.boxes, 2 * node, lanes.queries, given.tile)
    right = to_box(given.boxes, 2 * node + 1, lanes.queries, given.tile)
    return count_bits(bits_below(right, left)) > count_bits(bits_below(left, right))


@helper
def _search(given: Given, lanes: _Lanes, lists: Any, start: int, stop: int) -> None:
    """Offer the points `start:stop` that are in reach. Near boxes go first, so that the reach soon shrinks."""
    boxes, zero, width = given.boxes, given.tile, size(given.tile)
    nodes, spans, depth = stack_zeros(64), stack_zeros(64), int(start < stop)  # a node has `span` points under it
    node, last, span = boxes.leaves + start // boxes.each, boxes.leaves + (stop - 1) // boxes.each, boxes.each
    while node < last:
        node, last, span = node >> 1, last >> 1, 2 * span
    nodes[0], spans[0] = node, span
    while depth:
        depth -= 1
        node, span = nodes[depth], spans[depth]
        first = node * span - boxes.leaves * boxes.each
        if first >= stop or first + span <= start:
            continue
        worst = load(lanes.squares, (given.k - 1) * width, zero, width)
        if not bits_below(to_box(boxes, node, lanes.queries, zero), worst):
            continue
        if span == boxes.each:
            _scan_leaf(given, lanes, lists, max(first, start), min(first + span, stop))
        else:
            nearer = 2 * node + (lists is None and _is_right_nearer(given, lanes, node))
            nodes[depth], nodes[depth + 1], spans[depth], spans[depth + 1] = nearer ^ 1, nearer, span >> 1, span >> 1
            depth += 2


@helper
def _fetch_results(given: Given, lanes: _Lanes, table: Any, lists: Any) -> None:
    """The queries are in the tree's order, so their results are scattered."""
    for lane in range(lanes.count):
        query = given.y_ids[lanes.first + lane]
        prefetch(table, query * given.k)
        if lists is not None:
            prefetch(lists.out, lists.starts[query])
            prefetch(lists.out, lists.starts[query] + 16)


@helper
def _write(given: Given, lanes: _Lanes, table: Any, lists: Any) -> None:
    for lane in range(lanes.count):
        query = given.y_ids[lanes.first + lane]
        if table is not None:
            for place in range(given.k):
                table[query * given.k + place] = given.x_ids[int(lanes.ids[place * size(given.tile) + lane])]
        if lists is not None and not lists.is_filled:
            lists.starts[query] = int(lanes.ids[lane])


def _scan(task: int, skipped: int, worker: int, given: Given, table: Any, lists: Any) -> None:
    first, last = (skipped + task) * QUERIES, min((skipped + task + 1) * QUERIES, given.y_bounds[given.clouds])
    blank = given.x_bounds[given.clouds] if lists is None else 0
    while first < last:
        cloud = lower_bound(given.y_bounds, given.clouds, first + 1) - 1
        count = min(given.y_bounds[cloud + 1], last, first + size(given.tile)) - first
        lanes = _lanes(given, worker, range(first, first + count), blank)
        _fetch_results(given, lanes, table, lists)
        _search(given, lanes, lists, given.x_bounds[cloud], given.x_bounds[cloud + 1])
        _write(given, lanes, table, lists)
        first += count


scan = Kernel(_scan)

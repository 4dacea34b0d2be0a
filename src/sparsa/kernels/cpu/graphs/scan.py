"""Neighbour search by measuring every pair of a cloud, with one query in each lane of a vector.

A tile sums squared differences, and not the products that a matrix multiplication would give. That costs a subtraction
for each product, and loses no digits however far the points are from the origin.
"""

import math
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.coordinates import lower_bound
from sparsa.kernels.cpu.pointers import I64, count_bits, trailing_zeros
from sparsa.kernels.cpu.runtime import WORKER, Kernel
from sparsa.kernels.cpu.simd import Tile, fma, load, size, splat, store
from sparsa.kernels.cpu.threads import thread_count
from sparsa.kernels.cpu.tiles import lanes_of
from sparsa.kernels.graphs import Clouds
from sparsa.kernels.memory import empty, index_dtype, zeros

_QUERIES = 128  # in a task; they share each point while it is in the first cache
_EXACT_IDS = 1 << 24  # the ids of neighbours travel in floating-point lanes, and float32 holds so many


class _Given(NamedTuple):
    """`Clouds`, of which only the `chosen` are searched for squared distances under `limit`."""

    tile: Any
    x: Any
    y: Any
    dims: int
    clouds: int
    x_bounds: Any
    y_bounds: Any
    chosen: Any
    is_self: int
    limit: float


class _Nearest(NamedTuple):
    """The `k` best of each query so far, as sorted vectors of `squares` and of `ids`; and the table to fill."""

    k: int
    squares: Any
    ids: Any
    out: Any


class _Pairs(NamedTuple):
    """The next slot of each task, and a list of `room` pairs. With no room, they are only counted."""

    cursors: Any
    room: int
    out: Any


@intrinsic
def _bits_below(typing: Any, a: Any, b: Any) -> Any:
    """A word with a bit for each lane of one register in which `a < b`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.fcmp_ordered("<", *a.split(builder, args[0]), *a.split(builder, args[1]))
        return builder.zext(builder.bitcast(lanes, ir.IntType(a.tile.lanes)), I64)

    return types.int64(a, a), generate


@intrinsic
def _where_below(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, *choices = (a.split(builder, argument)[0] for argument in args)
        return a.join(builder, [builder.select(builder.fcmp_ordered("<", left, right), *choices)])

    return a(a, a, a, a), generate


@helper
def _add_square(total: Any, queries: Any, coordinate: float) -> Any:
    difference = queries - splat(coordinate, queries)
    return fma(difference, difference, total)


@helper
def _squares(given: _Given, queries: Any, point: int, last: int) -> tuple:
    """The squared distances from a vector of queries to four points, of which those past `last` repeat it."""
    zero, dims = given.tile, given.dims
    x0, x1, x2 = point * dims, min(point + 1, last) * dims, min(point + 2, last) * dims
    x3, a, b, c, d = min(point + 3, last) * dims, zero, zero, zero, zero
    for dim in range(dims):
        y, x = load(queries, dim * size(zero), zero, size(zero)), given.x + dim
        a, b = _add_square(a, y, x[x0]), _add_square(b, y, x[x1])
        c, d = _add_square(c, y, x[x2]), _add_square(d, y, x[x3])
    return a, b, c, d


@helper
def _insert(best: Any, offset: int, new: Any, point: int) -> None:
    """Put a point in its place in each lane's list. Those after it move down."""
    if best is None:
        return
    width, (k, squares, ids, _) = size(new), best
    at = offset * k + (k - 1) * width
    held = load(squares, at, new, width)
    if not _bits_below(new, held):
        return
    held_id, new_id = load(ids, at, new, width), splat(point, new)
    while at > offset * k:
        above, above_id = load(squares, at - width, new, width), load(ids, at - width, new, width)
        store(squares, at, _where_below(new, above, above, _where_below(new, held, new, held)), width)
        store(ids, at, _where_below(new, above, above_id, _where_below(new, held, new_id, held_id)), width)
        at, held, held_id = at - width, above, above_id
    store(squares, at, _where_below(new, held, new, held), width)
    store(ids, at, _where_below(new, held, new_id, held_id), width)


@helper
def _list(pairs: Any, slot: int, first: int, point: int, bits: int) -> int:
    """Add the pairs of a point and the queries from `first` on that `bits` marks. Gives the next slot."""
    if pairs is None:
        return 0
    left, at = bits if pairs.room else 0, slot
    while left:
        pairs.out[at], pairs.out[pairs.room + at] = first + trailing_zeros(left), point
        at, left = at + 1, left & left - 1
    return slot + count_bits(bits)


@helper
def _scattering_stride(count: int) -> int:
    """A step that visits each of `count` places in no order. In sorted data, each point would beat the one before."""
    stride = int(0.618 * count) + 1
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride


@helper
def _search(given: _Given, cloud: int, run: range, lanes: Any, best: Any, pairs: Any, slot: int) -> int:
    """Offer each point of a cloud to a `run` of its queries. `lanes` holds them, after a vector of 0, 1, 2..."""
    start, stop, zero, width = given.x_bounds[cloud], given.x_bounds[cloud + 1], given.tile, size(given.tile)
    quartets, turn, numbers = (stop - start + 3) // 4, 0, load(lanes, 0, zero, width)
    stride, limits, never = _scattering_stride(quartets), splat(given.limit, zero), splat(math.inf, zero)
    for _ in range(quartets):
        quartet, turn = start + 4 * turn, turn + stride - quartets * (turn + stride >= quartets)
        for offset in range(0, run.stop - run.start, width):
            first = run.start + offset
            a, b, c, d = _squares(given, lanes + (width + offset * given.dims), quartet, stop - 1)
            for point in range(quartet, min(quartet + 4, stop)):
                if given.is_self & (first <= point) & (point < first + width):
                    a = _where_below(_add_square(zero, numbers, point - first), splat(1, zero), never, a)
                _insert(best, offset, a, point)
                slot = _list(pairs, slot, first, point, _bits_below(a, limits))
                a, b, c = b, c, d
    return slot


@helper
def _load_queries(given: _Given, run: range, lanes: Any) -> None:
    """Lanes that are left over get a query at infinity, which finds nothing."""
    width, dims, count = size(given.tile), given.dims, run.stop - run.start
    for lane in range(width):
        lanes[lane] = lane
    for query in range((count + width - 1) // width * width):
        column = lanes + (width + query // width * width * dims + query % width)
        for dim in range(dims):
            column[dim * width] = given.y[(run.start + query) * dims + dim] if query < count else math.inf


@helper
def _emptied(best: Any, worker: int, given: _Given, run: range) -> Any:
    """A thread's own lists, filled with a point that does not exist."""
    if best is None:
        return None
    width, (k, squares, ids, out), own = size(given.tile), best, worker * _QUERIES * best.k
    for at in range(own, own + (run.stop - run.start + width - 1) // width * width * k):
        squares[at], ids[at] = given.limit, given.x_bounds[given.clouds]
    return _Nearest(k, squares + own, ids + own, out)


@helper
def _write(best: Any, run: range, width: int) -> None:
    if best is not None:
        for query in range(run.stop - run.start):
            column = best.ids + (query // width * width * best.k + query % width)
            for place in range(best.k):
                best.out[(run.start + query) * best.k + place] = int(column[place * width])


def _scan(task: int, worker: int, given: _Given, scratch: Any, best: Any, pairs: Any) -> None:
    first, last = task * _QUERIES, min((task + 1) * _QUERIES, given.y_bounds[given.clouds])
    cloud, lanes = (
        lower_bound(given.y_bounds, given.clouds, first + 1) - 1,
        scratch + worker * _QUERIES * (given.dims + 1),
    )
    slot = 0 if pairs is None else pairs.cursors[task]
    while first < last:
        run = range(first, min(given.y_bounds[cloud + 1], last))
        if given.chosen[cloud] and run.stop > first:
            _load_queries(given, run, lanes)
            own = _emptied(best, worker, given, run)
            slot = _search(given, cloud, run, lanes, own, pairs, slot)
            _write(own, run, size(given.tile))
        first, cloud = run.stop, cloud + 1
    if pairs is not None:
        pairs.cursors[task] = slot


_kernel = Kernel(_scan)


def _prepared(clouds: Clouds, chosen: Tensor, reach: float) -> tuple[int, _Given, Tensor]:
    """The number of tasks, what they search, and each thread's room for its queries."""
    x, y, x_bounds, y_bounds, is_self = clouds
    x, y = (x, y) if len(x) <= _EXACT_IDS else (x.double(), y.double())
    tile = Tile(str(x.dtype).removeprefix("torch."), 2 * lanes_of(x.dtype))  # with four points, eight sums in flight
    tasks, dims, limit = -(-len(y) // _QUERIES), x.shape[1], max(reach * reach, torch.finfo(x.dtype).tiny)
    given = _Given(tile, x, y, dims, len(chosen), x_bounds, y_bounds, chosen, int(is_self), limit)
    return tasks, given, empty((thread_count(tasks), _QUERIES, dims + 1), x)


def nearest(clouds: Clouds, chosen: Tensor, reach: float, out: Tensor) -> None:
    """Fill the rows of `out` that belong to the `chosen` clouds."""
    (tasks, given, scratch), k = _prepared(clouds, chosen, reach), out.shape[1]
    squares, ids = empty((2, len(scratch), _QUERIES, k), scratch)
    _kernel(tasks, WORKER, given, scratch, _Nearest(k, squares, ids, out), None)


def within(clouds: Clouds, chosen: Tensor, reach: float) -> Tensor:
    """The pairs in the `chosen` clouds. One pass counts them, and another lists them."""
    tasks, given, scratch = _prepared(clouds, chosen, reach)
    counts, dtype = zeros((tasks,), chosen, torch.int64), index_dtype(max(len(clouds.x), len(clouds.y)))
    _kernel(tasks, WORKER, given, scratch, None, _Pairs(counts, 0, empty((0,), counts, dtype)))
    pairs = empty((2, int(counts.sum())), counts, dtype)
    _kernel(tasks, WORKER, given, scratch, None, _Pairs(counts.cumsum(0) - counts, pairs.shape[1], pairs))
    return pairs

"""The order in which kernels visit rows."""

from typing import Any, NamedTuple

from sparsa.kernels.compressed import Pieces, Rows, cut
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pointers import prefetch, stack_zeros
from sparsa.kernels.cpu.runtime import Compressed, Kernel, Static, share_rows, words
from sparsa.kernels.memory import empty

CHUNK = 256  # the longest run of terms that is summed in one go, as in a dense product
_PIECE = 16 * CHUNK  # the most of a row that one thread takes
_WINDOW_WORK, _NARROW_WORK = 2048, 8192
_CACHED_ENTRIES = 1 << 19  # more than these outgrow the second cache


def _order_by_length(window: int, windows: int, indptr: Any, count: int, bounds: Any, visits: Any) -> None:
    first, last = share_rows(window, windows, indptr, count)
    bounds[window + 1] = last
    starts = stack_zeros(34)
    for row in range(first, last):
        starts[min(indptr[row + 1] - indptr[row], 32) + 1] += 1
    for length in range(33):
        starts[length + 1] += starts[length]
    for row in range(first, last):
        length = min(indptr[row + 1] - indptr[row], 32)
        visits[first + starts[length]] = row
        starts[length] += 1


_order = Kernel(_order_by_length)


class Schedule(NamedTuple):
    """Windows of equal work, whose rows are visited by length so that the loop over a row is predictable.

    Window `w` visits the rows `visits[bounds[w]:bounds[w + 1]]`. With `reads_ahead`, kernels call `read_ahead`.
    """

    windows: int
    bounds: Any
    visits: Any
    reads_ahead: Any


def _schedule(rows: Rows, work: int) -> Schedule:
    windows = (rows.nnz + 2 * rows.count) // work + 1
    bounds, visits = words(windows + 1), empty((rows.count,), rows.indptr)
    _order(windows, windows, rows.indptr, rows.count, bounds, visits)
    return Schedule(windows, bounds, visits, Static(rows.nnz > max(_CACHED_ENTRIES, 8 * rows.count)))


def schedule(rows: Rows, is_narrow: bool = False) -> Schedule:
    """The kept schedule of `rows`. If the terms are single numbers, it takes more of them to be worth a thread."""
    return rows.kept(_schedule, _NARROW_WORK if is_narrow else _WINDOW_WORK)


def pieces_of(rows: Rows) -> Pieces:
    """Rows cut short enough to spread over the threads."""
    return rows.kept(cut, _PIECE)


@helper
def read_ahead(cursor: int, length: int, rows: Compressed, values: Any, channels: int) -> int:
    """The processor cannot foresee the order of the visits, so each asks for as many slots of the next window."""
    for slot in range(cursor, cursor + length, 16):
        prefetch(rows.cols, slot)
        prefetch(rows.order, slot)
        if rows.order is None:
            prefetch(values, slot * channels)
    return cursor + length

"""The order in which kernels visit rows, and what they ask for ahead of time. No result depends on either."""

from typing import Any, NamedTuple

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.pieces import Pieces, cut
from sparsa.kernels.cpu.pointers import prefetch, stack_zeros, through
from sparsa.kernels.cpu.processor import LINE_BYTES
from sparsa.kernels.cpu.runtime import Compressed, Kernel, Static, share_rows, words
from sparsa.kernels.cpu.simd import load, size
from sparsa.kernels.memory import empty

CHUNK = 256  # the longest run of terms that is summed in one go, as in a dense product
_PIECE = 16 * CHUNK  # the most of a row that one thread takes
_WINDOW_WORK, _NUMBERS_WORK = 2048, 8192  # it takes more single numbers than rows of them to be worth a thread
_CACHED_ENTRIES, _CACHED_BYTES = 1 << 19, 2 << 20  # more than these outgrow the second cache
_FORESEEN_CHANGES = 12_000  # of row length, which a processor's branch predictor can learn
_AHEAD = 32  # slots, which take about as long as a fetch from memory
_RECENT, _SAMPLE = 2048, 16384  # rows of a dense operand that count as cached, and slots to try that on


class Schedule(NamedTuple):
    """Windows of equal work. Window `w` visits the rows `visits[bounds[w]:bounds[w + 1]]`, or those in order.

    With `reads_ahead`, kernels call `read_ahead`. `read_by` asks ahead for every `line`th number, if that is not 0.
    """

    windows: int
    bounds: Any
    visits: Any
    reads_ahead: Any
    line: Any
    last_slot: int


def _windows(window: int, windows: int, indptr: Any, count: int, bounds: Any, visits: Any) -> None:
    first, last = share_rows(window, windows, indptr, count)
    bounds[window + 1] = last
    if visits is not None:
        starts = stack_zeros(34)
        for row in range(first, last):
            starts[min(indptr[row + 1] - indptr[row], 32) + 1] += 1
        for length in range(33):
            starts[length + 1] += starts[length]
        for row in range(first, last):
            length = min(indptr[row + 1] - indptr[row], 32)
            visits[first + starts[length]] = row
            starts[length] += 1


def _count_misses(_: int, cols: Any, first: int, last: int, out: Any) -> None:
    recent = stack_zeros(_RECENT)
    for slot in range(first, last):
        col = cols[slot]
        if recent[col % _RECENT] != col and recent[(col + _RECENT - 1) % _RECENT] != col - 1:
            out[0] += 1
        recent[col % _RECENT] = col


_windows_kernel, _misses_kernel = Kernel(_windows), Kernel(_count_misses)


def _is_irregular(rows: Rows) -> bool:
    return int(rows.indptr.diff(2).count_nonzero()) > _FORESEEN_CHANGES


def _is_scattered(rows: Rows) -> bool:
    """Whether many slots read a row that was not read lately, and does not follow one that was."""
    first = max(rows.nnz - _SAMPLE, 0) // 2
    _misses_kernel(1, rows.cols, first, last := min(first + _SAMPLE, rows.nnz), misses := words(1))
    return 4 * misses[0] > last - first


def _schedule(rows: Rows, work: int, by_length: bool, line: int) -> Schedule:
    windows = (rows.nnz + 2 * rows.count) // work + 1
    bounds, visits = words(windows + 1), empty((rows.count,), rows.indptr) if by_length else None
    _windows_kernel(windows, windows, rows.indptr, rows.count, bounds, visits)
    reads_ahead = by_length and rows.nnz > max(_CACHED_ENTRIES, 8 * rows.count)
    return Schedule(windows, bounds, visits, Static(int(reads_ahead)), Static(line), rows.nnz - 1)


def schedule(rows: Rows, width: int, itemsize: int) -> Schedule:
    """The kept schedule of `rows`, each of whose slots reads `width` numbers.

    Narrow terms are so quick that a mispredicted end of a row counts, so irregular rows go by length. Wide ones wait
    for memory, so rows go in order, and ask ahead for what the processor cannot foresee.
    """
    work, taken = _NUMBERS_WORK if width == 1 else _WINDOW_WORK, width * itemsize
    if taken <= LINE_BYTES:
        return rows.kept(_schedule, work, rows.count > _FORESEEN_CHANGES and rows.kept(_is_irregular), 0)
    is_far = rows.col_count * taken > _CACHED_BYTES and rows.cols is not None and rows.kept(_is_scattered)
    return rows.kept(_schedule, work, False, LINE_BYTES // itemsize if is_far else 0)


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


class Dense(NamedTuple):
    """A slot reads `count` numbers from `x[cols[slot] * stride]` on."""

    order: Schedule
    cols: Any
    x: Any
    stride: int
    count: int  # type: ignore[assignment]


@helper
def read_by(slot: int, dense: Dense, like: Any) -> Any:
    """The numbers of a slot, as a vector like `like`. It asks for those of a later slot, if the schedule says so."""
    order, cols, x, stride, count = dense
    if order.line:
        start = through(cols, min(slot + _AHEAD, order.last_slot)) * stride
        for offset in range(0, size(like), order.line):
            prefetch(x, start + offset)
    return load(x, through(cols, slot) * stride, like, count)


@helper
def read_value_ahead(slot: int, order: Schedule, entries: Any, values: Any, channels: int) -> None:
    """The values of a transpose are as scattered as the rows that it reads."""
    if entries is not None and order.line:
        prefetch(values, entries[min(slot + _AHEAD, order.last_slot)] * channels)

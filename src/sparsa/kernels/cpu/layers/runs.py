"""The plan of a layer: each row's entries, cut into runs that read one block of columns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.coordinates import known_ordering
from sparsa.kernels.cpu.sorting import group
from sparsa.kernels.memory import as_dtype, index_dtype
from sparsa.kernels.plans import Key, Plans, take
from sparsa.kernels.records import UNSORTED

# Columns in a block. A panel of the narrowest fills the first cache, and one of the widest a part of the second.
_NARROWEST, _WIDEST = 64, 512
_RUN = 20  # entries; a wider block misses the first cache more, but a shorter run does not repay its mispredicted end
_ROW_WORK = 32  # entries that cost as much as starting and ending a row
_SAMPLED = 61  # one entry in so many tells the reach
_LONGEST_RUN = 4096  # only repeats make a longer one, whose plain sum would be inaccurate


class Runs(NamedTuple):
    """Row `i` owns the slots `starts[i * blocks + b]:starts[i * blocks + b + 1]` in block `b` of `width` columns.

    Slot `s` holds entry `order[s]`, in column `cols[s]`. Entries that are sorted by row and column need no `order`,
    and `cols` is then a part of their coordinates, so the plan adds only a few bits for each.

    Most vectors of a row's entries lie within `reach` columns of the aligned one before their first. It is -1 if the
    columns of a row are not in order.
    """

    height: int
    depth: int
    width: int
    blocks: int
    reach: int
    starts: Any
    cols: Any
    order: Any

    @property
    def work(self) -> int:
        """The cost of one register of tokens, counted in entries."""
        return len(self.cols) + _ROW_WORK * self.height


def _reach(cols: Tensor, indptr: Tensor) -> int:
    is_ordered = torch.ones(len(cols) + 1, dtype=torch.bool, device=cols.device)
    torch.le(cols[:-1], cols[1:], out=is_ordered[1:-1])
    if not is_ordered.index_fill_(0, indptr.long(), True).all():
        return -1
    firsts, lasts = cols[:-15:_SAMPLED], cols[15::_SAMPLED]
    spans = (lasts - (firsts & -16))[lasts >= firsts]
    return int(spans.kthvalue(len(spans) * 19 // 20 + 1).values) if len(spans) else -1


def _runs(plans: Plans, row_key: Key, col_key: Key) -> Runs | None:
    height, depth, cols = row_key[-1], col_key[-1], plans.ids(col_key)
    shift = min(max(_RUN * height * depth // len(cols), _NARROWEST), _WIDEST).bit_length() - 1
    blocks = -(-depth >> shift)
    ids = as_dtype(plans.ids(row_key), index_dtype(height * blocks)) * blocks
    ids += cols >> shift
    runs: Rows = group(ids, height * blocks, known_ordering(ids[None]) != UNSORTED)
    if runs.longest > _LONGEST_RUN:
        return None
    cols = cols if runs.order is None else take(cols, runs.order)
    return Runs(height, depth, 1 << shift, blocks, _reach(cols, runs.indptr[::blocks]), runs.indptr, cols, runs.order)


def runs_of(plans: Plans, rows: Key, cols: Key) -> Runs | None:
    """The kept plan, if the entries suit one."""
    return plans.kept(_runs, rows, cols)

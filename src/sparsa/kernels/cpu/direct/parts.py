"""A factor in parts, so that threads can share one substitution.

Each part is a run of subtrees. In the forward pass it adds what it owes to the unknowns at the top into rows of its
own, which are then summed in order. The parts depend on the pattern alone, and so do the bits.
"""

from typing import NamedTuple

import numpy as np
import torch

from sparsa.kernels.cpu.direct.arguments import Memory
from sparsa.kernels.cpu.direct.panels import Panels, panel_of
from sparsa.kernels.cpu.direct.schedule import subtrees
from sparsa.kernels.cpu.direct.tree import Tree
from sparsa.kernels.cpu.runtime import Kernel
from sparsa.kernels.memory import empty, index_dtype

_PARTS = 12  # more would leave more at the top, where one thread works alone
LEAST_STORAGE = 1 << 19  # numbers in a factor that is worth parting


class Parts(NamedTuple):
    """Part `p` is the panels `cuts[p]:cuts[p + 1]`, but for those at the top.

    Attributes:
        tops: The number of columns at the top.
        top_rank: For each column, its place among those, or -1.
        row_start, rows: Those of `Panels` for the forward pass. Part `p` has its own rows from `size + p * tops` on.
    """

    total: int
    tops: int
    cuts: Memory
    top_rank: Memory
    row_start: Memory
    rows: Memory


def one_part(panels: Panels) -> Parts:
    """The whole factor, with nothing at the top."""
    cuts = torch.from_numpy(np.array([0, panels.total], np.int64))
    return Parts(1, 0, cuts, torch.full_like(panels.owner, -1), panels.row_start, panels.rows)


@Kernel
def _redirect(part: int, panels: Panels, parts: Parts) -> None:
    own = panels.first[panels.total] + part * parts.tops
    for panel in range(parts.cuts[part], parts.cuts[part + 1]):
        first, _, height, rows = panel_of(panels, panel)
        for row in range(height):
            rank = parts.top_rank[rows[row]] if parts.top_rank[first] < 0 else -1
            parts.rows[parts.row_start[panel] + row] = rows[row] if rank < 0 else own + rank


def plan_parts(panels: Panels, tree: Tree) -> Parts:
    """Parts of about equal size, unless most of the factor would be left at the top."""
    widths, heights = np.diff(panels.first.numpy()), panels.height.numpy()[:-1]
    is_top, cuts = subtrees(panels, tree, widths * heights, panels.storage // _PARTS)
    tops = int(widths[is_top].sum())
    is_top_heavy = 3 * (widths * heights)[is_top].sum() > 2 * panels.storage
    if is_top_heavy or len(cuts) < 3 or len(cuts) * tops > 2 * len(panels.owner):
        return one_part(panels)
    top_rank = torch.full_like(panels.owner, -1)
    top_rank.numpy()[np.repeat(is_top, widths)] = np.arange(tops)
    row_start, rows = (
        torch.from_numpy(heights.cumsum() - heights),
        empty((int(heights.sum()),), panels.rows, index_dtype(3 * len(panels.owner))),
    )
    parts = Parts(len(cuts) - 1, tops, torch.from_numpy(np.array(cuts, np.int64)), top_rank, row_start, rows)
    _redirect(parts.total, panels, parts)
    return parts

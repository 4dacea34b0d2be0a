"""Which parts of a factorization run side by side. No choice here changes the order of any sum.

Small subtrees are independent, and go first, several to a job. The panels above them follow in order; a costly one is
cut into runs of rows.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsa.kernels.cpu.direct.panels import Panels
from sparsa.kernels.cpu.direct.tree import Tree

UPDATE, ELIMINATE, BOTH = 1, 2, 3  # a job's steps. The rows of the diagonal block are always eliminated once updated
JOB_WORDS = 6  # its range of panels, whether it takes those at the top, its range of rows, and its steps
_SUBTREE_JOBS = 32
_WORTH_THREADS = 1 << 20  # multiplications


class Schedule(NamedTuple):
    """Stage `s` is the jobs `stages[s]:stages[s + 1]`, which are independent."""

    jobs: Tensor
    stages: list[int]
    is_top: Tensor


def subtrees(panels: Panels, tree: Tree, work: np.ndarray, most: int) -> tuple[np.ndarray, list[int]]:
    """Which panels have more than the `most` work under them; and cuts that part the rest into runs of about that."""
    above, before = tree.parent.numpy()[panels.first.numpy()[1:] - 1], np.concatenate([[0], work.cumsum()])
    parent = np.where(above < 0, panels.total, panels.owner.numpy()[above])  # the roots get one above them all
    leftmost = np.arange(panels.total + 1)
    np.minimum.at(leftmost, parent, leftmost[:-1].copy())
    while not np.array_equal(lower := leftmost[leftmost], leftmost):
        leftmost = lower
    below = before[1:] - before[leftmost[:-1]]
    is_top = np.append(below > most, True)
    roots = np.flatnonzero(is_top[parent] & ~is_top[:-1])
    ends = roots[np.flatnonzero(np.diff(below[roots].cumsum() // most))] + 1
    return is_top[:-1], [0, *ends.tolist(), panels.total]


def _top_stages(panels: Panels, top: np.ndarray, work: np.ndarray) -> Iterator[list[tuple[int, ...]]]:
    done = 0
    for index in [*np.flatnonzero(work[top] > _WORTH_THREADS).tolist(), len(top)]:
        if done < index:
            yield [(top[done], top[index - 1] + 1, 1, 0, panels.tallest, BOTH)]
        if index < len(top):
            panel, done = int(top[index]), index + 1
            height, width = int(panels.height[panel]), int(panels.first[panel + 1] - panels.first[panel])
            each = -(-height // (96 * -(-height // 960))) * 24  # in fours, of up to ten register tiles each
            cuts = [0, *range(max(each, width), height, each), height]
            for steps, runs in ((UPDATE, cuts), (ELIMINATE, cuts[1:])):
                yield [(panel, panel + 1, 1, low, high, steps) for low, high in pairwise(runs)]


def plan_schedule(panels: Panels, tree: Tree, work: Tensor) -> Schedule:
    """The schedule of panels that take `work` each."""
    if tree.operations < 4 * _WORTH_THREADS and tree.fill < _WORTH_THREADS // 16:
        job = torch.from_numpy(np.array([0, panels.total, 0, 0, panels.tallest, BOTH], np.int64))
        return Schedule(job, [0, 1], torch.from_numpy(np.zeros(panels.total, bool)))
    most = max(int(work.numpy().sum()) // _SUBTREE_JOBS, _WORTH_THREADS)
    is_top, cuts = subtrees(panels, tree, work.numpy(), most)
    stages: list[list[tuple[int, ...]]] = [
        [(first, stop, 0, 0, panels.tallest, BOTH) for first, stop in pairwise(cuts)]
    ]
    stages += filter(None, _top_stages(panels, np.flatnonzero(is_top), work.numpy()))
    jobs = np.array([job for stage in stages for job in stage], np.int64)
    return Schedule(torch.from_numpy(jobs), np.cumsum([0, *map(len, stages)]).tolist(), torch.from_numpy(is_top))

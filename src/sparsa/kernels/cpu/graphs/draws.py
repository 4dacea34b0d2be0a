"""The random draws that negative samples are made of."""

from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.cpu.pointers import prefetch
from sparsa.kernels.cpu.randomness import random_below
from sparsa.kernels.cpu.runtime import Compressed, Kernel, compressed, share, task_count
from sparsa.kernels.memory import empty

_AHEAD = 8  # rows, to cover the wait for one's columns


def _integers(task: int, tasks: int, count: int, seed: int, bound: int, out: Any) -> None:
    first, last = share(task, tasks, count)
    for draw in range(first, last):
        out[draw] = random_below(seed, draw, bound)


def _permutation(_: int, count: int, seed: int, out: Any) -> None:
    for last in range(count):
        place = random_below(seed, last, last + 1)
        out[last] = out[place]
        out[place] = last


def _unstored(task: int, tasks: int, rows: Compressed, width: int, count: int, given: Any, seed: int, out: Any) -> None:
    first, last = share(task, tasks, count)
    for draw in range(first, last):
        prefetch(rows.cols, rows.indptr[given[min(draw + _AHEAD, last - 1)]])
        start = rows.indptr[given[draw]]
        cols, length = rows.cols + start, rows.indptr[given[draw] + 1] - start
        rank, passed, left = random_below(seed, draw, width - length), 0, length
        while left:  # `cols[s] - s` free columns come before slot `s`
            half = (left + 1) >> 1
            passed += half * (cols[passed + half - 1] - (passed + half - 1) <= rank)
            left -= half
        out[draw] = rank + passed if length < width else -1


_integers_kernel, _permutation_kernel, _unstored_kernel = Kernel(_integers), Kernel(_permutation), Kernel(_unstored)


def integers(bound: int, seed: int, out: Tensor) -> None:
    """Fill `out` with uniform integers in `range(bound)`."""
    _integers_kernel(tasks := task_count(len(out)), tasks, len(out), seed, bound, out)


def permutation(seed: int, out: Tensor) -> None:
    """Fill `out` with its own positions, in a random order."""
    _permutation_kernel(1, len(out), seed, out)


def unstored_columns(rows: Rows, given: Tensor, seed: int) -> Tensor:
    """For each of the `given` rows, a uniform column that it does not store, or -1."""
    out, tasks = empty(given.shape, given, torch.int64), task_count(16 * len(given))
    _unstored_kernel(tasks, tasks, compressed(rows), rows.col_count, len(given), given, seed, out)
    return out

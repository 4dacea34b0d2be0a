"""Reductions of single numbers straight from their ids, with no grouping of the entries."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.coordinates import lower_bound
from sparsa.kernels.cpu.runtime import Kernel, Static, part_count, share, task_count
from sparsa.kernels.memory import allocator, index_dtype, zeros
from sparsa.kernels.records import Launch


def _scatter_add(part: int, parts: int, nnz: int, ids: Any, count: int, values: Any, sums: Any) -> None:
    first, last = share(part, parts, nnz)
    mine = sums + part * count
    for row in range(count):
        mine[row] = 0
    for entry in range(first, last):
        mine[ids[entry]] += values[entry]


def _add_parts(_: int, count: int, parts: int, sums: Any, out: Any) -> None:
    for part in range(1, parts):
        for row in range(count):
            sums[row] += sums[part * count + row]
    for row in range(count):
        out[row] = sums[row]


def _sum_sorted(task: int, tasks: int, nnz: int, ids: Any, count: int, values: Any, out: Any) -> None:
    first, last = share(task, tasks, count)
    for row in range(first, last):
        out[row] = 0
    total, previous = 0.0, -1
    for entry in range(lower_bound(ids, nnz, first), lower_bound(ids, nnz, last)):
        total, previous = values[entry] + (total if ids[entry] == previous else 0.0), ids[entry]
        out[previous] = total


_scatter_kernel, _parts_kernel, _sorted_kernel = Kernel(_scatter_add), Kernel(_add_parts), Kernel(_sum_sorted)


def sum_by_id(ids: Tensor, count: int, is_sorted: bool, dtype: torch.dtype) -> Launch:
    """`out[i] = Σ values[e]` where `ids[e] == i`, in double precision. Sorted ids should come in ones and twos."""
    nnz = ids.shape[0]
    if is_sorted:
        return _sorted_kernel.bind(tasks := task_count(2 * nnz), tasks, nnz, ids, count, dtype, dtype)
    parts = part_count(nnz, count)
    scatter = _scatter_kernel.bind(parts, parts, nnz, ids, count, dtype, torch.float64)
    add_parts = _parts_kernel.bind(1, count, parts, torch.float64, dtype)
    scratch = allocator((parts, count), ids, torch.float64)

    def launch(values: Tensor, out: Tensor) -> None:
        scatter(values, sums := scratch())
        add_parts(sums, out)

    return launch


def _tally(_: int, nnz: int, ids: Any, out: Any) -> None:
    for entry in range(nnz):
        out[ids[entry]] += 1


_tally_kernel = Kernel(_tally)


def count_by_id(ids: Tensor, count: int) -> Tensor:
    """How often each of `count` ids occurs."""
    _tally_kernel(1, ids.shape[0], ids, out := zeros((count,), ids, index_dtype(ids.shape[0])))
    return out


class _Extremes(NamedTuple):
    """`sign` is 1 for the greatest and -1 for the least. One of under `full` entries holds a 0 too."""

    count: int  # type: ignore[assignment]
    parts: int
    sign: Any
    full: int


@helper
def _greater(best: float, value: float) -> float:
    return value if (value > best) | (value != value) else best


def _scatter_extreme(part: int, job: _Extremes, nnz: int, ids: Any, values: Any, pairs: Any) -> None:
    """Each id has its best value beside its number of entries, on one cache line."""
    first, last = share(part, job.parts, nnz)
    mine = pairs + 2 * part * job.count
    for row in range(job.count):
        mine[2 * row], mine[2 * row + 1] = -math.inf, 0.0
    for entry in range(first, last):
        pair = mine + 2 * ids[entry]
        pair[0], pair[1] = _greater(pair[0], job.sign * float(values[entry])), pair[1] + 1


def _best_of_parts(task: int, tasks: int, job: _Extremes, pairs: Any, out: Any) -> None:
    first, last = share(task, tasks, job.count)
    for row in range(first, last):
        best, entries = -math.inf, 0.0
        for part in range(job.parts):
            pair = pairs + 2 * (part * job.count + row)
            best, entries = _greater(best, pair[0]), entries + pair[1]
        out[row] = 0.0 if (entries < job.full) & (best < 0) else job.sign * best


_extreme_kernel, _best_kernel = Kernel(_scatter_extreme), Kernel(_best_of_parts)


def extreme_by_id(ids: Tensor, count: int, is_max: bool, full: int, dtype: torch.dtype) -> Launch:
    """The greatest or least `values[e]` where `ids[e] == i`. With none, or under `full` of them, 0 is among them."""
    nnz = ids.shape[0]
    job = _Extremes(count, min(part_count(nnz, count), 4), Static(1 if is_max else -1), max(full, 1))
    scatter = _extreme_kernel.bind(job.parts, job, nnz, ids, dtype, torch.float64)
    best_of_parts = _best_kernel.bind(tasks := task_count(job.parts * count), tasks, job, torch.float64, dtype)
    scratch = allocator((job.parts, count, 2), ids, torch.float64)

    def launch(values: Tensor, out: Tensor) -> None:
        scatter(values, pairs := scratch())
        best_of_parts(pairs, out)

    return launch

"""Scaling a graph's weights by its degrees, and finding the nodes that lack a loop."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.cpu.compiling import helper
from sparsa.kernels.cpu.runtime import Kernel, part_count, share, task_count, words
from sparsa.kernels.memory import empty

_SUM, _INVERT, _SCALE = 1, 2, 4


class _Edges(NamedTuple):
    """`nnz` entries among `count` nodes."""

    nnz: int
    rows: Any
    cols: Any
    count: int  # type: ignore[assignment]


class _Arrays(NamedTuple):
    """The weights, the sums of each of `parts` parts of them by row, the factor of each node, and the result."""

    values: Any
    parts: int
    sums: Any
    scale: Any
    out: Any


@helper
def _sum_part(part: int, edges: _Edges, arrays: _Arrays) -> None:
    """A run of one row is summed in a register."""
    (first, last), sums, row, total = share(part, arrays.parts, edges.nnz), arrays.sums + part * edges.count, 0, 0.0
    for node in range(edges.count):
        sums[node] = 0
    for entry in range(first, last):
        if edges.rows[entry] != row:
            sums[row] += total
            row, total = edges.rows[entry], 0.0
        total += arrays.values[entry]
    sums[row] += total


@helper
def _invert(first: int, last: int, count: int, arrays: _Arrays, is_symmetric: int) -> None:
    for node in range(first, last):
        degree = 0.0
        for part in range(arrays.parts):
            degree += arrays.sums[part * count + node]
        arrays.scale[node] = 0.0 if degree == 0 else 1 / math.sqrt(degree) if is_symmetric else 1 / degree


def _normalize(task: int, tasks: int, phases: int, edges: _Edges, arrays: _Arrays, is_symmetric: int) -> None:
    values, _, _, scale, out = arrays
    if phases & _SUM:
        _sum_part(task, edges, arrays)
    if phases & _INVERT:
        _invert(*share(task, tasks, edges.count), edges.count, arrays, is_symmetric)
    if phases & _SCALE:
        for entry in range(*share(task, tasks, edges.nnz)):
            scaled = scale[edges.rows[entry]] * values[entry]
            out[entry] = scaled * scale[edges.cols[entry]] if is_symmetric else scaled


def _loopless(_: int, edges: _Edges, nodes: Any, found: Any) -> None:
    for node in range(edges.count):
        nodes[node] = node
    for entry in range(edges.nnz):
        if edges.rows[entry] == edges.cols[entry]:
            nodes[edges.rows[entry]] = -1
    kept = 0
    for node in range(edges.count):
        nodes[kept], kept = node, kept + (nodes[node] >= 0)
    found[0] = kept


_normalize_kernel, _loopless_kernel = Kernel(_normalize), Kernel(_loopless)


def normalize(rows: Tensor, cols: Tensor | None, values: Tensor, scale: Tensor) -> Tensor:
    """`scale[rows] * values * scale[cols]`, once `scale` is filled in from the sums of the rows."""
    nnz, count = rows.shape[0], scale.shape[0]
    tasks, edges = task_count(nnz), _Edges(nnz, rows, rows if cols is None else cols, count)
    parts = part_count(nnz, count)
    arrays = _Arrays(values, parts, empty((parts, count), values, torch.float64), scale, empty((nnz,), values))
    # Several tasks must wait for each other between the phases.
    for phases in (_SUM, _INVERT, _SCALE) if tasks > 1 else (_SUM | _INVERT | _SCALE,):
        _normalize_kernel(parts if phases == _SUM else tasks, tasks, phases, edges, arrays, int(cols is not None))
    return arrays.out


def loopless(rows: Tensor, cols: Tensor, count: int) -> Tensor:
    """Those of `count` nodes that no entry joins to themselves, in order."""
    _loopless_kernel(1, _Edges(rows.shape[0], rows, cols, count), nodes := empty((count,), rows), found := words(1))
    return nodes[: found[0]]

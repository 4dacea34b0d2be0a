"""Diagonals and triangles of the matrix dimensions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsa.entries import check_matrix, wrap
from sparsa.kernels.keeping import cache
from sparsa.kernels.memory import empty, index_dtype
from sparsa.ops.convert.storage import unblocked
from sparsa.ops.mapping import on_matrix
from sparsa.ops.operation import operation
from sparsa.ops.structure import selected
from sparsa.pattern import Pattern, trusted_pattern
from sparsa.primitives import gather
from sparsa.primitives.indices import IndexMap, arange, index_map, sorted_columns, true_positions, unravel
from sparsa.torch_internals import has_no_data, require_data, structural, untraced

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor


def diagonal_length(rows: int, cols: int, offset: int) -> int:
    """The number of elements `(i, i + offset)` in a matrix."""
    return max(min(rows + min(offset, 0), cols - max(offset, 0)), 0)


def _band(pattern: Pattern, compare: Callable, offset: int) -> tuple[Pattern, IndexMap]:
    rows, cols = pattern.columns([-2, -1])
    offset = min(max(offset, -pattern.grid[-2]), pattern.grid[-1])
    return selected(pattern, true_positions(compare(cols - rows, offset)))


def _main_line(pattern: Pattern, offset: int) -> tuple[Pattern, IndexMap]:
    band, positions = _band(pattern, operator.eq, offset)
    *batch, rows, cols = pattern.grid
    return trusted_pattern(
        band.columns([*range(len(batch)), -2 if offset >= 0 else -1]),
        (*batch, diagonal_length(rows, cols, offset)),
        increasing=band.is_coalesced or None,
    ), positions


@untraced
def _part(A: SparseTensor, name: str, build: Callable, *arguments: object) -> SparseTensor:
    check_matrix(A, name)
    A = unblocked(A)
    pattern, positions = A.pattern.derive(build, *arguments)
    return wrap(pattern, gather(A.values, *positions))


@operation(on_matrix, [torch.tril])
def tril(A: SparseTensor, diagonal: int = 0) -> SparseTensor:
    """The entries on and below a diagonal of each matrix.

    Args:
        diagonal: Entry `(i, j)` stays if `j - i <= diagonal`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.tril(-1).to_dense().tolist()
        [[0.0, 0.0], [2.0, 0.0]]
    """
    return _part(A, "tril", _band, operator.le, operator.index(diagonal))


@operation(on_matrix, [torch.triu])
def triu(A: SparseTensor, diagonal: int = 0) -> SparseTensor:
    """The entries on and above a diagonal of each matrix.

    Args:
        diagonal: Entry `(i, j)` stays if `j - i >= diagonal`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.triu().to_dense().tolist()
        [[1.0, 0.0], [0.0, 3.0]]
    """
    return _part(A, "triu", _band, operator.ge, operator.index(diagonal))


@operation(on_matrix, [torch.diagonal])
def diagonal(A: SparseTensor, offset: int = 0) -> SparseTensor:
    """A diagonal of each matrix, as a sparse tensor of shape `(*batch, length, *dense_shape)`.

    Args:
        offset: The diagonal holds `A[..., i, i + offset]`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> A.diagonal().to_dense().tolist()
        [1.0, 3.0]
    """
    return _part(A, "diagonal", _main_line, operator.index(offset))


def off_diagonal(A: SparseTensor, offset: int) -> SparseTensor:
    """The entries that are not on a diagonal."""
    return _part(A, "with_diagonal", _band, operator.ne, offset)


def _diagonals(
    shape: tuple[int, ...], offsets: tuple[int, ...], device: torch.device
) -> tuple[Pattern, IndexMap | None]:
    """The sorted pattern, and where its entries are among those of each matrix's diagonals laid end to end."""
    *batch, rows, cols = shape
    lengths, items = [diagonal_length(rows, cols, offset) for offset in offsets], math.prod(batch)
    like = torch.empty(0, dtype=index_dtype(max(shape)), device=device)
    coords = empty((len(shape), items, sum(lengths)), like)
    if coords.numel():
        coords[:-2] = unravel(arange(items, like), batch)[:, :, None]
        for line, offset in zip(coords[-2:].split(lengths, 2), offsets):
            line[0] = line[1] = arange(line.shape[2], like)
            line[int(offset > 0)] += abs(offset) if line.numel() else 0
    coords, order = coords.flatten(1), None
    if len(offsets) > 1 and coords.numel():
        coords, order, _ = sorted_columns(coords, shape)
    pattern = trusted_pattern(coords, shape, increasing=True)
    if offsets == (0,):
        pattern.plans.fact("diagonal", lambda: True)
    return pattern, None if order is None else index_map(order, pattern.nnz, distinct=True)


@structural
def _kept_diagonals(*arguments: Any) -> tuple[Pattern, IndexMap | None]:
    return cache.get((), (_diagonals, *arguments, index_dtype(max(arguments[0]))), _diagonals, *arguments)


@untraced
def on_diagonals(shape: tuple[int, ...], offsets: tuple[int, ...], values: Tensor) -> SparseTensor:
    """The coalesced tensor of a sparse `shape`, from `(*batch, total, *dense_shape)`: its diagonals end to end."""
    pattern, order = _kept_diagonals(shape, offsets, values.device)
    values = values.flatten(0, len(shape) - 2)
    return wrap(pattern, values if order is None else gather(values, *order))


def diagonal_pattern(shape: tuple[int, ...], like: Tensor) -> Pattern:
    """The main diagonal of each matrix of `shape`, on the device of `like`."""
    is_traced = is_dynamo_compiling() or not all(type(size) is int for size in shape)
    if not is_traced and (torch.compiler.is_exporting() or not has_no_data(like)):
        return _kept_diagonals(shape, (0,), like.device)[0]
    lines = [torch.arange(size, device=like.device) for size in (*shape[:-2], torch.sym_min(*shape[-2:]))]
    coords = torch.stack(torch.meshgrid(*lines, indexing="ij")).flatten(1)
    pattern = Pattern(torch.cat([coords, coords[-1:]]), shape)
    return pattern.hold(pattern.raw_coords, *pattern.view, True)


@structural
def is_full_diagonal(pattern: Pattern) -> bool:
    """Whether the entries are exactly the main diagonal of each matrix, in order."""
    require_data(pattern.raw_coords)
    *batch, rows, cols = pattern.grid
    is_full = pattern.block is None and pattern.nnz == math.prod(batch) * min(rows, cols)
    return (
        is_full
        and pattern.is_increasing
        and pattern.axes[:-2] == tuple(range(len(batch)))
        and pattern.plans.fact("diagonal", lambda: torch.equal(*pattern.columns([-2, -1])))
    )

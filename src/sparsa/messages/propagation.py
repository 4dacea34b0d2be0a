"""`propagate`: gather, apply a message function, and reduce over each row."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, cast, overload

import torch
from numpy import ndarray
from torch import Tensor

from sparsa.arguments import as_tensor
from sparsa.entries import check_dense, check_matrix, pattern_of
from sparsa.messages.edges import REDUCTIONS, Edges
from sparsa.messages.writes import WatchingWrites
from sparsa.ops.convert.storage import in_blocks_of, unblocked_pattern
from sparsa.pattern import Pattern
from sparsa.torch_internals import untraced
from sparsa.torch_internals.stand_ins import graph_may_break

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

Operands = Tensor | Sequence[Tensor]
Reduction = Literal["sum", "mean", "max", "min"]


def _flattened(operands: Operands, name: str, leading: tuple[int, ...], device: torch.device) -> list[Tensor]:
    """Each operand with its `leading` dimensions as one."""
    flat = []
    for x in cast("Sequence[Tensor]", operands if isinstance(operands, (tuple, list)) else [operands]):
        x = as_tensor(x, name).to(device) if isinstance(x, ndarray) else x
        check_dense(x, f"each of {name}", device)
        if tuple(x.shape[: len(leading)]) != leading:
            raise ValueError(f"the shape of each of {name} must start with {leading}, but one is {tuple(x.shape)}")
        flat.append(x if len(leading) == 1 else x.reshape(math.prod(leading), *x.shape[len(leading) :]))
    return flat


def _reduced(edges: Edges, messages: Tensor, reduce: str | None) -> Tensor:
    return edges.values(messages) if reduce is None else edges.reduce(messages, reduce)


def _propagate(
    pattern: Pattern, message: Callable[..., Tensor], rows: Operands, cols: Operands, reduce: str | None
) -> Tensor | SparseTensor:
    *batch, height, width = pattern.shape
    edges = Edges(unblocked_pattern(pattern))
    operands = [edges.rows(x) for x in _flattened(rows, "rows", (*batch, height), pattern.device)]
    operands += [edges.cols(x) for x in _flattened(cols, "cols", (*batch, width), pattern.device)]
    with WatchingWrites(edges) if edges.records else contextlib.nullcontext():
        messages = message(*operands)
    out = _reduced(edges, messages, reduce)
    del operands, messages  # or `close` would take them for kept
    edges.close()
    if reduce is None:
        check_dense(out, "the messages", pattern.device)
        return in_blocks_of(pattern, out)
    return out.reshape(*batch, height, *out.shape[1:]) if batch else out


_outside_the_graph = untraced(_propagate)


@overload
def propagate(
    A: SparseTensor | Pattern, message: Callable[..., Tensor], *, rows: Operands = (), cols: Operands = (),
    reduce: Reduction = "sum",
) -> Tensor: ...  # fmt: skip
@overload
def propagate(
    A: SparseTensor | Pattern, message: Callable[..., Tensor], *, rows: Operands = (), cols: Operands = (), reduce: None
) -> SparseTensor: ...
def propagate(
    A: SparseTensor | Pattern, message: Callable[..., Tensor], *, rows: Operands = (), cols: Operands = (),
    reduce: Reduction | None = "sum",
) -> Tensor | SparseTensor:  # fmt: skip
    """`message(*[r[i] for r in rows], *[c[j] for c in cols])`, reduced over the stored entries `(i, j)` of each row.

    The message and its reduction run as one generated kernel, so nothing of size entries × features is stored.

    Args:
        A: The positions, of shape `(*batch, N, M)`. A repeat is a parallel edge, and each element of a block an entry.
        message: Ordinary torch code, from tensors `(nnz, ...)` to one `(nnz, *features)`. It may close over parameters
            and over tensors with an item for each entry, such as `A.values`; they get gradients too.
        rows: A tensor `(*batch, N, ...)`, or a tuple of them.
        cols: A tensor `(*batch, M, ...)`, or a tuple of them.
        reduce: `"sum"`, `"mean"`, `"max"` or `"min"` gives `(*batch, N, *features)`, with 0 for an empty row. Messages
            that tie for a max or min share its gradient equally. `None` gives the messages on `A`'s pattern.

    Examples:
        >>> A = sparsa.from_coo([[0, 0, 1], [1, 2, 2]], torch.ones(3), shape=(3, 3))
        >>> x = torch.tensor([1.0, 10.0, 100.0])
        >>> sparsa.propagate(A, lambda x_i, x_j: x_j - x_i, rows=x, cols=x)
        tensor([108.,  90.,   0.])
    """
    pattern = pattern_of(A)
    check_matrix(pattern, "propagate")
    if not callable(message):
        raise TypeError(f"message must be a function, not {type(message).__name__}")
    if reduce is not None and reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {REDUCTIONS} or None, not {reduce!r}")
    # Stand-ins cannot be traced. Where the graph must stay whole, it takes the plain meaning instead.
    leaves_graph = torch.compiler.is_dynamo_compiling() and graph_may_break()
    return (_outside_the_graph if leaves_graph else _propagate)(pattern, message, rows, cols, reduce)

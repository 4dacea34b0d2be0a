"""The torch functions that rearrange the trailing dimensions of stand-ins: a rule for each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsa.kernels.messages.expression import ENTRY, Shape, Term, Unfusable, broadcast
from sparsa.messages.functions import common_type, named, rule, term_of, trailing_dim
from sparsa.messages.rewrites import joined, narrowed, on_source, reshaped, stretched
from sparsa.messages.stand_in import RULES, VIEWS, StandIn, stand_in, with_likenesses

if TYPE_CHECKING:
    from sparsa.messages.edges import Edges


def _result_shape(function: Callable, x: StandIn, args: tuple, kwargs: dict) -> Shape:
    """The trailing shape of a view, as torch works it out. The first dimension must stay the entries."""
    if not isinstance(x, StandIn) or any([isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())]):
        raise Unfusable
    blank = torch.empty((), device="cpu").expand(x.shape)
    try:
        shape = with_likenesses(function)(None, blank, *args, **kwargs).shape
    except (RuntimeError, IndexError):
        raise Unfusable from None
    if shape[:1] != x.shape[:1] or 0 in shape:
        raise Unfusable
    return tuple(shape[1:])


def _reshaping(function: Callable, edges: Edges, x: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(x, StandIn):
        return with_likenesses(function)(edges, x, *args, **kwargs)
    shape, term = _result_shape(function, x, args, kwargs), term_of(edges, x)
    if function not in _EXPANSIONS:
        return stand_in(edges, reshaped(term, shape), x.dtype)
    if len(shape) != len(term.shape):
        raise Unfusable
    return stand_in(edges, stretched(term, shape), x.dtype)


_EXPANSIONS = named("expand expand_as broadcast_to")
for _function in [*named("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze"), *_EXPANSIONS]:
    RULES[_function] = functools.partial(_reshaping, _function)
    VIEWS.add(_function)


@rule("repeat")
def _repeat(edges: Edges, x: StandIn, *repeats: Any) -> StandIn:
    term = term_of(edges, x)
    first, *counts = repeats[0] if len(repeats) == 1 and isinstance(repeats[0], Sequence) else repeats
    if first != 1 or len(counts) != len(term.shape) or not all([type(n) is int and n > 0 for n in counts]):
        raise Unfusable
    for dim, count in enumerate(counts):
        if term.shape[dim] == 1:
            term = stretched(term, broadcast(term.shape, (count, *[1] * (len(counts) - dim - 1))))
        else:
            term = joined([term] * count, dim)
    return stand_in(edges, term, x.dtype)


def _selected(term: Term, dim: int, index: int) -> Term:
    size = term.shape[dim]
    if not -size <= index < size:
        raise Unfusable
    return reshaped(narrowed(term, dim, index % size, index % size + 1), term.shape[:dim] + term.shape[dim + 1 :])


@rule("__getitem__", is_view=True)
def _getitem(edges: Edges, x: StandIn, key: Any) -> StandIn:
    term, items = term_of(edges, x), list(key) if isinstance(key, tuple) else [key]
    if not all([item is None or item is ... or type(item) in (int, slice) for item in items]):
        raise Unfusable
    spare = len(x.shape) - sum([item is not None and item is not ... for item in items])
    if spare < 0 or items.count(...) > 1:
        raise Unfusable
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * spare
    if items.pop(0) != slice(None):
        raise Unfusable
    dim = 0
    for item in items:
        if item is None:
            term = reshaped(term, (*term.shape[:dim], 1, *term.shape[dim:]))
        elif isinstance(item, int):
            term, dim = _selected(term, dim, item), dim - 1
        else:
            start, stop, step = item.indices(term.shape[dim])
            if step != 1 or stop <= start:
                raise Unfusable
            term = narrowed(term, dim, start, stop)
        dim += 1
    return stand_in(edges, term, x.dtype)


@rule("select", is_view=True)
def _select(edges: Edges, input: StandIn, dim: int, index: int) -> StandIn:
    return stand_in(edges, _selected(term_of(edges, input), trailing_dim(input, dim), index), input.dtype)


@rule("narrow", is_view=True)
def _narrow(edges: Edges, input: StandIn, dim: int, start: int, length: int) -> StandIn:
    term, dim = term_of(edges, input), trailing_dim(input, dim)
    if not 0 <= start < start + length <= term.shape[dim]:
        raise Unfusable
    return stand_in(edges, narrowed(term, dim, start, start + length), input.dtype)


@rule("unbind", is_view=True)
def _unbind(edges: Edges, input: StandIn, dim: int = 0) -> tuple[StandIn, ...]:
    return tuple([_select(edges, input, dim, index) for index in range(input.shape[trailing_dim(input, dim) + 1])])


@rule("split", is_view=True)
def _split(edges: Edges, input: StandIn, sizes: int | Sequence[int], dim: int = 0) -> tuple[StandIn, ...]:
    size = input.shape[trailing_dim(input, dim) + 1]
    if isinstance(sizes, int) and sizes > 0:
        sizes = [min(sizes, size - start) for start in range(0, size, sizes)]
    if not isinstance(sizes, Sequence) or sum(sizes) != size:
        raise Unfusable
    return tuple([_narrow(edges, input, dim, *part) for part in zip([0, *itertools.accumulate(sizes)], sizes)])


@rule("chunk", is_view=True)
def _chunk(edges: Edges, input: StandIn, chunks: int, dim: int = 0) -> tuple[StandIn, ...]:
    return _split(edges, input, -(-input.shape[trailing_dim(input, dim) + 1] // chunks) if chunks else 0, dim)


@rule("transpose", is_view=True)
def _transpose(edges: Edges, input: StandIn, dim0: int, dim1: int) -> StandIn:
    term, dims = term_of(edges, input), [trailing_dim(input, dim) + 1 for dim in (dim0, dim1)]
    if term.op != "input" or term.detail.place == ENTRY:
        raise Unfusable
    return stand_in(edges, on_source(term, lambda x: x.transpose(*dims)), input.dtype)


def _parts(edges: Edges, tensors: Sequence[Tensor]) -> tuple[list[Term], torch.dtype]:
    ndim, dtype = len(tensors[0].shape), common_type(tensors)
    if any([len(x.shape) != ndim or x.shape[0] != edges.nnz for x in tensors]):
        raise Unfusable
    return [term_of(edges, x, ndim, dtype) for x in tensors], dtype


@rule("cat concat concatenate")
def _cat(edges: Edges, tensors: Sequence[Tensor], dim: int = 0) -> StandIn:
    parts, dtype = _parts(edges, tensors)
    return stand_in(edges, joined(parts, trailing_dim(tensors[0], dim)), dtype)


@rule("stack")
def _stack(edges: Edges, tensors: Sequence[Tensor], dim: int = 0) -> StandIn:
    (parts, dtype), dim = _parts(edges, tensors), trailing_dim(tensors[0], dim, extra=1)
    parts = [reshaped(part, (*part.shape[:dim], 1, *part.shape[dim:])) for part in parts]
    return stand_in(edges, joined(parts, dim), dtype)

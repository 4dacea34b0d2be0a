"""What the recorder does to terms so that a kernel never has to: slices, concatenation and linear layers.

A `cat` term, whose detail is its dimension, exists only here. It stays on top: what is done to it is done to its parts.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sparsa.kernels.memory import as_dtype
from sparsa.kernels.messages.expression import (
    COL,
    ROW,
    SHARED,
    Shape,
    Source,
    Term,
    Unfusable,
    expanded,
    summed,
    viewed,
)
from sparsa.torch_internals import version_of

_LARGEST_MATRIX = 2048  # elements; beyond this, BLAS on a real tensor beats recomputing the product in each pass


def leaf(tensor: Tensor, place: str, shape: Shape) -> Term:
    """The term that reads `tensor`."""
    return Term("input", (), shape, Source(tensor, place, version_of(tensor)))


def unchanged(source: Source) -> Tensor:
    """The tensor of an input, which is read later than the message's code says."""
    if version_of(source.tensor) != source.version:
        raise ValueError(
            f"a tensor of shape {tuple(source.tensor.shape)} was written to in place after a message had used it, "
            "but before the message was computed: write to a clone() of it"
        )
    return source.tensor


def on_source(term: Term, function: Callable[[Tensor], Tensor]) -> Term:
    """Apply a function to an input before it is gathered. It must treat each item of the first dimension alike."""
    x = unchanged(term.detail)
    is_shaped = x.shape[1:] == term.shape and x.ndim > 0
    result = function(x if is_shaped else x.reshape(-1, *term.shape))
    return leaf(result, term.detail.place, tuple(result.shape[1:]))


def _resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def joined(parts: Sequence[Term], dim: int) -> Term:
    """The concatenation of `parts`."""
    if len({_resized(part.shape, dim, 0) for part in parts}) != 1:
        raise Unfusable
    shape = _resized(parts[0].shape, dim, sum([part.shape[dim] for part in parts]))
    return parts[0] if len(parts) == 1 else Term("cat", tuple(parts), shape, dim)


def _starts(cat: Term) -> list[int]:
    return [0, *itertools.accumulate([part.shape[cat.detail] for part in cat.args])]


def _same_range(shape: Shape, dim: int, bounds: Sequence[int], other: Shape) -> tuple[int, list[int]]:
    """The dimension of `other`, a view of `shape`, that cuts at `bounds` along `dim` fall in, and where."""
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    for candidate in range(len(other)):
        unit = math.prod(other[candidate + 1 :])
        if math.prod(other[:candidate]) == outer and not any([bound * inner % unit for bound in bounds]):
            return candidate, [bound * inner // unit for bound in bounds]
    raise Unfusable


def narrowed(term: Term, dim: int, start: int, stop: int) -> Term:
    """A range of a dimension, which is taken from the inputs."""

    @functools.cache
    def narrow(term: Term, dim: int, start: int, stop: int) -> Term:
        if stop - start == term.shape[dim]:
            return term
        op, args, shape = term.op, term.args, _resized(term.shape, dim, stop - start)
        if op == "input":
            return on_source(term, lambda x: x.narrow(dim + 1, start, stop - start))
        if op == "view":
            inner_dim, bounds = _same_range(term.shape, dim, (start, stop), args[0].shape)
            return viewed(narrow(args[0], inner_dim, *bounds), shape)
        if op == "cat" and dim == term.detail:
            ranges = zip(args, itertools.pairwise(_starts(term)))
            inside = [(part, max(start, a) - a, min(stop, b) - a) for part, (a, b) in ranges if a < stop and start < b]
            return joined([narrow(part, dim, *bounds) for part, *bounds in inside], dim)
        if op == "matmul":
            x, matrix = args
            is_last = dim == len(shape) - 1
            args = (x, narrow(matrix, 1, start, stop)) if is_last else (narrow(x, dim, start, stop), matrix)
        else:
            args = tuple([narrow(x, dim, start, stop) if x.shape and x.shape[dim] > 1 else x for x in args])
        return expanded(args[0], shape) if op == "expand" else Term(op, args, shape, term.detail)

    try:
        return narrow(term, dim, start, stop)
    finally:
        narrow.cache_clear()  # it refers to itself, so the tensors would stay until a collection


def by_parts(function: Callable[..., Term], *operands: object) -> Term:
    """An entry-wise `function`, applied to each part of an operand that is a concatenation."""
    cat = next((x for x in operands if isinstance(x, Term) and x.op == "cat"), None)
    if cat is None:
        return function(*operands)
    dim, parts = cat.detail, []
    sizes = [x.shape[dim] if isinstance(x, Term) and x.shape else 1 for x in operands]
    if not set(sizes) <= {1, cat.shape[dim]}:
        raise Unfusable
    for bounds in itertools.pairwise(_starts(cat)):
        narrow = [narrowed(x, dim, *bounds) if size > 1 else x for x, size in zip(operands, sizes)]  # type: ignore[arg-type]
        parts.append(by_parts(function, *narrow))
    return joined(parts, dim)


def reshaped(term: Term, shape: Shape) -> Term:
    """`viewed`, for a term that may be a concatenation."""
    if term.op != "cat":
        return viewed(term, shape)
    dim, starts = _same_range(term.shape, term.detail, _starts(term), shape)
    sizes = [stop - start for start, stop in itertools.pairwise(starts)]
    return joined([reshaped(part, _resized(shape, dim, size)) for part, size in zip(term.args, sizes)], dim)


def stretched(term: Term, shape: Shape) -> Term:
    """`expanded`, for a term that may be a concatenation."""
    if term.op != "cat":
        return expanded(term, shape)
    dim = term.detail
    return joined([stretched(part, _resized(shape, dim, part.shape[dim])) for part in term.args], dim)


def added_up(term: Term, shape: Shape) -> Term:
    """`summed`, for a term that may be a concatenation."""
    if term.op != "cat":
        return _summed_in_matrix(term, shape) or summed(term, shape)
    dim = term.detail
    if shape[dim] == 1:
        return _total([added_up(part, shape) for part in term.args])
    return joined([added_up(part, _resized(shape, dim, part.shape[dim])) for part in term.args], dim)


def _summed_in_matrix(term: Term, shape: Shape) -> Term | None:
    """A weighted sum of a linear layer's outputs, as attention scores are, as one narrower layer."""
    if term.op != "mul":
        return None
    for layer, weights in (term.args, term.args[::-1]):
        product = layer.args[0] if layer.op == "view" else layer
        is_layer = product.op == "matmul" and len(product.shape) == 1 and layer.shape == term.shape
        if is_layer and weights.op == "input" and weights.detail.place == SHARED:
            x, matrix = product.args
            scaled = unchanged(matrix.detail).reshape(-1, *layer.shape) * unchanged(weights.detail).reshape(
                weights.shape
            )
            narrower = scaled.sum_to_size(len(scaled), *shape).reshape(len(scaled), -1)
            return viewed(_multiplied(x, narrower, (math.prod(shape),)), shape)
    return None


def _total(terms: Sequence[Term]) -> Term:
    return functools.reduce(lambda a, b: by_parts(Term.__add__, a, b), terms)


def _is_linear(term: Term) -> bool:
    """Whether a term is a sum of inputs and of widening products."""
    if term.op in ("add", "sub", "neg"):
        return term.depth < 8 and all([arg.shape[-1:] == term.shape[-1:] and _is_linear(arg) for arg in term.args])
    return term.op == "input" or (term.op == "matmul" and term.args[0].shape[-1] <= term.shape[-1])


def _shares(term: Term, weight: Tensor) -> list[tuple[Term, Tensor]]:
    """Pairs whose linear layers add up to that of `term` and `weight`."""
    if term.op == "cat":
        if term.detail != len(term.shape) - 1:
            raise Unfusable
        weights: Sequence[Tensor] = weight.split([part.shape[-1] for part in term.args], 1)
    elif term.op == "input" or not _is_linear(term):
        return [(term, weight)]
    elif term.op == "sub" and term.size * len(weight) <= _LARGEST_MATRIX // 4:
        return [(term, weight)]  # a difference of coordinates is cheap here, and would lose digits after the product
    elif term.op == "matmul":
        return _shares(term.args[0], weight @ as_dtype(unchanged(term.args[1].detail), weight.dtype).T)
    else:
        weights = [weight, weight] if term.op == "add" else [weight, -weight][-len(term.args) :]
    return [share for part, its in zip(term.args, weights) for share in _shares(part, its)]


def _identity(term: Term) -> object:
    """Equal for terms that are known to have the same values."""
    return (id(term.detail.tensor), *term.detail[1:], term.shape) if term.op == "input" else term


def _addends(term: Term) -> list[Term]:
    return [part for arg in term.args for part in _addends(arg)] if term.op == "add" and term.depth < 6 else [term]


def added(a: Term, b: Term) -> Term:
    """`a + b`. Where each holds a linear layer of one operand, as a gate's key and query do, they become one layer."""
    left, right = _addends(a), _addends(b)
    for first, second in itertools.product(left, right):
        is_pair = first.op == second.op == "matmul" and first.shape == second.shape
        if is_pair and _identity(first.args[0]) == _identity(second.args[0]):
            matrix = unchanged(first.args[1].detail) + unchanged(second.args[1].detail)
            left.remove(first)
            right.remove(second)
            return _total([*left, *right, _multiplied(first.args[0], matrix, first.shape)])
    return a + b


def _multiplied(term: Term, matrix: Tensor, shape: Shape) -> Term:
    return Term("matmul", (term, leaf(matrix, SHARED, tuple(matrix.shape))), shape)


def linear(term: Term, weight: Tensor, without_unread: Callable[[Tensor, str], Tensor]) -> Term:
    """`term @ weight.T`. Gathered operands are multiplied before the gather, and others in the kernel."""
    merged: dict[object, tuple[Term, Tensor]] = {}
    for part, its in _shares(term, weight):
        key = _identity(part)
        merged[key] = part, merged[key][1] + its if key in merged else its
    if any([part.op != "input" and part.size * len(weight) > _LARGEST_MATRIX for part, _ in merged.values()]):
        raise Unfusable
    products = [_product(part, its, without_unread) for part, its in merged.values()]
    return expanded(_total(products), (*term.shape[:-1], len(weight)))


def _product(term: Term, weight: Tensor, without_unread: Callable[[Tensor, str], Tensor]) -> Term:
    is_per_node = term.op == "input" and term.detail.place in (ROW, COL, SHARED)
    if is_per_node or term.size * len(weight) > _LARGEST_MATRIX:
        if torch.is_grad_enabled():
            term = on_source(term, lambda x: without_unread(x, term.detail.place))
        is_autocast = torch.is_autocast_enabled(weight.device.type)
        return on_source(term, lambda x: functional.linear(x if is_autocast else as_dtype(x, weight.dtype), weight))
    return _multiplied(term, weight.T.contiguous(), (*term.shape[:-1], len(weight)))

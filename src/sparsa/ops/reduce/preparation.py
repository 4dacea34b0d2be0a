"""From the name of a reduction and its dimensions to a prepared call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sparsa.arguments import as_dims
from sparsa.entries import wrap
from sparsa.ops.arithmetic.entrywise import fills_in
from sparsa.ops.convert.storage import coalesce, has_repeats, in_order, unblocked, with_dense_dim
from sparsa.ops.operands import check_dense_result
from sparsa.ops.operation import prepared
from sparsa.ops.reduce import statistics, winners
from sparsa.ops.reduce.groups import Groups, Reducer, averaging, comparing, multiplying
from sparsa.ops.shape.dimensions import value_dim, with_shapes
from sparsa.ops.structure import by_position, occupied
from sparsa.primitives.indices import IndexMap

if TYPE_CHECKING:
    from sparsa.tensor import SparseTensor

Dims = int | Sequence[int] | None


class Request(NamedTuple):
    """A reduction and its options. `arguments` follow the groups, for what builds its reducer."""

    name: str
    dim: Dims
    keepdim: bool
    sparse: bool = False
    stored_only: bool = False
    arguments: tuple = ()


class Method(NamedTuple):
    """A reduction's arithmetic, and the values that it takes."""

    build: Callable[..., Reducer]
    takes: str = "any"  # "inexact", "real" for floating-point alone, or "wide" where integers become int64
    contest: str = ""  # for one that finds a winner, the reduction that merges stored repeats


METHODS = {
    "sum": Method(lambda groups: groups.total, "wide"),
    "mean": Method(averaging, "inexact"),
    "amax": Method(partial(comparing, is_max=True)),
    "amin": Method(partial(comparing, is_max=False)),
    "prod": Method(multiplying, "wide"),
    "var": Method(statistics.spreading, "inexact"),
    "std": Method(partial(statistics.spreading, is_root=True), "inexact"),
    "logsumexp": Method(statistics.adding_exponentials, "real"),
    "count": Method(statistics.counting),
    "count_nonzero": Method(statistics.counting_nonzero),
    "any": Method(statistics.finding_any),
    "all": Method(statistics.finding_all),
    "argmax": Method(partial(winners.placing, is_max=True), contest="amax"),
    "argmin": Method(partial(winners.placing, is_max=False), contest="amin"),
    "first_max": Method(partial(winners.taking, is_max=True), contest="amax"),
    "first_min": Method(partial(winners.taking, is_max=False), contest="amin"),
}
OF_STORED = "sum mean amax amin prod var std logsumexp count argmax argmin".split()
_OTHER_NAMES = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_OTHER_NAMES |= {"smax": "amax", "smin": "amin", "smean": "mean", "sprod": "prod"}


def reduction_name(name: Any, known: Sequence[str]) -> str:
    """The name of a reduction, as torch, PyG or DGL spell it."""
    standard = _OTHER_NAMES.get(name, name)
    if standard not in known:
        listed = ", ".join(n.replace("am", "m") for n in known)
        raise ValueError(f"unknown reduction {name!r}: expected one of {listed}")
    return standard


def _check_type(name: str, dtype: torch.dtype) -> None:
    takes = METHODS[name].takes
    if takes in ("inexact", "real") and not (dtype.is_floating_point or (dtype.is_complex and takes == "inexact")):
        kinds = "floating-point or complex" if takes == "inexact" else "floating-point"
        raise TypeError(f"{name} needs {kinds} values, not {dtype}: convert them with .to()")


def _change_needed(A: SparseTensor, request: Request, dims: Sequence[int]) -> Callable | None:
    """What must be done to `A` before the reducer can read its values, if anything."""
    name, method, is_inexact = request.name, METHODS[request.name], A.dtype.is_floating_point or A.dtype.is_complex
    if A.blocksize is not None and (name != "sum" or request.sparse):
        return unblocked
    if method.contest and A.dense_dim:
        return lambda A: with_dense_dim(A, 0)
    if method.contest and not (A.is_coalesced or (A.pattern.is_increasing and len(dims) == 1)):
        return partial(merged, name=method.contest) if request.stored_only else coalesce
    is_linear = name in ("sum", "mean") and (is_inexact or A.dtype == torch.int64)
    if not (request.stored_only or is_linear) and has_repeats(A.pattern):
        return coalesce
    if method.takes == "wide" and not (is_inexact or A.dtype == torch.int64):
        return lambda A: wrap(A.pattern, A.values.long())
    return None


def prepare_reduction(A: SparseTensor, *options: Any) -> Callable[[SparseTensor], Any]:
    """The reduction that the fields of a `Request` describe, for tensors like `A`."""
    request, split, full_shape = Request(*options), A.sparse_dim, A.shape
    name, dim, keepdim, sparse, stored_only, arguments = request
    if stored_only:
        name, dims = reduction_name(name, OF_STORED), tuple(range(split)) if dim is None else as_dims(dim, A.ndim)
    else:
        dims = (() if dim is None else as_dims(dim, max(A.ndim, 1))[: A.ndim]) or tuple(range(A.ndim))
    _check_type(name, A.dtype)
    request, method = Request(name, dims, keepdim, sparse, stored_only, arguments), METHODS[name]
    if (change := _change_needed(A, request, dims)) is not None:
        return lambda A: reduced(change(A), *request)
    kept = [dim for dim in range(split) if dim not in dims]
    shape = [1 if dim in dims else size for dim, size in enumerate(full_shape) if keepdim or dim not in dims]
    axes = [value_dim(A, dim) for dim in dims if dim >= split - (2 if A.blocksize else 0)]
    size, inner = None if stored_only else math.prod([full_shape[dim] for dim in dims]), A.values.shape[1:]

    def reducer(A: SparseTensor, ids: IndexMap) -> Reducer:
        places = [by_position(A.pattern, sorted(dims))] if method.contest else []
        return method.build(Groups(ids, axes, inner, size), *places, *arguments)

    if sparse:
        fewest = arguments[0] if name in ("var", "std") and arguments else 0 if name in ("mean", "prod", "all") else -1
        if size is not None and size <= fewest:
            raise fills_in(f"the {name} over a dimension of size {size}")

        def to_sparse(A: SparseTensor) -> SparseTensor:
            (pattern, ids), new_split = occupied(A.pattern, kept), split if keepdim else len(kept)
            return with_shapes(wrap(pattern, reducer(A, ids)(A.values)), shape[:new_split], shape[new_split:])

        return to_sparse
    check_dense_result(shape, "pass sparse=True", A)
    run = reducer(A, ids := by_position(A.pattern, kept))
    if A.blocksize is not None and split - 2 in kept and split - 1 in kept:
        grid, last = [A.pattern.grid[dim] for dim in kept], len(kept)
        return lambda A: run(A._values).unflatten(0, grid).transpose(last - 1, last).reshape(shape)
    if not axes and [ids.key[-1], *inner] == shape:
        return lambda A: run(A._values)
    return lambda A: run(A._values).reshape(shape)


def reduced(A: SparseTensor, *request: Any) -> Any:
    """`A` under the reduction that the fields of a `Request` describe."""
    return prepared(prepare_reduction, request, A)(A)


def merged(A: SparseTensor, name: str) -> SparseTensor:
    """`A` coalesced, with the repeats of each position reduced to one value."""
    _check_type(name, A.dtype)
    if A.is_coalesced:
        return A
    pattern, values, ranks = in_order(A)
    if ranks is None:
        return wrap(pattern, values)
    return wrap(pattern, METHODS[name].build(Groups(ranks, [], values.shape[1:], None))(values))

"""Sparse × dense, the sampled product and sparse × sparse: each is the others' gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels import products as kernels
from sparsa.kernels.memory import index_dtype, require_room
from sparsa.kernels.plans import Key
from sparsa.primitives.calls import bound
from sparsa.primitives.wiring import constant, mapped_at, multilinear

Dims = Sequence[int]  # the fields of `Sizes`
Shape = Sequence[int]
_PRODUCT = "Tensor coords, SymInt[] rows, SymInt[] cols, SymInt[] dims, SymInt[] shape) -> Tensor"


def _transposed_spmm(shape: Shape, coords: Tensor, rows: Key, cols: Key, dims: Dims) -> Callable[..., Tensor]:
    (width, channels, trailing, height, depth), nnz = dims, coords.shape[1]
    product = bound(spmm, coords, cols, rows, (width, channels, trailing, depth, height), shape)
    if height == 1 or depth == 1:
        return product
    return lambda values, x: product(values.reshape(nnz, height, depth, channels).transpose(1, 2), x)


def swapped(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`product`, with its operands in the other order."""
    return lambda first, second: product(second, first)


def _folded(size: int, x: Tensor, dim: int | None, count: int, dims: Dims, position: int) -> Tensor:
    """A dense operand of `count` rows, with the mapped dimension just outside the axis at `position`."""
    width, channels, trailing = dims[:3]
    inner = (width, channels) if trailing else (channels, width)
    return mapped_at(0, size, x, dim).reshape(size, count, *inner).movedim(0, position)


def _map_spmm(size: int, mapped: Sequence[Any], values: Tensor, x: Tensor, *where: Any) -> tuple[Tensor, int]:
    coords, rows, cols, dims, shape = where
    width, channels, trailing, height, depth = dims
    if mapped[0] is None:  # more features
        position, wider = 2 - trailing, (size * width, channels, *dims[2:])
    else:  # more channels
        position, wider = 1 + trailing, (width, size * channels, *dims[2:])
        values = (
            mapped_at(0, size, values, mapped[0])
            .reshape(size, coords.shape[1] * height * depth, channels)
            .movedim(0, 1)
        )
    x = _folded(size, x, mapped[1], cols[-1] * depth, dims, position)
    out = spmm(values, x, coords, rows, cols, wider, (rows[-1] * height, *x.shape[1:]))
    return out.movedim(position, 0).reshape(size, *shape), 0


def _map_sampled(size: int, mapped: Sequence[Any], a: Tensor, b: Tensor, *where: Any) -> tuple[Tensor, int]:
    coords, rows, cols, dims, shape = where
    width, channels, trailing, height, depth = dims
    a = _folded(size, a, mapped[0], rows[-1] * height, dims, 1 + trailing)
    b = _folded(size, b, mapped[1], cols[-1] * depth, dims, 1 + trailing)
    wider = width, size * channels, *dims[2:]
    out = sampled(a, b, coords, rows, cols, wider, (coords.shape[1] * height * depth, size, channels))
    return out.movedim(1, 0).reshape(size, *shape), 0


_spmm_gradients = constant(
    "spmm_gradients(Tensor grad, Tensor values, Tensor x, " + _PRODUCT.replace("-> Tensor", "-> (Tensor, Tensor)"),
    kernels.spmm_gradients,
    lambda grad, values, x, *_: (values.new_empty(values.shape), x.new_empty(x.shape)),
)

spmm: Callable[..., Tensor] = multilinear(
    "spmm(Tensor values, Tensor x, " + _PRODUCT,
    kernels.spmm,
    lambda values, x, *rest: x.new_empty(rest[-1]),
    transposes=[
        lambda shape, *where: bound(sampled, *where[:-1], shape),
        lambda shape, *where: swapped(_transposed_spmm(shape, *where[:-1])),
    ],
    vmap=_map_spmm,
    together=lambda *where: bound(_spmm_gradients, *where) if tuple(where[3][3:]) == (1, 1) else None,
)

sampled: Callable[..., Tensor] = multilinear(
    "sampled(Tensor a, Tensor b, " + _PRODUCT,
    kernels.sampled,
    lambda a, b, *rest: a.new_empty(rest[-1]),
    transposes=[
        lambda shape, *where: bound(spmm, *where[:-1], shape),
        lambda shape, *where: _transposed_spmm(shape, *where[:-1]),
    ],
    vmap=_map_sampled,
)


def _left_gradient(_: Shape, a_at: Tensor, b_at: Tensor, c_at: Tensor, *keys: Any) -> Callable[..., Tensor]:
    a_rows, a_cols, b_rows, b_cols, c_rows, c_cols = keys[:6]
    return bound(spgemm, c_at, b_at, a_at, c_rows, c_cols, b_cols, b_rows, a_rows, a_cols, False)


def _right_gradient(_: Shape, a_at: Tensor, b_at: Tensor, c_at: Tensor, *keys: Any) -> Callable[..., Tensor]:
    a_rows, a_cols, b_rows, b_cols, c_rows, c_cols = keys[:6]
    return swapped(bound(spgemm, a_at, c_at, b_at, a_cols, a_rows, c_rows, c_cols, b_rows, b_cols, False))


spgemm: Callable[..., Tensor] = multilinear(
    "spgemm(Tensor a, Tensor b, Tensor a_coords, Tensor b_coords, Tensor c_coords, SymInt[] a_rows, SymInt[] a_cols,"
    " SymInt[] b_rows, SymInt[] b_cols, SymInt[] c_rows, SymInt[] c_cols, bool is_complete) -> Tensor",
    kernels.spgemm,
    lambda a, b, a_coords, b_coords, c_coords, *_: a.new_empty(c_coords.shape[1], *a.shape[1:]),
    transposes=[_left_gradient, _right_gradient],
    vmap=lambda size, dims, a, b, *rest: (
        spgemm(mapped_at(1, size, a, dims[0]), mapped_at(1, size, b, dims[1]), *rest),
        1,
    ),
)

_copy: Callable[..., Tensor] = multilinear(
    "contiguous(Tensor x) -> Tensor",
    kernels.contiguous,
    lambda x: x.new_empty(x.shape),
    transposes=[lambda _: lambda grad: grad],
    vmap=lambda size, dims, x: (_copy(x.movedim(dims[0], 0)), 0),
)


def contiguous(x: Tensor) -> Tensor:
    """`x.contiguous()`, quicker for a transposed matrix."""
    return x if x.is_contiguous() else _copy(x)


def _fake_extreme(values: Tensor, x: Tensor, coords: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, _, shape, _, wants_winners = rest
    return x.new_empty(shape), x.new_empty(shape if wants_winners else (0,), dtype=index_dtype(coords.shape[1]))


def _map_extreme(size: int, dims: Sequence[Any], values: Tensor, x: Tensor, *rest: Any) -> tuple[tuple, tuple]:
    coords, rows, cols, (count, width), *choices = rest
    require_room(f"the results of {size:,} items", size * (count * width * x.itemsize + 8), x.device)
    if dims[0] is None:  # more features
        wider = x.movedim(dims[1], 1).reshape(cols[-1], size * width)
        results = spmm_extreme(values, wider, coords, rows, cols, (count, size * width), *choices)
        return tuple(y.unflatten(1, (size, width)) if y.ndim > 1 else y for y in results), (
            1,
            1 if choices[1] else None,
        )
    items = zip(mapped_at(0, size, values, dims[0]), mapped_at(0, size, x, dims[1]))
    return tuple(map(torch.stack, zip(*(spmm_extreme(*item, *rest) for item in items)))), (0, 0)


spmm_extreme: Callable[..., tuple[Tensor, Tensor]] = constant(
    "spmm_extreme(Tensor values, Tensor x, Tensor coords, SymInt[] rows, SymInt[] cols, SymInt[] shape, bool is_max,"
    " bool wants_winners) -> (Tensor, Tensor)",
    kernels.spmm_extreme,
    _fake_extreme,
    _map_extreme,
)

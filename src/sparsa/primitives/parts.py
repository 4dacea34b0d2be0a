"""Sparse × dense on some of a tensor's entries, whose values the kernel reads where they lie."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsa.kernels import parts as kernels
from sparsa.kernels.plans import Key
from sparsa.primitives.calls import bound
from sparsa.primitives.products import sampled, swapped
from sparsa.primitives.segments import segment_sum
from sparsa.primitives.wiring import mapped_at, multilinear


def part_sampled(a: Tensor, b: Tensor, coords: Tensor, rows: Key, cols: Key) -> Tensor:
    """`out[e] = a[rows(e)] · b[cols(e)]`."""
    return sampled(a, b, coords, rows, cols, (a.shape[1:].numel(), 1, 0, 1, 1), (coords.shape[1],))


def _values_gradient(_: Sequence[int], coords: Tensor, rows: Key, cols: Key, places: Key) -> Callable[..., Tensor]:
    return lambda grad, x: segment_sum(part_sampled(grad, x, coords, rows, cols), coords, places)


def _operand_gradient(_: Sequence[int], coords: Tensor, rows: Key, cols: Key, places: Key) -> Callable[..., Tensor]:
    return swapped(bound(part_spmm, coords, cols, rows, places))


def _map(size: int, dims: Sequence[int | None], values: Tensor, x: Tensor, *where: Tensor | Key) -> tuple[Tensor, int]:
    items = zip(mapped_at(0, size, values, dims[0]), mapped_at(0, size, x, dims[1]))
    return torch.stack([part_spmm(*item, *where) for item in items]), 0


part_spmm: Callable[..., Tensor] = multilinear(
    "part_spmm(Tensor values, Tensor x, Tensor coords, SymInt[] rows, SymInt[] cols, SymInt[] places) -> Tensor",
    kernels.part_spmm,
    lambda values, x, coords, rows, *_: x.new_empty(rows[-1], *x.shape[1:]),
    transposes=[_values_gradient, _operand_gradient],
    vmap=_map,
)

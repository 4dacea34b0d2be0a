"""A linear layer on tokens by features, and the gradient of its values: each is the other's gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels import layers as kernels
from sparsa.kernels.plans import Key
from sparsa.primitives.calls import bound
from sparsa.primitives.products import sampled, spmm, swapped
from sparsa.primitives.wiring import affine, multilinear

_WHERE = "Tensor coords, SymInt[] rows, SymInt[] cols) -> Tensor"


def _map_linear(size: int, dims: Sequence[Any], values: Tensor, x: Tensor, *where: Any) -> tuple[Tensor, int]:
    if dims[0] is None:  # more tokens
        return linear(values, x.movedim(dims[1], 0), *where), 0

    def transposing(values: Tensor, x: Tensor) -> Tensor:
        tokens, height = math.prod(x.shape[:-1]), where[1][-1]
        out = spmm(values, kernels.by_feature(x, tokens), *where, (tokens, 1, 0, 1, 1), (height, tokens))
        return out.mT.reshape(*x.shape[:-1], height)

    return torch.vmap(transposing, tuple(dims))(values, x), 0


def _map_sampled(size: int, dims: Sequence[Any], a: Tensor, b: Tensor, *where: Any) -> tuple[Tensor, int]:
    def transposing(a: Tensor, b: Tensor) -> Tensor:
        tokens = math.prod(a.shape[:-1])
        a, b = kernels.by_feature(a, tokens), kernels.by_feature(b, tokens)
        return sampled(a, b, *where, (tokens, 1, 0, 1, 1), (where[0].shape[1],))

    return torch.vmap(transposing, tuple(dims))(a, b), 0


def _transposed(_: object, coords: Tensor, rows: Key, cols: Key) -> Callable[[Tensor, Tensor], Tensor]:
    return bound(linear, coords, cols, rows)


def _input_gradient(*arguments: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return swapped(_transposed(*arguments))


def _fake_linear(values: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], rest[-2][-1]))


_GRADIENTS = [lambda _, *where: bound(linear_sampled, *where), _input_gradient]

linear: Callable[..., Tensor] = multilinear(
    "linear(Tensor values, Tensor x, " + _WHERE, kernels.linear, _fake_linear, _GRADIENTS, _map_linear
)

linear_sampled: Callable[..., Tensor] = multilinear(
    "linear_sampled(Tensor a, Tensor b, " + _WHERE,
    kernels.linear_sampled,
    lambda a, b, coords, *_: a.new_empty(coords.shape[1]),
    transposes=[lambda _, *where: bound(linear, *where), _transposed],
    vmap=_map_sampled,
)

linear_with_bias: Callable[..., Tensor] = affine(
    "linear_with_bias(Tensor values, Tensor x, Tensor bias, " + _WHERE,
    lambda values, x, bias, coords, rows, cols: kernels.linear(values, x, coords, rows, cols, bias),
    _fake_linear,
    linear,
    _GRADIENTS,
)

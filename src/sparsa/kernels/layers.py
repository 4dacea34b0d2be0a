"""The products of a linear layer, whose dense operands are `(..., features)`: tokens first, as models hold them.

A backend may have kernels for this layout. Otherwise the operands are transposed for the general products.
"""

import math

from torch import Tensor

from sparsa.kernels import products
from sparsa.kernels.backends import index_kernels, layer_kernels
from sparsa.kernels.launching import Run, returning
from sparsa.kernels.memory import allocator, require_fit
from sparsa.kernels.plans import Key, plans_of

_LEAST_SIDE = 32  # features; fewer are hardly worth a transpose in registers
_MOST_SPARSE = 256  # elements to an entry; past it, copying a tile of tokens costs more than the entries that read it


def is_layer(nnz: int, height: int, depth: int) -> bool:
    """Whether a matrix is large and full enough for a layer's own kernels."""
    return min(height, depth) >= _LEAST_SIDE and nnz * _MOST_SPARSE >= height * depth


def by_feature(x: Tensor, tokens: int) -> Tensor:
    """`x` as `(features, tokens)`."""
    return x.reshape(tokens, x.shape[-1]).mT


def _token_count(x: Tensor, features: int) -> int:
    if x.shape[-1:] != (features,):
        raise ValueError(f"an operand of shape {tuple(x.shape)} should have {features} features")
    return math.prod(x.shape[:-1])


def linear(values: Tensor, x: Tensor, coords: Tensor, rows: Key, cols: Key, bias: Tensor | None = None) -> Run:
    """`out[..., rows(e)] = Σ values[e] * x[..., cols(e)]`, plus `bias`. If there is one, it is the last operand."""
    nnz, height, tokens, biases = coords.shape[1], rows[-1], _token_count(x, cols[-1]), [] if bias is None else [bias]
    require_fit(coords, (values, nnz), (x, tokens * cols[-1]), *[(bias, height) for bias in biases])
    if any(operand.dtype != x.dtype for operand in (values, *biases)):
        raise TypeError(f"the values and the bias must be {x.dtype}, as the input is")
    allocate = allocator(shape := (*x.shape[:-1], height), x)
    kernels = layer_kernels(x) if tokens and is_layer(nnz, height, cols[-1]) else None
    if kernels and (launch := kernels.linear(plans_of(coords), rows, cols, tokens, x.dtype, bias is not None)):
        return returning(launch, allocate, values, x, *biases)
    product = products.spmm(values, by_feature(x, tokens), coords, rows, cols, (tokens,), (height, tokens))
    contiguous = index_kernels(x).contiguous

    def transposing(values: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out = contiguous(product(values, by_feature(x, tokens)).mT)
        # Autograd would forbid writing to a view that a custom function returned.
        return (out if bias is None else out.add_(bias)).view(shape).detach()

    return transposing


def linear_sampled(a: Tensor, b: Tensor, coords: Tensor, rows: Key, cols: Key) -> Run:
    """`out[e] = Σ a[..., rows(e)] * b[..., cols(e)]`, over all tokens."""
    nnz, tokens = coords.shape[1], _token_count(a, rows[-1])
    require_fit(coords, (a, tokens * rows[-1]), (b, tokens * cols[-1]))
    if a.dtype != b.dtype:
        raise TypeError(f"the operands must have one dtype, not {a.dtype} and {b.dtype}")
    kernels = layer_kernels(a) if _token_count(b, cols[-1]) and is_layer(nnz, rows[-1], cols[-1]) else None
    if kernels and (launch := kernels.linear_sampled(plans_of(coords), rows, cols, tokens, a.dtype)):
        return returning(launch, allocator((nnz,), a), a, b)
    product = products.sampled(by_feature(a, tokens), by_feature(b, tokens), coords, rows, cols, (tokens,), (nnz,))
    return lambda a, b: product(by_feature(a, tokens), by_feature(b, tokens))

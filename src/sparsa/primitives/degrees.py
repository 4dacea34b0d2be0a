"""A graph's weights, scaled by its degrees."""

from collections.abc import Callable, Sequence

from torch import Tensor

from sparsa.kernels.backends import degree_kernels
from sparsa.kernels.memory import allocator, as_dtype, packed, require_fit, widened
from sparsa.kernels.plans import Key, plans_of
from sparsa.primitives.segments import gather, segment_sum
from sparsa.primitives.wiring import fused


def _composite(values: Tensor, coords: Tensor, rows: Key, cols: Key, is_symmetric: bool) -> Tensor:
    degrees = segment_sum(values, coords, rows)
    is_zero = degrees == 0
    degrees = degrees.masked_fill(is_zero, 1)  # or the gradient would be 0 × ∞
    scale = (degrees.rsqrt() if is_symmetric else degrees.reciprocal()).masked_fill(is_zero, 0)
    out = gather(scale, coords, rows) * values
    return out * gather(scale, coords, cols) if is_symmetric else out


def _prepare(values: Tensor, coords: Tensor, rows: Key, cols: Key, is_symmetric: bool) -> Callable[[Tensor], tuple]:
    require_fit(coords, (values, coords.shape[1]))
    plans, normalize = plans_of(coords), degree_kernels().normalize
    ids, allocate = (plans.ids(rows), plans.ids(cols) if is_symmetric else None), allocator(rows[-1:], values)
    return lambda values: (normalize(*ids, packed(values), scale := allocate()), scale)


def _gradient(
    grad: Tensor, outputs: Sequence[Tensor], _: object, values: Tensor, coords: Tensor, *where: Key
) -> list[Tensor]:
    (out, scale), (rows, cols, is_symmetric) = outputs, where
    weighted, direct = grad * out, grad * gather(scale, coords, rows)
    if not is_symmetric:
        return [direct - gather(scale * segment_sum(weighted, coords, rows), coords, rows)]
    of_degrees = scale.square() * (segment_sum(weighted, coords, rows) + segment_sum(weighted, coords, cols)) / 2
    return [direct * gather(scale, coords, cols) - gather(of_degrees, coords, rows)]


_in_one_kernel = fused(
    "normalized(Tensor values, Tensor coords, SymInt[] rows, SymInt[] cols, bool is_symmetric) -> (Tensor, Tensor)",
    _prepare,
    lambda values, coords, rows, *_: (values.new_empty(values.shape), values.new_empty(rows[-1])),
    composite=_composite,
    backward=_gradient,
)


def normalized(values: Tensor, coords: Tensor, rows: Key, cols: Key, is_symmetric: bool) -> Tensor:
    """`values / d[row]`, or `values / sqrt(d[row] * d[col])`, where `d` sums each row. A degree of 0 gives 0."""
    is_fused = values.is_cpu and values.ndim == 1 and values.is_floating_point() and values.numel() > 0
    wide = widened(values)
    return as_dtype((_in_one_kernel if is_fused else _composite)(wide, coords, rows, cols, is_symmetric), values.dtype)

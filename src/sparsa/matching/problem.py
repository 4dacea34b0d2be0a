"""A batch of quadratic assignment problems, as every solver sees it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsa.arguments import as_shape, as_tensor, broadcast
from sparsa.entries import check_dense, check_matrix, check_sparse
from sparsa.kernels.memory import accumulator, as_dtype
from sparsa.kernels.records import Sizes
from sparsa.matching.extents import Count, counts_of, extents_of, filled
from sparsa.matching.scores import result_dtype
from sparsa.ops.convert.storage import unblocked
from sparsa.primitives import bound, gather, spmm
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import unwrapped


def _padded_shape(K: SparseTensor, n1: Count, n2: Count, shape: Sequence[int] | None) -> tuple[int, ...]:
    check_sparse(K)
    check_matrix(K, "a matching solver")
    if K.dense_dim:
        raise ValueError(f"K must hold one number for each entry, not {tuple(K.dense_shape)}: sum its channels")
    *batch, height, width = K.shape
    if shape is None:
        counts = (("n1", n1), ("n2", n2))
        shape = [n if isinstance(n, int) else max(counts_of(n, batch, name), default=0) for name, n in counts]
    if len(shape := as_shape(shape)) != 2 or not height == width == math.prod(shape):
        raise ValueError(
            f"K of shape {tuple(K.shape)} does not pair graphs of sizes {shape}: it must end in n1 * n2 twice. "
            "If the graphs are padded past the largest, pass the padded sizes as shape="
        )
    return (*batch, *shape)


class Problem:
    """Maximise `x @ K @ x` over assignments. Iterates are `(items, n1, n2)`, in float32 or float64.

    The solvers need affinities that are not negative. Adding one number to all of `K` adds the same to the score of
    every assignment, so an item with negative ones is lifted, with no entry stored for that.
    """

    def __init__(self, K: SparseTensor, n1: Count, n2: Count, shape: Sequence[int] | None) -> None:
        self.shape = _padded_shape(K, n1, n2, shape)
        self.extents, self.dtype = extents_of(self.shape, n1, n2), result_dtype(K.dtype, "K")
        self.padding = self.extents.padding(K.device)
        K = unblocked(K.coalesce() if K.dtype != self.dtype else K)  # repeats add up in their own type
        coords, keys = K.pattern.raw_coords, K.pattern.line_keys()
        self.values = as_dtype(K.values, accumulator(self.dtype))
        if self.padding is not None:
            in_rows, in_cols = (gather(self.padding.flatten(), coords, key) for key in keys)
            self.values = self.values.masked_fill(in_rows | in_cols, 0)
        self.lift = self._lift(K.with_values(self.values)) if K.nnz else None
        self.product = bound(spmm, coords, *keys, tuple(Sizes(1)), self.extents.shape)

    def _lift(self, K: SparseTensor) -> Tensor | None:
        least, greatest = map(float, torch.aminmax(unwrapped(K.values.detach())))
        if not -math.inf < least <= greatest < math.inf:
            raise ValueError("K holds NaN or an infinity: to discourage a pair, give it a low finite node score")
        return K.amin((-2, -1)).clamp(max=0).neg().view(-1, 1, 1) if least < 0 else None

    def __call__(self, x: Tensor) -> Tensor:
        """`K @ x`."""
        product = self.product(self.values, x)
        if self.lift is None:
            return product
        # Rounding may leave the sum just under zero.
        return filled((product + self.lift * x.sum((1, 2), keepdim=True)).clamp(min=0), self.padding, 0)

    def first_iterate(self, start: Tensor | None) -> Tensor:
        """`start`, or else shares of 1 that are equal for all pairs."""
        if start is None:
            shares = [1 / max(rows * cols, 1) for rows, cols in zip(self.extents.rows, self.extents.cols)]
            x = self.values.new_tensor(shares).view(-1, 1, 1).expand(self.extents.shape)
            return filled(x, self.padding, 0).contiguous()
        check_dense(start := as_tensor(start, "start"), "start", self.values.device)
        result_dtype(start.dtype, "start")
        if broadcast(start.shape, self.shape) != self.shape:
            raise ValueError(f"start must have the result's shape {self.shape}, not {tuple(start.shape)}")
        x = filled(start.to(self.values.dtype).expand(self.shape).reshape(self.extents.shape), self.padding, 0)
        occupied = sum(rows * cols > 0 for rows, cols in zip(self.extents.rows, self.extents.cols))
        if not ((x >= 0) & (x < math.inf)).all() or x.flatten(1).any(1).sum() < occupied:
            raise ValueError("start must be finite, not negative and not all zero, as the result of a solver is")
        return x.contiguous()

    def result(self, x: Tensor) -> Tensor:
        """An iterate in the caller's shape and type."""
        return as_dtype(x.reshape(self.shape), self.dtype)

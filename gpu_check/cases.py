"""Public calls that between them launch every GPU kernel, at the extremes of its tiles and types."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import sparsa

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
ROWS, COLS = -1, -2  # in an operand's shape, the sizes of the matrix


def skewed(small: bool) -> sparsa.Pattern:
    """Unsorted, with repeats, empty rows, and a row and a column long enough to be cut (twice, unless `small`)."""
    rows, cols, nnz, longest = (12, 10, 20, 70) if small else (3000, 2000, 50_000, 70_000)
    indices = torch.stack([torch.randint(size, (nnz + 2 * longest,)) for size in (rows // 2, cols)])
    indices[0, :longest], indices[1, longest : 2 * longest] = 2, 3
    indices[0] *= 2
    return sparsa.Pattern(indices[:, torch.randperm(indices.shape[1])], (rows, cols))


def tall(small: bool) -> sparsa.Pattern:
    """A few columns, of which one is full."""
    stored = torch.rand(150 if small else 200_000, 4) < torch.tensor([1, 0.5, 0.1, 0.01])
    return sparsa.Pattern(stored.nonzero().T, stored.shape)


def blocks(height: int, depth: int) -> Callable[[bool], sparsa.Pattern]:
    """A lower triangle of blocks."""

    def pattern(small: bool) -> sparsa.Pattern:
        side = 2 if small else 5
        return sparsa.Pattern(torch.tril_indices(side, side), (side * height, side * depth), (height, depth))

    return pattern


class Case(NamedTuple):
    """A function of a sparse tensor and of dense ones with the given shapes."""

    function: Callable[..., Tensor]
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...] = ()
    pattern: Callable[[bool], sparsa.Pattern] = skewed
    channels: tuple[int, ...] = ()
    picks_entries: bool = False  # its backward pass uses the forward's output as indices
    is_coarse: bool = False  # its inputs have four bits, so that products are exact and tie alike in every type
    allows_tf32: bool = False

    def inputs(self, small: bool) -> tuple[sparsa.Pattern, list[Tensor]]:
        """A seeded pattern, its values and the dense operands, on the CPU."""
        torch.manual_seed(0)
        pattern = self.pattern(small)
        sizes = {ROWS: pattern.shape[0], COLS: pattern.shape[1]}
        shapes = [(pattern.nnz, *(pattern.blocksize or ()), *self.channels), *self.shapes]
        spread = 1 if self.dtype.is_floating_point or self.dtype.is_complex else 3
        numbers = [spread * torch.randn([sizes.get(n, n) for n in shape]) for shape in shapes]
        return pattern, [(x.to(torch.float8_e4m3fn) if self.is_coarse else x).to(self.dtype) for x in numbers]

    def on(
        self, device: torch.device | str, inputs: tuple[sparsa.Pattern, list[Tensor]], computes: bool = True
    ) -> Callable[[], list[Tensor]]:
        """A call that gives the result and its gradients. Where kernels only compile, they leave no indices to use."""
        pattern, differentiates = (
            inputs[0].to(device),
            self.dtype.is_floating_point and (computes or not self.picks_entries),
        )
        leaves = [x.to(device, copy=True).requires_grad_(differentiates) for x in inputs[1]]

        def call() -> list[Tensor]:
            torch.backends.cuda.matmul.fp32_precision = "tf32" if self.allows_tf32 else "ieee"
            out = self.function(sparsa.SparseTensor(pattern, leaves[0]), *leaves[1:])
            if not differentiates:
                return [out]
            weights = (torch.arange(out.numel(), device=out.device) % 7 - 3).view(out.shape).to(out.dtype) / 4
            return [out.detach(), *torch.autograd.grad(out, leaves, weights, materialize_grads=True)]

        return call


def _product(dtype: torch.dtype, width: int, pattern: Callable[[bool], sparsa.Pattern] = skewed) -> Case:
    return Case(sparsa.matmul, dtype, ((COLS, width),), pattern)


def _attention(dtype: torch.dtype, width: int, pattern: Callable[[bool], sparsa.Pattern] = skewed) -> Case:
    return Case(sparsa.attention, dtype, ((ROWS, 2, width), (COLS, 2, width), (COLS, 2, width)), pattern)


def _gram(dtype: torch.dtype, channels: tuple[int, ...] = ()) -> Case:
    product = sparsa.bspspmm if channels else sparsa.matmul
    return Case(lambda A: product(A.T, A).values, dtype, pattern=tall, channels=channels)


def _scored(A: sparsa.SparseTensor, q: Tensor, k: Tensor, weight: Tensor) -> Tensor:
    """Sums within a head, a shared weight, and a narrow linear layer of the entries' values."""

    def message(q_i: Tensor, k_j: Tensor, ones: Tensor) -> Tensor:
        edge = torch.nn.functional.linear(A.values * ones, weight).view_as(k_j)
        return (q_i * (k_j + edge)).mean(-1, keepdim=True).tanh() * k_j * 0.5

    return sparsa.propagate(A, message, rows=q, cols=(k, torch.ones_like(k[:, 0, :1])))


def _extreme(A: sparsa.SparseTensor, x: Tensor) -> Tensor:
    return sparsa.propagate(A, lambda x_j: x_j * A.values[:, None], cols=x, reduce="max")


CASES = {
    "product, float32 × 128": _product(SINGLE, 128),
    "product, float32 × 1": _product(SINGLE, 1),
    "product, bfloat16 × 37": _product(BRAIN, 37),
    "product, float64 × 32": _product(DOUBLE, 32),
    "product, int32 × 16": _product(torch.int32, 16),
    "product, bool × 16": _product(torch.bool, 16),
    "product by channel, float16": Case(sparsa.bspmm, HALF, ((COLS, 7, 4),), channels=(4,)),
    "maximum, float32": Case(
        lambda A, x: sparsa.spmm(A, x, "max"), SINGLE, ((COLS, 33),), picks_entries=True, is_coarse=True
    ),
    "message, float32": Case(_scored, SINGLE, ((ROWS, 4, 12), (COLS, 4, 12), (48, 8)), channels=(8,)),
    "message maximum, bfloat16": Case(_extreme, BRAIN, ((COLS, 33),), is_coarse=True),
    "softmax, float32": Case(lambda A: A.softmax(1).values, SINGLE),
    "attention, float32 × 32": _attention(SINGLE, 32),
    "attention, bfloat16 × 128": _attention(BRAIN, 128),
    "tall product, float32": _gram(SINGLE),
    "tall product by channel, float64": _gram(DOUBLE, (16,)),
    "tall product, int64": _gram(torch.int64),
    "blocks of 16, float32 × 16": _product(SINGLE, 16, blocks(16, 16)),
    "blocks of 128, float32 × 128": _product(SINGLE, 128, blocks(128, 128)),
    "blocks of 128, TF32 × 128": _product(SINGLE, 128, blocks(128, 128))._replace(allows_tf32=True),
    "blocks of 128, bfloat16 × 128": _product(BRAIN, 128, blocks(128, 128)),
    "blocks of 64, float64 × 64": _product(DOUBLE, 64, blocks(64, 64)),
    "block attention of 6 by 24, float16 × 20": _attention(HALF, 20, blocks(6, 24)),
    "block attention of 40, float32 × 32": _attention(SINGLE, 32, blocks(40, 40)),
    "block attention of 64, float32 × 128": _attention(SINGLE, 128, blocks(64, 64)),
    "block attention of 64, TF32 × 64": _attention(SINGLE, 64, blocks(64, 64))._replace(allows_tf32=True),
    "block attention of 128, float16 × 128": _attention(HALF, 128, blocks(128, 128)),
    "block attention of 128, bfloat16 × 64": _attention(BRAIN, 64, blocks(128, 128)),
}

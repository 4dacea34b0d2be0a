"""Launching Triton kernels, and the steps that they share."""

import contextlib
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns that its default will change


def kernel(function: Callable[..., None]) -> triton.JITFunction:
    """`triton.jit`, but blind to a pattern's sizes and addresses, so that a new one compiles nothing."""
    return triton.jit(
        function,
        do_not_specialize=["count", "nnz", "row_count", "col_count"],
        do_not_specialize_on_alignment=["indptr", "cols", "order", "owners", "a_cols", "b_cols", "c_cols", "c_rows"],
    )


def _selected(device: torch.device) -> contextlib.AbstractContextManager:
    """Triton launches on the current device, wherever the operands are."""
    is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_elsewhere else contextlib.nullcontext()


def launch(
    kernel: triton.JITFunction, programs: int, device: torch.device, *arguments: object, **named: object
) -> None:
    """Run `programs` instances of `kernel`. The grid is flat, as only its first axis may exceed 65,535."""
    with _selected(device):
        kernel[(programs,)](*arguments, **_OPTIONS | named)


class Bound:
    """`launch` with all but the kernel's leading operands fixed.

    Triton's own search for the compiled code reads every argument, and takes longer than a small kernel runs. Of the
    operands only the types and the alignment matter, so the code is kept by those.
    """

    def __init__(self, kernel: triton.JITFunction, programs: int, device: torch.device, **fixed: object) -> None:
        self.kernel, self.grid, self.device, self.fixed = kernel, (programs, 1, 1), device, fixed
        self.trailing = [fixed[name] for name in kernel.arg_names if name in fixed]
        self.compiled: dict[tuple, Callable[..., None]] = {}

    def __call__(self, *operands: Tensor | None) -> None:
        key = tuple([None if x is None else (x.dtype, x.data_ptr() % 16 == 0) for x in operands])
        with _selected(self.device):
            if key in self.compiled:
                self.compiled[key](*operands, *self.trailing)
            elif code := self.kernel[self.grid](*operands, **self.fixed, **_OPTIONS):  # the interpreter has none
                self.compiled[key] = code[self.grid]


def sum_type(dtype: torch.dtype) -> tl.dtype:
    """The Triton type in which sums of `dtype` are taken."""
    return tl.float64 if dtype == torch.float64 else tl.float32 if dtype.is_floating_point else tl.int64


def padded(size: int, least: int = 1, most: int = 1 << 20) -> int:
    """The power of two that covers `size`, within bounds."""
    return min(max(1 << (size - 1).bit_length(), least), most)


def tiles(size: int, tile: int) -> int:
    """How many tiles cover `size`."""
    return -(-size // tile)


@triton.jit
def split_grid(count: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first of this program's items, out of `count`, and its place on the grid's outer axis."""
    program, blocks = tl.program_id(0), tl.cdiv(count, TILE)
    return (program % blocks).to(tl.int64) * TILE, (program // blocks).to(tl.int64)


@triton.jit
def load_pieces(
    starts: tl.tensor, lengths: tl.tensor, piece: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The first slot and the length of each piece. One that does not exist has length -1."""
    return tl.load(starts + piece, piece < count, 0), tl.load(lengths + piece, piece < count, -1).to(tl.int32)


@triton.jit
def through(table: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`table[index]` in 64 bits, where `None` is the identity."""
    if table is not None:
        index = tl.load(table + index, mask, 0)
    return index.to(tl.int64)


@triton.jit
def store_pieces(
    out: tl.tensor,
    scratch: tl.tensor,
    target: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    result: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Write whole rows to `out`, and the parts of cut rows to `scratch`."""
    target = target.to(tl.int64)
    if scratch is not None:
        tl.store(scratch + (-1 - target) * stride + column, result.to(scratch.dtype.element_ty), mask & (target < 0))
        mask = mask & (target >= 0)
    tl.store(out + target * stride + column, result.to(out.dtype.element_ty), mask)

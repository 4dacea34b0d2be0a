"""Launching Triton kernels, and the schedule of rows that they share."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparsa.kernels.compressed import Pieces, Rows, cut
from sparsa.kernels.memory import accumulator, empty
from sparsa.torch_internals import cuda_allows_tf32


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of `kernel`. The grid is flat, as only its first axis may exceed 65,535."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[(programs,)](*arguments, **constants)
    else:
        kernel[(programs,)](*arguments, **constants)


def sum_type(dtype: torch.dtype) -> Any:
    """The Triton type in which sums of `dtype` are taken."""
    return tl.float64 if dtype == torch.float64 else tl.float32


def dot_precision(dtype: torch.dtype) -> str:
    """TF32 only where torch's own setting allows it."""
    return "tf32" if dtype == torch.float32 and cuda_allows_tf32() else "ieee"


def padded(size: int, least: int = 1, most: int = 1 << 20) -> int:
    """The power of two that covers `size`, within bounds."""
    return min(max(1 << (size - 1).bit_length(), least), most)


def pieces_of(rows: Rows) -> Pieces:
    """Rows cut short enough that no program outlasts the others; shorter still when there is little work."""
    return rows.kept(cut, 64 if rows.nnz < 2_000_000 else 128)


class Schedule(NamedTuple):
    """Pieces, longest first: those that share a program then take equally long."""

    starts: Tensor
    lengths: Tensor
    targets: Tensor
    owners: Tensor
    count: int  # type: ignore[assignment]


def _schedule(rows: Rows, targets: Tensor | None, parents: Tensor | None) -> Schedule:
    lengths, order = rows.lengths.sort(descending=True, stable=True)
    targets = order if targets is None else targets[order]
    owners = targets if parents is None else torch.where(targets < 0, parents[(~targets).clamp(min=0)], targets)
    return Schedule(rows.indptr[order], lengths.int(), targets, owners, rows.count)


def schedule(pieces: Pieces) -> Schedule:
    """The order in which programs take `pieces`."""
    return pieces.rows.kept(_schedule, pieces.targets, pieces.parents)


def scratch_for(pieces: Pieces, width: int, like: Tensor, dtype: torch.dtype | None = None) -> Any:
    """Room for the partial results of cut rows, if there are any."""
    return None if pieces.rest is None else empty((pieces.rest.rows.nnz, width), like, dtype or accumulator(like.dtype))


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
    if scratch is not None:
        tl.store(scratch + (-1 - target) * stride + column, result, mask & (target < 0))
        mask = mask & (target >= 0)
    tl.store(out + target * stride + column, result.to(out.dtype.element_ty), mask)

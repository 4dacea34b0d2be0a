"""Checks of compressed arrays. Reading a number costs nothing here, so they are several plain steps."""

from torch import Tensor

from sparsa.kernels import reference
from sparsa.kernels.cpu.coordinates import copy_checked, ordering
from sparsa.kernels.records import OUTSIDE, UNSORTED


def copy_pointers(indptr: Tensor, count: int, out: Tensor) -> bool:
    """Copy rows of pointers to `out`, and say whether each runs from 0 to `count` and never decreases."""
    if indptr.shape[0] != 1:
        return reference.copy_pointers(indptr, count, out)
    return copy_checked(indptr, [count + 1], out) > UNSORTED and (int(out[0, 0]), int(out[0, -1])) == (0, count)


def append_checked(indices: Tensor, size: int, coords: Tensor) -> int:
    """Copy a row of `indices` to the last row of `coords`. Gives the `ordering` of `coords`, or `OUTSIDE`."""
    return OUTSIDE if copy_checked(indices, [size], coords[-1:]) == OUTSIDE else ordering(coords)

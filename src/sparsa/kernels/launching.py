"""The last step of a prepared call: lay the operands out, allocate, launch."""

from collections.abc import Callable

from torch import Tensor

from sparsa.kernels.backends import index_kernels
from sparsa.kernels.memory import is_packed
from sparsa.kernels.records import Launch

Run = Callable[..., Tensor]  # of operands with the shapes, strides and types of those that it was prepared for


def returning(launch: Launch, allocate: Callable[[], Tensor], *like: Tensor) -> Run:
    """`launch(*operands, out)` as a function of the operands. If those in `like` need packing, so will they."""

    def run(*operands: Tensor) -> Tensor:
        launch(*operands, out := allocate())
        return out

    if all(map(is_packed, like)):
        return run
    contiguous = index_kernels(like[0]).contiguous
    return lambda *operands: run(*map(contiguous, operands))

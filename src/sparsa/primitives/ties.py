"""The gradient of an extreme, which the values that tie for it share."""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.kernels.memory import accumulator
from sparsa.kernels.messages.expression import (
    ENTRY,
    PROGRAMS_KEPT,
    ROW,
    Output,
    Program,
    Shape,
    Term,
    apply,
    equal,
    program_of,
    summed,
    where,
)
from sparsa.kernels.messages.passes import Where
from sparsa.kernels.plans import Key
from sparsa.primitives.calls import bound
from sparsa.primitives.messages import Call, fused, is_fusable
from sparsa.primitives.segments import gather, segment_sum
from sparsa.torch_internals import nothing_intercepts


@functools.lru_cache(PROGRAMS_KEPT)
def _program(inner: Shape, kept: Shape, wide: torch.dtype) -> Program:
    values = Term("input", (), inner, (0, ENTRY))
    ties = equal(values, Term("input", (), kept, (1, ROW)))
    fixed = apply("detach", where(apply("abs", values) < torch.inf, values, 0))
    roots = [summed(ties, kept), summed(where(ties, values - fixed, 0), kept)]
    return program_of(roots, [Output(ROW, wide)] * 2, wide)


def tied(coords: Tensor, key: Key) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """From values and each segment's `best`: how many equal it, and a zero that has the gradient of their sum.

    Both are also summed over the dimensions in which `best` has size 1. Where `best` is infinite, so is the zero.
    """
    at_entries, add = bound(gather, coords, key), bound(segment_sum, coords, key)
    reference = None if torch.compiler.is_compiling() else weakref.ref(coords)  # the coordinates keep the result

    def run(values: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        wide = accumulator(values.dtype)
        if reference is not None and not torch.compiler.is_compiling() and nothing_intercepts() and is_fusable(values):
            program = _program(tuple(values.shape[1:]), tuple(best.shape[1:]), wide)
            count, change = fused(Call(program, Where(reference(), key, key), (), [best.shape] * 2), values, best)  # type: ignore[arg-type]
            return count.detach(), change
        tops, shape = at_entries(best), (values.shape[0], *best.shape[1:])
        ties = values == tops
        change = torch.where(ties, values - tops.nan_to_num(0, 0, 0), 0)
        return add(ties.to(wide).sum_to_size(shape)), add(change.to(wide).sum_to_size(shape))

    return run

"""The random draws that negative samples are made of."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsa.kernels.compressed import Rows
from sparsa.kernels.randomness import random_below, random_word


def _positions(vector: Tensor) -> Tensor:
    return torch.arange(len(vector), device=vector.device)


def integers(bound: int, seed: int, out: Tensor) -> None:
    """Fill `out` with uniform integers in `range(bound)`."""
    out.copy_(random_below(seed, _positions(out), bound))


def permutation(seed: int, out: Tensor) -> None:
    """Fill `out` with its own positions, in a random order."""
    out.copy_(random_word(seed, _positions(out)).argsort())


def leading_slots(rows: Rows, given: Tensor, holds: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """For each of the `given` rows, at how many slots `holds(column, place in the row)`. Those must come first."""
    assert rows.cols is not None
    starts, lengths, passed = rows.indptr[given].long(), rows.lengths[given], torch.zeros_like(given, dtype=torch.int64)
    for bit in reversed(range(rows.longest.bit_length())):
        place = passed + (1 << bit) - 1
        passed += ((place < lengths) & holds(rows.cols[(starts + place).clamp(max=rows.nnz - 1)], place)) * (1 << bit)
    return passed


def unstored_columns(rows: Rows, given: Tensor, seed: int) -> Tensor:
    """For each of the `given` rows, a uniform column that it does not store, or -1. A row's columns must increase."""
    free = rows.col_count - rows.lengths[given].long()
    ranks = random_below(seed, _positions(given), free)
    passed = leading_slots(rows, given, lambda cols, place: cols - place <= ranks)
    return (ranks + passed).masked_fill_(free == 0, -1)

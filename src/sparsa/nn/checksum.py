"""The one trace of a pattern among a module's buffers.

Torch treats buffers as numbers: it averages, casts, stacks and swaps them. So a pattern is no buffer. Its checksum is,
as 32 signs, which no average or cast changes. When values travel to another module with their buffers, it travels
too, and says which pattern they belong to.
"""

from __future__ import annotations

import weakref
import zlib

import numpy as np
import torch
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.torch_internals import structural

BITS = 32
_alive: weakref.WeakSet[Signed] = weakref.WeakSet()


@structural
def checksum_of(pattern: Pattern) -> int:
    """The CRC-32 of the block size, the shape and the indices, as little-endian int64."""
    checksum = 0
    for numbers in ((*(pattern.blocksize or (0, 0)), *pattern.shape), *pattern.columns().cpu().numpy()):
        checksum = zlib.crc32(np.ascontiguousarray(numbers, "<i8").data, checksum)
    return checksum


@structural
def checksums_in(signs: Tensor) -> set[int]:
    """What a buffer says. There may be several under `torch.vmap`, which maps over stacked modules."""
    rows = torch.func.debug_unwrap(signs).real.reshape(-1, BITS).tolist()
    return {sum(1 << bit for bit, sign in enumerate(row) if sign > 0) for row in rows}


class Signed:
    """A pattern with its checksum, by which it can be found for as long as a module holds it."""

    def __init__(self, pattern: Pattern, checksum: int | None = None) -> None:
        self.pattern, self.checksum = pattern, checksum_of(pattern) if checksum is None else checksum
        _alive.add(self)

    def __reduce__(self) -> tuple:
        return Signed, (self.pattern, self.checksum)

    def to(self, device: torch.device) -> Signed:
        """On `device`. The meta device would lose the positions, so there they stay where they are."""
        is_there = device == self.pattern.device or device.type == "meta"
        return self if is_there else Signed(self.pattern.to(device), self.checksum)

    @structural
    def signs(self, device: torch.device) -> Tensor:
        """The checksum as a buffer, the lowest bit first."""
        return torch.tensor([1.0 if self.checksum >> bit & 1 else -1.0 for bit in range(BITS)], device=device)

    def or_named_by(self, signs: Tensor) -> Signed:
        """This pattern, or the other one that `signs` name."""
        checksum, *others = checksums_in(signs)
        if others:
            raise ValueError(
                "vmap cannot map over modules with different patterns: "
                "stack their tensors with sparsa.stack, and map over that with sparsa.vmap"
            )
        found = self if checksum == self.checksum else next((s for s in list(_alive) if s.checksum == checksum), None)
        if found is None:
            raise ValueError(
                "these values were copied from a module with another pattern, but the pattern was not: "
                "pass that module's state dict to load_state_dict"
            )
        return found

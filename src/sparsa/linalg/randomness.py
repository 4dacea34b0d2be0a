"""Starting vectors that are in general position, and the same on every call."""

import torch
from torch import Tensor


def fixed_random(rows: int, columns: int, like: Tensor, seed: int = 0) -> Tensor:
    """Numbers between -1 and 1, with the dtype and device of `like`. Torch's own seed is left alone."""
    numbers = torch.empty(rows, columns, dtype=like.dtype, device="cpu")
    return numbers.uniform_(-1, 1, generator=torch.Generator("cpu").manual_seed(0x5BA25A + seed)).to(like.device)

"""Finding the nodes that lack a loop."""

import torch
from torch import Tensor

from sparsa.kernels.memory import empty


def loopless(rows: Tensor, cols: Tensor, count: int) -> Tensor:
    """Those of `count` nodes that no entry joins to themselves, in order."""
    lacks_loop = empty((count + 1,), rows, torch.bool).fill_(True)
    return lacks_loop.index_fill_(0, rows.long().masked_fill(rows != cols, count), False)[:-1].nonzero()[:, 0].to(rows)

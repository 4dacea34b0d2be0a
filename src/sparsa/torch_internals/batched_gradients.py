"""The older `vmap` behind `is_grads_batched` and `torch.autograd.functional`, which ignores custom rules."""

from collections.abc import Callable

import torch
from torch import Tensor

_LEVELS = 64
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor


def over_batch(function: Callable[[Tensor], Tensor], gradient: Tensor, dim: int) -> Tensor:
    """`function` of all the items of a batched gradient, which it takes and gives along `dim`."""
    for level in range(1, _LEVELS):
        whole = torch._remove_batch_dim(gradient, level, 0, dim)  # size 0 unless it is batched at this level
        if whole.shape[dim]:
            break
    return torch._add_batch_dim(function(whole), dim, level)

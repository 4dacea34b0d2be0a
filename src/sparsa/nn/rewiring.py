"""Carrying numbers from the entries of one pattern to those of another."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.primitives.indices import numbered, offsets_of
from sparsa.torch_internals import pytree
from sparsa.torch_internals.surgery import forget_history


class Moves(NamedTuple):
    """Old entry `sources[k]` becomes new entry `targets[k]`. Repeats that are left over have `spare_*` instead."""

    sources: Tensor
    targets: Tensor
    spare_sources: Tensor
    spare_targets: Tensor
    nnz: int

    def carry(self, old: Tensor, fill: int = 0) -> Tensor:
        """What each entry that stays had, and `fill` for the new ones."""
        new = old.new_full((self.nnz, *old.shape[1:]), fill)
        return new.index_copy_(0, self.targets.to(old.device), old.index_select(0, self.sources.to(old.device)))

    def carry_sums(self, old: Tensor, fill: int = 0) -> Tensor:
        """`carry`, but a position that loses some of its repeats keeps their sum."""
        return self.carry(old, fill).index_put_((self.spare_targets,), old[self.spare_sources], accumulate=True)


def moves_between(old: Pattern, new: Pattern) -> Moves:
    """The n-th repeat of a position becomes its n-th repeat."""
    distinct, ids = numbered([old.columns(), new.columns()], old.grid)
    old_counts, new_counts = (torch.bincount(each, minlength=distinct.shape[1]) for each in ids)
    positions, sources = ids[0].long().sort(stable=True)
    ranks, room = torch.arange(old.nnz, device=old.device) - offsets_of(old_counts)[positions], new_counts[positions]
    slots = offsets_of(new_counts)[positions] + torch.minimum(ranks, room - 1)
    order, stays, is_spare = ids[1].argsort(stable=True), ranks < room, (ranks >= room) & (room > 0)
    return Moves(sources[stays], order[slots[stays]], sources[is_spare], order[slots[is_spare]], new.nnz)


def check_optimizer(optimizer: torch.optim.Optimizer, values: Tensor) -> None:
    """Refuse an optimizer that cannot be the one that trains `values`."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if values.requires_grad and not _holds(optimizer, values):
        raise ValueError("the optimizer does not hold this parameter's values: build it after sparsify or load_sparse")


def _holds(optimizer: torch.optim.Optimizer, values: Tensor) -> bool:
    return any(each is values for group in optimizer.param_groups for each in group["params"])


def carry_state(optimizer: torch.optim.Optimizer, values: Tensor, moves: Moves) -> None:
    """Move what `optimizer` keeps for each entry of `values`, which are still the old ones."""

    def carried(state: Tensor) -> Tensor:
        return moves.carry(state) if state.ndim == values.ndim and len(state) == len(values) else state

    if isinstance(optimizer, torch.optim.LBFGS) and _holds(optimizer, values):
        forget_history(optimizer)
    elif values in optimizer.state:
        optimizer.state[values] = pytree.tree_map_only(Tensor, carried, optimizer.state[values])

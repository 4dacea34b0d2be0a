"""Stand-ins read their operands late, so whatever writes to a tensor first computes those that read it.

Version counters would not do: inference tensors have none, and a write through `.data` passes them by.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sparsa.kernels.messages.expression import in_order
from sparsa.messages.stand_in import StandIn, settle
from sparsa.torch_internals import is_plain

if TYPE_CHECKING:
    from sparsa.messages.edges import Edges

_OPERATORS = frozenset(
    f"__{name}__"
    for name in "set setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()
)
_KEEP_STATISTICS = (functional.batch_norm, functional.instance_norm)


def written_by(function: Callable, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call of a torch function may write to."""
    name = getattr(function, "__name__", "").partition(".")[0]  # an overload is named like "add_.Tensor"
    if (name[-1:] == "_" and name[-2:] != "__") or name in _OPERATORS or kwargs.get("inplace"):
        targets = (args or tuple(kwargs.values()) or (None,))[0]
    elif function in _KEEP_STATISTICS:
        targets = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
    elif (targets := kwargs.get("out")) is None:
        return []
    return [x for x in (targets if isinstance(targets, (tuple, list)) else [targets]) if isinstance(x, Tensor)]


def shares_memory(x: Tensor, target: Tensor) -> bool:
    """Whether a write to `target` may change the dense tensor `x`."""
    memory = target.root().value if isinstance(target, StandIn) else target
    if memory is None or not is_plain(memory) or memory.layout != torch.strided:
        return False
    return x.untyped_storage() is memory.untyped_storage()


def before_write(edges: Edges, target: Tensor) -> None:
    """Compute the stand-ins that read `target`, as plain torch would have done by now."""
    if isinstance(target, StandIn) and target.root().value is None:
        return
    for waiting in edges.alive():
        if any([term.op == "input" and shares_memory(term.detail.tensor, target) for term in in_order([waiting.term])]):
            settle(waiting, "a write to its operand")


class WatchingWrites(TorchFunctionMode):
    """Calls `before_write` for the code that runs within it."""

    def __init__(self, edges: Edges) -> None:
        self.edges = edges

    def __torch_function__(self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        for target in written_by(function, args, kwargs or {}):
            before_write(self.edges, target)
        return function(*args, **(kwargs or {}))

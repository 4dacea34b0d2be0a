"""Where torch takes every buffer for a real tensor, and fails deep inside on anything else."""

import functools
import pkgutil
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves

from sparsa.torch_internals.dynamo_import import when_dynamo_loads

# The owner and name of the first function that fails, and what the user asked for.
ENTRANCES = [
    ("torch.distributed", "_broadcast_coalesced", "DistributedDataParallel"),
    ("torch.optim.swa_utils", "_group_tensors_by_device_and_dtype", "AveragedModel(use_buffers=True)"),
    ("torch._subclasses.fake_tensor:FakeTensorMode", "from_tensor", "torch.export"),
]


def _refusing(function: Callable, cls: type, message: str) -> Callable:
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        try:
            return function(*args, **kwargs)
        except (TypeError, AttributeError):
            if any(isinstance(leaf, cls) for leaf in tree_leaves(args, lambda node: isinstance(node, cls))):
                raise TypeError(message) from None
            raise

    return call


def _leave_unmarked(cls: type) -> None:
    """Dynamo notes that each buffer's address is fixed. Spared that, it traces this one as any other object."""
    from torch._dynamo.variables.builder import VariableBuilder

    mark = VariableBuilder.mark_static_input

    @functools.wraps(mark)
    def mark_tensors(self: VariableBuilder, value: torch.Tensor, guard: bool) -> None:
        if not isinstance(value, cls):
            mark(self, value, guard)

    VariableBuilder.mark_static_input = mark_tensors  # type: ignore[method-assign]


def explain_limits_of(cls: type, mend: str) -> Callable[[torch.nn.Module, str, object], None]:
    """A hook for new buffers. From the first one of `cls` on, what cannot take it says so, and names the `mend`."""

    @functools.cache
    def install() -> None:
        when_dynamo_loads(lambda: _leave_unmarked(cls))
        for path, name, user in ENTRANCES:
            if function := getattr(owner := pkgutil.resolve_name(path), name, None):  # some builds cannot distribute
                setattr(owner, name, _refusing(function, cls, f"{user} cannot take a {cls.__name__} buffer: {mend}"))

    def hook(module: torch.nn.Module, name: str, buffer: object) -> None:
        if isinstance(buffer, cls):
            install()

    return hook

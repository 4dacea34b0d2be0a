"""Private names that converted layers need. The canaries are in `tests/test_pruning.py`."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils import prune


def member(module: Module, name: str) -> Any:
    """`getattr` for a parameter, a buffer or a child, in a fifth of the time: Python's own lookup fails first."""
    if name in module._parameters:
        return module._parameters[name]
    if name in module._buffers:
        return module._buffers[name]
    return module._modules[name] if name in module._modules else getattr(module, name)


def pruning_hooks(module: Module) -> dict[str, prune.BasePruningMethod]:
    """The hooks of `torch.nn.utils.prune`, by the name of the tensor that each masks."""
    hooks = module._forward_pre_hooks.values()
    return {hook._tensor_name: hook for hook in hooks if isinstance(hook, prune.BasePruningMethod)}


def drop_hook(module: Module, hook: Callable) -> None:
    """Remove a hook that runs before a call or a load, without its handle."""
    for hooks in (module._forward_pre_hooks, module._load_state_dict_pre_hooks):
        for key in [key for key, each in hooks.items() if getattr(each, "hook", each) is hook]:
            del hooks[key]


def copy_of_state(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The same tensors and versions of modules. A load writes its options among those, for later loads to find."""
    state = OrderedDict(state_dict)
    vars(state)["_metadata"] = copy.deepcopy(getattr(state_dict, "_metadata", None))
    return state


def forget_history(optimizer: torch.optim.LBFGS) -> None:
    """Start afresh. L-BFGS lays all its parameters end to end, and remembers how long that is."""
    optimizer.state.clear()
    optimizer._numel_cache = None


@contextlib.contextmanager
def undone_on_error(model: Module) -> Iterator[None]:
    """If the block raises, give each module back its class, children, tensors and hooks. Writes to tensors stay."""
    saved = [
        (module, type(module), dict(vars(module)), [(each, copy.copy(each)) for each in _registries(module)])
        for module in model.modules()
    ]
    try:
        yield
    except BaseException:
        for module, kind, attributes, registries in saved:
            module.__class__ = kind
            for table, contents in [(vars(module), attributes), *registries]:
                table.clear()
                table.update(contents)
        raise


def _registries(module: Module) -> list[dict]:
    return [
        module._parameters,
        module._buffers,
        module._modules,
        module._forward_pre_hooks,
        module._load_state_dict_pre_hooks,
    ]


def ragged_dim(nested: torch.Tensor) -> int:
    """The dimension in which the items of a jagged tensor differ."""
    return nested._ragged_idx  # type: ignore[attr-defined]

"""Private names of `torch.nn.Module`. The canary is in `tests/test_pyg.py`."""

from torch.nn.modules import module as modules


def has_hooks(module: modules.Module) -> bool:
    """Whether calling `module` would run a hook, be it its own or a global one."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or modules._has_any_global_hook())

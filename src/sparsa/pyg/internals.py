"""Every private name of PyG that sparsa uses. Each has a canary in `tests/test_pyg.py`."""

from torch_geometric.nn import MessagePassing


def argument_names(layer: MessagePassing, method: str) -> list[str]:
    """What `"propagate"` or `"edge_updater"` collects for the layer's functions, such as `x_j`."""
    return layer._user_args if method == "propagate" else layer._edge_user_args


def has_message_hooks(layer: MessagePassing) -> bool:
    """Whether a hook would be handed the layer's messages, or what they are made from."""
    return bool(
        layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
    )

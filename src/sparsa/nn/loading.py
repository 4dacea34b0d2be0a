"""A converted model's checkpoint, into a model that was built dense."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from sparsa.nn.conversion import M, convert
from sparsa.nn.dense_layers import DenseLayer, tied_groups
from sparsa.nn.weight import ConvertedWeight
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import pytree, structural
from sparsa.torch_internals.surgery import copy_of_state, pruning_hooks, undone_on_error


@structural
def load_sparse(model: M, state_dict: Mapping[str, Any], *, strict: bool = True) -> M:
    """Load a converted model's checkpoint into a freshly built dense model, in place. Build the optimizer afterwards.

    The layers that are sparse in the checkpoint become `SparseLinear`, and other tensors get back the masks that
    `torch.nn.utils.prune` gave them. A tied tensor may be saved under just one of its names, as safetensors has it.

    Args:
        model: Any module, which is also the result. It keeps its dtypes and devices, but on the meta device it takes
            the checkpoint's own tensors. If the call fails, it is unchanged.
        state_dict: From `torch.load` or `safetensors.torch.load_file`. It is not changed.
        strict: Whether to refuse missing and unexpected keys, as in `load_state_dict`.

    Examples:
        >>> saved = sparsa.nn.SparseLinear(sparsa.eye(2), bias=False).state_dict()
        >>> sparsa.nn.load_sparse(torch.nn.Linear(2, 2, bias=False), saved).weight().nnz
        2
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"expected a state dict, not {type(state_dict).__name__}: "
            "read the file with torch.load or safetensors.torch.load_file"
        )
    state = copy_of_state(state_dict)
    groups = [group for group in tied_groups(model) if any(_is_sparse(layer, state) for layer in group)]
    assign = any(parameter.is_meta for parameter in model.parameters())
    with undone_on_error(model):
        convert(model, [(group, _empty_weight(group[0])) for group in groups])
        _check_all_converted(model, state)
        _add_masks(model, state)
        own = model.state_dict(keep_vars=True)
        _name_tied_tensors(own, state, assign)
        before = model.state_dict()
        before.update(pytree.tree_map_only(Tensor, lambda each: each if is_lazy(each) else each.clone(), before))
        try:
            model.load_state_dict(state, strict=strict, assign=assign)
        except BaseException as error:  # torch has loaded whatever fitted
            model.load_state_dict(before, assign=assign)
            if hasattr(model, "save_pretrained") and state.keys() - own.keys():
                error.add_note("save_pretrained renames the keys of some models: pass it save_original_format=False")
            raise
    for module in model.modules():
        for hook in pruning_hooks(module).values():
            hook(module, ())
    return model


def _key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_sparse(layer: DenseLayer, state: dict[str, Any]) -> bool:
    return any(_key(name, "weight.values") in state for name in layer.names)


@torch.no_grad()
def _empty_weight(layer: DenseLayer) -> ConvertedWeight:
    like, _ = layer.weight_and_mask()
    pattern = Pattern(torch.empty(2, 0, dtype=torch.int64, device="cpu"), like.shape)
    A = SparseTensor(pattern, torch.empty(0, dtype=like.dtype, device="cpu"))
    weight = ConvertedWeight(A, any(source.requires_grad for source in layer.sources))
    return nn.Module.to(weight, like.device)


def _check_all_converted(model: nn.Module, state: dict[str, Any]) -> None:
    for path, module in model.named_modules(remove_duplicate=False):
        if _key(path, "weight.values") in state and isinstance(getattr(module, "weight", None), Tensor):
            raise ValueError(
                f"the checkpoint holds {_key(path, 'weight')} as sparse, but in this model its {type(module).__name__} "
                "is no plain linear layer, or is tied to one that is not: build the model as the saved one was built"
            )


def _add_masks(model: nn.Module, state: dict[str, Any]) -> None:
    """Prune what the checkpoint holds as an original and a mask."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name in dict(module.named_parameters(recurse=False)):
            if _key(path, f"{name}_mask") in state and _key(path, name) not in state:
                prune.identity(module, name)


def _name_tied_tensors(own: dict[str, Any], state: dict[str, Any], assign: bool) -> None:
    """Put what was saved under one name of a tensor under the others too."""
    names = defaultdict(list)
    for key, tensor in own.items():
        if isinstance(tensor, Tensor):
            names[id(tensor)].append(key)
    for keys in names.values():
        if len(keys) > 1 and (saved := [state[key] for key in keys if key in state]):
            if assign and isinstance(own[keys[0]], nn.Parameter) and isinstance(saved[0], Tensor):
                state.update(dict.fromkeys(keys, nn.Parameter(saved[0], False)))  # or each name gets its own
            state.update({key: saved[0] for key in keys if key not in state})

"""Whole models to sparse layers and back. A layer stays the same object, so its hooks and its places stay too."""

import numbers
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from sparsa.nn.dense_layers import DenseLayer, tied_groups
from sparsa.nn.linear import Origin, SparseLinear, become_dense, become_sparse
from sparsa.nn.parameter import SparseParameter
from sparsa.nn.weight import ConvertedWeight
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import structural
from sparsa.torch_internals.surgery import pruning_hooks, undone_on_error

M = TypeVar("M", bound=nn.Module)
_WAS_NESTING = "_nested_before_sparsify"


@structural
def sparsify(model: M, *, min_sparsity: float = 0.7, filter: Callable[[str, nn.Module], bool] | None = None) -> M:
    """Turn a model's pruned linear layers into `SparseLinear`, in place. Build the optimizer afterwards.

    It takes `torch.nn.Linear` and Hugging Face's `Conv1D`. A layer's entries are those of its mask, from
    `torch.nn.utils.prune` or a parametrization, or else its non-zeros. Tied weights stay tied, and frozen ones frozen.
    These stay dense: an all-zero weight with no mask, a weight that is tied to something that does not convert, and a
    subclass with methods of its own.

    Args:
        model: Any module, which is also the result. If the call fails, it is unchanged.
        min_sparsity: The share of a layer's weights that must be pruned, to the nearest weight.
        filter: `filter(name, layer)` says whether a layer may convert.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(10, 10), torch.nn.Linear(10, 2))
        >>> model[0].weight.data *= torch.eye(10)
        >>> [type(layer).__name__ for layer in sparsa.nn.sparsify(model)]
        ['SparseLinear', 'Linear']
    """
    if not isinstance(min_sparsity, numbers.Real):
        raise TypeError(f"min_sparsity must be a number, not {type(min_sparsity).__name__}")
    if not 0 <= min_sparsity <= 1:
        raise ValueError(f"min_sparsity is a share, from 0 to 1, not {min_sparsity}")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of a name and a layer, not {type(filter).__name__}")
    groups = [
        group
        for group in tied_groups(model)
        if filter is None or all(filter(name, layer.module) for layer in group for name in layer.names)
    ]
    weights = [_sparse_weight(group, min_sparsity) for group in groups]
    with undone_on_error(model):
        convert(model, [(group, weight) for group, weight in zip(groups, weights) if weight is not None])
    return model


@torch.no_grad()
def _sparse_weight(group: list[DenseLayer], min_sparsity: float) -> ConvertedWeight | None:
    """The one weight of some tied layers, if the rule lets them convert."""
    first, *others = group
    if first.sources[0].is_meta:
        raise ValueError(
            f"{first.names[0] or 'the model'} is on the meta device: load weights first, or use load_sparse"
        )
    weight, mask = first.weight_and_mask()
    kept = weight != 0 if mask is None else mask
    count = int(kept.count_nonzero())
    if kept.numel() - count < round(min_sparsity * kept.numel()) or (mask is None and not count):
        return None
    for other_weight, other_mask in (layer.weight_and_mask() for layer in others):
        if not torch.equal(other_weight != 0 if other_mask is None else other_mask, kept):
            return None
        if not torch.allclose(other_weight, weight, rtol=0, atol=0, equal_nan=True):
            return None
    # The entries of each output lie together, which is the order that the kernels read.
    weight, kept = (weight.T, kept.T) if first.is_transposed else (weight, kept)
    indices = kept.nonzero().T
    A = SparseTensor(Pattern(indices, weight.shape), weight[indices[0], indices[1]])
    return ConvertedWeight(A.T if first.is_transposed else A, any(each.requires_grad for each in first.sources))


def convert(model: nn.Module, weights: list[tuple[list[DenseLayer], ConvertedWeight]]) -> None:
    """Make each group of tied layers sparse, on its weight."""
    for group, weight in weights:
        for layer in group:
            first_name, _ = next(layer.module.named_parameters())
            origin = Origin(layer.kind, layer.is_transposed, is_weight_first=first_name == "weight")
            layer.drop_weight()
            become_sparse(layer.module, weight, origin)
    for encoder in model.modules():
        # Attention takes a nested batch only in its fused kernel, which needs dense weights.
        is_nesting = isinstance(encoder, nn.TransformerEncoder) and getattr(encoder, "use_nested_tensor", False)
        attentions = (each for each in encoder.modules() if isinstance(each, nn.MultiheadAttention))
        if is_nesting and any(isinstance(attention.out_proj, SparseLinear) for attention in attentions):
            vars(encoder).update({"use_nested_tensor": False, _WAS_NESTING: True})


@structural
def densify(model: M) -> M:
    """Turn every `SparseLinear` into a plain layer of its original class, in place. Build the optimizer afterwards.

    Pruned weights become zeros with no mask, as after `torch.nn.utils.prune.remove`. Tied weights stay tied, and
    frozen ones frozen. A layer that was built sparse becomes a `torch.nn.Linear`, but a subclass of yours stays.

    Args:
        model: Any module, which is also the result. If the call fails, it is unchanged.

    Examples:
        >>> sparsa.nn.densify(sparsa.nn.SparseLinear(sparsa.eye(2))).weight.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    layers = [module for module in model.modules() if type(module) is SparseLinear]
    # Under a mask from `prune`, `values` is made anew in each call, from the parameter that is tied or frozen.
    sources = {layer: next(layer.weight.parameters(), layer.weight.values) for layer in layers}
    sparse = {source: layer.weight for layer, source in sources.items()}
    dense = {source: nn.Parameter(_dense(weight), source.requires_grad) for source, weight in sparse.items()}
    with undone_on_error(model):
        for layer in layers:
            become_dense(layer, dense[sources[layer]])
            for name in pruning_hooks(layer):
                prune.remove(layer, name)
        for module in model.modules():
            if vars(module).pop(_WAS_NESTING, False):
                vars(module)["use_nested_tensor"] = True
    return model


@torch.no_grad()
def _dense(weight: SparseParameter) -> Tensor:
    return weight.values.new_empty(weight.shape) if weight.values.is_meta else weight().to_dense().contiguous()

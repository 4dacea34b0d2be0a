"""What conversion needs to know of a dense model: its linear layers, their masks, and which are tied."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparsa.entries import VALUE_DTYPES
from sparsa.torch_internals import is_plain
from sparsa.torch_internals.surgery import drop_hook, pruning_hooks

_CONV1D = "transformers.pytorch_utils", "Conv1D"  # by name, so that nothing imports transformers
_REPLACEABLE = frozenset(["reset_parameters", "extra_repr"])
_BEHAVIOUR = frozenset(["__call__", "__getattr__", "__getattribute__", "__setattr__"])


class DenseLayer(NamedTuple):
    """A linear layer that `SparseLinear` can stand for.

    Attributes:
        names: Each place at which the model holds it.
        kind: Its class, without parametrizations.
        is_transposed: Whether its weight is `(in_features, out_features)`.
        sources: The parameters from which its weight is computed.
    """

    module: nn.Module
    names: list[str]
    kind: type[nn.Module]
    is_transposed: bool
    sources: tuple[Tensor, ...]

    def weight_and_mask(self) -> tuple[Tensor, Tensor | None]:
        """The weight that a call would use, and where its mask keeps it, if it has one."""
        if parametrize.is_parametrized(self.module):
            return _parametrized_weight(self.module.get_submodule("parametrizations.weight"))
        if hook := pruning_hooks(self.module).get("weight"):  # it refreshes `weight` only in a call
            return hook.apply_mask(self.module), self.module.get_buffer("weight_mask") != 0
        return self.sources[0], None

    def drop_weight(self) -> None:
        """Remove the weight and its mask. Torch's own ways write to the tensor, and to a class that copies share."""
        if parametrize.is_parametrized(self.module):
            del self.module.parametrizations
            self.module.__class__ = self.kind
            return
        if hook := pruning_hooks(self.module).get("weight"):
            drop_hook(self.module, hook)
            del self.module.weight_orig, self.module.weight_mask
        del self.module.weight


def _parametrized_weight(chain: nn.Module) -> tuple[Tensor, Tensor | None]:
    """A chain of parametrizations is a mask if it multiplies its original by what it makes of ones."""

    def run(**replaced: Tensor) -> Tensor:  # on copies of the buffers, as a spectral norm writes to its own
        return torch.func.functional_call(chain, {name: b.clone() for name, b in chain.named_buffers()} | replaced)

    weight, original = run(), dict(chain.named_parameters(recurse=False)).get("original")
    if original is None or original.shape != weight.shape:
        return weight, None
    factors = run(original=torch.ones_like(original))
    return weight, factors != 0 if torch.equal(original * factors, weight) and not factors.all() else None


def _is_transposed(kind: type) -> bool | None:
    """`None` unless the class is a linear layer that would lose no behaviour of its own."""
    base = next(
        (each for each in kind.__mro__ if each is nn.Linear or (each.__module__, each.__name__) == _CONV1D), None
    )
    if base is None:
        return None
    added = {name for each in kind.__mro__ if each not in base.__mro__ for name in vars(each)} - _REPLACEABLE
    return None if any(name in _BEHAVIOUR or not name.startswith("__") for name in added) else base is not nn.Linear


def _sources(module: nn.Module) -> tuple[Tensor, ...]:
    if parametrize.is_parametrized(module):
        chains = dict(module.get_submodule("parametrizations").named_children())
        return tuple(chains["weight"].parameters(recurse=False)) if list(chains) == ["weight"] else ()
    wanted = "weight_orig" if "weight" in pruning_hooks(module) else "weight"
    return tuple(each for name, each in module.named_parameters(recurse=False) if name == wanted)


def _is_ordinary(tensor: Tensor) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return (
        type(tensor) is nn.Parameter and tensor.layout == torch.strided and tensor.dtype in VALUE_DTYPES and is_inexact
    )


def _dense_layers(model: nn.Module) -> Iterator[DenseLayer]:
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    for module, places in names.items():
        kind = parametrize.type_before_parametrizations(module)
        if (is_transposed := _is_transposed(kind)) is not None and "forward" not in vars(module):
            sources = _sources(module)
            if sources and all(map(_is_ordinary, sources)):
                yield DenseLayer(module, places, kind, is_transposed, sources)


def _overlapping(tensors: list[Tensor]) -> set[int]:
    """The ids of those that share memory with another."""
    spans = []
    for tensor in tensors:
        if is_plain(tensor) and tensor.layout == torch.strided and tensor.numel():
            reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            start = tensor.data_ptr()
            spans.append((str(tensor.device), start, start + reach * tensor.element_size(), id(tensor)))
    found, furthest = set[int](), ("", 0, 0)
    for device, start, end, identity in sorted(spans):
        if device == furthest[0] and start < furthest[1]:
            found |= {identity, furthest[2]}
        furthest = max(furthest, (device, end, identity))
    return found


def tied_groups(model: nn.Module) -> list[list[DenseLayer]]:
    """The layers that can convert, grouped by their weight. A weight that anything else uses is left out."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    groups: dict[tuple[int, ...], list[DenseLayer]] = defaultdict(list)
    for layer in _dense_layers(model):
        groups[tuple(map(id, layer.sources))].append(layer)
    holders: dict[int, list[Tensor]] = defaultdict(list)
    for module in model.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            holders[id(tensor)].append(tensor)
    shared = _overlapping([held[0] for held in holders.values()])
    return [
        group
        for sources, group in groups.items()
        if all(len(holders[source]) == len(group) and source not in shared for source in sources)
    ]

"""A linear layer with sparse weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from sparsa.create import from_dense
from sparsa.nn.parameter import SparseParameter, all_or_nothing, state_after_loading
from sparsa.nn.state import Refused
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor
from sparsa.torch_internals.surgery import drop_hook, member, ragged_dim


def _initial_weight(pattern: Pattern) -> tuple[SparseTensor, float]:
    """As `torch.nn.Linear` draws its weights, with the mean length of a row as the fan-in."""
    values = torch.empty(pattern.nnz, *(pattern.blocksize or ()), device=pattern.device)
    bound = max(values.numel() / max(pattern.shape[0], 1), 1) ** -0.5
    return SparseTensor(pattern, values.uniform_(-bound, bound)), bound


class Origin(NamedTuple):
    """The dense layer that a sparse one stands for."""

    kind: type[torch.nn.Module] = torch.nn.Linear
    is_transposed: bool = False  # the weight is `(in_features, out_features)`, as in Hugging Face's `Conv1D`
    is_weight_first: bool = True  # among its parameters


class SparseLinear(torch.nn.Module):
    """`x @ weight.T + bias` with a sparse `weight (out_features, in_features)`. Pruned weights stay zero in training.

    Args:
        source: A pruned `torch.nn.Linear`, whose non-zero weights and bias are copied; a `SparseTensor` of weights;
            or a `Pattern`, for fresh ones.
        bias: Whether to add a bias, if the source is not a layer.
        blocksize: Hold the weights in blocks. Those that only fill out a block are masked.

    Examples:
        >>> layer = sparsa.nn.SparseLinear(sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]])), bias=False)
        >>> layer(torch.tensor([1.0, 10.0])).tolist()
        [1.0, 32.0]
    """

    bias: Tensor | None
    _origin = Origin()  # for layers that were pickled without one

    def __init__(
        self,
        source: torch.nn.Linear | SparseTensor | Pattern,
        bias: bool = True,
        *,
        blocksize: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(source, (torch.nn.Linear, SparseTensor, Pattern)):
            raise TypeError(f"expected a torch.nn.Linear, a SparseTensor or a Pattern, not {type(source).__name__}")
        offsets: Tensor | None
        if isinstance(source, torch.nn.Linear):
            # torch.nn.utils.prune refreshes `weight` only on a forward pass.
            dense = source.weight_orig * source.weight_mask if hasattr(source, "weight_mask") else source.weight  # type: ignore[operator]
            weight, offsets = from_dense(dense.detach()), source.bias
        else:
            if len(source.shape) != 2 or source.sparse_dim != 2:
                raise ValueError(
                    f"weights must be a sparse matrix (out_features, in_features), not of shape {tuple(source.shape)}"
                )
            weight, bound = _initial_weight(source) if isinstance(source, Pattern) else (source.detach(), 0.0)
            offsets = weight.values.new_empty(weight.shape[0]).uniform_(-bound, bound) if bias else None
        is_trained = (
            weight.values != 0
            if isinstance(source, SparseTensor) and weight.blocksize
            else torch.ones_like(weight.values, dtype=torch.bool)
        )
        blocksize = blocksize or weight.blocksize
        mask = weight.with_values(is_trained).with_blocksize(blocksize).values if blocksize else None
        self.register_parameter("bias", None if offsets is None else torch.nn.Parameter(offsets.detach().clone()))
        self._take(SparseParameter(weight.with_blocksize(blocksize), mask=mask), Origin())

    def _take(self, weight: SparseParameter, origin: Origin) -> None:
        self.weight, self._origin, shape = weight, origin, weight.pattern.shape
        self.out_features, self.in_features = reversed(shape) if origin.is_transposed else shape
        self.register_load_state_dict_pre_hook(_make_room)

    def forward(self, x: Tensor) -> Tensor:
        """`(..., in_features)` to `(..., out_features)`."""
        if x.is_nested:
            return self._on_nested(x)
        weight, bias = member(self, "weight")(), member(self, "bias")
        return torch.nn.functional.linear(x, weight.T if self._origin.is_transposed else weight, bias)

    def _on_nested(self, x: Tensor) -> Tensor:
        if x.layout == torch.jagged:
            offsets, lengths = x.offsets(), x.lengths()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(self.forward(x.values()), offsets, lengths, ragged_dim(x))
        items = x.unbind()  # as `TransformerEncoder` passes a padded batch
        return torch.nested.as_nested_tensor(self.forward(torch.cat(items)).split([len(item) for item in items]))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, (Tensor, SparseTensor)):  # torch would drop the sparse weight for it
            raise TypeError(
                "a sparse layer's weight must be a SparseParameter: "
                "write to weight.values, or call sparsa.nn.densify(model) first"
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (mask := self._buffers.pop("mask", None)) is not None:  # pickled whole, in format version 1
            self.weight.load_state_dict({"mask": mask}, strict=False)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


def become_sparse(layer: torch.nn.Module, weight: SparseParameter, origin: Origin) -> None:
    """Turn a dense layer that has given up its weight into a `SparseLinear`."""
    layer.__class__ = SparseLinear
    cast(SparseLinear, layer)._take(weight.train(layer.training), origin)


def become_dense(layer: SparseLinear, weight: torch.nn.Parameter) -> None:
    """The way back."""
    origin, others = vars(layer).pop("_origin", Origin()), dict(layer.named_parameters(recurse=False))
    drop_hook(layer, _make_room)
    del layer.weight
    if origin.is_transposed:
        del layer.in_features, layer.out_features
    layer.__class__ = origin.kind
    layer.register_parameter("weight", weight)
    for name, parameter in others.items() if origin.is_weight_first else ():  # an optimizer's state goes by this order
        delattr(layer, name)
        layer.register_parameter(name, parameter)


def _make_room(module: SparseLinear, state: dict[str, Any], prefix: str, *reports: Any) -> None:
    """Check the weight and the bias together, before either is loaded."""
    if prefix + "mask" in state:  # version 1
        state[prefix + "weight.mask"] = state.pop(prefix + "mask")
    with all_or_nothing(module, state, prefix, errors=reports[-1]):
        signed, values, _ = state_after_loading(module.weight, state, prefix + "weight.")
        shape = (*signed.pattern.shape, *values.shape[3 if signed.pattern.blocksize else 1 :])
        _check_size(
            "weight", shape, (module.out_features, module.in_features)[:: -1 if module._origin.is_transposed else 1]
        )
        if module.bias is not None:
            bias = state.get(prefix + "bias", module.bias)
            if not isinstance(bias, Tensor):
                raise Refused(f"expected a torch.Tensor for 'bias' in the checkpoint, but got {type(bias).__name__}")
            _check_size("bias", tuple(bias.shape), (module.out_features,))


def _check_size(name: str, saved: tuple[int, ...], own: tuple[int, ...]) -> None:
    if saved != own:
        raise Refused(f"size mismatch for {name}: the checkpoint has shape {saved}, and the current model {own}")

"""A linear layer with sparse weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.create import from_dense
from sparsa.nn.parameter import SparseParameter, take_shape
from sparsa.pattern import Pattern
from sparsa.tensor import SparseTensor


def _initial_weight(pattern: Pattern) -> tuple[SparseTensor, float]:
    """As `torch.nn.Linear` draws its weights, with the mean length of a row as the fan-in."""
    values = torch.empty(pattern.nnz, *(pattern.blocksize or ()), device=pattern.device)
    bound = max(values.numel() / max(pattern.shape[0], 1), 1) ** -0.5
    return SparseTensor(pattern, values.uniform_(-bound, bound)), bound


class SparseLinear(torch.nn.Module):
    """`x @ weight.T + bias` with a sparse `weight (out_features, in_features)`. Pruned weights stay zero in training.

    Args:
        source: A pruned `torch.nn.Linear`, whose non-zero weights and bias are copied; a `SparseTensor` of weights;
            or a `Pattern`, for fresh ones.
        bias: Whether to add a bias, if the source is not a layer.
        blocksize: Hold the weights in blocks. Those that only fill out a block are masked.
    """

    mask: Tensor | None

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
        self.weight = SparseParameter(weight.with_blocksize(blocksize))
        self.register_buffer(
            "mask", weight.with_values(is_trained).with_blocksize(blocksize).values if blocksize else None
        )
        self.bias = None if offsets is None else torch.nn.Parameter(offsets.detach().clone())
        self.out_features, self.in_features = weight.shape
        self.register_load_state_dict_pre_hook(_make_room)

    def forward(self, x: Tensor) -> Tensor:
        """`(..., in_features)` to `(..., out_features)`."""
        weight = self.weight()
        if self.mask is not None:
            weight = weight.with_values(weight.values * self.mask)
        return torch.nn.functional.linear(x, weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


def _make_room(module: SparseLinear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if module.mask is not None and prefix + "mask" in state:
        module.weight.load_state_dict(
            {name: state.get(f"{prefix}weight.{name}", own) for name, own in module.weight.state_dict().items()}
        )
        take_shape(module.mask, module.weight.values.shape)

"""One item of a batch, as a function under `vmap` sees it.

torch cannot batch items that differ in their entries. So `vmap` maps over a token alone, and a sparse item keeps
its whole batch. Dense tensors cross between the two views through a pair of functions that are each other's
gradient. No operation mixes items, so gradients taken inside `vmap` stay per item.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sparsa.entries import Entries, wrap
from sparsa.ops.arithmetic.dense_at_entries import broadcast_pattern
from sparsa.ops.operation import Rule
from sparsa.pattern import Pattern
from sparsa.primitives.wiring import mapped_at
from sparsa.tensor import SparseTensor
from sparsa.torch_internals import pytree, transform_level
from sparsa.torch_internals.sequences import index_as_mapping


class _Crossing(Function):
    """Between an item and, with `to_whole`, all items along a new first dimension."""

    @staticmethod
    def forward(x: Tensor, token: Tensor, to_whole: bool) -> Tensor:
        raise ValueError("a tensor from inside sparsa.vmap was used after it returned: return it from the function")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.token, ctx.to_whole = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return _Crossing.apply(grad, ctx.token, not ctx.to_whole), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _Crossing.apply(tangent, ctx.token, ctx.to_whole)

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, token: Tensor, to_whole: bool) -> tuple[Tensor, int | None]:
        if dims[1] is None:  # another vmap, whose dimension rides along
            out = _Crossing.apply(x.movedim(dims[0], -1), token, to_whole)
            return out, out.ndim - 1
        if to_whole:
            return mapped_at(0, info.batch_size, x, dims[0]), None
        if dims[0] is not None:
            raise ValueError(
                "this mixes the stored values of different items: work on A as a whole, with its operations"
            )
        return x.view_as(x), 0


class Axis:
    """The dimension that one call of `vmap` maps over."""

    def __init__(self, token: Tensor, size: int) -> None:
        self.token, self.size, self.level = token, size, transform_level(token)

    def item_of(self, whole: Any) -> Any:
        """The item of a tensor whose first dimension is the mapped one."""
        if isinstance(whole, Tensor):
            return _Crossing.apply(whole, self.token, False)
        if isinstance(whole, tuple):
            return type(whole)([*map(self.item_of, whole)])
        whole = whole if whole.sparse_dim > 2 else whole.with_blocksize(None)
        return Mapped(whole if whole.sparse_dim else whole.with_dense_dim(whole.ndim - 1), self)

    def whole_of(self, item: Any, may_broadcast: bool = False) -> Any:
        """All items of an operand. If it may broadcast, one that is the same for all has size 1."""
        if isinstance(item, (Mapped, MappedPattern)):
            if item.axis is self:
                return item.whole
            if isinstance(item, MappedPattern) or transform_level(item._values) >= self.level:
                raise ValueError(
                    "a sparse tensor from an outer vmap cannot be differentiated in an inner one: map both at once"
                )
            return item.unsqueeze(0) if may_broadcast else item.expand(self.size, *item.shape)
        if isinstance(item, Pattern):
            return broadcast_pattern(item, (1 if may_broadcast else self.size, *item.shape))
        if not isinstance(item, (Tensor, Entries)):
            return item
        values = item if isinstance(item, Tensor) else item.values
        if may_broadcast and transform_level(values) < self.level:
            return item.unsqueeze(0)  # type: ignore[union-attr]
        values = _Crossing.apply(values, self.token, True)
        return values if isinstance(item, Tensor) else wrap(self.whole_of(item.pattern), values.flatten(0, 1))

    def result(self, output: Any, is_mapped: bool) -> Any:
        """What `vmap` returns for one output of the function."""
        if is_mapped and not isinstance(output, (Tensor, Entries)):
            raise TypeError(
                f"the mapped function must return tensors, not {type(output).__name__}: give it out_dims None"
            )
        if is_mapped:
            return self.whole_of(output)
        values = output._values if isinstance(output, Entries) else output
        if getattr(output, "axis", None) is self or (
            isinstance(values, Tensor) and transform_level(values) == self.level
        ):
            raise ValueError("an output with out_dims None depends on the mapped arguments")
        return output


class MappedPattern:
    """The pattern of an item. Operations take it in the place of a `Pattern`."""

    def __init__(self, whole: Any, axis: Axis) -> None:
        self.whole, self.axis = whole, axis

    @property
    def shape(self) -> torch.Size:
        return self.whole.shape[1:]

    def __getattr__(self, name: str) -> Any:
        raise ValueError("the indices of a sparse tensor differ from item to item under vmap: read them outside it")


class Mapped(SparseTensor):
    """One item of `whole`, along its first dimension."""

    def __init__(self, whole: SparseTensor, axis: Axis) -> None:
        self.whole, self.axis, self._values = whole, axis, whole._values

    @property
    def pattern(self) -> Any:
        return MappedPattern(self.whole.pattern, self.axis)

    @property  # type: ignore[misc]
    def values(self) -> Tensor:
        return self.axis.item_of(self.whole.values.unflatten(0, (self.axis.size, self.nnz)))

    @property
    def nnz(self) -> int:
        pattern = self.whole.pattern
        items = pattern.plans.groups(pattern.key([0]))
        if items.order is not None or items.longest * items.count != items.nnz:
            raise ValueError(
                "the items of this batch differ in their number of entries, or are not stored one after another, so "
                "vmap cannot give their values as one tensor: "
                "use the operations of A, or map over a coalesced batch of equal items"
            )
        return items.longest

    shape = property(lambda self: self.whole.shape[1:])
    ndim = property(lambda self: self.whole.ndim - 1)
    dense_dim = property(lambda self: self.whole.dense_dim)
    dense_shape = property(lambda self: self.whole.dense_shape)
    sparse_dim = property(lambda self: self.whole.sparse_dim - 1)
    blocksize = property(lambda self: self.whole.blocksize)
    is_coalesced = property(lambda self: self.whole.is_coalesced)

    def __repr__(self) -> str:
        return f"one item of {self.whole!r}"


def _operands(arguments: list | tuple) -> Iterator[object]:
    for argument in arguments:
        yield from _operands(argument) if isinstance(argument, (list, tuple)) else (argument,)


def lift(call: Callable, function: Callable, rule: Rule | None, args: tuple, kwargs: dict) -> Any:
    """Apply an operation; if an operand is one item of a batch, to the whole batch by its rule."""
    axes = [x.axis for x in _operands((*args, *kwargs.values())) if isinstance(x, (Mapped, MappedPattern))]
    if not axes:
        return function(*args, **kwargs)
    if rule is None:
        raise ValueError(f"{function.__name__} cannot act on one item under vmap: call it on the whole batch, outside")
    axis = max(axes, key=lambda axis: axis.level)
    return axis.item_of(rule(axis, call, *args, **kwargs))


pytree.register_pytree_node(
    Mapped, lambda item: ([item.whole], item.axis), lambda wholes, axis: Mapped(next(iter(wholes)), axis)
)


index_as_mapping(Mapped)

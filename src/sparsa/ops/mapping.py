"""The rules under `sparsa.vmap` that many operations share. A rule applies an operation to a whole batch.

It gets the mapped `Axis`, the operation, and the arguments as one item sees them; a sparse item has its batch in
`.whole`. It returns the results of all items, along the first dimension.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from sparsa.arguments import as_dim, as_dims
from sparsa.entries import Entries, check_matrix, without_values
from sparsa.ops.operation import Rule


class Axis(Protocol):
    """The dimension that one call of `vmap` maps over."""

    size: int
    level: int

    def whole_of(self, item: Any, may_broadcast: bool = False) -> Any:
        """All items of an operand. If it may broadcast, one that is the same for all has size 1."""


def on_whole(axis: Axis, call: Callable, A: Any, *args: Any, **kwargs: Any) -> Any:
    """For an operation that treats every position alike."""
    return call(A.whole, *args, **kwargs)


def with_numbers(axis: Axis, call: Callable, A: Any, *args: Any, **kwargs: Any) -> Any:
    """Likewise, where a tensor among the arguments might differ from item to item."""
    if any(isinstance(argument, Tensor) for argument in (*args, *kwargs.values())):
        raise ValueError(f"under vmap, {call.__name__} takes numbers, not tensors")
    return call(A.whole, *args, **kwargs)


def on_matrix(axis: Axis, call: Callable, A: Any, *args: Any, **kwargs: Any) -> Any:
    """For an operation on the matrix dimensions."""
    check_matrix(A, call.__name__)
    return call(A.whole, *args, **kwargs)


def shifted(dims: Any, ndim: int, default: Sequence[int] = ()) -> tuple[int, ...]:
    """An item's dimensions in the whole batch."""
    return tuple([dim + 1 for dim in (as_dims(dims, ndim) if dims is not None else ()) or default])


def shifted_dim(dim: Any, ndim: int) -> int:
    """An item's dimension in the whole batch."""
    return as_dim(dim, ndim) + 1


def of_rank(x: Any, ndim: int) -> Any:
    """A whole batch with dimensions of size 1 after the first, to `ndim` in all."""
    if not hasattr(x, "shape") or len(x.shape) == ndim:
        return x
    if isinstance(x, Tensor):
        return x.reshape(x.shape[0], *[1] * (ndim - x.ndim), *x.shape[1:])
    if not isinstance(x, Entries):
        return of_rank(without_values(x), ndim + 1).pattern
    return of_rank(x.unsqueeze(1), ndim) if x.ndim < ndim else x  # type: ignore[attr-defined]


def broadcasting(*core_dims: int, masked: bool = False) -> Rule:
    """For operands whose leading dimensions broadcast. `core_dims` counts the others, dense ones aside."""

    def rule(axis: Axis, call: Callable, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
        operands, rest = list(args[: len(core_dims)]), args[len(core_dims) :]
        if len(operands) < len(core_dims) or any(isinstance(x, Tensor) for x in kwargs.values()):
            raise ValueError(
                f"under vmap, pass the tensors of {call.__name__} by position, and a bias in the values of A"
            )
        if masked and (rest or mask is not None):
            operands, rest = [*operands, *(rest or [mask])], ()
        cores = [
            core + (x.dense_dim if core and isinstance(x, Entries) else 0) for x, core in zip(operands, [*core_dims, 2])
        ]
        ranks = [len(x.shape) - core for x, core in zip(operands, cores) if hasattr(x, "shape")]
        if min(ranks) < 0:
            raise ValueError(
                f"an operand of {call.__name__} has too few dimensions: {[tuple(x.shape) for x in operands]}"
            )
        wholes = [of_rank(axis.whole_of(x, True), 1 + max(ranks) + core) for x, core in zip(operands, cores)]
        return call(*wholes, *rest, **kwargs)

    return rule


def with_columns(has_channels: bool) -> Rule:
    """For `spmm` and `bspmm`, whose vector forms get a dimension for the features."""

    def rule(axis: Axis, call: Callable, A: Any, X: Tensor, *args: Any, **kwargs: Any) -> Any:
        channels = max(A.dense_dim, 1) if has_channels else 0
        is_vector = X.ndim == 1 + channels
        out = broadcasting(2, 2 + channels)(axis, call, A, X.unsqueeze(1) if is_vector else X, *args, **kwargs)
        return out.squeeze(-1 - channels) if is_vector else out

    return rule

"""`vmap` over sparse tensors, ragged batches included."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.arguments import as_dim
from sparsa.entries import Entries
from sparsa.ops.operation import as_tensors, lifters
from sparsa.torch_internals import pytree, untraced
from sparsa.transforms.mapped import Axis, lift


def _is_sparse(x: Any) -> bool:
    return isinstance(x, Entries)


def _dims_for(dims: Any, tree: Any, name: str) -> list[Any]:
    """A dimension for each leaf of `tree`, from a tree of them that may stop short."""
    leaves, spec = pytree.tree_flatten(dims, is_leaf=lambda x: x is None)
    try:
        parts = spec.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{name}={dims} does not match the structure of the values: {error}") from None
    return [dim for dim, part in zip(leaves, parts) for _ in pytree.tree_leaves(part, is_leaf=_is_sparse)]


def _moved(x: Any, source: int, target: int) -> Any:
    order = list(range(x.ndim))
    order.insert(as_dim(target, x.ndim), order.pop(as_dim(source, x.ndim)))
    is_unchanged = order == sorted(order) and not _is_sparse(x)  # an assignment must not reach the caller's object
    return x if is_unchanged else x.permute(order)


def _mapped_size(leaves: list[Any], dims: list[Any]) -> int:
    for leaf, dim in zip(leaves, dims):
        if dim is not None and not isinstance(leaf, (Tensor, Entries)):
            raise TypeError(f"vmap cannot map over a {type(leaf).__name__}: give it in_dims None")
    sizes = [leaf.shape[as_dim(dim, leaf.ndim)] for leaf, dim in zip(leaves, dims) if dim is not None]
    if not sizes or len(set(sizes) - {1}) > 1:
        raise ValueError(f"vmap needs mapped dimensions of one size, or of size 1, but their sizes are {sizes}")
    return min(set(sizes) - {1}, default=1)


def vmap(f: Callable, in_dims: Any = 0, out_dims: Any = 0, *, randomness: str = "error") -> Callable:
    """`torch.vmap` that also maps over any dimension of sparse tensors, whose items may differ in their entries.

    A mapped dimension of size 1 broadcasts. Each operation in `f` runs once, on the whole batch.

    Args:
        f: A function of one item.
        in_dims: The mapped dimension of each argument, or `None`.
        out_dims: Where it goes in each result.
        randomness: As in `torch.vmap`.

    Examples:
        >>> A = sparsa.from_dense(torch.tensor([[1.0, 0], [2, 3]]))
        >>> sparsa.vmap(lambda item: item @ torch.ones(2))(sparsa.stack([A, A.T])).tolist()
        [[1.0, 5.0], [3.0, 3.0]]
    """

    @functools.wraps(f)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, spec = pytree.tree_flatten(args, is_leaf=_is_sparse)
        dims = _dims_for(tuple(in_dims) if isinstance(in_dims, list) else in_dims, args, "in_dims")
        converted, _ = as_tensors(tuple([None if dim is None else leaf for leaf, dim in zip(leaves, dims)]), {})
        leaves = [leaf if dim is None else x for leaf, x, dim in zip(leaves, converted, dims)]
        size = _mapped_size(leaves, dims)
        leaves = [leaf if dim is None else _moved(leaf, dim, 0) for leaf, dim in zip(leaves, dims)]
        results: list[Any] = []

        def run(token: Tensor) -> Tensor:
            axis = Axis(token, size)
            items = [x if dim is None else axis.item_of(x) if len(x) == size else x[0] for x, dim in zip(leaves, dims)]
            out = f(*pytree.tree_unflatten(items, spec), **kwargs)
            outputs, out_spec = pytree.tree_flatten(out, is_leaf=_is_sparse)
            wholes = [axis.result(x, dim is not None) for x, dim in zip(outputs, _dims_for(out_dims, out, "out_dims"))]
            moved = [
                x if dim is None else _moved(x, 0, dim) for x, dim in zip(wholes, _dims_for(out_dims, out, "out_dims"))
            ]
            results.append(pytree.tree_unflatten(moved, out_spec))
            return token

        lifters.append(lift)
        try:
            torch.vmap(run, randomness=randomness)(torch.empty(size, 0))
        finally:
            lifters.pop()
        return results[0]

    return untraced(mapped)

"""How each operation acts on a whole batch. A rule gets the axis, the operation and its arguments."""

import string
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from sparsa.arguments import as_dim, as_dims, as_integers, unpacked
from sparsa.entries import Entries
from sparsa.ops.arithmetic import binary as arithmetic
from sparsa.ops.arithmetic import entrywise
from sparsa.ops.arithmetic.dense_at_entries import extract, outer_sum, without_values
from sparsa.ops.convert import storage as layout
from sparsa.ops.convert import values as derive
from sparsa.ops.multiply import products
from sparsa.ops.multiply.attention import attention
from sparsa.ops.multiply.contraction import dot_general, dot_general_labels, labelled_product
from sparsa.ops.multiply.diagonals import bilinear_diag, matmul_diag
from sparsa.ops.multiply.einsum import einsum
from sparsa.ops.multiply.einsum_plan import is_sparse_by_default, parse
from sparsa.ops.multiply.kron import kron
from sparsa.ops.reduce import reductions
from sparsa.ops.reduce.aggregation import spmm
from sparsa.ops.shape import dimensions as shape
from sparsa.ops.shape import indexing, joining, triangles
from sparsa.transforms.mapped import Axis, Mapped, MappedPattern


def lift(call: Callable, function: Callable, args: tuple, kwargs: dict) -> Any:
    """Apply an operation; if an operand is one item of a batch, to the whole batch."""
    given = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, (list, tuple)) else (arg,))]
    axes = [x.axis for x in given if isinstance(x, (Mapped, MappedPattern))]
    if not axes:
        return function(*args, **kwargs)
    if call not in _RULES:
        raise ValueError(f"{function.__name__} cannot act on one item under vmap: call it on the whole batch, outside")
    axis = max(axes, key=lambda axis: axis.level)
    return axis.item_of(_RULES[call](axis, call, *args, **kwargs))


def _unchanged(axis: Axis, call: Callable, A: Any, *args: Any, **kwargs: Any) -> Any:
    if call is not derive.to and any(isinstance(argument, Tensor) for argument in (*args, *kwargs.values())):
        raise ValueError(f"under vmap, {call.__name__} takes numbers, not tensors")
    return call(A.whole, *args, **kwargs)


def _on_matrix(axis: Axis, call: Callable, A: Any, *args: Any, **kwargs: Any) -> Any:
    shape.check_matrix(A, call.__name__)
    return call(A.whole, *args, **kwargs)


def _shifted(dims: Any, ndim: int, default: Sequence[int] = ()) -> list[int]:
    return [dim + 1 for dim in (as_dims(dims, ndim) if dims is not None else ()) or default]


def _reduction(axis: Axis, call: Callable, A: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    whole = A.whole if A.ndim else A.whole.unsqueeze(1)
    return call(whole, _shifted(dim, max(A.ndim, 1), range(max(A.ndim, 1))), *args, **kwargs)


def _joining(axis: Axis, call: Callable, items: Sequence[Any], dim: int = 0, **options: Any) -> Any:
    wholes = [axis.whole_of(item) for item in items]
    if call is joining.block_diag:
        shape.check_matrix(items[0], "block_diag")
        return call(wholes)
    return call(wholes, as_dim(dim, items[0].ndim + (call is joining.stack)) + 1, **options)


def _getitem(axis: Axis, call: Callable, A: Any, index: Any) -> Any:
    items = [item for item in indexing.normalised(index, A.shape, A.device) if not isinstance(item, int)]
    arrays = [position for position, item in enumerate(items) if isinstance(item, Tensor)]
    result = indexing.indexed(A.whole, (slice(None), *(index if isinstance(index, tuple) else (index,))))
    if arrays and arrays[-1] - arrays[0] >= len(
        arrays
    ):  # index tensors that are apart come first, even before the batch
        place = max(items[position].ndim for position in arrays)
        result = result.permute(place, *[dim for dim in range(result.ndim) if dim != place])
    return result.to_dense() if result.sparse_dim == 1 and A.sparse_dim else result


def _of_rank(x: Any, ndim: int) -> Any:
    """A whole batch with dimensions of size 1 after the first, to `ndim` in all."""
    if not hasattr(x, "shape") or len(x.shape) == ndim:
        return x
    sizes = (x.shape[0], *[1] * (ndim - len(x.shape)), *x.shape[1:])
    if isinstance(x, Tensor):
        return x.reshape(sizes)
    if not isinstance(x, Entries):
        return _of_rank(without_values(x), ndim + 1).pattern
    for _ in range(ndim - x.ndim):
        x = x.unsqueeze(1)  # type: ignore[attr-defined]
    return x


def _broadcasting(*core_dims: int) -> Callable:
    """The rule for operands whose leading dimensions broadcast. `core_dims` counts the others, dense ones aside."""

    def rule(axis: Axis, call: Callable, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
        operands, rest = list(args[: len(core_dims)]), args[len(core_dims) :]
        if len(operands) < len(core_dims) or any(isinstance(x, Tensor) for x in kwargs.values()):
            raise ValueError(
                f"under vmap, pass the tensors of {call.__name__} by position, and a bias in the values of A"
            )
        if call in (products.spspmm, products.bspspmm) and (rest or mask is not None):
            operands, rest = [*operands, *(rest or [mask])], ()
        cores = [
            core + (x.dense_dim if core and isinstance(x, Entries) else 0) for x, core in zip(operands, [*core_dims, 2])
        ]
        ranks = [len(x.shape) - core for x, core in zip(operands, cores) if hasattr(x, "shape")]
        if min(ranks) < 0:
            raise ValueError(
                f"an operand of {call.__name__} has too few dimensions: {[tuple(x.shape) for x in operands]}"
            )
        wholes = [_of_rank(axis.whole_of(x, True), 1 + max(ranks) + core) for x, core in zip(operands, cores)]
        return call(*wholes, *rest, **kwargs)

    return rule


def _contraction(axis: Axis, call: Callable, a: Any, b: Any, labels: Sequence[tuple], sparse: bool, mask: Any) -> Any:
    a, b, batch = axis.whole_of(a, mask is None), axis.whole_of(b, True), ("mapped", axis.level)
    a_labels, b_labels = ((batch if len(x) == axis.size else (batch, n), *labels[n]) for n, x in enumerate((a, b)))
    mask = None if mask is None else _of_rank(axis.whole_of(mask, True), 1 + len(labels[2]))
    return call(a, b, (a_labels, b_labels, (batch, *labels[2])), sparse, mask)


def _matmul(axis: Axis, call: Callable, a: Any, b: Any, *, sparse: bool = False) -> Any:
    products.refuse_hybrid("@", "bspmm", a, b)
    return _contraction(axis, labelled_product, a, b, products.matmul_labels(a.shape, b.shape), sparse, None)


def _dot_general(
    axis: Axis, call: Callable, a: Any, b: Any, dimension_numbers: Any, *, sparse: bool = False, mask: Any = None
) -> Any:
    return _contraction(
        axis, labelled_product, a, b, dot_general_labels(a.shape, b.shape, dimension_numbers), sparse, mask
    )


def _einsum(axis: Axis, call: Callable, equation: str, *operands: Any, sparse: bool | None = None) -> Any:
    operands = unpacked(operands)
    terms, out, _ = parse(equation, tuple(operand.shape for operand in operands))
    if sparse is None:
        sparse = is_sparse_by_default(
            [term[: x.sparse_dim] if isinstance(x, Entries) else None for term, x in zip(terms, operands)], out
        )
    letters = dict(zip(dict.fromkeys(label for term in terms for label in term), string.ascii_letters[1:]))
    *left, right = ("a" + "".join(letters[label] for label in term) for term in (*terms, out))
    return call(",".join(left) + "->" + right, *(axis.whole_of(x, True) for x in operands), sparse=sparse)


def _with_columns(axis: Axis, call: Callable, A: Any, X: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`spmm` and `bspmm`, whose vector forms get a dimension for the features."""
    channels = max(A.dense_dim, 1) if call is products.bspmm else 0
    is_vector = X.ndim == 1 + channels
    out = _broadcasting(2, 2 + channels)(axis, call, A, X.unsqueeze(1) if is_vector else X, *args, **kwargs)
    return out.squeeze(-1 - channels) if is_vector else out


def _extract(axis: Axis, call: Callable, A: Any, D: Tensor) -> Any:
    sparse_shape = A.pattern.shape if isinstance(A, Entries) else A.shape
    if D.shape[: len(sparse_shape)] == sparse_shape:
        return call(axis.whole_of(A), axis.whole_of(D))
    return _broadcasting(0, 0)(axis, call, A, D)


def _with_values(axis: Axis, call: Callable, A: Any, values: Tensor) -> Any:
    if values.shape[:1] != (A.nnz,):
        raise ValueError(f"values of shape {tuple(values.shape)} do not fit the {A.nnz} entries of each item")
    return call(A.whole, axis.whole_of(values).flatten(0, 1))


def _reshape(axis: Axis, call: Callable, A: Any, *sizes: Any) -> Any:
    sizes = as_integers(unpacked(sizes), "shape")
    return call(_of_rank(A.whole, 1 + len(sizes)) if call is shape.expand else A.whole, (axis.size, *sizes))


_RULES: dict[Callable, Callable] = {
    **dict.fromkeys(entrywise.FUNCTIONS.values(), _unchanged),
    **dict.fromkeys([derive.to, derive.detach, derive.clone, derive.drop_zeros], _unchanged),
    **dict.fromkeys([layout.coalesce, layout.to_dense, layout.with_dense_dim], _unchanged),
    **dict.fromkeys([shape.matrix_transpose, triangles.tril, triangles.triu, triangles.diagonal], _on_matrix),
    **dict.fromkeys(reductions.REDUCTIONS.values(), _reduction),
    **dict.fromkeys([joining.cat, joining.stack, joining.block_diag], _joining),
    **dict.fromkeys(
        [arithmetic.add, arithmetic.sub, arithmetic.mul, arithmetic.div, arithmetic.pow], _broadcasting(0, 0)
    ),
    **dict.fromkeys([arithmetic.maximum, arithmetic.minimum, *arithmetic.COMPARISONS.values()], _broadcasting(0, 0)),
    **dict.fromkeys([products.spspmm, products.bspspmm, kron, matmul_diag], _broadcasting(2, 2)),
    **dict.fromkeys([products.sddmm, bilinear_diag], _broadcasting(2, 2, 2)),
    **dict.fromkeys([shape.reshape, shape.expand], _reshape),
    **dict.fromkeys([spmm, products.bspmm], _with_columns),
    attention: _broadcasting(2, 3, 3, 3),
    products.bsddmm: _broadcasting(2, 3, 3),
    products.matmul: _matmul,
    dot_general: _dot_general,
    labelled_product: _contraction,
    einsum: _einsum,
    extract: _extract,
    indexing.getitem: _getitem,
    derive.with_values: _with_values,
    layout.with_blocksize: lambda axis, call, A, blocksize: (
        A.whole if blocksize == A.blocksize else _on_matrix(axis, call, A, blocksize)
    ),
    outer_sum: lambda axis, call, A, u, v: call(axis.whole_of(A), axis.whole_of(u, True), axis.whole_of(v, True)),
    derive.resize: lambda axis, call, A, shape: call(A.whole, (axis.size, *shape)),
    shape.permute: lambda axis, call, A, *dims: call(A.whole, (0, *_shifted(unpacked(dims), A.ndim))),
    shape.flip: lambda axis, call, A, *dims: call(A.whole, _shifted(unpacked(dims), A.ndim)),
    shape.transpose: lambda axis, call, A, dim0, dim1: call(
        A.whole, as_dim(dim0, A.ndim) + 1, as_dim(dim1, A.ndim) + 1
    ),
    shape.flatten: lambda axis, call, A, start_dim=0, end_dim=-1: call(
        A.whole, as_dim(start_dim, A.ndim) + 1, as_dim(end_dim, A.ndim) + 1
    ),
    shape.unsqueeze: lambda axis, call, A, dim: call(A.whole, as_dim(dim, A.ndim + 1) + 1),
    shape.squeeze: lambda axis, call, A, dim=None: call(A.whole, _shifted(dim, A.ndim, range(A.ndim))),
    indexing.unbind: lambda axis, call, A, dim=0: call(A.whole, as_dim(dim, A.ndim) + 1),
    indexing.index_select: lambda axis, call, A, dim, index: call(A.whole, as_dim(dim, A.ndim) + 1, index),
    reductions.softmax: lambda axis, call, A, dim=None, dtype=None: call(
        A.whole, None if dim is None else as_dim(dim, A.ndim) + 1, dtype
    ),
    reductions.reduce: lambda axis, call, A, name, dim=None, *args, **kwargs: call(
        A.whole, name, _shifted(dim, A.ndim, range(A.sparse_dim)), *args, **kwargs
    ),
}

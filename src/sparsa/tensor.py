"""`SparseTensor`: the operations as methods and operators, and its place among torch's own functions."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsa.entries import Entries, check_sparse, wrap
from sparsa.ops.arithmetic import binary as arithmetic
from sparsa.ops.arithmetic import entrywise
from sparsa.ops.convert import export
from sparsa.ops.convert import storage as layout
from sparsa.ops.convert import values as derive
from sparsa.ops.multiply import products
from sparsa.ops.multiply.einsum import einsum
from sparsa.ops.multiply.kron import kron
from sparsa.ops.reduce import reductions
from sparsa.ops.reduce.aggregation import spmm
from sparsa.ops.shape import dimensions as shaping
from sparsa.ops.shape import indexing, joining, triangles
from sparsa.pattern import Pattern
from sparsa.torch_internals import collate_functions, pytree, trace_operators_as_methods, when_dynamo_loads
from sparsa.versions import FORMAT_VERSION, saved_fields

_OPERANDS = (Entries, Tensor, *arithmetic.NUMBERS)


def _operator(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _converter(dtype: torch.dtype) -> Callable[[Any], SparseTensor]:
    return lambda self: derive.to(self, dtype)


def _refuse_as_parameter(*_: Any) -> None:
    raise TypeError("a module would not find a torch.nn.Parameter of a SparseTensor: use sparsa.nn.SparseParameter(A)")


class SparseTensor(Entries):
    """A `Pattern` and its `values`. It means its `to_dense()`; build one with `from_coo` and its like.

    The last two sparse dimensions are the matrix, those before them the batch, and dense dimensions follow.
    Torch's functions that keep zero at zero, such as `abs`, `relu` and `tanh`, are methods too.
    """

    __array_ufunc__ = None  # NumPy's operators defer to ours

    to_dense = layout.to_dense
    to_torch = export.to_torch
    to_scipy = export.to_scipy
    to_jax = export.to_jax
    csr = export.csr
    csc = export.csc

    with_values = derive.with_values
    with_blocksize = layout.with_blocksize
    with_dense_dim = layout.with_dense_dim
    coalesce = layout.coalesce
    drop_zeros = derive.drop_zeros
    to = derive.to
    detach = derive.detach
    clone = derive.clone
    select_entries = derive.select_entries
    resize = derive.resize
    cleared = derive.cleared

    T = property(shaping.matrix_transpose)
    mT, t = T, shaping.matrix_transpose
    transpose = shaping.transpose
    permute = shaping.permute
    reshape = shaping.reshape
    flatten = shaping.flatten
    squeeze = shaping.squeeze
    unsqueeze = shaping.unsqueeze
    expand = shaping.expand
    flip = shaping.flip
    __getitem__ = indexing.getitem
    index_select = indexing.index_select
    unbind = indexing.unbind
    diagonal = triangles.diagonal
    tril = triangles.tril
    triu = triangles.triu

    add, __add__, __radd__ = arithmetic.add, _operator(arithmetic.add), _operator(arithmetic.add, True)
    sub, __sub__, __rsub__ = arithmetic.sub, _operator(arithmetic.sub), _operator(arithmetic.sub, True)
    mul, __mul__, __rmul__ = arithmetic.mul, _operator(arithmetic.mul), _operator(arithmetic.mul, True)
    div, __truediv__, __rtruediv__ = arithmetic.div, _operator(arithmetic.div), _operator(arithmetic.div, True)
    pow, __pow__, __rpow__ = arithmetic.pow, _operator(arithmetic.pow), _operator(arithmetic.pow, True)
    matmul, __matmul__, __rmatmul__ = products.matmul, products.matmul, _operator(products.matmul, True)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_operator, arithmetic.COMPARISONS.values())
    __hash__ = object.__hash__
    __neg__, __abs__ = entrywise.FUNCTIONS["neg"], entrywise.FUNCTIONS["abs"]
    real, imag = property(entrywise.FUNCTIONS["real"]), property(entrywise.FUNCTIONS["imag"])
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    apply = entrywise.apply

    sum, mean, prod, amax, amin = reductions.REDUCTIONS.values()
    reduce = reductions.reduce
    softmax = reductions.softmax

    def cpu(self) -> SparseTensor:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: Any = None) -> SparseTensor:
        """`to("cuda")`."""
        return self.to("cuda" if device is None else device)

    def pin_memory(self) -> SparseTensor:
        """A copy in page-locked memory, for a quick transfer to a GPU."""
        return wrap(self.pattern.pinned(), self.values.pin_memory())

    def share_memory_(self) -> SparseTensor:
        """Move the values to shared memory."""
        self.values.share_memory_()
        return self

    def copy_(self, source: SparseTensor) -> SparseTensor:
        """Take the entries of `source`, as loading a module's buffer does. With an equal pattern, `values` stays."""
        check_sparse(source)
        if source.shape != self.shape:
            raise ValueError(f"cannot copy shape {tuple(source.shape)} into shape {tuple(self.shape)}")
        source = source.to(self.device, self.dtype)
        if source.pattern == self.pattern:
            self.values.copy_(source.values)
        else:
            self._pattern, self._values = source.pattern, source.values.clone()
        return self

    def is_floating_point(self) -> bool:
        """Whether the values are real floating-point numbers."""
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        """Whether the values are complex."""
        return self.dtype.is_complex

    is_cuda = property(lambda self: self._values.is_cuda, doc="Whether the tensor is on a GPU.")
    is_meta = property(lambda self: self._values.is_meta, doc="Whether the tensor is on the meta device.")
    _is_param = property(lambda self: False, _refuse_as_parameter)  # `torch.nn.Parameter(A)` sets this

    def requires_grad_(self, requires_grad: bool = True) -> SparseTensor:
        """Set whether the values require a gradient; it arrives in `values.grad`."""
        self.values.requires_grad_(requires_grad)
        return self

    def dim(self) -> int:
        """`ndim`."""
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        """The shape, or one size of it."""
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-dimensional tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __pos__(self) -> SparseTensor:
        return self

    def __bool__(self) -> bool:
        if math.prod(self.shape) != 1:
            raise ValueError(f"the truth of a tensor of shape {tuple(self.shape)} is ambiguous: test A.nnz or A.values")
        return bool(self.to_dense())

    def __repr__(self) -> str:
        if not self._fits:
            return f"SparseTensor({self._pattern}, values={self._values!r})"
        facts = [f"shape={tuple(self.shape)}", f"nnz={self.nnz}", f"dtype={self.dtype}"]
        optional = {"dense_dim": self.dense_dim, "blocksize": self.blocksize, "requires_grad": self.requires_grad}
        facts += [f"{name}={value}" for name, value in optional.items() if value]
        facts += [f"device='{self.device}'"] * (self.device.type != "cpu")
        arrays = {"indices": self.pattern.columns(), "values": self.values.detach()}
        lines = [
            f"  {name}=" + str(array).replace("\n", "\n" + " " * (len(name) + 3)) for name, array in arrays.items()
        ]
        return f"SparseTensor({', '.join(facts)},\n" + ",\n".join(lines) + ")"

    def __deepcopy__(self, memo: dict) -> SparseTensor:
        values = self.values
        return wrap(
            self.pattern, copy.deepcopy(values, memo) if values.is_leaf else values.detach().clone().requires_grad_()
        )

    def __getstate__(self) -> dict[str, Any]:
        values = self.values
        if values.untyped_storage().nbytes() > 2 * values.nbytes:  # a slice would take its whole base along
            values = values.detach().clone().requires_grad_(values.requires_grad)
        return {"version": FORMAT_VERSION, "pattern": self.pattern, "values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Entries.__init__(self, *saved_fields(state, "pattern", "values"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function not in _TORCH_FUNCTIONS:
            name = getattr(function, "__name__", function)
            raise TypeError(f"torch's {name} does not take a SparseTensor: pass A.values, A.to_dense() or A.to_torch()")
        return _TORCH_FUNCTIONS[function](*args, **(kwargs or {}))

    float, double = _converter(torch.float32), _converter(torch.float64)
    long, bool = _converter(torch.int64), _converter(torch.bool)
    half, bfloat16 = _converter(torch.float16), _converter(torch.bfloat16)


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Any:
    out = products.matmul(input, weight.mT if weight.ndim > 1 else weight)
    return out if bias is None else out + (bias.to(out.dtype) if torch.is_autocast_enabled(out.device.type) else bias)


def _in_place(name: str) -> Callable[..., Tensor]:
    return lambda x, A, **options: getattr(x, name)(A.to_dense(), **options)


_TORCH_FUNCTIONS: dict[Any, Callable] = {
    torch.cat: joining.cat,
    torch.concat: joining.cat,
    torch.stack: joining.stack,
    torch.block_diag: lambda *items: joining.block_diag(items),
    torch.kron: kron,
    torch.sparse.mm: lambda A, X, *reduce: spmm(A, X, *reduce) if reduce else products.matmul(A, X),
    torch.sparse.softmax: reductions.softmax,
    torch.einsum: einsum,
    torch.t: shaping.matrix_transpose,
    functional.linear: _linear,
    functional.dropout: entrywise.dropout,
    functional.softmax: lambda A, dim=None, _stacklevel=3, dtype=None: reductions.softmax(A, dim, dtype),
    **dict.fromkeys([torch.mm, torch.bmm, torch.mv, Tensor.mm, Tensor.bmm, Tensor.__matmul__], products.matmul),
    **{getattr(Tensor, name): _in_place(name) for name in ("add_", "sub_")},
}
for _name, _function in (entrywise.FUNCTIONS | arithmetic.COMPARISONS).items():
    if _name not in vars(SparseTensor):
        setattr(SparseTensor, _name, _function)
    _TORCH_FUNCTIONS.update(
        {getattr(module, _name): _function for module in (torch, functional) if hasattr(module, _name)}
    )
for _name in """clone detach transpose permute reshape flatten squeeze unsqueeze flip index_select unbind diagonal tril
        triu sum mean prod amax amin softmax""".split():
    _TORCH_FUNCTIONS[getattr(torch, _name)] = getattr(SparseTensor, _name)
for _name in ("add", "sub", "mul", "div", "pow", "matmul", "maximum", "minimum", *arithmetic.COMPARISONS):
    _TORCH_FUNCTIONS.update({getattr(owner, _name): getattr(SparseTensor, _name) for owner in (torch, Tensor)})


def _unflatten(leaves: Any, context: tuple[Pattern, int]) -> SparseTensor:
    (values,), (pattern, ndim) = leaves, context
    tensor = wrap(pattern, values)
    if not (isinstance(values, Tensor) and values.ndim == ndim and values.shape[0] == pattern.nnz):
        tensor._fits = False
    return tensor


def _context(A: SparseTensor) -> tuple[Pattern, int]:
    return A._pattern, A._values.ndim if A._fits else -1


SparseTensor.__module__ = "sparsa"  # saved files name the class by this path
Entries._tensor_class = SparseTensor
pytree.register_pytree_node(
    SparseTensor,
    lambda A: ([A._values], _context(A)),
    _unflatten,
    serialized_type_name="sparsa.SparseTensor",
    flatten_with_keys_fn=lambda A: ([(pytree.GetAttrKey("values"), A._values)], _context(A)),
)
torch.serialization.add_safe_globals([SparseTensor, Pattern])
collate_functions[SparseTensor] = lambda items, collate_fn_map=None: joining.stack(items)
when_dynamo_loads(lambda: trace_operators_as_methods(SparseTensor))

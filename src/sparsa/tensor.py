"""`SparseTensor`: the operations as methods and operators, and its place among torch's own functions."""

from __future__ import annotations

import builtins
import copy
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.modules.module import register_module_buffer_registration_hook

from sparsa.entries import Entries, wrap
from sparsa.ops.arithmetic import binary, entrywise, logic
from sparsa.ops.convert import export, storage
from sparsa.ops.convert import values as converting
from sparsa.ops.multiply import linear, products  # noqa: F401 - importing `linear` makes torch's function call it
from sparsa.ops.operation import NUMPY_OPERANDS, TORCH_FUNCTIONS
from sparsa.ops.other_names import instead_of_torchs, refuse_if_known
from sparsa.ops.reduce import reductions, repeats, summaries
from sparsa.ops.reduce.softmax import log_softmax, softmax
from sparsa.ops.shape import (
    assignment,
    bounds,
    choosing,
    dimensions,
    indexing,
    joining,
    largest,
    matrices,
    sampling,
    splitting,
    triangles,
)
from sparsa.pattern import Pattern, copy_to_pickle
from sparsa.torch_internals import collate_functions, pytree, when_dynamo_loads
from sparsa.torch_internals.buffers import explain_limits_of
from sparsa.torch_internals.dynamo_import import require_dynamo_hooks
from sparsa.torch_internals.dynamo_operators import trace_operators_as_methods
from sparsa.torch_internals.sequences import index_as_mapping
from sparsa.versions import FORMAT_VERSION, saved_fields

_OPERANDS = (Entries, Tensor, *NUMPY_OPERANDS, *binary.NUMBERS)
_each = entrywise.FUNCTIONS
R = TypeVar("R")


def _operator(
    function: Callable[[Any, Any], R], reflected: builtins.bool = False
) -> Callable[[SparseTensor, object], R]:
    def method(self: SparseTensor, other: object) -> R:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _converter(dtype: torch.dtype) -> Callable[[SparseTensor], SparseTensor]:
    def convert(self: SparseTensor) -> SparseTensor:
        return converting.to(self, dtype)

    convert.__doc__ = f"`to({dtype})`."
    return convert


def _refuse_as_parameter(*_: object) -> NoReturn:
    raise TypeError("a module would not find a torch.nn.Parameter of a SparseTensor: use sparsa.nn.SparseParameter(A)")


def _refuse_as_array(*_: object, **__: object) -> NoReturn:
    raise TypeError("a SparseTensor is not a dense array: convert it with A.to_dense() or A.to_scipy()")


class SparseTensor(Entries):
    """A `Pattern` and its `values`. It means its `to_dense()`; build one with `from_coo` and its like.

    The last two sparse dimensions are the matrix, those before them the batch, and dense dimensions follow.
    Torch's functions that keep zero at zero, such as `abs`, `relu` and `tanh`, are methods too.

    Args:
        pattern: Where the entries are.
        values: `(nnz, *blocksize, *dense_shape)`. It is not copied.

    Examples:
        >>> sparsa.SparseTensor(sparsa.Pattern([[0, 1], [1, 0]]), torch.tensor([2.0, 3])).to_dense().tolist()
        [[0.0, 2.0], [3.0, 0.0]]
    """

    __array_ufunc__ = None  # NumPy's operators defer to ours
    __array__ = __dlpack__ = __dlpack_device__ = _refuse_as_array  # NumPy and torch would read it cell by cell

    to_dense = storage.to_dense
    to_torch = export.to_torch
    to_scipy = export.to_scipy
    to_jax = export.to_jax
    csr = export.csr
    csc = export.csc
    item = summaries.item
    __repr__ = export.as_text

    with_values = converting.with_values
    with_blocksize = storage.with_blocksize
    with_dense_dim = storage.with_dense_dim
    coalesce = repeats.coalesce
    has_repeats = repeats.has_repeats
    drop_zeros = choosing.drop_zeros
    to = converting.to
    detach = converting.detach
    clone = converting.clone
    select_entries = choosing.select_entries
    sample = sampling.sample
    keep_largest = largest.keep_largest
    resize = bounds.resize
    cleared = bounds.cleared
    compact = bounds.compact
    nonzero = choosing.nonzero

    t = dimensions.matrix_transpose
    transpose = dimensions.transpose
    permute = dimensions.permute
    reshape = dimensions.reshape
    flatten = dimensions.flatten
    squeeze = dimensions.squeeze
    unsqueeze = dimensions.unsqueeze
    expand = dimensions.expand
    flip = dimensions.flip
    __getitem__ = indexing.getitem
    __setitem__ = assignment.setitem
    copy_ = assignment.copy_
    index_select = indexing.index_select
    unbind = splitting.unbind
    diagonal = triangles.diagonal
    tril = triangles.tril
    triu = triangles.triu
    with_diagonal = matrices.with_diagonal
    is_symmetric = matrices.is_symmetric

    add, sub, mul, div, pow = binary.add, binary.sub, binary.mul, binary.div, binary.pow
    maximum, minimum = binary.maximum, binary.minimum
    eq, ne, lt, le, gt, ge = binary.eq, binary.ne, binary.lt, binary.le, binary.gt, binary.ge
    __mul__, __rmul__ = _operator(binary.mul), _operator(binary.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(binary.div), _operator(binary.div, reflected=True)
    __pow__, __rpow__ = _operator(binary.pow), _operator(binary.pow, reflected=True)
    __eq__, __ne__ = _operator(binary.eq), _operator(binary.ne)  # type: ignore[assignment, arg-type]
    __lt__, __le__ = _operator(binary.lt), _operator(binary.le)
    __gt__, __ge__ = _operator(binary.gt), _operator(binary.ge)
    __and__, __rand__ = _operator(logic.bitwise_and), _operator(logic.bitwise_and, reflected=True)
    __or__, __ror__ = _operator(logic.bitwise_or), _operator(logic.bitwise_or, reflected=True)
    __xor__, __rxor__ = _operator(logic.bitwise_xor), _operator(logic.bitwise_xor, reflected=True)
    __invert__ = _each["logical_not"]
    where, masked_fill = logic.where, logic.masked_fill
    __hash__ = object.__hash__
    matmul = __matmul__ = products.matmul

    apply = entrywise.apply
    __neg__, __abs__ = _each["neg"], _each["abs"]
    neg, conj, conj_physical, deg2rad = _each["neg"], _each["conj"], _each["conj_physical"], _each["deg2rad"]
    rad2deg, abs, angle, asin, asinh = _each["rad2deg"], _each["abs"], _each["angle"], _each["asin"], _each["asinh"]
    atan, atanh, ceil, erf, erfinv = _each["atan"], _each["atanh"], _each["ceil"], _each["erf"], _each["erfinv"]
    expm1, floor, frac, isinf, isnan = _each["expm1"], _each["floor"], _each["frac"], _each["isinf"], _each["isnan"]
    log1p, relu, round, sgn, sign = _each["log1p"], _each["relu"], _each["round"], _each["sgn"], _each["sign"]
    signbit, sin, sinh, sqrt, square = _each["signbit"], _each["sin"], _each["sinh"], _each["sqrt"], _each["square"]
    tan, tanh, trunc, celu, elu = _each["tan"], _each["tanh"], _each["trunc"], _each["celu"], _each["elu"]
    gelu, hardshrink, hardswish = _each["gelu"], _each["hardshrink"], _each["hardswish"]
    leaky_relu, mish, relu6, selu = _each["leaky_relu"], _each["mish"], _each["relu6"], _each["selu"]
    silu, softshrink, softsign, clamp = _each["silu"], _each["softshrink"], _each["softsign"], _each["clamp"]
    clamp_max, clamp_min, nan_to_num, acos = _each["clamp_max"], _each["clamp_min"], _each["nan_to_num"], _each["acos"]
    cos, cosh, erfc, exp, exp2 = _each["cos"], _each["cosh"], _each["erfc"], _each["exp"], _each["exp2"]
    isfinite, log, log10, log2 = _each["isfinite"], _each["log"], _each["log10"], _each["log2"]
    logical_not, reciprocal, rsqrt = _each["logical_not"], _each["reciprocal"], _each["rsqrt"]
    sigmoid = _each["sigmoid"]

    sum, mean, prod = reductions.sum, reductions.mean, reductions.prod
    amax, amin = reductions.amax, reductions.amin
    reduce = reductions.reduce
    max, min, argmax, argmin = summaries.max, summaries.min, summaries.argmax, summaries.argmin
    any, all, count_nonzero = summaries.any, summaries.all, summaries.count_nonzero
    var, std = summaries.var, summaries.std
    softmax, log_softmax = softmax, log_softmax

    @overload
    def __add__(self, other: Tensor | ndarray) -> Tensor: ...
    @overload
    def __add__(self, other: SparseTensor | complex) -> SparseTensor: ...
    def __add__(self, other: Any) -> Any:
        return binary.add(self, other) if isinstance(other, _OPERANDS) else NotImplemented

    @overload
    def __sub__(self, other: Tensor | ndarray) -> Tensor: ...
    @overload
    def __sub__(self, other: SparseTensor | complex) -> SparseTensor: ...
    def __sub__(self, other: Any) -> Any:
        return binary.sub(self, other) if isinstance(other, _OPERANDS) else NotImplemented

    __radd__, __rsub__ = _operator(binary.add, reflected=True), _operator(binary.sub, reflected=True)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return products.matmul(other, self) if isinstance(other, _OPERANDS) else NotImplemented

    @property
    def T(self) -> SparseTensor:
        """The matrix dimensions swapped, for each item of a batch. It shares the indices, the values and every plan."""
        return dimensions.matrix_transpose(self)

    @property
    def mT(self) -> SparseTensor:
        """`T`."""
        return dimensions.matrix_transpose(self)

    @property
    def mH(self) -> SparseTensor:
        """The conjugate of `T`. Complex values are copied once, where a lazy conjugate would be for each product."""
        return dimensions.matrix_transpose(_each["conj_physical"](self) if self.dtype.is_complex else self)

    @property
    def real(self) -> SparseTensor:
        """The real part of each element."""
        return _each["real"](self)

    @property
    def imag(self) -> SparseTensor:
        """The imaginary part of each element."""
        return _each["imag"](self)

    def cpu(self) -> SparseTensor:
        """`to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: Any = None) -> SparseTensor:
        """`to(device)`, by default the current GPU.

        Examples:
            >>> sparsa.eye(2).cuda().is_cuda if torch.cuda.is_available() else True
            True
        """
        return self.to("cuda" if device is None else device)

    def pin_memory(self) -> SparseTensor:
        """A copy in page-locked memory, for a quick transfer to a GPU."""
        return wrap(self.pattern.moved(Tensor.pin_memory), self.values.pin_memory())

    def share_memory_(self) -> SparseTensor:
        """Move the values to shared memory."""
        self.values.share_memory_()
        return self

    def is_floating_point(self) -> builtins.bool:
        """Whether the values are real floating-point numbers."""
        return self.dtype.is_floating_point

    def is_complex(self) -> builtins.bool:
        """Whether the values are complex."""
        return self.dtype.is_complex

    @property
    def is_cuda(self) -> builtins.bool:
        """Whether the tensor is on a GPU."""
        return self._values.is_cuda

    @property
    def is_meta(self) -> builtins.bool:
        """Whether the tensor is on the meta device."""
        return self._values.is_meta

    _is_param = property(lambda self: False, _refuse_as_parameter)  # `torch.nn.Parameter(A)` sets this

    def requires_grad_(self, requires_grad: builtins.bool = True) -> SparseTensor:
        """Set the values' `requires_grad`. Their gradient arrives in `values.grad`.

        Examples:
            >>> sparsa.eye(2).requires_grad_().values.requires_grad
            True
        """
        self.values.requires_grad_(requires_grad)
        return self

    def dim(self) -> builtins.int:
        """`ndim`."""
        return self.ndim

    @overload
    def size(self, dim: None = None) -> torch.Size: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> torch.Size | builtins.int:
        """The shape, or its size in `dim`.

        Examples:
            >>> sparsa.eye(2, 3).size(-1)
            3
        """
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> builtins.int:
        if not self.ndim:
            raise TypeError("a 0-dimensional tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return splitting.one_by_one(self, len(self))

    def __reversed__(self) -> Iterator[Any]:
        return (self[position] for position in reversed(range(len(self))))

    def __pos__(self) -> SparseTensor:
        return self.to(self.dtype)

    def __bool__(self) -> builtins.bool:
        if math.prod(self.shape) != 1:
            raise ValueError(f"the truth of a tensor of shape {tuple(self.shape)} is ambiguous: use A.any() or A.all()")
        return bool(self.to_dense())

    if not TYPE_CHECKING:  # a checker would take every name for an attribute

        def __getattr__(self, name: str) -> Any:
            refuse_if_known("SparseTensor", name)
            return object.__getattribute__(self, name)  # raises Python's own error, or that of a property

    def __deepcopy__(self, memo: dict) -> SparseTensor:
        values = self.values
        return wrap(
            self.pattern, copy.deepcopy(values, memo) if values.is_leaf else values.detach().clone().requires_grad_()
        )

    def __getstate__(self) -> dict[str, Any]:
        values = self.values
        if values.untyped_storage().nbytes() > 2 * values.nbytes:  # a slice would take its whole base along
            values = copy_to_pickle(values).requires_grad_(values.requires_grad)
        return {"version": FORMAT_VERSION, "pattern": self.pattern, "values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Entries.__init__(self, *saved_fields(state, "pattern", "values"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        require_dynamo_hooks()
        if function not in TORCH_FUNCTIONS:
            name = getattr(function, "__name__", str(function))
            raise TypeError(f"torch's {name} does not take a SparseTensor: {instead_of_torchs(name)}")
        return TORCH_FUNCTIONS[function](*args, **(kwargs or {}))

    float, double = _converter(torch.float32), _converter(torch.float64)
    int, long, bool = _converter(torch.int32), _converter(torch.int64), _converter(torch.bool)
    half, bfloat16 = _converter(torch.float16), _converter(torch.bfloat16)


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
index_as_mapping(SparseTensor)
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
register_module_buffer_registration_hook(
    explain_limits_of(SparseTensor, "hold it as sparsa.nn.SparseParameter(A, requires_grad=False), and call that")
)

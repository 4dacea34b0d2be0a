"""The weight of a converted layer, for code that was written for the dense one and reads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from numpy import ndarray
from torch import Tensor
from torch.nn import Parameter, functional

from sparsa.errors import warn_slow
from sparsa.nn.parameter import SparseParameter
from sparsa.torch_internals import pytree, version_of, when_dynamo_loads
from sparsa.torch_internals.dynamo_operators import trace_operators_as_methods
from sparsa.torch_internals.stand_ins import as_ordinary_tensors

_FACTS = frozenset("ndim dim size numel nelement element_size is_cuda is_cpu is_meta is_floating_point".split())
_SET_DATA = vars(Tensor.__base__)["data"].__set__  # it leaves no mark on the version
_OPERATORS = "add sub mul truediv pow matmul radd rsub rmul rtruediv rpow rmatmul lt le gt ge eq ne"


def _refuse_write(*_: object) -> NoReturn:
    raise TypeError(
        "a converted layer's weight cannot be written to as a dense tensor: "
        "write to weight.values, or call sparsa.nn.densify(model) first"
    )


class _DenseCopy(Tensor):
    """A copy that refuses writes, and so do its views: they would be lost."""

    @classmethod
    def __torch_function__(cls, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function == _SET_DATA and not isinstance(args[0], Parameter):  # `Module.to` sets that of a parameter
            _refuse_write()
        with as_ordinary_tensors():
            copies = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
            versions = [version_of(copy) for copy in copies]
            result = function(*args, **(kwargs or {}))
            if versions != [version_of(copy) for copy in copies]:
                _refuse_write()
            if isinstance(result, ndarray):
                result.flags.writeable = result.flags.owndata

            def guarded(tensor: Tensor) -> Tensor:
                is_view = tensor.layout == torch.strided and any(
                    tensor.untyped_storage() is copy.untyped_storage() for copy in copies
                )
                return tensor.as_subclass(cls) if is_view else tensor

            return pytree.tree_map_only(Tensor, guarded, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # a plain tensor, which loads with `weights_only`

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: ConvertedWeight, *args: object, **kwargs: object) -> Any:
        return getattr(self._read(), name)(*args, **kwargs)

    return method


def _operator(name: str) -> Callable[[ConvertedWeight, object], Any]:
    def method(self: ConvertedWeight, other: object) -> Any:
        is_operand = isinstance(other, (Tensor, int, float, complex)) or (
            isinstance(other, ConvertedWeight) and name not in ("__eq__", "__ne__")  # modules are found by `==`
        )
        return getattr(self._read(), name)(other) if is_operand else NotImplemented

    return method


class ConvertedWeight(SparseParameter):
    """A `SparseParameter` that also reads as the dense tensor it replaced, through a copy that gradients pass."""

    def _read(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self().to_dense()
        warn_slow(
            "the weight of a converted layer is read as a dense tensor, which copies it each time: "
            "call the layer, or leave it dense with sparsify's filter"
        )
        has_grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):  # inference tensors count no writes
            return self().to_dense().as_subclass(_DenseCopy)

    @property
    def requires_grad(self) -> bool:
        """Whether the values are trained."""
        return self.values.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.values.requires_grad_(requires_grad)

    @property
    def grad(self) -> Tensor | None:
        """A dense copy of the values' gradient."""
        grad = self.values.grad
        return None if grad is None else self().with_values(grad).to_dense().as_subclass(_DenseCopy)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in _FACTS:
            return getattr(self.values.new_empty(()).expand(self.shape), name)
        return getattr(self._read(), name) if name in _TENSOR_NAMES else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad"):
            _refuse_write()
        super().__setattr__(name, value)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """As a tensor's, and not a module's: a parent that casts the weight for one product must not change it."""
        probe = self.values.new_empty(0)
        return self if probe.to(*args, **kwargs) is probe else self._read().to(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function in (functional.linear, functional.multi_head_attention_forward):
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = pytree.tree_map_only(cls, cls._read, (args, kwargs or {}))
        return function(*args, **kwargs)

    __setitem__ = _refuse_write


_TENSOR_NAMES = frozenset(name for name in dir(Tensor) if not name.startswith("_")) - {"values", "name", "names"}
for _name in "float double half bfloat16 type cpu cuda __getitem__ __iter__ __neg__ __abs__".split():
    setattr(ConvertedWeight, _name, _forwarded(_name))
for _name in _OPERATORS.split():
    setattr(ConvertedWeight, f"__{_name}__", _operator(f"__{_name}__"))
when_dynamo_loads(lambda: trace_operators_as_methods(ConvertedWeight))

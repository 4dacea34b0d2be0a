"""What makes a function an operation: its rule under `sparsa.vmap`, its names in torch, and its prepared calls."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from numpy import bool_, complex64, ndarray
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sparsa.arguments import as_tensor
from sparsa.entries import Entries, wrap
from sparsa.kernels.keeping import MOST_VARIANTS, remember
from sparsa.pattern import Pattern
from sparsa.torch_internals import (
    any_autocast,
    autocast_dtype,
    guard,
    hide_from_dynamo,
    is_plain,
    jit_trace,
    nothing_intercepts,
)

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
Rule = Callable[..., Any]  # of the mapped `Axis`, the operation and its arguments; see `ops/mapping.py`

TORCH_FUNCTIONS: dict[Callable, Callable] = {}  # what each of torch's functions calls when given a sparse tensor
lifters: list[Callable] = []  # not empty while `sparsa.vmap` runs
_NUMPY_KEYWORDS = ("axis", "dim"), ("axis", "dims"), ("keepdims", "keepdim")
_MISREAD = bool_, complex64  # torch takes these scalars of NumPy's for floats, and drops the imaginary part
NUMPY_OPERANDS = ndarray, *_MISREAD
_CONSTANTS = frozenset([int, bool, float, str, type(None), torch.dtype, FunctionType])


def serving(*functions: Callable) -> Callable[[F], F]:
    """Make some of torch's functions call this one when they are given a sparse tensor."""

    def register(function: F) -> F:
        TORCH_FUNCTIONS.update(dict.fromkeys(functions, function))
        return function

    return register


def as_tensors(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The arguments with each array as a tensor, on the device of the first that has one, and scalars as numbers."""
    devices = [x.device for x in (*args, *kwargs.values()) if isinstance(x, (Entries, Pattern, Tensor))]

    def converted(x: object) -> object:
        if not isinstance(x, ndarray):
            return x.item() if isinstance(x, _MISREAD) else x
        return as_tensor(x, "a NumPy operand").to(devices[0]) if devices else as_tensor(x, "a NumPy operand")

    return tuple([converted(x) for x in args]), {name: converted(x) for name, x in kwargs.items()}


def _renamed(kwargs: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    for theirs, ours in names.items():
        if theirs in kwargs and ours in kwargs:
            raise TypeError(f"{theirs} is another name for {ours}: pass only one of them")
    return {names.get(name, name): value for name, value in kwargs.items()}


def operation(vmap: Rule | None = None, serves: Iterable[Callable] = ()) -> Callable[[F], F]:
    """Mark a public operation. `vmap` applies it to a whole batch, and `serves` lists its functions in torch.

    It gets NumPy's arrays as tensors and NumPy's keywords as torch's. Its result is never one of its arguments, as
    an assignment to either would change both.
    """

    def decorate(function: F) -> F:
        code = inspect.unwrap(function).__code__
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        renamed = {theirs: ours for theirs, ours in _NUMPY_KEYWORDS if ours in parameters}
        if parameters[:2] == ("a", "b"):
            renamed["other"] = "b"  # as torch calls a second operand

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if jit_trace():
                raise TypeError("torch.jit.trace cannot record sparse tensors: use torch.compile or torch.export")
            given = (*args, *kwargs.values()) if kwargs else args
            for argument in given:  # loops, as `any` would add a Python call to every operation
                if isinstance(argument, NUMPY_OPERANDS):
                    args, kwargs = as_tensors(args, kwargs)
                    break
            if kwargs and ("axis" in kwargs or "keepdims" in kwargs or "other" in kwargs):
                kwargs = _renamed(kwargs, renamed)
            result = lifters[0](call, function, vmap, args, kwargs) if lifters else function(*args, **kwargs)
            kind = type(result)
            if kind is Entries._tensor_class:
                for argument in given:
                    if isinstance(argument, Entries) and argument is result:
                        return wrap(argument._pattern, argument._values)
            return result

        return serving(*serves)(cast(F, call))

    return decorate


def _is_constant(option: object) -> bool:
    return all(map(_is_constant, option)) if isinstance(option, tuple) else type(option) in _CONSTANTS


@hide_from_dynamo
def prepared(prepare: Callable[..., T], options: tuple, A: Entries | Pattern, *dense: Tensor) -> T:
    """`prepare(A, *dense, *options)`, worked out once for a pattern and each kind of operands.

    It is worked out again for other options, shapes, strides, dtypes, devices or autocast settings. So it must not
    depend on the numbers in the operands; nor may it refer to the operands, or to a pattern derived from `A`.
    """
    if is_dynamo_compiling():
        return prepare(A, *dense, *options)
    try:
        pattern, tensors = (A, dense) if type(A) is Pattern else (A._pattern, (A._values, *dense))  # type: ignore[union-attr]
        plans = pattern.raw_coords.sparsa_plans  # type: ignore[union-attr]
        key = prepare, pattern.view, options, any_autocast() and autocast_dtype(pattern.device)
        variants = plans.calls.get(key, ())
    except (AttributeError, TypeError):  # not a sparse tensor, one without plans, or a list among the options
        plans, variants = None, ()
    for fits, found in variants:
        if fits(*tensors):
            return found
    found = prepare(A, *dense, *options)
    if plans is not None and nothing_intercepts() and all(map(is_plain, tensors)) and _is_constant(options):
        remember(plans, plans.calls, key, ((guard(tensors), found), *variants[: MOST_VARIANTS - 1]))
    return found

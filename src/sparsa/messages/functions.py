"""The torch functions that stand-ins record, but for those of shapes: a rule for each."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsa.kernels.memory import as_dtype
from sparsa.kernels.messages.expression import ENTRY, SHARED, Term, Unfusable, apply, equal, padded, rounded, where
from sparsa.messages import formulas, rewrites
from sparsa.messages.formulas import Formula
from sparsa.messages.rewrites import by_parts, leaf
from sparsa.messages.stand_in import FACTS, RULES, VIEWS, StandIn, layout_of, rewrite, stand_in, with_likenesses
from sparsa.primitives.messages import FLOATS, is_fusable
from sparsa.torch_internals import any_autocast, is_plain, parse_to

if TYPE_CHECKING:
    from sparsa.messages.edges import Edges

Rule = Callable[..., Any]
# CUDA's autocast gives these a float32 result.
_WIDENED = frozenset(
    "exp expm1 log log1p log2 log10 pow __pow__ __rpow__ __rtruediv__ reciprocal rsqrt softplus".split()
)


def named(names: str) -> list[Callable]:
    """Each function and method of torch that has one of `names`."""
    owners = (torch, Tensor, functional, torch.special)
    found = [getattr(owner, name, None) for name in names.split() for owner in owners]
    return [function for function in found if callable(function)]


def rule(names: str, is_view: bool = False) -> Callable[[Rule], Rule]:
    """Record the functions of these names by the decorated one."""

    def register(recorder: Rule) -> Rule:
        RULES.update(dict.fromkeys(named(names), recorder))
        VIEWS.update(named(names) if is_view else ())
        return recorder

    return register


def term_of(edges: Edges, x: Any, ndim: int | None = None, dtype: torch.dtype = torch.float32) -> Term:
    """An operand of a result of `ndim` dimensions as a term. Without `ndim`, it must be a stand-in.

    A tensor that is not of a floating-point type, or is a scalar, is converted to `dtype`.
    """
    if isinstance(x, StandIn):
        if (x.edges is edges or x.edges.is_like(edges)) and ndim in (None, len(x.shape)):
            return x.current()
    elif ndim is not None and isinstance(x, Tensor) and is_plain(x) and not x.is_complex():
        shape = padded(tuple(x.shape), ndim)
        x = x.to(edges.device, dtype) if not x.ndim else x if x.is_floating_point() else x.to(dtype)
        if shape[0] in (1, edges.nnz) and x.device == edges.device and is_fusable(x):
            return leaf(x, SHARED if shape[0] == 1 else ENTRY, shape[1:])
    raise Unfusable


def common_type(operands: Sequence[Any]) -> torch.dtype:
    """Torch's promotion, where that is to a floating-point type or all operands are bool."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors if x.shape})
    if not dtype.is_floating_point:
        scalars = [x.dtype for x in tensors if not x.shape]
        if any([isinstance(x, float) for x in operands]) and not any([kind.is_floating_point for kind in scalars]):
            scalars.append(torch.get_default_dtype())
        scalars += [torch.int64] * any([type(x) is int for x in operands])
        dtype = functools.reduce(torch.promote_types, scalars, dtype)
    if dtype not in FLOATS and dtype != torch.bool:
        raise Unfusable
    return dtype


def _entrywise(edges: Edges, formula: Formula, args: tuple, kwargs: dict) -> tuple[Term, torch.dtype]:
    """The term of a call, and the common type of its operands."""
    operands = [*args, *kwargs.values()]
    dtype, ndim = common_type(operands), max([len(x.shape) for x in operands if isinstance(x, Tensor)])
    for n, x in enumerate(operands):
        if isinstance(x, Tensor):
            operands[n] = term_of(edges, x, ndim, torch.float32 if dtype == torch.bool else dtype)
        elif isinstance(x, (float, int, numbers.Real)):
            operands[n] = Term("number", (), (), float(x))
        elif not (x is None or isinstance(x, str)):
            raise Unfusable
    return by_parts(lambda *xs: formula(*xs[: len(args)], **dict(zip(kwargs, xs[len(args) :]))), *operands), dtype


def _widened(edges: Edges, dtype: torch.dtype) -> torch.dtype:
    is_cuda_autocast = any_autocast() and edges.device.type == "cuda" and torch.is_autocast_enabled("cuda")
    return torch.promote_types(dtype, torch.float32) if is_cuda_autocast else dtype


def _arithmetic(name: str, formula: Formula, writes: bool = False) -> Rule:
    def record(edges: Edges, *args: Any, inplace: bool = writes, **kwargs: Any) -> StandIn:
        term, dtype = _entrywise(edges, formula, args, kwargs)
        if dtype == torch.bool or (name == "masked_fill" and args[0].dtype != dtype):
            raise Unfusable
        if not inplace:
            return stand_in(edges, term, _widened(edges, dtype) if name in _WIDENED else dtype)
        x = args[0]
        is_alone = isinstance(x, StandIn) and x.value is None and x.replay is None and not x.has_views
        if not (is_alone and x.dtype == dtype and x.shape[1:] == term.shape):
            raise Unfusable
        return rewrite(x, term)

    return record


def _truth(formula: Formula, takes_floats: bool) -> Rule:
    def record(edges: Edges, *args: Any) -> StandIn:
        dtype = common_type(args)
        if (dtype != torch.bool) != takes_floats:
            raise Unfusable
        compare = (lambda *terms: formula(*[rounded(x, dtype) for x in terms])) if takes_floats else formula
        return stand_in(edges, _entrywise(edges, compare, args, {})[0], torch.bool)

    return record


def _of_two_tensors(recorder: Rule, edges: Edges, input: Tensor, other: Tensor) -> StandIn:
    if not isinstance(other, Tensor):
        raise Unfusable
    return recorder(edges, input, other)


for _name, _formula in formulas.ARITHMETIC.items():
    rule(_name)(_arithmetic(_name, _formula))
    rule(_name + "_")(_arithmetic(_name, _formula, writes=True))
for _name, _formula in (formulas.COMPARISONS | formulas.LOGIC).items():
    rule(_name)(_truth(_formula, _name in formulas.COMPARISONS))
for _name in ("max", "min"):
    rule(_name)(functools.partial(_of_two_tensors, RULES[getattr(torch, _name + "imum")]))
RULES[Tensor.where] = lambda edges, input, condition, other: RULES[torch.where](edges, condition, input, other)

for _function in named(
    "new_zeros new_ones new_empty new_full new_tensor zeros_like ones_like empty_like full_like rand_like randn_like"
):
    RULES[_function] = with_likenesses(_function)
FACTS.update(named("size dim ndimension numel nelement element_size is_floating_point is_complex __len__ __hash__"))
FACTS.update(
    getattr(Tensor, name).__get__
    for name in """shape ndim dtype device layout requires_grad grad_fn is_leaf itemsize is_cpu is_cuda is_meta
    is_sparse is_sparse_csr is_nested is_quantized""".split()
)


@rule("to")
def _to(edges: Edges, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(x, StandIn):
        return with_likenesses(Tensor.to)(edges, x, *args, **kwargs)
    if "copy" in kwargs or sum([isinstance(arg, bool) for arg in args]) > 1:  # the second flag is `copy`
        raise Unfusable
    device, dtype = (args[0].device, args[0].dtype) if args and isinstance(args[0], Tensor) else (None, None)
    device, dtype, *_ = parse_to(*args, **kwargs) if device is None else (device, dtype)
    if device not in (None, edges.device) or dtype not in (None, x.dtype, *FLOATS):
        raise Unfusable
    if dtype in (None, x.dtype):
        return x
    return stand_in(edges, by_parts(lambda term: rounded(term, dtype), term_of(edges, x)), dtype)


rule("type_as")(lambda edges, x, other: _to(edges, x, other))
for _name in ("float", "double", "half", "bfloat16"):
    RULES[getattr(Tensor, _name)] = functools.partial(_to, dtype=getattr(torch, _name))


@rule("clone")
def _clone(edges: Edges, input: StandIn) -> StandIn:
    return stand_in(edges, term_of(edges, input), input.dtype)


@rule("contiguous")
def _contiguous(edges: Edges, input: StandIn) -> StandIn:
    return input if input.replay is None or layout_of(input).is_contiguous() else _clone(edges, input)


@rule("detach", is_view=True)
def _detach(edges: Edges, input: StandIn) -> StandIn:
    return stand_in(edges, by_parts(lambda term: apply("detach", term), term_of(edges, input)), input.dtype)


def _dropout(edges: Edges, input: StandIn, p: float = 0.5, training: bool = True, inplace: bool = False) -> StandIn:
    if (training and p) or not 0 <= p <= 1:
        raise Unfusable
    return input


RULES[functional.dropout] = _dropout


def trailing_dim(x: Tensor, dim: Any, extra: int = 0) -> int:
    """Which dimension of a term `dim` of its stand-in is, if that had `extra` more."""
    ndim = len(x.shape) + extra
    if not (isinstance(dim, int) and -ndim < dim < ndim and dim):
        raise Unfusable
    return dim % ndim - 1


def _reduction(before: Formula, after: Callable[[Term, int], Term]) -> Rule:
    def record(edges: Edges, input: StandIn, dim: Any = None, keepdim: bool = False) -> StandIn:
        term = by_parts(before, term_of(edges, input))
        dims = [trailing_dim(input, each) for each in (dim if isinstance(dim, (tuple, list)) and dim else [dim])]
        if input.dtype == torch.bool or len(set(dims)) < len(dims):
            raise Unfusable
        total = rewrites.added_up(term, tuple([1 if n in dims else size for n, size in enumerate(term.shape)]))
        total = by_parts(lambda part: after(part, term.size // total.size), total)
        shape = tuple([size for n, size in enumerate(total.shape) if keepdim or n not in dims])
        return stand_in(edges, rewrites.reshaped(total, shape), _widened(edges, input.dtype))

    return record


def _root(total: Term, _: int) -> Term:
    """A norm's gradient at 0 is 0."""
    return where(equal(total, 0), 0, apply("sqrt", where(equal(total, 0), 1, total)))


rule("sum")(_reduction(lambda x: x, lambda total, _: total))
rule("mean")(_reduction(lambda x: x, lambda total, count: total / count))
_NORMS = {1: _reduction(lambda x: apply("abs", x), lambda total, _: total), 2: _reduction(lambda x: x * x, _root)}


@rule("norm")
def _norm(edges: Edges, input: StandIn, p: Any = 2, dim: Any = None, keepdim: bool = False, **others: Any) -> StandIn:
    p = others.pop("ord", 2 if p == "fro" else p)
    if p not in _NORMS or any([value is not None for value in others.values()]):
        raise Unfusable
    return _NORMS[p](edges, input, dim, keepdim)


RULES[torch.linalg.vector_norm] = _norm


@rule("normalize")
def _normalize(
    edges: Edges, input: StandIn, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    return input / _norm(edges, input, p, dim, True, out=out).clamp_min(eps)


@rule("linear")
def _linear(edges: Edges, input: StandIn, weight: Tensor, bias: Tensor | None = None) -> StandIn:
    term, parameters = term_of(edges, input), [weight] if bias is None else [weight, bias]
    fits = weight.ndim == 2 and weight.shape[1:] == term.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    if not (fits and all([is_fusable(x) and x.device == edges.device for x in parameters])):
        raise Unfusable
    dtypes = {x.dtype for x in (input, *parameters)}
    if torch.is_autocast_enabled(edges.device.type) and dtypes.isdisjoint([torch.float64, torch.bool]):
        dtypes = {torch.get_autocast_dtype(edges.device.type)}
    if len(dtypes) > 1:
        raise Unfusable
    term = rewrites.linear(term, weight, edges.without_unread)
    return stand_in(edges, term if bias is None else term + term_of(edges, bias, len(input.shape)), *dtypes)


@rule("matmul __matmul__ mm mv")
def _matmul(edges: Edges, input: StandIn, other: Tensor) -> Tensor:
    if not (isinstance(other, Tensor) and is_plain(other) and other.ndim in (1, 2)):
        raise Unfusable
    return _linear(edges, input, other.T) if other.ndim == 2 else _linear(edges, input, other[None]).squeeze(-1)


@rule("prelu")
def _prelu(edges: Edges, input: StandIn, weight: Tensor) -> StandIn:
    if isinstance(weight, StandIn) or len(input.shape) < 2:
        raise Unfusable
    slopes = as_dtype(weight, input.dtype).reshape(-1, *[1] * (len(input.shape) - 2))
    return RULES[functional.leaky_relu](edges, input, slopes)

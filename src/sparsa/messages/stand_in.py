"""`StandIn`: a tensor of shape `(nnz, ...)` that holds the expression of its values in place of the values."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from sparsa.kernels.messages.derivatives import CONSTANT_OPS
from sparsa.kernels.messages.expression import ENTRY, Term, Unfusable, in_order
from sparsa.messages.rewrites import leaf
from sparsa.primitives.messages import is_fusable
from sparsa.torch_internals import pytree, quick_apply, version_of
from sparsa.torch_internals.stand_ins import as_ordinary_tensors, hollow, writes_to

if TYPE_CHECKING:
    from sparsa.messages.edges import Edges

_DEEPEST = 64  # a longer chain of operations is computed in stages, which bounds the time to compile each
_WATCHERS = ("register_hook", "retain_grad", "requires_grad")  # gradients must then pass through the real tensor
_ALIASES = ("data", "numpy", "array", "dlpack")  # a write through these leaves no mark on the real tensor
_COPY_IF_NEEDED = ("reshape", "reshape_as", "flatten")

# For each torch function that can be recorded: `rule(edges, *args, **kwargs)`. `functions.py` and `shapes.py` add them.
RULES: dict[Callable, Callable[..., Any]] = {}
VIEWS: set[Callable] = set()  # those whose result shares memory with their first argument
FACTS: set[Callable] = set()  # those that read no values


class Replay(NamedTuple):
    """How a view was made of `base`. Where the function gives several, it is the one at `index`."""

    base: StandIn
    function: Callable
    args: tuple
    kwargs: dict
    index: int | None  # type: ignore[assignment]


class StandIn(Tensor):
    """Records what torch code does to it. A function that cannot be recorded gets the real tensor, made once."""

    edges: Edges
    term: Term
    shape: torch.Size = None  # type: ignore[assignment]  # these two hide torch's properties, which are slower
    dtype: torch.dtype = None  # type: ignore[assignment]
    value: Tensor | None = None  # the real tensor, once there is one
    value_version = 0
    replay: Replay | None = None
    has_views = False
    is_bypassed = False  # whether a gradient has a way to its inputs that avoids the real tensor

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def hold(self, value: Tensor) -> None:
        """Remember the real tensor."""
        self.value, self.value_version = value, -1 if value.is_inference() else version_of(value)

    def root(self) -> StandIn:
        """What this is a view of, or itself."""
        return self if self.replay is None else self.replay.base.root()

    def current(self) -> Term:
        """The term of the present values: once the real tensor may have been written to, one that reads it."""
        root = self.root()
        if root.value is None or version_of(root.value) == root.value_version:
            self.is_bypassed = self.is_bypassed or bool(self.term.tracked)
            return self.term
        value = real(self)
        if not is_fusable(value):
            raise Unfusable
        return leaf(value, ENTRY, tuple(value.shape[1:]))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if function in FACTS:
            with as_ordinary_tensors():
                return function(*args, **kwargs)
        rule = RULES.get(function)
        if rule is not None:
            first = args[0] if args and type(args[0]) is StandIn else _stand_ins(args, kwargs)[0]
            try:
                # Within a custom `autograd.Function` or a checkpoint, autograd counts on real work.
                if first.edges.is_recording():
                    result = rule(first.edges, *args, **kwargs)
                    return _as_views(result, function, args, kwargs) if function in VIEWS else result
            except (Unfusable, TypeError):  # for arguments that no rule takes, torch has the answer or the error
                pass
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name.strip("_")
        return _on_real_tensors(function, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        """TorchScript and C++ come here, beneath autograd, which reaches the inputs through `_Link`."""
        if any([n < len(args) and isinstance(args[n], StandIn) for n in writes_to(function)]):
            raise ValueError(f"compiled code cannot write to a message in place, as {function} would: pass a clone()")

        def values(x: StandIn) -> Tensor:
            with torch.no_grad():
                return x.edges.computed(x.current(), x.dtype, str(function))

        args, kwargs = pytree.tree_map_only(StandIn, values, (args, kwargs or {}))
        return function(*args, **kwargs)


def _stand_ins(args: tuple, kwargs: dict) -> list[StandIn]:
    return [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, StandIn)]


def _as_views(result: Any, function: Callable, args: tuple, kwargs: dict) -> Any:
    base = args[0] if args else None
    if isinstance(base, StandIn) and result is not base:
        if base.replay is not None and function.__name__ in _COPY_IF_NEEDED:
            layout = layout_of(base)
            if function(layout, *_likenesses(args[1:]), **kwargs).untyped_storage() is not layout.untyped_storage():
                return result
        base.has_views = True
        for index, view in enumerate(result) if isinstance(result, tuple) else [(None, result)]:
            view.replay = Replay(base, function, args[1:], kwargs, index)
    return result


def layout_of(x: StandIn) -> Tensor:
    """A meta tensor with the strides that the real tensor would have."""
    if x.replay is None:
        return torch.empty(x.shape, dtype=x.dtype, device="meta")
    return _replayed(x.replay, layout_of(x.replay.base))


def _replayed(replay: Replay, base: Tensor) -> Tensor:
    view = replay.function(base, *_likenesses(replay.args), **_likenesses(replay.kwargs))
    return view if replay.index is None else view[replay.index]


def _watch(x: StandIn, name: str) -> None:
    """Send the gradient of `x` through its real tensor."""
    if x.is_bypassed and name != "requires_grad":
        raise ValueError(
            f"{name} needs the gradient of a step that was already fused into later ones: "
            "call requires_grad_() on that step before the message uses it"
        )
    value = settle(x, name)
    x.value, x.value_version, x.replay = value, -1, None  # a view must stay one tensor from now on


def _on_real_tensors(function: Callable, name: str, args: tuple, kwargs: dict) -> Any:
    watched = args[1:2] if function is torch.autograd.grad else args[:1] if name in _WATCHERS else ()
    for x in _stand_ins(watched, {}) if watched else ():
        _watch(x, name)

    def make_real(x: StandIn) -> Tensor:
        value = (settle if name in _ALIASES else real)(x, name)
        # A custom `Function` that returned the kept tensor itself would replace its history.
        return value.detach() if x.edges.tracks_gradients and not torch.is_grad_enabled() else value

    real_args, real_kwargs = pytree.tree_map_only(StandIn, make_real, (args, kwargs))
    result = function(*real_args, **real_kwargs)
    if args and isinstance(target := args[0], StandIn) and result is real_args[0] and is_fusable(result):
        rewrite(target, leaf(real(target), ENTRY, tuple(result.shape[1:])))  # it may have been written to
    return result


def real(x: Tensor, reason: str | None = "real") -> Tensor:
    """The tensor that `x` stands for, or `x` itself. If it has to be computed, `reason` joins `x.edges.reasons`."""
    if not isinstance(x, StandIn):
        return x
    if x.value is None or x.replay is not None:
        with x.edges.tracking.restored():
            if x.replay is not None:
                return _replayed(x.replay, real(x.replay.base, reason))
            x.hold(x.edges.computed(x.term, x.dtype, reason))
    return x.value  # type: ignore[return-value]


def settle(x: Tensor, reason: str | None = None) -> Tensor:
    """`real`, after which what is recorded of `x` and its views reads that tensor rather than computes it again."""
    value = real(x, reason)
    if isinstance(x, StandIn):
        x.root().value_version = -1
    return value


def sources(x: StandIn) -> list[Tensor]:
    """The tensors that computing `x` would read."""
    return [term.detail.tensor for term in in_order([x.current()]) if term.op == "input"]


def _likeness(x: StandIn) -> Tensor:
    return torch.empty((), dtype=x.dtype, device=x.edges.device).expand(x.shape)


def _likenesses(arguments: Any) -> Any:
    """Positional or keyword `arguments`, with a likeness for each stand-in."""
    if isinstance(arguments, dict):
        return dict(zip(arguments, _likenesses(arguments.values()))) if arguments else arguments
    return [_likeness(x) if isinstance(x, StandIn) else x for x in arguments]


def with_likenesses(function: Callable) -> Callable[..., Any]:
    """The rule of a function that reads only the shape, type and device of its stand-ins."""
    return lambda _, *args, **kwargs: function(*_likenesses(args), **_likenesses(kwargs))


def _tracked(term: Term) -> tuple[Tensor, ...]:
    """The inputs that a gradient of `term` would reach."""
    if term.tracked is None:
        if term.op == "input":
            term.tracked = (term.detail.tensor,) if term.detail.tensor.requires_grad else ()
        else:
            args = () if term.op in CONSTANT_OPS else term.args
            term.tracked = tuple({id(x): x for arg in args for x in _tracked(arg)}.values())
    return term.tracked


class _Link(Function):
    """Ties a stand-in to its inputs for whatever uses it behind the recorder's back, as a custom `Function` does."""

    @staticmethod
    def forward(ctx: Any, recorded: tuple[Edges, Term, torch.dtype], old: StandIn | None, *_: Tensor) -> StandIn:
        ctx.recorded = recorded
        ctx.set_materialize_grads(False)
        if old is None:
            return _hollow(*recorded)
        ctx.mark_dirty(old)
        return old

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        edges, term, _ = ctx.recorded
        tracked = _tracked(term)
        grads: Sequence[Tensor | None] = [None] * len(tracked)
        return None, None, *(grads if grad is None else edges.pulled_back(term, real(grad), tracked))


_link = quick_apply(_Link)


def _hollow(edges: Edges, term: Term, dtype: torch.dtype) -> StandIn:
    shape = torch.Size((edges.nnz, *term.shape))
    x = hollow(StandIn, shape, dtype, edges.device)
    x.edges, x.term, x.shape, x.dtype = edges, term, shape, dtype
    edges.stand_ins.append(weakref.ref(x))
    return x


def stand_in(edges: Edges, term: Term, dtype: torch.dtype) -> StandIn:
    """A stand-in for `term` at each entry."""
    if term.depth > _DEEPEST:
        raise Unfusable
    if edges.tracks_gradients and (tracked := _tracked(term)):
        return _link((edges, term, dtype), None, *tracked)
    return _hollow(edges, term, dtype)


def rewrite(x: StandIn, term: Term) -> StandIn:
    """Make `x` stand for `term`, as an in-place operation does."""
    if term.depth > _DEEPEST:
        raise Unfusable
    x.term, x.is_bypassed = term, x.is_bypassed and x.value is not None
    if torch.is_grad_enabled() and (tracked := _tracked(term)):
        with as_ordinary_tensors():
            _link((x.edges, term, x.dtype), x, *tracked)
    return x

"""`accelerate`: each layer moves to a subclass of its own class, so no other layer in the process changes."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from sparsa.pyg.calls import Call
from sparsa.pyg.fusing import fused_aggregation, run_fused
from sparsa.pyg.preparation import Preparation, is_large
from sparsa.pyg.reports import LayerReport, Outcome, Report
from sparsa.pyg.softmax import calls_softmax, with_fused_softmax
from sparsa.torch_internals import untraced
from sparsa.torch_internals.stand_ins import graph_may_break

M = TypeVar("M", bound=Module)

_OUTCOME = "_sparsa_outcome"


class _Fused:
    """`propagate` or `edge_updater`. PyG rebinds the first on a layer that is being explained, so this is a data
    descriptor: it stays in front of whichever method is in force."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, layer: MessagePassing | None, _: type | None = None) -> Callable:
        if layer is None:
            return getattr(self.owner.__base__, self.name)
        method = vars(layer).get(self.name) or getattr(super(self.owner, layer), self.name)
        if torch.compiler.is_compiling() or not vars(layer):  # empty while a pickle looks up a bound method
            return method

        def fused(*args: Any, **kwargs: Any) -> Any:
            call = Call(layer, self.name, kwargs.get("edge_index", args[0] if args else None), kwargs)
            outcome = vars(layer).setdefault(_OUTCOME, Outcome())
            return run_fused(call, lambda: method(*args, **kwargs), outcome)

        return fused

    def __set__(self, layer: MessagePassing, method: Callable) -> None:
        vars(layer)[self.name] = method


def _aggregate(
    layer: MessagePassing, inputs: Tensor, index: Tensor, ptr: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    out = None if torch.compiler.is_compiling() else fused_aggregation(layer.aggr_module, inputs, index, dim_size)
    return MessagePassing.aggregate(layer, inputs, index, ptr, dim_size) if out is None else out


@untraced
def _forward(layer: MessagePassing, call: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    vars(layer)[_OUTCOME] = Outcome()
    with Preparation() if any(map(is_large, (*args, *kwargs.values()))) else contextlib.nullcontext():
        return call(*args, **kwargs)


@contextlib.contextmanager
def _as_plain(layer: MessagePassing) -> Iterator[None]:
    """PyG writes `propagate` into the class of a layer that is built or unpickled, and must find its own there."""
    accelerated = type(layer)
    layer.__class__ = accelerated.__bases__[0]
    yield
    layer.__class__ = accelerated


@functools.cache
def _accelerated_class(plain: Any) -> type[MessagePassing]:
    class Accelerated(plain):  # type: ignore[misc, valid-type]
        is_accelerated_by_sparsa = True
        propagate, edge_updater = _Fused(), _Fused()

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            with _as_plain(self):
                self.__init__(*args, **kwargs)  # type: ignore[misc]

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() or (torch.compiler.is_dynamo_compiling() and graph_may_break()):
                return _forward(self, super().__call__, args, kwargs)
            setattr(self, _OUTCOME, outcome := Outcome())
            outcome.add(False, "it was traced into a whole graph, by torch.compile or torch.export")
            return super().__call__(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> tuple:
            state = {name: value for name, value in plain.__getstate__(self).items() if name != _OUTCOME}
            return _unfilled, (plain,), state

        def __setstate__(self, state: dict[str, Any]) -> None:
            with _as_plain(self):
                self.__setstate__(state)

        def __prepare_scriptable__(self) -> MessagePassing:
            """TorchScript compiles PyG's own source."""
            layer = object.__new__(plain)
            vars(layer).update(vars(self))
            return layer

    if plain.aggregate is MessagePassing.aggregate:
        Accelerated.aggregate = _aggregate
    for name in ("message", "edge_update"):
        if calls_softmax(method := inspect.getattr_static(plain, name)):
            setattr(Accelerated, name, with_fused_softmax(method))
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(Accelerated, name, getattr(plain, name))
    return Accelerated


def _unfilled(plain: type) -> MessagePassing:
    """Pickled models name this function."""
    return object.__new__(_accelerated_class(plain))


def _is_accelerated(layer: MessagePassing) -> bool:
    return hasattr(type(layer), "is_accelerated_by_sparsa")


def _layers(model: Module) -> dict[str, MessagePassing]:
    if not isinstance(model, Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {model!r}")
    return {name: module for name, module in model.named_modules() if isinstance(module, MessagePassing)}


def accelerate(model: M) -> M:
    """Make each `MessagePassing` layer of `model` compute its messages inside their aggregation, and never store them.

    The layers keep their source, arguments, results and state dict, and copies and pickles stay accelerated. A layer
    that cannot be helped runs as in PyG; `report` says which.

    Args:
        model: A layer, or any module that holds some. It is changed in place, and returned.

    Examples:
        >>> from torch_geometric.nn import GATConv
        >>> layer = sparsa.pyg.accelerate(GATConv(8, 4, heads=2))
        >>> layer(torch.randn(3, 8), torch.tensor([[0, 1], [2, 2]])).shape
        torch.Size([3, 8])
    """
    for layer in _layers(model).values():
        if not _is_accelerated(layer):
            plain: type = type(layer)
            layer.__class__ = _accelerated_class(plain)
    return model


def _layer_report(layer: MessagePassing) -> LayerReport:
    name = type(layer).__name__
    if not _is_accelerated(layer):
        return LayerReport(name, "not accelerated")
    return vars(layer)[_OUTCOME].of(name) if _OUTCOME in vars(layer) else LayerReport(name, "not run")


def report(model: Module) -> Report:
    """Which layers were fused in their last forward pass, and why any other was not.

    Args:
        model: A module that was given to `accelerate`.

    Examples:
        >>> from torch_geometric.nn import SAGEConv
        >>> layer = sparsa.pyg.accelerate(SAGEConv(8, 4))
        >>> out = layer(torch.randn(3, 8), torch.tensor([[0, 1], [2, 2]]))
        >>> sparsa.pyg.report(layer)
        SAGEConv: fused
    """
    return Report({name: _layer_report(layer) for name, layer in _layers(model).items()})

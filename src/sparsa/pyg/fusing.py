"""One call of `propagate`, run by PyG's own code while a mode watches the torch functions that it calls.

Taking rows by a line of `edge_index` gives a stand-in, and scattering by the targets reduces one. PyG's softmax, its
aggregations and a user's own are all made of those two.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch_geometric import EdgeIndex
from torch_geometric.nn import Aggregation

from sparsa import primitives
from sparsa.messages import Edges, StandIn, settle
from sparsa.messages.writes import before_write, shares_memory, written_by
from sparsa.pattern import Pattern
from sparsa.pyg.aggregations import plain_reduction, reductions_in
from sparsa.pyg.calls import Call
from sparsa.pyg.patterns import pattern_of
from sparsa.pyg.reports import Outcome
from sparsa.torch_internals import is_plain, pytree

_PASS: Any = NotImplemented  # from a rule: let torch do it
_MOST_HEADS = 16  # scores this narrow are stored; wider ones, such as a softmax by channel has, are computed again


def _is_narrow(scores: Tensor) -> bool:
    return scores.shape[1:].numel() <= _MOST_HEADS


def _occupied_rows(pattern: Pattern) -> Tensor:
    rows = pattern.indices[0]
    return rows.new_zeros(pattern.shape[0], dtype=torch.bool).index_fill_(0, rows, True)


class _Fusing(TorchFunctionMode):
    pattern: Pattern  # whose rows are the targets

    def __init__(self, call: Call) -> None:
        self.call, self.target_line = call, call.target_line
        self.edges: Edges | None = None
        self.is_helped, self.is_rewired, self.reasons = False, False, list[str]()
        # Tensors are told apart by `id`, and held so that no other can take theirs.
        self.lines: dict[int, tuple[Tensor, int]] = {}  # views of one line of `edge_index`
        self.squares: dict[int, tuple[Tensor, Tensor]] = {}  # messages, and their product with themselves
        self.reduced: dict[tuple[int, str], Tensor] = {}  # what one pass found of those, for several aggregations

    def __torch_function__(self, function: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        rule = _RULES.get(function)
        if rule is not None and (result := rule(self, function, *args, **kwargs)) is not _PASS:
            return result
        if self.edges is not None:
            for target in written_by(function, args, kwargs):
                self._before_write(target)
        return function(*args, **kwargs)

    def _before_write(self, target: Tensor) -> None:
        if self.edges is not None:
            before_write(self.edges, target)
            self.is_rewired = self.is_rewired or shares_memory(self.call.indices, target)

    def _graph(self) -> Edges | None:
        """The edges, unless they do not fit the nodes or have been written to during this call."""
        indices = self.call.indices
        if self.edges is None and not self.reasons:
            counts = self.call.node_counts()
            try:
                pattern = None if counts is None else pattern_of(indices, counts)
            except IndexError:  # PyG reports a bad index in its own words
                pattern = None
            if pattern is None:
                self.reasons.append("its arguments do not tell how many nodes there are")
            else:
                self.pattern = pattern.permuted((1, 0)) if self.target_line else pattern
                self.edges = Edges(self.pattern, copies=True)  # as PyG allows `x += layer(x, edge_index)`
        return None if self.is_rewired else self.edges

    def _line_of(self, index: object) -> int | None:
        return self.lines[id(index)][1] if id(index) in self.lines else None

    def _is_along_edges(self, tensor: Tensor, dim: int) -> bool:
        if dim in (0, -tensor.ndim):
            return tensor.ndim > 0
        self.reasons.append("its node_dim is not the first dimension")
        return False

    def subscript(self, function: Callable, source: Tensor, key: object) -> Tensor:
        if source is self.call.edge_index and type(key) is int:
            line = function(source, key)
            self.lines[id(line)] = line, key % 2
            return line
        return self.gather(function, source, 0, key)

    def broadcast(self, function: Callable, index: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """`view`, `expand` and their like, with which a scatter's index is given the shape of its messages."""
        if (line := self._line_of(index)) is None:
            return _PASS
        view = function(index, *args, **kwargs)
        if view.shape[:1] == index.shape[:1] and view.dtype == index.dtype and view.stride(0) == index.stride(0):
            self.lines[id(view)] = view, line
        return view

    def gather(self, _: Callable, source: Tensor, dim: int, index: Any) -> Tensor:
        line = self._line_of(index)
        if line is None or index.ndim != 1 or not self._is_along_edges(source, dim):
            return _PASS
        side, edges = int(line != self.target_line), self._graph()
        if edges is None or len(source) != self.pattern.shape[side] or source.device != index.device:
            return _PASS
        if not (is_plain(source) and source.is_floating_point()):
            return _PASS
        return edges.cols(source) if side else edges.rows(source)

    def linear(self, function: Callable, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A projection of edge features, which need not be stored either."""
        is_given = any([input is argument for argument in self.call.arguments.values()])
        if is_given and self.edges is not None and input.ndim > 1 and len(input) == self.edges.nnz:
            return function(self.edges.entries(input), *args, **kwargs)
        return _PASS

    def detach(self, _: Callable, scores: Tensor) -> Tensor:
        """A softmax that runs step by step starts so, and then reads its scores three times."""
        if isinstance(scores, StandIn) and _is_narrow(scores):
            settle(scores)
        return _PASS

    def _reducing(self, messages: object, index: Tensor, dim: int, nodes: int | None) -> Edges | None:
        """The edges, if a scatter of `messages` by `index` is a reduction over their rows."""
        if self._line_of(index) != self.target_line or not isinstance(messages, Tensor):
            return None
        edges = self._graph() if messages.is_floating_point() and self._is_along_edges(messages, dim) else None
        if edges is None or (len(messages), nodes) != (edges.nnz, self.pattern.shape[0]):
            return None
        is_ours = messages.edges is edges if isinstance(messages, StandIn) else is_plain(messages)
        return edges if is_ours and messages.device == index.device else None

    def _scattered(self, target: Tensor, dim: int, index: Tensor, src: Tensor, reduction: str) -> Tensor | None:
        if not is_plain(target) or (target.ndim < 2 and not isinstance(src, StandIn)):
            return None  # torch counts degrees quickly enough
        edges = self._reducing(src, index, dim, len(target))
        if edges is None or (target.dtype, target.shape[1:], index.shape) != (src.dtype, src.shape[1:], src.shape):
            return None
        self.is_helped = True
        known = self.reduced.get((id(src), reduction))
        reduced = edges.reduce(src, reduction) if known is None else known
        self._before_write(target)
        return reduced

    def scatter_add(self, _: Callable, target: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
        total = self._scattered(target, dim, index, src, "sum")
        return _PASS if total is None else target.add_(total)

    def scatter_reduce(
        self, _: Callable, target: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
    ) -> Tensor:
        is_extreme = reduce in ("amax", "amin") and not include_self
        if not is_extreme or (extreme := self._scattered(target, dim, index, src, reduce[1:])) is None:
            return _PASS
        occupied = self.pattern.derive(_occupied_rows).view(-1, *[1] * (target.ndim - 1))
        return target.copy_(torch.where(occupied, extreme, target))

    def multiply(self, _: Callable, first: Tensor, other: object) -> Tensor:
        if first is other and id(first) in self.squares and self.edges is not None:
            return self.squares[id(first)][1] if torch.is_grad_enabled() == self.edges.tracks_gradients else _PASS
        return _PASS

    def aggregate(self, module: Aggregation, messages: Tensor, index: Tensor, nodes: int) -> Tensor | None:
        self.squares, self.reduced = {}, {}
        if (edges := self._reducing(messages, index, self.call.layer.node_dim, nodes)) is None:
            return None
        if (reduction := plain_reduction(module)) is not None:
            self.is_helped = True
            return edges.reduce(messages, reduction)
        if len(wanted := reductions_in(module)) > 1 and isinstance(messages, StandIn):
            squares = messages * messages
            pairs = [(squares, "sum") if name == "squares" else (messages, name) for name in wanted]
            self.squares = {id(messages): (messages, squares)}
            self.reduced = {(id(part), name): out for (part, name), out in zip(pairs, edges.reduce_all(pairs))}
        return None

    def softmax(self, src: Tensor, index: Tensor, ptr: Tensor | None, nodes: int | None, dim: int) -> Tensor | None:
        if self.edges is None or not (ptr is None or isinstance(self.call.edge_index, EdgeIndex)):
            return None
        edges = self._reducing(src, index, dim, self.pattern.shape[0] if nodes is None else nodes)
        if edges is None or not _is_narrow(src):
            return None
        self.is_helped = True
        weights = primitives.softmax(edges.values(src), edges.where.coords, edges.where.rows)
        return weights.clone() if weights.requires_grad else weights  # PyG's may be written to; ours is saved

    def finish(self, result: Any, outcome: Outcome) -> Any:
        """Compute what outlives the call, while the tensors that it was recorded from are as they were."""
        self.squares.clear()

        def computed(kept: StandIn) -> Tensor:
            self.is_helped = True
            return settle(kept, None if _is_narrow(kept) else "keeping them")

        if type(result) is not Tensor:
            result = pytree.tree_map_only(StandIn, computed, result)
        attributes = vars(self.call.layer)
        for kept in self.edges.alive() if self.edges else ():
            tensor = computed(kept)
            attributes.update({name: tensor for name, value in attributes.items() if value is kept})
        stored = [f"messages were stored for {name}" for name in (self.edges.reasons if self.edges else ())]
        if self.call.method == "propagate" and not (self.is_helped or self.reasons or stored):
            self.reasons.append("it does not scatter floating-point messages by the edge_index that it was given")
        outcome.add(self.is_helped, *self.reasons, *stored)
        return result


def _offered(function: Callable, *args: object) -> Tensor | None:
    """The answer of the mode's rule for `function`, or `None` if no call is being fused."""
    is_watched = has_torch_function((None,))  # true of anything while a mode is on
    return handle_torch_function(_ask, (), function, *args) if is_watched else None


def _ask(*_: object) -> None:
    """Other modes call this, and so decline."""


def fused_aggregation(module: Aggregation, messages: Tensor, index: Tensor, nodes: int | None) -> Tensor | None:
    """The aggregation by one kernel, or `None` if `module` has to run."""
    return _offered(_Fusing.aggregate, module, messages, index, nodes)


def fused_softmax(src: Tensor, index: Tensor | None, ptr: Tensor | None, nodes: int | None, dim: int) -> Tensor | None:
    """PyG's `softmax` by one kernel, or `None` if that has to run."""
    return _offered(_Fusing.softmax, src, index, ptr, nodes, dim)


_RULES: dict[Callable, Callable[..., Any]] = {
    Tensor.__getitem__: _Fusing.subscript,
    **dict.fromkeys((Tensor.view, Tensor.unsqueeze, Tensor.expand, Tensor.expand_as), _Fusing.broadcast),
    Tensor.index_select: _Fusing.gather,
    torch.nn.functional.linear: _Fusing.linear,
    Tensor.detach: _Fusing.detach,
    Tensor.scatter_add_: _Fusing.scatter_add,
    Tensor.scatter_reduce_: _Fusing.scatter_reduce,
    Tensor.mul: _Fusing.multiply,
    _ask: lambda fusing, _, method, *args: method(fusing, *args),
}


def run_fused(call: Call, run: Callable[[], Any], outcome: Outcome) -> Any:
    """`run()`, which makes `call`, with its messages fused."""
    if (obstacle := call.obstacle()) is not None:
        outcome.add(False, obstacle)
        return run()
    with _Fusing(call) as fusing:
        result = run()
    return fusing.finish(result, outcome)

"""What the arguments of a call of `propagate` say, before any of it runs."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from sparsa.pyg import internals
from sparsa.torch_internals import is_plain, nothing_intercepts

_GRADIENT_NAMES = frozenset(["autograd", "register_hook", "retain_grad"])


@functools.lru_cache(256)
def _watches_gradients(kind: type) -> bool:
    """Whether a layer's own code asks for the gradients of its steps, which fused steps do not have."""
    codes = [getattr(inspect.unwrap(getattr(kind, name)), "__code__", None) for name in ("message", "edge_update")]
    return any([code is not None and not _GRADIENT_NAMES.isdisjoint(code.co_names) for code in codes])


class Call(NamedTuple):
    """`layer.<method>(edge_index, **arguments)`, where the method is `propagate` or `edge_updater`."""

    layer: MessagePassing
    method: str
    edge_index: Any
    arguments: dict[str, Any]

    @property
    def indices(self) -> Tensor:
        """`edge_index` as an ordinary tensor."""
        return self.edge_index.as_tensor() if isinstance(self.edge_index, EdgeIndex) else self.edge_index

    @property
    def target_line(self) -> int:
        """Which line of `edge_index` holds the nodes that receive."""
        return int(self.layer.flow == "source_to_target")

    def obstacle(self) -> str | None:
        """Why the call has to run unfused, if it does."""
        indices = self.indices
        if not isinstance(indices, Tensor) or indices.layout != torch.strided:
            return "it was given a sparse matrix, or something else that is no edge_index"
        if not nothing_intercepts() or not is_plain(indices) or indices.is_meta:
            return "it ran under a torch.func transform, a dispatch mode or a trace"
        if indices.dtype not in (torch.int64, torch.int32) or indices.shape[:-1] != (2,):
            return "its edge_index is not (2, edges) in int64 or int32"
        if internals.has_message_hooks(self.layer):
            return "a hook on its message or aggregate is handed every message"
        kind: type = type(self.layer)
        if _watches_gradients(kind):
            return "its message asks for the gradients of its own steps"
        return None

    def node_counts(self) -> tuple[int, int] | None:
        """How many nodes each line of `edge_index` numbers, as PyG will find from the arguments."""
        given = self.edge_index.sparse_size() if isinstance(self.edge_index, EdgeIndex) else self.arguments.get("size")
        counts, dim = list(given or (None, None)), self.layer.node_dim
        lines = {"_i": self.target_line, "_j": 1 - self.target_line}
        for name in internals.argument_names(self.layer, self.method):
            if name[-2:] in lines:
                value = self.arguments.get(name[:-2])
                for line, part in (
                    zip((0, 1), value) if isinstance(value, (tuple, list)) else [(lines[name[-2:]], value)]
                ):
                    if counts[line] is None and isinstance(part, Tensor) and -part.ndim <= dim < part.ndim:
                        counts[line] = part.shape[dim]
        known = [count for count in counts if count is not None]
        return (known[0], known[-1]) if known else None

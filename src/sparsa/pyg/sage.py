"""`SAGEConv` without its products of zeros, which are most of a sampled batch's work.

A sample lists its nodes hop by hop. Those of the last hop receive nothing, so their mean need not be projected. The
loss reads the seeds alone, so each layer's gradient is zero from some row on, and the backward pass stops there.
"""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import Linear, SAGEConv

from sparsa.entries import wrap
from sparsa.kernels.memory import empty, zeros
from sparsa.pattern import Pattern
from sparsa.primitives import segment_count
from sparsa.primitives.indices import count_nonzero
from sparsa.pyg import internals
from sparsa.pyg.aggregations import plain_reduction
from sparsa.pyg.patterns import pattern_of
from sparsa.torch_internals import any_autocast, is_plain, nothing_intercepts
from sparsa.torch_internals.modules import has_hooks

_METHODS = frozenset(["propagate", "message", "aggregate", "update"])


def _leading_rows(grad: Tensor) -> int:
    """How many rows it takes to hold all that is not zero. If the gradient may be differentiated in turn, all."""
    if torch.is_grad_enabled() or not (nothing_intercepts() and is_plain(grad)) or grad[-1].any():
        return len(grad)
    used = count_nonzero(grad).nonzero()
    return int(used[-1]) + 1 if len(used) else 0


def _padded(rows: Tensor, count: int) -> Tensor:
    return rows if len(rows) == count else torch.constant_pad_nd(rows, (0, 0, 0, count - len(rows)))


class _Sage(torch.autograd.Function):
    """`own @ root.T + bias`, plus `gathered @ weight.T` in the leading rows, where `gathered = A @ sources / counts`.

    `gathered` is a second result only so that the gradient can be differentiated. `own` is `None` if it is `sources`.
    """

    @staticmethod
    def forward(ctx: Any, pattern: Pattern, counts: Tensor | None, *operands: Any) -> tuple[Tensor, Tensor]:
        sources, own, weight, bias, root = operands
        ctx.is_bipartite, own = own is not None, sources if own is None else own
        gathered = wrap(pattern, sources.new_ones(pattern.nnz)) @ sources
        gathered = gathered if counts is None else gathered.div_(counts)
        out = empty((len(own), len(root)), own)
        out = torch.mm(own, root.T, out=out) if bias is None else torch.addmm(bias, own, root.T, out=out)
        out[: len(gathered)].addmm_(gathered, weight.T)
        ctx.axes, ctx.grid = pattern.axes, pattern.grid  # the coordinates are freed with the other saved tensors
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(pattern.raw_coords, counts, gathered, own, weight, root)
        return out, gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_gathered: Tensor | None) -> tuple:  # type: ignore[override]
        coords, counts, gathered, own, weight, root = ctx.saved_tensors
        needs_sources, needs_own, needs_weight, needs_bias, needs_root = ctx.needs_input_grad[2:]
        grad = zeros((len(own), len(root)), own) if grad is None else grad
        grad = (grad[: _leading_rows(grad)] if of_gathered is None else grad).contiguous()
        received, of_sources = grad[: len(gathered)], None
        if needs_sources:
            spread = received @ weight if of_gathered is None else torch.addmm(of_gathered, received, weight)
            spread = spread if counts is None else spread.div_(counts[: len(spread)])
            pattern = object.__new__(Pattern).hold(coords, ctx.axes, ctx.grid, None, False)
            A = wrap(pattern, own.new_ones(pattern.nnz))
            of_sources = (A if len(spread) == len(gathered) else A[: len(spread)]).T @ spread
            if not ctx.is_bipartite:
                of_sources[: len(grad)].addmm_(grad, root)
        return (
            None,
            None,
            of_sources,
            _padded(grad @ root, len(own)) if needs_own else None,
            received.T @ gathered[: len(received)] if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            grad.T @ own[: len(grad)] if needs_root else None,
        )


def _is_as_built(layer: SAGEConv) -> bool:
    """Whether it is a sum or a mean between two plain projections, with nobody watching its steps."""
    if layer.project or not layer.root_weight or layer.explain or layer.node_dim not in (0, -2):
        return False
    for linear in (layer.lin_l, layer.lin_r):
        if type(linear) is not Linear or has_hooks(linear) or "forward" in vars(linear):
            return False
    if type(layer).__base__ is not SAGEConv or layer.decomposed_layers != 1:
        return False
    is_watched = internals.has_message_hooks(layer) or internals.has_propagate_hooks(layer)
    return not is_watched and layer.lin_r.bias is None and _METHODS.isdisjoint(vars(layer))


def _fit(edge_index: object, sources: Any, own: Any, weight: Tensor, bias: Tensor | None, root: Tensor) -> bool:
    """Whether these are ordinary operands in the CPU's memory. Another device would be waited for at each search."""
    if type(edge_index) is not Tensor or edge_index.dtype not in (torch.int64, torch.int32):
        return False
    tensors = [sources, own, weight, root] + [bias] * (bias is not None)
    if not all([isinstance(x, Tensor) and is_plain(x) and x.is_cpu for x in (edge_index, *tensors)]):
        return False
    if {x.dtype for x in tensors} not in ({torch.float32}, {torch.float64}) or edge_index.shape[:-1] != (2,):
        return False
    has_widths = sources.shape[1:] == weight.shape[1:] and own.shape[1:] == root.shape[1:] and len(weight) == len(root)
    return has_widths and edge_index.shape[1] > 0


def sage_forward(layer: SAGEConv, x: Any, edge_index: Any, size: Any = None) -> Tensor | None:
    """`layer(x, edge_index, size)`, or `None` if the layer's own code has to run."""
    if torch.compiler.is_compiling() or any_autocast() or not nothing_intercepts() or not _is_as_built(layer):
        return None
    (sources, own), reduction = x if type(x) is tuple and len(x) == 2 else (x, x), plain_reduction(layer.aggr_module)
    parameters = layer.lin_l.weight, layer.lin_l.bias, layer.lin_r.weight
    if reduction not in ("sum", "mean") or not _fit(edge_index, sources, own, *parameters):
        return None
    sources_line = int(layer.flow != "source_to_target")
    receiving = int(edge_index[1 - sources_line].max()) + 1
    is_sized = size is None or (type(size) is tuple and size == (len(sources), len(own)))
    if not (0 < receiving <= len(own) and is_sized) or (sources_line and own is not sources):
        return None
    try:
        pattern = pattern_of(edge_index, (receiving, len(sources)) if sources_line else (len(sources), receiving))
    except IndexError:  # PyG reports a bad index in its own words
        return None
    pattern, counts = pattern if sources_line else pattern.permuted((1, 0)), None
    if reduction == "mean":
        counts = segment_count(pattern.raw_coords, pattern.key([0])).clamp_(min=1).to(sources.dtype).unsqueeze_(1)
    out, _ = _Sage.apply(pattern, counts, sources, None if own is sources else own, *parameters)
    return torch.nn.functional.normalize(out, dim=-1) if layer.normalize else out

"""`Edges`: gathers onto a pattern's entries that are only recorded, and the reductions that compute them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparsa import primitives
from sparsa.kernels.memory import accumulator, as_dtype
from sparsa.kernels.messages.expression import (
    COL,
    ENTRY,
    ROW,
    Arguments,
    Output,
    Term,
    Unfusable,
    in_order,
    program_of,
    rounded,
)
from sparsa.kernels.messages.passes import Where
from sparsa.messages.functions import term_of
from sparsa.messages.rewrites import leaf, unchanged
from sparsa.messages.stand_in import StandIn, real, settle, stand_in
from sparsa.pattern import Pattern
from sparsa.primitives.messages import Call, fused, is_fusable, pull_back, read_by_gradients, shared_extreme
from sparsa.torch_internals import nothing_intercepts
from sparsa.torch_internals.stand_ins import Tracking, tracking

REDUCTIONS = ("sum", "mean", "max", "min")


def _pieces(term: Term) -> list[Term]:
    """The terms that a concatenation is made of."""
    return [piece for part in term.args for piece in _pieces(part)] if term.op == "cat" else [term]


def _assembled(term: Term, pieces: Iterator[Tensor]) -> Tensor:
    if term.op != "cat":
        return next(pieces)
    return torch.cat([_assembled(part, pieces) for part in term.args], term.detail + 1)


class Edges:
    """The entries of a pattern without blocks, for one call's messages. Rows and columns count through the batch.

    Where no kernel can be generated, as under a `torch.func` transform, the gathers are real and all else is torch's.
    `reasons` names each function for which a stand-in had to be computed at every entry. With `copies`, a
    gathered tensor that a gradient reads is copied, so that it may be written to before the backward pass.
    """

    def __init__(self, pattern: Pattern, copies: bool = False) -> None:
        self.where = Where(pattern.raw_coords, *pattern.line_keys())
        self.nnz, self.device = pattern.nnz, pattern.device
        self.records = not torch.compiler.is_compiling() and nothing_intercepts() and self.nnz > 0
        self.tracking = tracking() if self.records else Tracking(False, None)
        self.tracks_gradients = self.tracking.is_enabled
        self.copies = copies
        self._originals: list[Tensor] = []
        self.reasons: list[str] = []
        self.stand_ins: list[weakref.ref[StandIn]] = []

    def is_like(self, other: Edges) -> bool:
        """Whether the stand-ins of both can be mixed."""
        is_same = self.where.coords is other.where.coords and self.where[1:] == other.where[1:]
        return is_same and self.tracking == other.tracking

    def is_recording(self) -> bool:
        """Whether putting off an operation now would go unnoticed."""
        return self.records and self.tracking.is_current() and nothing_intercepts()

    def _can_record(self, x: Tensor) -> bool:
        return self.is_recording() and is_fusable(x)

    def _gathered(self, x: Tensor, place: str) -> Tensor:
        x, key = real(x, "gather"), self.where.rows if place == ROW else self.where.cols
        if not x.ndim or x.shape[0] != key[-1]:
            raise ValueError(f"a tensor of shape {tuple(x.shape)} cannot be gathered by {key[-1]} {place}s")
        if self._can_record(x):
            self._originals += [x] * self.copies
            return stand_in(self, leaf(x, place, tuple(x.shape[1:])), x.dtype)
        return primitives.gather(x, self.where.coords, key)

    def rows(self, x: Tensor) -> Tensor:
        """`x[i]`, for the row `i` of each entry."""
        return self._gathered(x, ROW)

    def cols(self, x: Tensor) -> Tensor:
        """`x[j]`, for the column `j` of each entry."""
        return self._gathered(x, COL)

    def without_unread(self, x: Tensor, place: str) -> Tensor:
        """`x` with 0 for each row or column that no entry has, so that a gradient never takes 0 * NaN from one."""
        if place not in (ROW, COL):
            return x
        counts = primitives.segment_count(self.where.coords, self.where.rows if place == ROW else self.where.cols)
        if x.is_cpu and counts.all():  # elsewhere, asking would cost a wait
            return x
        return x.masked_fill((counts == 0).view(-1, *[1] * (x.ndim - 1)), 0)

    def entries(self, x: Tensor) -> Tensor:
        """`x`, of shape `(nnz, ...)`, such that what is done to it is recorded too."""
        self._check(x)
        if not self._can_record(x):
            return x
        recorded = stand_in(self, leaf(x, ENTRY, tuple(x.shape[1:])), x.dtype)
        recorded.hold(x)
        return recorded

    def _check(self, messages: Tensor) -> None:
        if not isinstance(messages, Tensor):
            raise TypeError(f"messages must be one dense torch.Tensor, not {type(messages).__name__}")
        if not messages.shape or messages.shape[0] != self.nnz:
            raise ValueError(
                f"messages must have shape ({self.nnz}, ...), one for each entry, not {tuple(messages.shape)}"
            )

    def _call(self, terms: Sequence[Term], outputs: Sequence[Output]) -> tuple[Call, list[Tensor]]:
        arguments = Arguments()
        dtype = torch.float64 if any([output.dtype == torch.float64 for output in outputs]) else torch.float32
        program = program_of(terms, outputs, dtype, arguments)
        shapes = [torch.Size((self.where.count(out.place), *term.shape)) for term, out in zip(terms, outputs)]
        return Call(program, self.where, arguments.numbers, shapes), [unchanged(x) for x in arguments.sources]

    def _evaluated(self, terms: Sequence[Term], outputs: Sequence[Output]) -> list[Tensor]:
        """All the outputs, from one pass."""
        pairs = [(piece, output) for term, output in zip(terms, outputs) for piece in _pieces(term)]
        # The gradient of an extreme finds its entries by comparing them with it.
        pieces = [piece if output.reduction == "sum" else rounded(piece, output.dtype) for piece, output in pairs]
        call, inputs = self._call(pieces, [output for _, output in pairs])
        if self._originals and torch.is_grad_enabled():
            read = read_by_gradients(call.program, inputs, [x.requires_grad for x in inputs])
            originals = {id(x) for x in self._originals}
            inputs = [x.clone() if n in read and id(x) in originals else x for n, x in enumerate(inputs)]
        results = iter(fused(call, *inputs))
        return [_assembled(term, results) for term in terms]

    def computed(self, term: Term, dtype: torch.dtype, reason: str | None = None) -> Tensor:
        """`term` at each entry, as a new tensor."""
        if reason is not None:
            self.reasons.append(reason)
        (values,) = self._evaluated([term], [Output(ENTRY, torch.float32 if dtype == torch.bool else dtype)])
        return as_dtype(values, dtype)

    def pulled_back(self, term: Term, grad: Tensor, wanted: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of some inputs of `term`, from the gradient of `computed(term)`."""
        if term.op == "cat":
            grads = grad.split([part.shape[term.detail] for part in term.args], term.detail + 1)
            shares = list(zip(*[self.pulled_back(*pair, wanted) for pair in zip(term.args, grads)]))
        else:
            call, inputs = self._call([term], [Output(ENTRY, grad.dtype)])
            found = pull_back(call, inputs, [x.requires_grad for x in inputs], {0: grad}, {})
            shares = [tuple([found[n] for n in found if inputs[n] is x]) for x in wanted]
        present = [[share for share in its if share is not None] for its in shares]
        return [functools.reduce(torch.add, its) if its else None for its in present]

    def values(self, messages: Tensor) -> Tensor:
        """The messages as a real tensor that was asked for, and so has no place in `reasons`."""
        self._check(messages)
        return real(messages, None)

    def alive(self) -> list[StandIn]:
        """The stand-ins that something still refers to."""
        return [x for x in [reference() for reference in self.stand_ins] if x is not None]

    def close(self) -> None:
        """Compute the stand-ins that someone has kept, while what they were recorded from is as it was."""
        for kept in self.alive():
            settle(kept, "keeping it")

    def reduce(self, messages: Tensor, reduction: str) -> Tensor:
        """One of `REDUCTIONS` over the entries of each row; 0 for a row with none."""
        return self.reduce_all([(messages, reduction)])[0]

    def reduce_all(self, requests: Sequence[tuple[Tensor, str]]) -> list[Tensor]:
        """`reduce` for each pair of messages and a reduction, in one pass."""
        for messages, reduction in requests:
            self._check(messages)
            if reduction not in REDUCTIONS:
                raise ValueError(f"reduce must be one of {REDUCTIONS} or None, not {reduction!r}")
        terms = [self._term(*request) for request in requests]
        outputs = [
            Output(ROW, accumulator(x.dtype)) if reduction == "mean" else Output(ROW, x.dtype, reduction)
            for term, (x, reduction) in zip(terms, requests)
            if term is not None
        ]
        results = iter(self._evaluated([term for term in terms if term is not None], outputs) if outputs else ())
        totals = [self._unfused(*request) if term is None else next(results) for term, request in zip(terms, requests)]
        return [
            as_dtype(total.div_(self._counts(total)), x.dtype) if reduction == "mean" else total
            for total, (x, reduction) in zip(totals, requests)
        ]

    def _counts(self, like: Tensor) -> Tensor:
        counts = primitives.segment_count(self.where.coords, self.where.rows).clamp(min=1)
        return counts.to(like.dtype).view(-1, *[1] * (like.ndim - 1))

    def _term(self, messages: Tensor, reduction: str) -> Term | None:
        if not (self.records and messages.dtype.is_floating_point):
            return None
        if isinstance(messages, StandIn):
            try:
                term = term_of(self, messages)
                # Two GPU kernels may order a sum differently, and the gradient of an extreme needs the same bits.
                is_exact = self.device.type == "cpu" or reduction in ("sum", "mean")
                if is_exact or not any([part.op in ("sum", "matmul") for part in in_order([term])]):
                    return term
            except Unfusable:
                pass
            messages = real(messages, reduction)
        return leaf(messages, ENTRY, tuple(messages.shape[1:])) if is_fusable(messages) else None

    def _unfused(self, messages: Tensor, reduction: str) -> Tensor:
        messages, where = real(messages, reduction), self.where[:2]
        if reduction == "sum":
            return primitives.segment_sum(messages.long() if messages.dtype == torch.bool else messages, *where)
        if reduction == "mean":
            if not (messages.is_floating_point() or messages.is_complex()):
                raise TypeError(f"mean needs floating-point or complex messages, not {messages.dtype}: convert them")
            return primitives.segment_sum(as_dtype(messages, accumulator(messages.dtype)), *where)
        if messages.is_complex():
            raise TypeError("complex numbers have no order, so reduce must be 'sum', 'mean' or None")
        return shared_extreme(messages, *where, reduction == "max")

"""A message and its reduction as one differentiable call. Its gradient is another such call, so every order follows."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from sparsa.kernels.memory import accumulator, as_dtype
from sparsa.kernels.messages import derivatives, passes
from sparsa.kernels.messages.expression import COL, ENTRY, ROW, SHARED, Program, Term, in_order, padded
from sparsa.kernels.messages.passes import Where
from sparsa.kernels.plans import Key
from sparsa.primitives.segments import gather, segment_extreme, segment_sum
from sparsa.torch_internals import is_plain, is_transformed, keeps_graph, nothing_intercepts, quick_apply, untraced

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Call(NamedTuple):
    """All of a call but its tensors. `shapes` are those of the outputs."""

    program: Program
    where: Where
    numbers: Sequence[float]
    shapes: Sequence[torch.Size]


def is_fusable(x: Tensor) -> bool:
    """Whether generated kernels can read `x`."""
    is_dense = is_plain(x) and x.layout == torch.strided and x.numel() > 0
    return is_dense and x.dtype in FLOATS and passes.emitter(x) is not None


def shared_extreme(values: Tensor, coords: Tensor, key: Key, is_max: bool) -> Tensor:
    """The greatest or least value of each segment. Values that tie share its gradient equally."""
    top = segment_extreme(values.detach(), coords, key, is_max, 0)
    if not values.is_floating_point():
        return top
    tops, wide = gather(top, coords, key), accumulator(values.dtype)
    wins = (values == tops) | values.isnan()
    ties = gather(segment_sum(wins.to(wide), coords, key), coords, key)
    # The winners' excess over a finite extreme is 0, and has the gradient.
    excess = segment_sum(torch.where(wins, values - tops.nan_to_num(0, 0, 0), 0) / ties, coords, key)
    return (top + excess).to(values.dtype)


_TORCH_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "expand": lambda x: x,
}


def _in_torch(term: Term, args: list[Tensor]) -> Tensor:
    """One step on whole tensors, whose first dimension is the entries, or 1."""
    if term.op == "view":
        return args[0].reshape(-1, *term.shape)
    if term.op == "sum":
        return args[0].sum_to_size(len(args[0]), *term.shape)
    if term.op == "round":
        return args[0].to(term.detail).to(args[0].dtype)
    args = [x.reshape(len(x), *padded(arg.shape, len(term.shape))) for x, arg in zip(args, term.args)]
    result = (_TORCH_FUNCTIONS.get(term.op) or getattr(torch, term.op))(*args)
    return result.to(args[0].dtype).expand(-1, *term.shape)


def unfused(call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The outputs by torch's own operations and the other primitives, with a tensor for each step."""
    program, (coords, *keys), values = call.program, call.where, {}
    terms, key_of = program.terms(), dict(zip((ROW, COL), keys))
    for term in in_order(terms):
        if term.op == "input":
            position, place = term.detail
            x = inputs[position].reshape(-1, *term.shape).to(program.dtype)
            values[term] = gather(x, coords, key_of[place]) if place in key_of else x
        elif term.args:
            values[term] = _in_torch(term, [values[arg] for arg in term.args])
        else:
            number = call.numbers[term.detail] if term.op == "number" else term.detail
            values[term] = coords.new_full((1,), number, dtype=torch.float64).to(program.dtype)
    outputs = []
    for result, (place, dtype, reduction), shape in zip(program.results, program.outputs, call.shapes):
        out = values[terms[result]].expand(coords.shape[1], *terms[result].shape)
        if reduction != "sum":
            out = shared_extreme(out, coords, key_of[place], reduction == "max")
        elif place != ENTRY:
            out = out.sum(0) if place == SHARED else segment_sum(out, coords, key_of[place])
        outputs.append(out.to(dtype).reshape(shape))
    return tuple(outputs)


def _run(call: Call, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(passes.run(call.program, call.where, inputs, call.numbers, call.shapes))


def _wanted(inputs: Sequence[Tensor], needs: Sequence[bool]) -> tuple[torch.dtype | None, ...]:
    return tuple([x.dtype if needed else None for x, needed in zip(inputs, needs)])


def read_by_gradients(program: Program, inputs: Sequence[Tensor], needs: Sequence[bool]) -> Container[int]:
    """The positions of the inputs that the backward pass will read."""
    return derivatives.gradients(program, _wanted(inputs, needs), tuple(range(len(program.outputs))))[0].inputs


def _unfused_gradients(
    call: Call, inputs: Sequence[Tensor], needs: Sequence[bool], grads: dict[int, Tensor]
) -> dict[int, Tensor]:
    def outputs(chosen: dict[int, Tensor]) -> dict[int, Tensor]:
        results = unfused(call, *[chosen.get(n, x) for n, x in enumerate(inputs)])
        return {n: results[n] for n in grads}

    return torch.func.vjp(outputs, {n: x for n, x in enumerate(inputs) if needs[n]})[1](grads)[0]


@untraced
def pull_back(
    call: Call, inputs: Sequence[Tensor], needs: Sequence[bool], grads: dict[int, Tensor], extremes: dict[int, Tensor]
) -> dict[int, Tensor]:
    """The gradients of the inputs from those of the outputs, by position. `extremes` are the outputs that are such."""
    program = call.program
    is_seen = not nothing_intercepts() or any([is_transformed(grad) or not is_plain(grad) for grad in grads.values()])
    if is_seen or not _fuses(program, passes.emitter(inputs[0])):
        return _unfused_gradients(call, inputs, needs, grads)
    tops = {n: extremes[n].detach() for n in grads if n in extremes}
    if tops:
        counting = derivatives.ties(program, len(inputs), tuple(tops))
        shapes = [top.shape for top in tops.values()]
        ties = _run(call._replace(program=counting, shapes=shapes), [*inputs, *tops.values()])
        grads = grads | {n: as_dtype(grads[n], program.dtype) / tie.clamp_(min=1) for n, tie in zip(tops, ties)}
    backward, positions = derivatives.gradients(program, _wanted(inputs, needs), tuple(grads))
    if not positions:
        return {}
    call = Call(backward, call.where, call.numbers, [inputs[n].shape for n in positions])
    return dict(zip(positions, fused(call, *inputs, *grads.values(), *tops.values())))


class Propagate(Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = _run(call, inputs)
        program, ctx.call = call.program, call
        # An input that no gradient reads is not kept, and so may be written to.
        read = read_by_gradients(program, inputs, ctx.needs_input_grad[1:])
        kept = [x if n in read else x.new_zeros(()).expand(x.shape) for n, x in enumerate(inputs)]
        ctx.save_for_backward(*kept, *[outputs[n] for n in program.extremes])
        ctx.set_materialize_grads(False)  # a missing gradient is not zero: 0 * inf would be NaN
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        given = {n: grad for n, grad in enumerate(grads) if grad is not None}
        extremes = dict(zip(ctx.call.program.extremes, saved[len(needs) :]))
        found = pull_back(ctx.call, saved[: len(needs)], needs, given, extremes) if given else {}
        if not keeps_graph():  # so that a loss that is kept holds no pattern
            ctx.call = None
        return None, *[found.get(n) for n in range(len(needs))]


_propagate = quick_apply(Propagate)


@functools.lru_cache(passes.PROGRAMS_KEPT)
def _fuses(program: Program, emitter: passes.Emitter | None) -> bool:
    return emitter is not None and all([emitter.fuses(part.program) for part in passes.passes(program)])


def fused(call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The outputs of a program, each of whose inputs `is_fusable`."""
    if not (nothing_intercepts() and _fuses(call.program, passes.emitter(inputs[0]))):
        return unfused(call, *inputs)
    if torch.is_grad_enabled() and any([x.requires_grad for x in inputs]):
        return _propagate(call, *inputs)
    return _run(call, inputs)

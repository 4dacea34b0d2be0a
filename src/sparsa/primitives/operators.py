"""A primitive as `torch.library` and autograd know it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import Function

from sparsa.kernels.forks import no_fork
from sparsa.primitives.calls import Routes, Where, entry_point, kept_call
from sparsa.torch_internals import hide_from_dynamo, keeps_graph, quick_apply, when_dynamo_loads

_library = torch.library.Library("sparsa", "DEF")
_TAGS = (torch.Tag.cudagraph_unsafe,)  # a first call builds plans, which must outlive the graph's memory pool


def tuples(arguments: Sequence[Any]) -> list[Any]:
    """The arguments with tuples for the lists that the dispatcher gives."""
    return [tuple(argument) if isinstance(argument, list) else argument for argument in arguments]


class Operator:
    """A library operator, whose tensors of coordinates have names that end in `coords`.

    Defining one takes most of a millisecond, so that waits for its first use, or for Dynamo's import, which comes
    before any saved program is loaded.
    """

    routes: Routes

    def __init__(self, schema: str, prepare: Callable, fake: Callable) -> None:
        self.name, self.schema, self.prepare = schema.partition("(")[0], schema, prepare
        tensors = re.findall(r"Tensor\?? (\w+)", schema)
        self.tensors, self.operands = len(tensors), sum(not name.endswith("coords") for name in tensors)
        self._op: Callable | None = None
        self._rules: list[Callable] = []
        self.register(torch.library.register_fake, fake)

    def register(self, function: Callable, *args: object, **kwargs: object) -> None:
        """Have one of `torch.library`'s functions called on the operator, once that is defined."""
        self._rules.append(lambda: function(f"sparsa::{self.name}", *args, lib=_library, **kwargs))

    @property
    def op(self) -> Callable:
        return self._op or self._define()

    def _define(self) -> Callable:
        with no_fork:
            if self._op is None:
                _library.define(self.schema, tags=_TAGS)
                _library.impl(self.name, self._launch, "CompositeExplicitAutograd")
                for rule in self._rules:
                    rule()
                self._op = getattr(torch.ops.sparsa, self.name).default
        return self._op

    @hide_from_dynamo
    def _launch(self, *arguments: Any) -> Any:
        return kept_call(self.routes, tuple(tuples(arguments[self.operands :]))).launch(*arguments[: self.operands])

    def primitive(self, intercepted: Callable, eager: Callable) -> Callable[..., Any]:
        """The function that callers use, once every rule is registered. See `Routes`."""
        self.routes = Routes(self.operands, self.tensors - self.operands, self.prepare, intercepted, eager)
        when_dynamo_loads(self._define)
        return entry_point(self.name, self.routes)

    def differentiate(
        self, save: Callable, backward: Callable, saves: bool = True
    ) -> Callable[[Callable, Where], Callable]:
        """Give the operator its gradient, and return the light route to the same from a kernel.

        `backward(ctx, *grads)` finds the arguments that follow the operands in `ctx.rest`, where no hook can copy them
        away from their plans. It may keep its own prepared calls in the dictionary `ctx.calls`. If `save` saves
        tensors, both go when those do, so that a loss that is kept holds no pattern.
        """

        def forward(ctx: Any, *inputs: Any) -> Any:
            *operands, (kernel, where, ctx.calls) = inputs
            ctx.rest, output = where.arguments(), kernel(*operands)
            save(ctx, operands, output)
            return output

        def padded_backward(ctx: Any, *grads: Any) -> tuple:
            results = backward(ctx, *grads)
            if saves and not keeps_graph():
                ctx.rest = ctx.calls = None
            return (*results, *[None] * (len(ctx.needs_input_grad) - len(results)))

        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            ctx.rest, ctx.calls = tuples(inputs[self.operands :]), {}
            save(ctx, inputs[: self.operands], output)

        def light(kernel: Callable, where: Where) -> Callable:
            state = kernel, where, dict[Any, Callable]()
            return lambda *operands: apply(*operands, state)

        self.register(torch.library.register_autograd, padded_backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(padded_backward)}
        apply = quick_apply(type(self.name.title().replace("_", ""), (Function,), methods))
        return light

"""The private torch calls behind the stand-ins of messages. Each has a canary in `tests/test_stand_ins.py`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from sparsa.torch_internals.dynamo_import import when_dynamo_loads

T = TypeVar("T", bound=Tensor)

as_ordinary_tensors = torch._C.DisableTorchFunctionSubclass
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def hollow(cls: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> T:
    """A tensor of a subclass, with no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)  # type: ignore[return-value]


class Tracking(NamedTuple):
    """How autograd treats what is computed now. `hooks` pack and unpack saved tensors, as checkpointing has them do."""

    is_enabled: bool
    hooks: tuple[Callable, Callable] | None

    def is_current(self) -> bool:
        return self == (torch.is_grad_enabled(), _saving_hooks(False))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.is_enabled))
            if self.hooks != _saving_hooks(False):
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(*self.hooks or (Tensor.detach, lambda x: x))
                )
            yield


def tracking() -> Tracking:
    return Tracking(torch.is_grad_enabled(), _saving_hooks(False))


def writes_to(operator: object) -> list[int]:
    """The positions of the arguments that an ATen operator writes to."""
    arguments = operator._schema.arguments  # type: ignore[attr-defined]
    return [n for n, argument in enumerate(arguments) if argument.alias_info and argument.alias_info.is_write]


def graph_may_break() -> bool:
    """Whether Dynamo, which must be tracing the caller, may leave its graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)


when_dynamo_loads(lambda: torch.compiler.assume_constant_result(graph_may_break))

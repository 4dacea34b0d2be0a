"""Every private torch call. Each has a canary in `tests/test_torch_internals.py`, or where its file says."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils.data._utils.collate import default_collate_fn_map as collate_functions

from sparsa.torch_internals.dynamo_import import when_dynamo_loads

__all__ = ["collate_functions", "forward_ad", "pytree", "when_dynamo_loads"]

P = ParamSpec("P")
R = TypeVar("R")

_functorch = torch._C._functorch
in_transform = torch._C._are_functorch_transforms_active
any_autocast = torch._C._is_any_autocast_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
jit_trace = torch._C._get_tracing_state  # `None` unless torch.jit.trace is recording
_has_storage = torch._C._has_storage
is_lazy_zero = Tensor._is_zerotensor  # autograd's zero tensors own no memory
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]  # in half the time of torch.empty
_Guards = torch._C._dynamo.guards.TensorGuards
_is_included, _PRE_DISPATCH = torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def in_dual_level() -> bool:
    """Whether forward-mode differentiation is under way."""
    return forward_ad._current_level >= 0


def nothing_intercepts() -> bool:
    """Whether no transform, dual level, dispatch mode or trace needs to see the next call."""
    is_traced = _dispatch_modes() or _is_included(_PRE_DISPATCH) or jit_trace()
    return not (is_traced or in_transform() or forward_ad._current_level >= 0)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The type that autocast now lowers products to on `device`."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def is_plain(tensor: Tensor | None) -> bool:
    """Whether `tensor` is `None` or memory that a kernel can read, rather than a wrapper, a subclass or a shape."""
    return tensor is None or (type(tensor) in _PLAIN_TYPES and _has_storage(tensor) and not tensor.is_meta)


def has_no_data(tensor: Tensor) -> bool:
    """Whether `tensor` is only a shape: a meta tensor, or a fake one."""
    return tensor.is_meta or (type(tensor) is not Tensor and is_fake(tensor))


def require_data(tensor: Tensor) -> None:
    """Refuse a tensor that is only a shape, in work that depends on where the entries are."""
    if has_no_data(tensor):
        kind = "on the meta device" if tensor.is_meta else "fake, as under FakeTensorMode or torch.export"
        raise ValueError(
            f"this operation reads indices or data to decide where entries go, but the tensor is {kind}: "
            "build the pattern from real tensors beforehand"
        )


def may_be_differentiated_later() -> bool:
    """Whether a program is being recorded, which may get gradients whatever its example inputs require."""
    return torch.compiler.is_exporting() or (not is_dynamo_compiling() and _dispatch_modes() > 0)


def guard(tensors: Sequence[Tensor | None]) -> Callable[..., bool]:
    """A check, in a tenth of a microsecond, that other tensors are like these and that dispatch is as it is now.

    It compares types, dtypes, devices, shapes, strides, `requires_grad` and lazy flags; and it notices autocast,
    inference mode, transforms, dispatch modes and tracing. It sees neither grad mode nor a dual level.
    """
    if len({*map(id, tensors), id(None)}) > len(tensors):
        return _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[arg-type]
    # Torch's guard takes neither `None` nor one tensor twice.
    checks = [functools.partial(operator.is_, None) if tensor is None else guard([tensor]) for tensor in tensors]
    return lambda *others: all(map(operator.call, checks, others))


def quick_apply(function: type[torch.autograd.Function]) -> Callable:
    """`function.apply` without the Python layer that serves `torch.func`, which doubles its cost."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_transformed(grad: Tensor) -> bool:
    """Whether a backward pass runs under a transform, or on the batched gradients of `torch.autograd.functional`."""
    return in_transform() or in_dual_level() or _functorch.is_legacy_batchedtensor(grad)


def under_vmap(tensor: Tensor) -> Tensor | None:
    """The tensor inside the wrappers of `torch.vmap`, or `None` if another transform follows it."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return None if _functorch.is_functorch_wrapped_tensor(tensor) else tensor


def transform_level(tensor: Tensor) -> int:
    """The depth of the innermost `torch.func` transform that wraps `tensor`."""
    return _functorch.maybe_get_level(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    """The data under `torch.func`'s wrappers, for work that decides where entries go."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            raise ValueError(
                "vmap cannot map over data that decides which entries are stored: "
                "build a batched sparse tensor first, and map over it with sparsa.vmap"
            )
        tensor = _functorch.get_unwrapped(tensor)
    if not is_plain(tensor):
        require_data(tensor)
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        plain.copy_(tensor.detach())  # a subclass may keep its data anywhere
        return plain
    return tensor.detach() if tensor.requires_grad else tensor


@contextlib.contextmanager
def _outside_transforms() -> Iterator[None]:
    with torch._C._DisableFuncTorch(), _python_dispatch._disable_current_modes(), torch.inference_mode(False):
        yield


def hide_from_dynamo(function: Callable[P, R]) -> Callable[P, R]:
    """Stop Dynamo from compiling `function` and what it calls, when it runs after a graph break. It costs nothing."""

    def register() -> None:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))

    when_dynamo_loads(register)
    return function


def _call_outside_graph(function: Callable[..., R], args: tuple, kwargs: dict) -> R:
    return function(*args, **kwargs)


def _disable_tracing() -> None:
    global _call_outside_graph
    reason = "this sparsa operation derives a new pattern, which a whole graph cannot hold: call it beforehand"
    _call_outside_graph = torch.compiler.disable(_call_outside_graph, reason=reason)


def _marked(function: Callable[P, R], on_real_tensors: bool) -> Callable[P, R]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            return _call_outside_graph(wrapper, args, kwargs)
        if on_real_tensors and (in_transform() or _dispatch_modes() or torch.is_inference_mode_enabled()):
            with _outside_transforms():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


when_dynamo_loads(_disable_tracing)
hide_from_dynamo(_marked(_call_outside_graph, False))  # and so every wrapper, as they share their code


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that `torch.compile` should run as it is, at the price of a graph break."""
    return _marked(function, on_real_tensors=False)


def structural(function: Callable[P, R]) -> Callable[P, R]:
    """Mark work on indices, which has no derivative: it runs on real tensors, outside every trace and transform."""
    return _marked(function, on_real_tensors=True)


def version_of(tensor: Tensor) -> int:
    """A number that changes with each in-place write."""
    return 0 if tensor.is_inference() else tensor._version


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, bool]:
    """The device, the dtype and `non_blocking` in the arguments of `Tensor.to`."""
    return torch._C._nn._parse_to(*args, **kwargs)[:3]


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor in their own order, coalesced or not. They carry no gradient."""
    return tensor._indices(), tensor._values()


def cuda_allows_tf32() -> bool:
    """torch's own setting for float32 products."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def keep_whole(function: Callable) -> None:
    """Make Dynamo put `function` in a graph as one node, and never look inside."""
    when_dynamo_loads(lambda: torch.compiler.allow_in_graph(function))
    hide_from_dynamo(function)

"""A device that lives in host memory and behaves as CUDA does where that can break a program.

It refuses operands on mixed devices and integer matrix products, counts each wait for the device, and runs Triton
kernels in the interpreter. `install` changes torch for the whole process, as torch allows one such device and never
forgets it.
"""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library
_listeners: list[list[str]] = []
_prepared_modules: set[str] = set()

# These touch only sizes and strides, so the CPU's kernels serve any device.
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex"
# Their result, or its size, has to reach the host.
_READS = """_local_scalar_dense equal nonzero masked_select _unique2 unique_dim unique_consecutive bincount
    unique_dim_consecutive"""
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # these take their indices from the host too
_FLOAT_ONLY = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}


@contextlib.contextmanager
def waits() -> Iterator[list[str]]:
    """Collects a description of each wait for the device."""
    _listeners.append(found := [])
    try:
        yield found
    finally:
        _listeners.pop()


def _wait(cause: str) -> None:
    if _listeners:
        callers = [frame for frame in traceback.extract_stack() if f"src{os.sep}sparsa" in frame.filename]
        where = " < ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in callers[:-4:-1])
        for found in _listeners:
            found.append(f"{cause} {where}")


def _is_ours(x: Any) -> bool:
    return isinstance(x, Tensor) and x.device.type == NAME


def _point(tensor: Tensor, storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    with torch._C._DisableTorchDispatch():
        layout = like.storage_offset(), like.shape, like.stride()
        aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _on_device(host: Tensor, tensor: Tensor | None = None) -> Tensor:
    """`tensor`, or a new one, over the memory of `host`."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.host = memory
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor, storage, host)


def _on_host(x: Any) -> Any:
    if _is_ours(x):
        return _point(torch.empty(0, dtype=x.dtype, device="cpu"), x.untyped_storage().host, x)
    return torch.device("cpu") if isinstance(x, torch.device) else x


def _empty(op: Any) -> Any:
    def allocate(*sizes: Any, **options: Any) -> Tensor:
        host = op(*sizes, **options | {"device": torch.device("cpu"), "pin_memory": None})
        host.untyped_storage().fill_(0x7F)  # so that reading what was never written shows
        return _on_device(host)

    return allocate


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    if source.device != target.device and not non_blocking and source.numel():
        _wait(f"copy to {target.device.type}")
    _on_host(target).copy_(_on_host(source))
    return target


def _check(name: str, args: tuple, kwargs: dict) -> None:
    """Fail or wait where CUDA would."""
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    for x in tree_leaves((args[0], args[2:], kwargs) if indices else (args, kwargs)):
        if isinstance(x, Tensor) and not _is_ours(x) and x.ndim:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {NAME} and cpu")
    if name in _FLOAT_ONLY and not (args[0].is_floating_point() or args[0].is_complex()):
        raise NotImplementedError(f"{name} is not implemented for {args[0].dtype} on CUDA")
    if name in _READS.split() or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _wait(name)
    for index in indices:
        if index.dtype == torch.bool or (not _is_ours(index) and index.ndim):
            _wait(f"{name} by a mask or from the host")


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel on the same memory."""
    _check(op.overloadpacket.__name__, args, kwargs)
    originals = {}

    def lend(x: Any) -> Any:
        host = _on_host(x)
        if _is_ours(x):
            originals[id(host)] = x, host
        return host

    def take_back(host: Any) -> Any:
        if not isinstance(host, Tensor):
            return host
        if id(host) not in originals:
            return _on_device(host)
        x = originals[id(host)][0]
        return x if (x.shape, x.stride()) == (host.shape, host.stride()) else _on_device(host, x)  # it was resized

    if any(str(formal.type) == "Tensor" and not isinstance(x, Tensor) for formal, x in zip(op._schema.arguments, args)):
        op = op.overloadpacket  # a number that torch had wrapped needs the overload for numbers
    args, kwargs = tree_map(lend, (args, kwargs))
    return tree_map(take_back, op(*args, **kwargs))


def _launch_in_place(executor: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """The interpreter copies a kernel's operands to the host and back. These are there already."""
    for x in tree_leaves((args, kwargs)):
        if isinstance(x, Tensor) and not _is_ours(x):
            raise ValueError(f"{executor.fn.__name__}: a pointer argument cannot be accessed from Triton (cpu tensor?)")
    _prepared_modules.clear()
    return args, kwargs


def _preparing_once(call: Callable) -> Callable:
    """The interpreter patches the language anew for each call inside a kernel, which is most of its time."""

    def quicker(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.fn.__module__ in _prepared_modules:
            return function.rewrite()(*args, **kwargs)
        _prepared_modules.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    return quicker


def _widening(dot: Callable) -> Callable:
    """The interpreter holds bfloat16 as integers, and would multiply those."""

    def widened(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
        if a.dtype.is_bf16():
            a, b = (type(x)((x.data.astype("uint32") << 16).view("float32"), rest[0].dtype) for x in (a, b))
        return dot(builder, a, b, *rest)

    return widened


def install() -> torch.device:
    """Create the device, and send sparsa's work on it to the GPU's kernels. Call it before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder

    from sparsa.kernels import backends

    _setup_privateuseone_for_python_backend(NAME)
    torch.autograd.set_multithreading_enabled(False)  # the device's own thread would outlive Python
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL", "PrivateUse1")
    _libraries.extend([everything, operators])
    everything.fallback(_run, "PrivateUse1")
    operators.impl("empty.memory_format", _empty(aten.empty.memory_format))
    operators.impl("empty_strided", _empty(aten.empty_strided.default))
    operators.impl("_copy_from", _copy)
    for op in [getattr(aten, name).default for name in _VIEWS.split()]:
        operators.impl(op, lambda *args, op=op: op.redispatch(_CPU, *args))
    # Left alone, this reaches the fallback in its `out` form, after torch has looked at the indices itself.
    operators.impl(aten.index.Tensor, lambda *args: _run(aten.index.Tensor, *args))
    GridExecutor._init_args_hst = _launch_in_place
    GridExecutor._restore_args_dev = lambda *_: None
    InterpretedFunction.__call__ = _preparing_once(InterpretedFunction.__call__)
    InterpreterBuilder.create_dot = _widening(InterpreterBuilder.create_dot)
    backends.BY_DEVICE[NAME] = backends.BY_DEVICE["cuda"]
    return torch.device(NAME, 0)

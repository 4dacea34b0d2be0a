"""Showing a layer's calls of PyG's `softmax` to the mode, which otherwise sees only the dozen steps inside them.

The function offers no hook, and replacing it would change every model. So an accelerated layer runs a copy of its
method, in whose globals that one name differs.
"""

import dis
import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch_geometric import utils

from sparsa.pyg.fusing import fused_softmax


def _softmax(
    src: Tensor, index: Tensor | None = None, ptr: Tensor | None = None, num_nodes: int | None = None, dim: int = 0
) -> Tensor:
    out = fused_softmax(src, index, ptr, num_nodes, dim)
    return utils.softmax(src, index, ptr, num_nodes, dim) if out is None else out


def _writes_globals(code: CodeType) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = {instruction.opname for instruction in dis.get_instructions(code)}
    is_writer = not steps.isdisjoint(["STORE_GLOBAL", "DELETE_GLOBAL"]) or "globals" in code.co_names
    return is_writer or any(map(_writes_globals, inner))


def calls_softmax(method: object) -> bool:
    """Whether a method names PyG's `softmax`, and would do the same with a copy of its globals."""
    if not isinstance(method, FunctionType) or "softmax" not in method.__code__.co_names:
        return False
    return method.__globals__.get("softmax") is utils.softmax and not _writes_globals(method.__code__)


def with_fused_softmax(method: Any) -> Callable[..., Any]:
    """A method for which `calls_softmax` holds, with that call fused."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or method.__globals__["softmax"] is not utils.softmax:
            return method(*args, **kwargs)
        names = method.__globals__ | {"softmax": _softmax}  # on each call, so that none is stale
        copy = FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)
        copy.__kwdefaults__ = method.__kwdefaults__
        return copy(*args, **kwargs)

    return run

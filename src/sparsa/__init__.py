"""Batched, hybrid, differentiable sparse tensors for PyTorch."""

import contextlib
import gc
import importlib
from typing import TYPE_CHECKING, Any

with contextlib.ExitStack() as _importing:
    if gc.isenabled():  # imports make no garbage, and one walk over torch's objects takes longer than all of ours
        gc.disable()
        _importing.callback(gc.enable)

    from sparsa.create import (
        diag,
        diags,
        eye,
        from_coo,
        from_csc,
        from_csr,
        from_dense,
        from_jax,
        from_scipy,
        from_torch,
        random,
    )
    from sparsa.errors import ResultTooLargeError, SparseEfficiencyError, SparseEfficiencyWarning
    from sparsa.kernels.keeping import clear_cache, set_cache_budget
    from sparsa.ops.arithmetic.dense_at_entries import count_stored, extract, outer_sum
    from sparsa.ops.multiply.attention import attention
    from sparsa.ops.multiply.contraction import dot_general
    from sparsa.ops.multiply.diagonals import bilinear_diag, matmul_diag
    from sparsa.ops.multiply.einsum import einsum
    from sparsa.ops.multiply.kron import kron, kronsum
    from sparsa.ops.multiply.products import bspmm, bspspmm, matmul, spspmm
    from sparsa.ops.multiply.sampled import bsddmm, sddmm
    from sparsa.ops.other_names import refuse_if_known as _refuse_if_known
    from sparsa.ops.reduce.aggregation import pool, spmm
    from sparsa.ops.shape.joining import block_diag, bmat, cat, stack
    from sparsa.ops.shape.splitting import unbind
    from sparsa.pattern import Pattern
    from sparsa.tensor import SparseTensor

if TYPE_CHECKING:
    from sparsa import distributed, graph, linalg, matching, nn, pyg, testing  # noqa: F401
    from sparsa.io import read, write
    from sparsa.messages import propagate
    from sparsa.plot import spy
    from sparsa.transforms import vmap

__version__ = "0.2.0"
__all__ = [
    "Pattern", "ResultTooLargeError", "SparseEfficiencyError", "SparseEfficiencyWarning", "SparseTensor", "attention",
    "bilinear_diag", "block_diag", "bmat",
    "bsddmm", "bspmm", "bspspmm", "cat", "clear_cache", "count_stored", "diag", "diags",
    "distributed", "dot_general", "einsum", "extract", "eye", "from_coo", "from_csc", "from_csr", "from_dense",
    "from_jax", "from_scipy", "from_torch", "kron", "kronsum",
    "matmul", "matmul_diag", "nn", "outer_sum", "pool", "propagate",
    "random", "read", "sddmm", "set_cache_budget", "spmm", "spspmm", "spy", "stack", "testing", "unbind", "vmap",
    "write",
]  # fmt: skip


# Loaded on first use, so that `import sparsa` costs only the tensor.
_MODULES = "distributed", "graph", "io", "linalg", "matching", "nn", "pyg", "testing"
_HOMES = {"read": "io", "write": "io", "propagate": "messages", "spy": "plot", "vmap": "transforms"}


def __getattr__(name: str) -> Any:
    if name not in (*_MODULES, *_HOMES):
        _refuse_if_known("sparsa", name)
        raise AttributeError(f"module 'sparsa' has no attribute {name!r}")
    module = importlib.import_module(f"sparsa.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

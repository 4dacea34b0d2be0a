"""Modules that hold sparse tensors, and the conversion of pruned models."""

from torch.nn.modules.module import register_module_buffer_registration_hook, register_module_module_registration_hook

from sparsa.nn.conversion import densify, sparsify
from sparsa.nn.ddp import share_patterns
from sparsa.nn.linear import SparseLinear
from sparsa.nn.loading import load_sparse
from sparsa.nn.parameter import SparseParameter
from sparsa.tensor import SparseTensor
from sparsa.torch_internals.buffers import explain_limits_of

__all__ = ["SparseLinear", "SparseParameter", "densify", "load_sparse", "sparsify"]

register_module_module_registration_hook(share_patterns)
register_module_buffer_registration_hook(
    explain_limits_of(SparseTensor, "hold it as sparsa.nn.SparseParameter(A, requires_grad=False), and call that")
)

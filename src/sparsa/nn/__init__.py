"""Modules that hold sparse tensors, and the conversion of pruned models."""

from torch.nn.modules.module import register_module_module_registration_hook

from sparsa.nn.conversion import densify, sparsify
from sparsa.nn.ddp import share_patterns
from sparsa.nn.linear import SparseLinear
from sparsa.nn.loading import load_sparse
from sparsa.nn.parameter import SparseParameter

__all__ = ["SparseLinear", "SparseParameter", "densify", "load_sparse", "sparsify"]

register_module_module_registration_hook(share_patterns)

"""Sparse matrices split by rows over the ranks of a `torch.distributed` group.

Every call here is collective: all ranks make it, in the same order.
"""

from sparsa.distributed.checkpoint import load, save
from sparsa.distributed.create import balanced_order, from_local, shard
from sparsa.distributed.ranks import own_rows
from sparsa.distributed.tensor import ShardedPattern, ShardedTensor

__all__ = ["ShardedPattern", "ShardedTensor", "balanced_order", "from_local", "load", "own_rows", "save", "shard"]

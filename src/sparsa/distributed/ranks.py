"""Which rank owns which rows. The split is that of a `DTensor` with `Shard(0)`."""

import atexit
import math
import time
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from sparsa.torch_internals.groups import take_groups_from_torch

Group = ProcessGroup | DeviceMesh | None


def process_group(group: Group) -> ProcessGroup:
    """The group itself, that of a mesh, or the default one."""
    if not dist.is_initialized():
        raise ValueError("there is no process group: start with torchrun and call torch.distributed.init_process_group")
    if isinstance(group, DeviceMesh):
        return group.get_group()
    return group or dist.group.WORLD  # type: ignore[return-value]


def device_type_of(group: Group) -> str:
    """The type of device that a group is for: that with a backend of its own, as CUDA has in NCCL, or else the CPU."""
    if isinstance(group, DeviceMesh):
        return group.device_type
    backends = dict(pair.split(":") for pair in dist.get_backend_config(process_group(group)).split(","))
    return next((device for device, backend in backends.items() if backend != backends.get("cpu")), "cpu")


@atexit.register
def _let_gloo_finish() -> None:
    """A thread of gloo that frees its last tensors while Python shuts down aborts the process.

    Freeing a destroyed group waits for its threads, but its meshes hold it, and `DTensor`'s caches hold those.
    """
    groups = [weakref.ref(group) for group in take_groups_from_torch()]
    if any(group() is not None for group in groups):
        time.sleep(0.2)  # the program holds a group or never destroyed it: its threads only need the GIL for a moment


def mesh_of(group: Group, device_type: str) -> DeviceMesh:
    """The one-dimensional mesh of a group."""
    return group if isinstance(group, DeviceMesh) else DeviceMesh.from_group(process_group(group), device_type)


def rows_per_rank(count: int, ranks: int) -> int:
    """Ranks take this many rows each, until none are left."""
    return max(-(-count // ranks), 1)


def own_rows(count: int, group: Group = None) -> slice:
    """The rows that this rank owns, of a matrix or a dense operand with `count` rows."""
    group = process_group(group)
    each = rows_per_rank(count, group.size())
    return slice(min(group.rank() * each, count), min((group.rank() + 1) * each, count))


def from_each_rank(fact: Any, group: Group) -> list[Any]:
    """Every rank's `fact`."""
    facts = [None] * process_group(group).size()
    dist.all_gather_object(facts, fact, process_group(group))
    return facts


def require_agreement(description: str, group: Group) -> None:
    """Raise on every rank, unless all give the same description."""
    descriptions = from_each_rank(description, group)
    for rank, other in enumerate(descriptions):
        if other != descriptions[0]:
            raise ValueError(
                f"the ranks disagree on what to shard: rank 0 has {descriptions[0]}, but rank {rank} has {other}"
            )


def sharded_by_row(local: Tensor, count: int, mesh: DeviceMesh) -> DTensor:
    """The dense tensor of `count` rows, of which this rank owns `local`."""
    shape = torch.Size((count, *local.shape[1:]))
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=stride)


def check_operand(x: Any, name: str, count: int, mesh: DeviceMesh, dim: int = 0) -> None:
    """Refuse anything but a `DTensor` on the ranks of `mesh`, with `count` along `dim`."""
    if not isinstance(x, DTensor):
        raise TypeError(
            f"beside a sharded tensor, {name} must be a DTensor, not {type(x).__name__}: see distributed.shard"
        )
    if x.device_mesh != mesh and x.device_mesh.mesh.tolist() != mesh.mesh.tolist():
        raise ValueError(
            f"{name} is on ranks {x.device_mesh.mesh.tolist()}, but the sparse tensor is on {mesh.mesh.tolist()}"
        )
    if x.ndim <= dim or x.shape[dim] != count:
        raise ValueError(f"{name} must have size {count} in dimension {dim}, but has shape {tuple(x.shape)}")


def local_rows(x: Any, name: str, count: int, mesh: DeviceMesh, dim: int = 0) -> Tensor:
    """This rank's part of an operand, split along `dim`, with that dimension first."""
    check_operand(x, name, count, mesh, dim)
    local = (x if x.placements == (Shard(dim),) else x.redistribute(placements=[Shard(dim)])).to_local()
    return local.movedim(dim, 0) if dim else local

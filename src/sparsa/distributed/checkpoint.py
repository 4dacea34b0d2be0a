"""Checkpoints through `torch.distributed.checkpoint`, which a rank that dies while saving cannot spoil."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh

from sparsa.distributed.ranks import (
    Group,
    device_type_of,
    from_each_rank,
    mesh_of,
    own_rows,
    process_group,
    sharded_by_row,
)
from sparsa.distributed.tensor import ShardedTensor, from_state

_POINTER, _PREFIX, _HEADER = "latest", "sparsa-checkpoint-", ".sparsa_header"


def _replaced(item: Any, replace: Callable[[str, ShardedTensor], Any], name: str = "") -> Any:
    """`item` with each sharded tensor in its nested dictionaries replaced, given its dotted name."""
    if isinstance(item, dict):
        return {key: _replaced(inner, replace, f"{name}.{key}" if name else key) for key, inner in item.items()}
    return replace(name, item) if isinstance(item, ShardedTensor) else item


def save(folder: str | os.PathLike, state: dict[str, Any], group: Group = None) -> None:
    """Save sharded tensors, and whatever else `torch.distributed.checkpoint` takes, into a folder that all ranks see.

    The checkpoint that was there is replaced only once the new one is complete.
    """
    folder, group = Path(folder), process_group(group)
    name = from_each_rank(_PREFIX + uuid.uuid4().hex, group)[0]
    dcp.save(_replaced(state, lambda name, A: A.state_dict()), checkpoint_id=folder / name, process_group=group)
    if group.rank() == 0:
        with open(folder / name / _POINTER, "w") as pointer:
            pointer.write(name)
            pointer.flush()
            os.fsync(pointer.fileno())
        (folder / name / _POINTER).replace(folder / _POINTER)
        for older in set(folder.glob(_PREFIX + "*")) - {folder / name}:
            shutil.rmtree(older)
    dist.barrier(group)


def load(
    folder: str | os.PathLike,
    state: dict[str, Any] | None = None,
    group: Group = None,
    device: torch.device | str | None = None,
) -> dict[str, Any]:
    """Load a checkpoint onto any number of ranks.

    The tensors in `state` are filled in place. The result holds all of `state` as loaded, and every other sharded
    tensor that was saved, under its dotted name.

    Args:
        folder: What `save` was given, or a checkpoint of `torch.distributed.checkpoint`.
        state: Tensors and other values to load, in nested dictionaries. Its sharded tensors keep their devices.
        group: The ranks that load; by default, all.
        device: Where the other sharded tensors go. By default it is the group's: under NCCL, the current GPU.
    """
    device = torch.device(device_type_of(group) if device is None else device)
    folder, state, mesh = Path(folder), dict(state or {}), mesh_of(group, device.type)
    reader = dcp.FileSystemReader(folder / (folder / _POINTER).read_text() if (folder / _POINTER).exists() else folder)
    saved: dict[str, Any] = reader.read_metadata().state_dict_metadata

    def room_for(key: str, mesh: DeviceMesh, device: torch.device) -> torch.Tensor:
        count, *rest = saved[key].size
        own = own_rows(count, mesh)
        local = torch.empty(own.stop - own.start, *rest, dtype=saved[key].properties.dtype, device=device)
        return sharded_by_row(local, count, mesh)

    def parts_of(name: str, mesh: DeviceMesh, device: torch.device) -> dict[str, torch.Tensor]:
        header = torch.empty(saved[name + _HEADER].size, dtype=torch.int64, device="cpu")
        entries = {part: room_for(f"{name}.{part}", mesh, device) for part in ("indices", "values")}
        return {"sparsa_header": header, **entries}

    names = sorted(key.removesuffix(_HEADER) for key in saved if key.endswith(_HEADER))
    given: dict[str, tuple[ShardedTensor, dict[str, torch.Tensor]]] = {}

    def take_over(name: str, A: ShardedTensor) -> dict[str, Any]:
        if name not in names:
            raise ValueError(f"the checkpoint has no sharded tensor {name!r}, only {names}")
        given[name] = A, parts_of(name, A.pattern.mesh, A.values.device)
        return given[name][1]

    loaded = _replaced(state, take_over)
    others = {n: parts_of(n, mesh, device) for n in names if n not in given and n.split(".")[0] not in state}
    loaded |= others
    dcp.load(loaded, storage_reader=reader, process_group=mesh.get_group())
    for A, parts in given.values():
        A.load_state_dict(parts)
    return _restored(state, loaded) | {name: from_state(parts, mesh) for name, parts in others.items()}


def _restored(original: Any, loaded: Any) -> Any:
    """What was loaded, with the sharded tensors of `original` back in their places."""
    if isinstance(original, dict):
        return {key: _restored(inner, loaded[key]) for key, inner in original.items()}
    return original if isinstance(original, ShardedTensor) else loaded

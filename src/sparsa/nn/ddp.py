"""Bringing the ranks of `DistributedDataParallel` to rank 0's patterns, which are not among the tensors it sends."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from sparsa.nn.parameter import SparseParameter, holds_constants


def _vote(module: SparseParameter) -> torch.Tensor:
    """Signs on which ranks agree if their patterns do. A mask or constant values have no checksum, and never agree."""
    signs = module.checksum.to(module.device, torch.float32).sign()
    return signs * (module.mask is None and not holds_constants(module))


def share_patterns(wrapper: torch.nn.Module, name: str, model: torch.nn.Module | None) -> None:
    """Torch calls this whenever a module gains a child, and so just before DDP broadcasts the parameters."""
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None or hasattr(wrapper, name):
        return
    shared, group = [], wrapper.process_group
    for path, module in model.named_modules():
        if isinstance(module, SparseParameter):
            prefix = f"{path}." if path else ""
            wrapper.parameters_to_ignore.update([prefix + "checksum", prefix + "mask"])  # or they are sent every step
            if prefix + "values" not in wrapper.parameters_to_ignore:
                shared.append(module)
    if not shared:
        return
    votes = torch.stack([_vote(module).to(shared[0].device) for module in shared])
    dist.all_reduce(votes, group=group)
    is_source = dist.get_rank(group) == 0
    for module, is_agreed in zip(shared, (votes.abs() == dist.get_world_size(group)).all(1).tolist()):
        if not is_agreed:
            sent = [{key: tensor.cpu() for key, tensor in module.state_dict().items()} if is_source else {}]
            dist.broadcast_object_list(sent, group=group, group_src=0, device=module.device)
            if not is_source:
                module.load_state_dict(sent[0])

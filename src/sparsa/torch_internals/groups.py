"""Where torch keeps a process group alive after it is destroyed."""

import gc
import inspect

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.nn import functional


def take_groups_from_torch() -> list[ProcessGroup]:
    """Remove torch's spare references to process groups, and return the groups of all meshes.

    A mesh has them for `torch.compile` alone. A module that `DTensor` imports has, as a default argument, the group
    that was the default at the time.
    """
    for function in vars(functional).values():
        if inspect.isfunction(function) and function.__defaults__:
            function.__defaults__ = tuple(None if isinstance(x, ProcessGroup) else x for x in function.__defaults__)
    registries = [vars(item).get("_pg_registry", {}) for item in gc.get_objects() if type(item) is DeviceMesh]
    return [registry.pop(name) for registry in registries for name in list(registry)]

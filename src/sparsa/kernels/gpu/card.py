"""What the card and the machine around it can do."""

import os
import shutil
import sysconfig
from typing import NamedTuple

import torch
import triton
from triton.compiler.compiler import max_shared_mem

from sparsa.torch_internals import cuda_allows_tf32


class Multiplier(NamedTuple):
    """How a card multiplies tiles of one type."""

    shared: int  # the bytes of shared memory that a program may have
    has_tensor_cores: bool  # without them a tile's products are unrolled in registers, so it must be small
    itemsize: int  # of an operand in shared memory
    precision: str


def multiplier(dtype: torch.dtype, device: torch.device) -> Multiplier:
    """What `tl.dot` has to work with. TF32 is used only where torch's own setting allows it."""
    shared, is_recent = 64 << 10, False  # the interpreter takes a T4's tiles, which split blocks the most
    if not triton.knobs.runtime.interpret:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            driver = triton.runtime.driver.active
            shared, target = max_shared_mem(driver.get_current_device()), driver.get_current_target()
        is_recent = target.backend != "cuda" or target.arch >= 80
    is_tf32 = is_recent and dtype == torch.float32 and cuda_allows_tf32()
    has_tensor_cores = is_tf32 or (is_recent and dtype.itemsize == 2)
    itemsize = dtype.itemsize if has_tensor_cores else max(dtype.itemsize, 4)
    return Multiplier(shared, has_tensor_cores, itemsize, "tf32" if is_tf32 else "ieee")


def unusable() -> str | None:
    """Why Triton cannot launch a kernel here, and the mend; or `None` if it can."""
    if triton.knobs.runtime.interpret or triton.knobs.build.impl:
        return None
    if not any(map(shutil.which, os.environ.get("CC", "").split()[:1] or ["gcc", "clang"])):
        return "Triton builds its launcher with a C compiler, and there is none (install gcc, or set CC)"
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return "Triton builds its launcher against Python.h, which is missing (install python3-dev)"
    return None

"""The threads that run a kernel's tasks."""

import os

import torch

from sparsa.errors import warn_slow
from sparsa.torch_internals.openmp import openmp_parallel

_parallel = openmp_parallel()
_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True  # the child of a process that has used OpenMP hangs in it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def thread_count(tasks: int) -> int:
    """The number of threads that will share `tasks`."""
    if tasks < 2 or _forked:
        return 1
    if _parallel is None:
        warn_slow("this build of torch has no GNU-compatible OpenMP runtime, so sparsa's kernels run on one thread")
        return 1
    return min(tasks, torch.get_num_threads())


def run_on_threads(function: int, argument: int, threads: int) -> None:
    """Call the C function at the address `function` once on each of so many threads, and wait for them all."""
    _parallel(function, argument, threads, 0)  # type: ignore[misc]

"""Keeps a forked process from hanging on threads that only its parent has. It is in place from `import sparsa` on.

A child inherits each lock as it was, and OpenMP's belief in a pool of threads. So a fork waits for the locks, and
ends the pool, which each process starts again when it needs one.
"""

import contextlib
import os
import threading
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from sparsa.torch_internals.openmp import end_openmp_pool

no_fork = threading.RLock()  # held while kernels are imported or compiled
_locks: list[AbstractContextManager] = [no_fork]
_forking = threading.local()
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


def fork_waits_for(lock: AbstractContextManager) -> None:
    """Make each fork wait until `lock` is free. Locks are taken in the order in which they were given."""
    _locks.append(lock)


def _was_forked_from_torch() -> bool:
    """Whether this process was forked, before sparsa could prepare for it, from one that may have used OpenMP."""
    forked = False
    with contextlib.suppress(OSError):
        forked = bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
        return forked and b"libtorch" in Path(f"/proc/{os.getppid()}/maps").read_bytes()
    return forked


def _avoid_openmp() -> None:
    global openmp_is_lost
    openmp_is_lost = True
    torch.set_num_threads(1)  # torch's own operations would hang too; a DataLoader's workers do the same


def _before_fork() -> None:
    _forking.held = contextlib.ExitStack()
    for lock in _locks:  # an import that the first waits for may add more
        _forking.held.enter_context(lock)
    _forking.pool_ended = not openmp_is_lost and end_openmp_pool()


def _in_parent() -> None:
    _forking.held.close()


def _in_child() -> None:
    _forking.held.close()
    if not _forking.pool_ended:
        _avoid_openmp()


openmp_is_lost = False  # whether OpenMP would wait for threads that are gone
if _was_forked_from_torch():
    _avoid_openmp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)

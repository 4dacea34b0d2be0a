"""The threads that run a kernel's tasks: torch's own where they can be had, and otherwise a pool of Python's."""

import contextlib
import ctypes
import functools
import os
import queue
import sys
import threading
from pathlib import Path

import torch
from llvmlite import binding, ir

from sparsa.kernels import forks
from sparsa.kernels.cpu import native
from sparsa.kernels.cpu.pointers import I8, I64
from sparsa.torch_internals.openmp import openmp_parallel

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # a call releases the GIL


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), groups: Path = Path("/sys/fs/cgroup")) -> int:
    """How many processors' time this process's container may use, rounded up. More threads would only be stalled."""
    quotas, lines = [sys.maxsize], []
    with contextlib.suppress(OSError):
        lines = membership.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        # Version 2 of control groups names no controllers. The limit of each enclosing group holds too.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
                text = " ".join((groups / controllers / group / name).read_text() for name in files)
                time, period = map(int, text.split())
                if time > 0:
                    quotas.append(-(-time // period))
    return min(quotas)


class _Pool:
    """Threads that help a caller. They are daemons, so they also serve one that runs as the interpreter exits."""

    def __init__(self) -> None:
        self.offers: queue.SimpleQueue = queue.SimpleQueue()
        self.size = 0

    def _serve(self) -> None:
        while True:
            turn, work = self.offers.get()
            if turn.acquire(blocking=False):
                work()
                turn.release()

    def run(self, function: int, argument: int | bytes, threads: int) -> None:
        while self.size < threads - 1:
            threading.Thread(target=self._serve, name="sparsa", daemon=True).start()
            self.size += 1
        work, turns = functools.partial(_Work(function), argument), [threading.RLock() for _ in range(threads - 1)]
        try:
            for turn in turns:
                self.offers.put((turn, work))
            work()
        finally:
            _take_for_good(turns)


def _take_for_good(turns: list) -> None:
    """Wait for the helpers that have begun, and lock the others out. Until then, the kernel's memory is in use."""
    try:
        for turn in turns:
            turn.acquire()
    except BaseException:  # such as Ctrl-C
        _take_for_good(turns)
        raise


_Admission = ctypes.c_void_p * 4  # threads arrived, threads wanted, the function and its argument


@functools.cache
def _gate() -> native.Function:
    """A C function of an `_Admission`, which lets the threads that arrive first call its function."""
    module, work = ir.Module(), ir.FunctionType(ir.VoidType(), [I8.as_pointer()])
    gate = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), "gate")
    builder, (admission,) = ir.IRBuilder(gate.append_basic_block()), gate.args
    wanted, function, argument = (builder.load(builder.gep(admission, [I64(word)])) for word in (1, 2, 3))
    with builder.if_then(builder.icmp_signed("<", builder.atomic_rmw("add", admission, I64(1), "monotonic"), wanted)):
        builder.call(builder.inttoptr(function, work.as_pointer()), [builder.inttoptr(argument, I8.as_pointer())])
    builder.ret_void()
    return native.load(native.object_code(binding.parse_assembly(str(module))), "gate")


_quota = cpu_quota()
_parallel = openmp_parallel()
_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=functools.partial(_Pool.__init__, _pool))


def thread_count(tasks: int) -> int:
    """The number of threads that will share `tasks`."""
    return 1 if tasks < 2 else min(tasks, torch.get_num_threads(), _quota)


def run_on_threads(function: int, argument: int | bytes, threads: int) -> None:
    """Call the C function at the address `function` on up to so many threads at once, and wait for them all.

    Each call must take tasks until none are left, as it may be the only one.
    """
    if _parallel is None or forks.openmp_is_lost:
        _pool.run(function, argument, threads)
    elif threads >= (team := min(torch.get_num_threads(), _quota)):
        _parallel(function, argument, threads, 0)
    else:  # GNU OpenMP ends the threads that a smaller team leaves out, and torch's next call would start them again
        admission = _Admission(0, threads, function, ctypes.cast(argument, ctypes.c_void_p))  # type: ignore[arg-type]
        _parallel(_gate().address, ctypes.addressof(admission), team, 0)

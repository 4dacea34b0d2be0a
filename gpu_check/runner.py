"""Runs jobs in a worker process. A CUDA error ruins its process, so each failure gets a fresh one."""

import faulthandler
import functools
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import torch

import sparsa
from gpu_check import standin
from gpu_check.checks import Skipped

Job = Callable[[torch.device], str | None]  # gives a note
_LONGEST_JOB = 150  # seconds


class Outcome(NamedTuple):
    name: str
    status: str  # "ok", "skipped", "FAILED" or "NOT RUN"
    note: str
    seconds: float


@functools.cache
def _device(rehearses: bool) -> torch.device:
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", sparsa.SparseEfficiencyWarning)  # a fallback would pass with no kernel run
    return standin.install() if rehearses else torch.device("cuda", torch.cuda.current_device())


def _work(job: Job, rehearses: bool, seconds: float) -> str | None:
    faulthandler.dump_traceback_later(seconds, exit=True)  # ends a hang inside the driver too
    try:
        torch.manual_seed(0)
        return job(_device(rehearses))
    finally:
        faulthandler.cancel_dump_traceback_later()


def run(jobs: dict[str, Job], rehearses: bool, seconds: float) -> Iterator[Outcome]:
    """The outcome of each job, all within `seconds`."""
    deadline, pool = time.monotonic() + seconds, None
    for name, job in jobs.items():
        if (start := time.monotonic()) >= deadline:
            yield Outcome(name, "NOT RUN", "the time was up", 0)
            continue
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            status, note = "ok", pool.submit(_work, job, rehearses, min(deadline - start, _LONGEST_JOB)).result() or ""
        except Skipped:
            status, note = "skipped", "needs CUDA"
        except Exception as error:
            died = isinstance(error, BrokenProcessPool)
            status, note = "FAILED", "its process crashed or ran out of time" if died else str(error.__cause__ or error)
            pool = pool.shutdown()
        yield Outcome(name, status, note, time.monotonic() - start)
    if pool is not None:
        pool.shutdown()

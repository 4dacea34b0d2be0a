"""Races a call against its peers, checks its result, and measures its memory."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

import sparsa


@dataclass
class Contest:
    """One input to one row. `ours` takes what `prepare` returns, which is made anew, untimed, for each call."""

    label: str
    ours: Callable[..., Any]
    peers: dict[str, Callable[[], Any]]
    prepare: Callable[[], tuple] | None = None
    comparable: Callable[[Any], Any] = lambda result: result  # of a peer's result
    tolerance: float = 1e-4


@dataclass
class Row:
    """A kind of work, with its targets for the peer's time over ours."""

    name: str
    contests: Callable[[str], Iterator[Contest]]  # of the device
    cpu: float | None = None
    gpu: float | None = None
    covers: list[str] = field(default_factory=list)  # public names
    group: str = ""


ROWS: list[Row] = []


def row(name: str, cpu: float | None = None, gpu: float | None = None, covers: str = "") -> Callable:
    """Add a generator of contests to the table."""

    def add(contests: Callable[[str], Iterator[Contest]]) -> Callable:
        ROWS.append(Row(name, contests, cpu, gpu, covers.split(), contests.__module__.rpartition(".")[2]))
        return contests

    return add


def _as_ours(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return result.detach().cpu() if result.layout == torch.strided else sparsa.from_torch(result.detach().cpu())
    if isinstance(result, sparsa.SparseTensor):
        return result.detach().cpu()
    if scipy.sparse.issparse(result):
        return sparsa.from_scipy(result)
    if hasattr(result, "to_coo"):  # GraphBLAS
        *indices, values = result.to_coo()
        return sparsa.from_coo(np.stack(indices), values, result.shape)
    if hasattr(result, "coords"):  # pydata/sparse
        return sparsa.from_coo(result.coords, result.data, result.shape)
    return sparsa.from_jax(result) if hasattr(result, "n_batch") else torch.from_numpy(np.array(result))


def relative_error(ours: Any, theirs: Any) -> float:
    """The norm of the difference, over the norm of the peer's result."""
    if isinstance(ours, (tuple, list)):
        return max(relative_error(a, b) for a, b in zip(ours, theirs, strict=True))
    pair = [_as_ours(ours), _as_ours(theirs)]
    pair = [x if x.dtype.is_complex or x.dtype in (torch.float32, torch.float64) else x.float() for x in pair]
    if all(isinstance(x, sparsa.SparseTensor) for x in pair):
        parts = [x.coalesce().values for x in (pair[0] - pair[1], pair[1])]
    else:
        first, second = (x.to_dense() for x in pair)
        parts = [first - second.reshape(first.shape), second]
    difference, size = (float(torch.linalg.vector_norm(part)) for part in parts)
    return difference / max(size, 1e-30)


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak_bytes(call: Callable[[], Any], device: str = "cpu") -> int:
    """How far memory rises during a call."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    call()
    return max(_resident("VmHWM") - before, 0)


def _seconds(
    call: Callable[..., Any], device: str, repeats: int = 1, prepare: Callable[[], tuple] | None = None
) -> float:
    """The mean time of a call. On a GPU it is the longer of device and wall time, with L2 flushed first."""
    arguments = [prepare() if prepare else () for _ in range(repeats)]
    if device == "cuda":
        torch.empty(256 << 20, dtype=torch.uint8, device=device).zero_()
        start_event, end_event = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start_event.record()
    start = time.perf_counter()
    while arguments:
        call(*arguments.pop())
    elapsed = time.perf_counter() - start
    if device == "cuda":
        end_event.record()
        torch.cuda.synchronize()
        elapsed = max(elapsed, start_event.elapsed_time(end_event) / 1e3)
    return elapsed / repeats


def race(contest: Contest, device: str, budget: float) -> dict[str, Any]:
    """Median times of interleaved calls. A peer that cannot do the work is left out, and named."""
    prepare = contest.prepare or tuple
    arguments, start = prepare(), time.perf_counter()
    result = contest.ours(*arguments)
    first, rivals, failed = time.perf_counter() - start, {}, []
    for name, peer in contest.peers.items():
        try:
            theirs = peer()
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, MemoryError):
            failed.append(name)
            continue
        if not rivals and not (error := relative_error(result, contest.comparable(theirs))) <= contest.tolerance:
            raise AssertionError(f"{contest.label}: the result differs from that of {name} by {error:.2g}")
        del theirs
        rivals[name] = peer, None, _seconds(peer, device)
    if not rivals:
        return {"case": contest.label, "failed": failed}
    del result, arguments
    best = min(seconds for _, _, seconds in rivals.values())
    rivals = {name: rival for name, rival in rivals.items() if rival[2] < 3 * best + 1e-3}
    rivals["ours"] = contest.ours, contest.prepare, _seconds(contest.ours, device, 1, contest.prepare)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    gc.disable()
    deadline = time.perf_counter() + budget * len(rivals)
    while len(times["ours"]) < 3 or (time.perf_counter() < deadline and len(times["ours"]) < 25):
        for name, (call, setup, estimate) in rivals.items():
            repeats = 1 if device == "cuda" else min(int(2e-3 / estimate) + 1, 50)
            if estimate < 5e-3 and device == "cpu":
                _seconds(call, device, 1, setup)  # wakes its threads, which a rival's may have outlasted
            times[name].append(_seconds(call, device, repeats, setup))
    gc.enable()
    ours, medians = statistics.median(times.pop("ours")), {name: statistics.median(t) for name, t in times.items()}
    peer, arguments = min(medians, key=medians.__getitem__), prepare()
    return {
        "case": contest.label, "ratio": medians[peer] / ours, "ours": ours, "first": first, "peer": peer,
        "peer_time": medians[peer], "failed": failed, "peak": peak_bytes(lambda: contest.ours(*arguments), device),
    }  # fmt: skip

"""Races a call against its peers, checks its result against each, and measures its memory."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import threads
from benchmarks.checking import digest, relative_error
from benchmarks.elsewhere import Elsewhere

OWN_THREADS = "SciPy", "pydata", "JAX"  # peers whose thread count is fixed
OWN_POOL = (
    "CHOLMOD",
    "GraphBLAS",
    "JAX",
)  # peers whose threads are not torch's, and so compete with them while they spin
BRIEF = 5e-3  # calls shorter than this many seconds are timed in bursts


@dataclass
class Contest:
    """One input to one row. `ours` takes what `prepare` returns, which is made anew, untimed, for each call."""

    label: str
    ours: Callable[..., Any]
    peers: dict[str, Callable[[], Any]]
    prepare: Callable[[], tuple] | None = None
    # What puts a result in the common form, untimed; by the start of a peer's name, or "ours".
    comparable: dict[str, Callable[[Any], Any]] = field(default_factory=dict)
    tolerance: float = 1e-4
    peer_threads: int = threads.ALL  # at most


@dataclass
class Row:
    """A kind of work, with its targets for the peer's time over ours.

    With `again`, its targets on a CPU and a GPU, the race has a second result: ours on operands that it has seen.
    """

    name: str
    contests: Callable[[str], Iterator[Contest]]  # of the device
    cpu: float | None = None
    gpu: float | None = None
    covers: list[str] = field(default_factory=list)  # public names
    group: str = ""
    again: tuple[float | None, float | None] | None = None
    headline: bool = False  # among the few that `--headline` runs
    slow: bool = False  # run only on request

    def targets(self, device: str) -> dict[str, float | None]:
        """The name and the target of each of its results."""
        first, is_gpu = (self.cpu, self.gpu), device == "cuda"
        if self.again is None:
            return {self.name: first[is_gpu]}
        return {f"{self.name}, first": first[is_gpu], f"{self.name}, again": self.again[is_gpu]}


ROWS: list[Row] = []


def row(name: str, cpu: float | None = None, gpu: float | None = None, covers: str = "", **options: Any) -> Callable:
    """Add a generator of contests to the table. The options are those of `Row`."""

    def add(contests: Callable[[str], Iterator[Contest]]) -> Callable:
        ROWS.append(Row(name, contests, cpu, gpu, covers.split(), contests.__module__.rpartition(".")[2], **options))
        return contests

    return add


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


@dataclass
class Rival:
    name: str
    call: Callable[..., Any]
    device: str
    threads: int = threads.ALL
    prepare: Callable[[], tuple] | None = None
    first: float = 0.0  # the time of its first call
    estimate: float = 0.0

    def start(self) -> Any:
        """The result of a first call."""
        arguments = self.prepare() if self.prepare else ()
        with threads.limited_to(self.threads):
            began = time.perf_counter()
            result = self.call(*arguments)
            if self.device == "cuda":
                torch.cuda.synchronize()
            self.first = self.estimate = time.perf_counter() - began
        return result

    def gauge(self) -> None:
        """Estimate a warm call. A rival is dropped on this, so a brief one gets several tries."""
        with threads.limited_to(self.threads):
            self.estimate = self._burst(1)
        if self.estimate < BRIEF:
            self.estimate = min(self.seconds() for _ in range(2))

    def seconds(self, pause: float = 0.0) -> float:
        """The time of a call, after a pause in which the last rival's threads can stop spinning."""
        if pause:
            time.sleep(pause)
        with threads.limited_to(self.threads):
            if self.estimate > BRIEF or self.device == "cuda":
                return self._burst(1)
            self._burst(1)  # wakes its threads, which a rival's may have outlasted
            return self._burst(min(int(1e-3 / self.estimate) + 1, 10 if self.prepare else 200))

    def _burst(self, repeats: int) -> float:
        """The mean time of a call. On a GPU it is the longer of device and wall time, with L2 flushed first."""
        if isinstance(self.call, Elsewhere):
            return self.call.seconds(repeats, warm_up=self.estimate <= BRIEF)
        call, arguments = self.call, [self.prepare() if self.prepare else () for _ in range(repeats)]
        if self.device == "cuda":
            torch.empty(256 << 20, dtype=torch.uint8, device=self.device).zero_()
            start_event, end_event = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            start_event.record()
        start = time.perf_counter()
        while arguments:
            call(*arguments.pop())
        elapsed = time.perf_counter() - start
        if self.device == "cuda":
            end_event.record()
            torch.cuda.synchronize()
            elapsed = max(elapsed, start_event.elapsed_time(end_event) / 1e3)
        return elapsed / repeats


class Outcome(NamedTuple):
    case: str
    ours: list[float]  # seconds, for each of the row's results; empty if no peer could do the work
    failed: dict[str, str]  # peers that raised, and why
    differing: dict[str, float]  # peers with another result, and by how much
    peer: str = ""  # the fastest
    peer_seconds: float = 0.0
    first: float = 0.0
    peak: int = 0


def _first_result(rival: Rival, contest: Contest) -> Any:
    result = rival.start()
    converters = [convert for start, convert in contest.comparable.items() if rival.name.startswith(start)]
    return converters[0](result) if converters else result


def _screen(contest: Contest, device: str, expected: Any, outcome: Outcome) -> list[Rival]:
    """Check each peer, on all threads and on one, and give those that may be the fastest."""
    rivals: list[Rival] = []

    def enter(rival: Rival) -> bool:
        try:
            result = _first_result(rival, contest)
        except Exception as error:
            outcome.failed[rival.name] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:90]}"
            return False
        if (difference := relative_error(expected, digest(result))) > contest.tolerance:
            outcome.differing[rival.name] = difference
        rivals.append(rival)
        return True

    for name, call in contest.peers.items():
        if enter(Rival(name, call, device, contest.peer_threads)):
            rivals[-1].gauge()
    if len(outcome.differing) < len(rivals):  # another peer bears our result out, so the fault is theirs
        outcome.failed.update({name: f"wrong by {error:.2g}" for name, error in outcome.differing.items()})
        rivals[:] = [rival for rival in rivals if outcome.differing.pop(rival.name, None) is None]
    best = min((rival.estimate for rival in rivals), default=0.0)
    for rival in list(rivals) if device == "cpu" and contest.peer_threads > 1 else ():
        # Atomic adds make compiled code about ten times slower on two threads. Nothing else gains as much from one.
        is_hopeless = rival.estimate > max(4 * best, BRIEF) and "compiled" not in rival.name
        if is_hopeless or rival.name.startswith(OWN_THREADS):
            continue
        alone = Rival(f"{rival.name}, 1 thread", rival.call, device, threads=1)
        if enter(alone) and (alone.first < 0.1 or "compiled" in rival.name):
            alone.gauge()
    rivals.sort(key=lambda rival: rival.estimate)
    margin = 2 if best < 0.1 else 1.25  # long calls vary less
    return [rival for rival in rivals[:3] if rival.estimate < margin * rivals[0].estimate]


def race(contest: Contest, device: str, budget: float, again: bool = False) -> Outcome:
    """Median times of interleaved calls. With `again`, ours also runs on operands that it has seen before."""
    ours, outcome = [Rival("ours", contest.ours, device, prepare=contest.prepare)], Outcome(contest.label, [], {}, {})
    expected = digest(_first_result(ours[0], contest))
    peers = _screen(contest, device, expected, outcome)
    if not peers:
        return outcome
    arguments = contest.prepare() if contest.prepare else ()
    peak = peak_bytes(lambda: contest.ours(*arguments), device)
    if again:
        ours.append(Rival("ours again", lambda: contest.ours(*arguments), device))
        if (difference := relative_error(digest(_first_result(ours[1], contest)), expected)) > contest.tolerance:
            outcome.differing[ours[1].name] = difference
    del expected
    for rival in ours:
        rival.gauge()
    rivals = peers + ours
    least = 3 if sum(rival.estimate for rival in rivals) < 0.5 else 2
    uses_blas = any("BLAS thread" in name for name in contest.peers)
    pause = 0.01 * (uses_blas or any(rival.name.startswith(OWN_POOL) for rival in peers))
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + (budget + 2 * pause) * len(rivals)
    gc.disable()
    while len(rounds) < least or (time.perf_counter() < deadline and len(rounds) < 25):
        rounds.append([rival.seconds(pause) for rival in rivals])
    gc.enable()
    medians = [statistics.median(times) for times in zip(*rounds)]
    seconds, peer = min(zip(medians, (rival.name for rival in peers)))
    return outcome._replace(ours=medians[len(peers) :], peer=peer, peer_seconds=seconds, first=ours[0].first, peak=peak)

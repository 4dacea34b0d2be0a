"""`python -m benchmarks.jobs [JOB ...]` runs each script of each job in a process of its own."""

import argparse
import importlib
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.elsewhere import VARIABLE
from benchmarks.jobs import NAMES, OURS, Job

sys.path.append(str(Path(__file__).parents[2] / "examples"))


def _process(script: str, work: bytes, caches: str) -> dict:
    if not (python := os.environ.get(VARIABLE) if "pyg-lib" in script else sys.executable):
        return {"failed": f"skipped, as {VARIABLE} is not set: see `make pyg-peers`"}
    settings = {"NUMBA_CACHE_DIR": caches, "TORCHINDUCTOR_CACHE_DIR": caches}
    settings |= {"OMP_NUM_THREADS": "1"} if "1 thread" in script else {}
    command = [python, "-m", "benchmarks.jobs.process"]
    done = subprocess.run(command, input=work, env=os.environ | settings, capture_output=True)
    if done.returncode:
        return {"failed": done.stderr.decode().strip().rpartition("\n")[2][:120] or f"exit status {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def _measured(script: str, work: bytes) -> dict:
    """A script that compiles runs twice: as on a new machine, and then with its caches filled."""
    with tempfile.TemporaryDirectory() as caches:
        figures = _process(script, work, caches)
        if "seconds" in figures and (script == OURS or "compiled" in script):
            figures = _process(script, work, caches) | {"first_seconds": figures["seconds"]}
    print(f"  {script:36}", *(f"{key} {value}" for key, value in figures.items()), sep="  ", flush=True)
    return figures


def _summary(job: Job, runs: dict[str, dict]) -> dict | None:
    """Our run beside that of the quickest peer, unless one of them failed or their results differ."""
    peers = {script: run for script, run in runs.items() if script != OURS and "seconds" in run}
    if "seconds" not in runs[OURS] or not peers:
        return None
    best = min(peers, key=lambda script: peers[script]["seconds"])
    if abs(runs[OURS]["result"] - peers[best]["result"]) > job.tolerance:
        return None
    ratio = round(peers[best]["seconds"] / runs[OURS]["seconds"], 2)
    return {"title": job.title, "measure": job.measure, "peer": best, "ratio": ratio, "runs": runs}


def _save(path: Path, summaries: dict[str, dict]) -> None:
    known = (json.loads(path.read_text()) if path.exists() else {}) | summaries
    path.write_text(json.dumps({name: known[name] for name in NAMES if name in known}, indent=1) + "\n")


def main() -> str | None:
    """Gives the complaint to exit with, if any."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--save", type=Path, help="a JSON file in which to replace these jobs' results")
    options, summaries = parser.parse_args(), {}
    for name in options.jobs:
        job = importlib.import_module(f"benchmarks.jobs.{name}").JOB
        print(f"{job.title} (result: {job.measure})", flush=True)
        data = job.load()
        runs = {script: _measured(script, pickle.dumps((call, data))) for script, call in job.scripts.items()}
        if summary := _summary(job, runs):
            summaries[name] = summary
            print(f"= {summary['ratio']}× {summary['peer']}\n")
            if options.save:
                _save(options.save, summaries)
    if summaries:
        print(f"Geometric mean: {statistics.geometric_mean(job['ratio'] for job in summaries.values()):.2f}×")
    lacking = [name for name in options.jobs if name not in summaries]
    return f"These jobs failed, or their results differ: {', '.join(lacking)}" if lacking else None


if __name__ == "__main__":
    sys.exit(main())

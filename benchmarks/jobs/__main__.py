"""`python -m benchmarks.jobs [JOB ...]` runs each script of each job in a process of its own."""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs import NAMES, OURS, Job

sys.path.append(str(Path(__file__).parents[2] / "examples"))


def _process(name: str, script: str, caches: str) -> dict:
    settings = {"NUMBA_CACHE_DIR": caches, "TORCHINDUCTOR_CACHE_DIR": caches, "MKL_THREADING_LAYER": "GNU"}
    settings |= {"OMP_NUM_THREADS": "1"} if script.endswith("1 thread") else {}
    command = [sys.executable, "-m", "benchmarks.jobs.process", name, script]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        return {"failed": done.stderr.strip().rpartition("\n")[2][:120] or f"exit status {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def _measured(name: str, script: str) -> dict:
    """A script that compiles runs twice: as on a new machine, and then with its caches filled."""
    with tempfile.TemporaryDirectory() as caches:
        figures = _process(name, script, caches)
        if "seconds" in figures and (script == OURS or "compiled" in script):
            figures = _process(name, script, caches) | {"first_seconds": figures["seconds"]}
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


def main() -> str | None:
    """Gives the complaint to exit with, if any."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--save", type=Path, help="a JSON file in which to replace these jobs' results")
    options, summaries = parser.parse_args(), {}
    for name in options.jobs:
        job = importlib.import_module(f"benchmarks.jobs.{name}").JOB
        print(f"{job.title} (result: {job.measure})", flush=True)
        if summary := _summary(job, {script: _measured(name, script) for script in job.scripts}):
            summaries[name] = summary
            print(f"= {summary['ratio']}× {summary['peer']}\n")
    if summaries:
        print(f"Geometric mean: {statistics.geometric_mean(job['ratio'] for job in summaries.values()):.2f}×")
    if options.save:
        known = (json.loads(options.save.read_text()) if options.save.exists() else {}) | summaries
        options.save.write_text(json.dumps({name: known[name] for name in NAMES if name in known}, indent=1) + "\n")
    lacking = [name for name in options.jobs if name not in summaries]
    return f"These jobs failed, or their results differ: {', '.join(lacking)}" if lacking else None


if __name__ == "__main__":
    sys.exit(main())

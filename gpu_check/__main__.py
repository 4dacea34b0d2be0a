"""`python -m gpu_check` checks every kernel on this machine's GPU, times the headline rows, and writes one report."""

import argparse
import importlib.metadata
import platform
import re
import sys
from functools import partial
from pathlib import Path

import torch

from gpu_check import checks, timings
from gpu_check.cases import CASES
from gpu_check.runner import Job, Outcome, run

JOBS: dict[str, Job] = {
    **{name: partial(checks.kernel, name=name) for name in CASES},
    **{check.__name__.replace("_", " "): check for check in checks.SCENARIOS},
    **{name: partial(timings.time_row, name=name) for name in timings.ROWS},
}


def _machine(rehearses: bool) -> list[str]:
    card = "none: a rehearsal on the stand-in device, in Triton's interpreter"
    if not rehearses:
        gpu = torch.cuda.get_device_properties()
        card = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("sparsa", "torch", "triton", "numpy")]
    return [f"- Card: {card}", f"- Python {platform.python_version()}, {', '.join(versions)}, {platform.platform()}"]


def report(machine: list[str], outcomes: list[Outcome]) -> str:
    """The machine, a table of outcomes, and the traceback of each failure, in Markdown."""
    lines = ["# GPU check", "", *machine, "", "| Check | Result | Seconds | Notes |", "|---|---|---|---|"]
    failures = []
    for name, status, note, seconds in outcomes:
        lines.append(f"| {name} | {status} | {seconds:.1f} | {'see below' if status == 'FAILED' else note} |")
        failures += ["", f"## {name}", "", "```", note.strip('"\n'), "```"] if status == "FAILED" else []
    return "\n".join([*lines, *failures, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="?", default="", help="a regular expression")
    parser.add_argument("--rehearse", action="store_true", help="run on the stand-in device, with no GPU")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=450, help="after which the remaining checks are not run")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit(f"No GPU: torch {torch.__version__} finds no CUDA device. --rehearse runs the check without one.")
    if not (jobs := {name: job for name, job in JOBS.items() if re.search(options.checks, name)}):
        sys.exit(f"No check matches {options.checks!r}. They are: {'; '.join(JOBS)}")
    machine, outcomes = _machine(options.rehearse), []
    print(*machine, sep="\n")
    for outcome in run(jobs, options.rehearse, options.seconds):
        outcomes.append(outcome)
        print(f"{outcome.status:8}{outcome.name}", flush=True)
        options.report.write_text(report(machine, outcomes), encoding="utf-8")  # an interrupted run leaves one too
    passed, skipped = (sum(outcome.status == status for outcome in outcomes) for status in ("ok", "skipped"))
    print(f"{passed} of {len(outcomes)} passed and {skipped} were skipped. The report is in {options.report}")
    sys.exit(passed + skipped < len(outcomes))


if __name__ == "__main__":
    main()

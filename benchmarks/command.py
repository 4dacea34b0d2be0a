"""The command line: chooses rows, prints each case, and saves the summaries."""

import argparse
import collections
import json
import math
import re
import statistics
import time
import warnings
from pathlib import Path

import torch

from benchmarks import inputs, peers, threads
from benchmarks.harness import Outcome, Row, race
from benchmarks.table import ROWS


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time sparsa beside its fastest peers.")
    parser.add_argument("rows", nargs="?", default="", help="a regular expression for a row's group and name")
    parser.add_argument("--headline", action="store_true", help="only the headline rows")
    parser.add_argument("--all", action="store_true", help="also the rows whose peers take minutes to compile")
    parser.add_argument("--list", action="store_true", help="name the chosen rows, and run none")
    parser.add_argument("--cases", default="", help="a regular expression")
    parser.add_argument("--largest", type=float, default=math.inf, help="leave out inputs with more entries")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seconds", type=float, default=0.025, help="to spend on each rival in each case")
    parser.add_argument("--save", type=Path, help="a JSON file in which to replace these rows' results")
    return parser.parse_args()


def _line(outcome: Outcome) -> str:
    line = f"  {outcome.case[-44:]:44}"
    if outcome.ours:
        line += "".join(f"{outcome.peer_seconds / ours:7.2f}{ours * 1e6:11,.1f}" for ours in outcome.ours)
        line += f"{outcome.first * 1e6:11,.0f}{outcome.peak / 1e6:9.1f}"
    line += f"  {outcome.peer or 'no peer can do this'}"
    return line + "".join(f"\n    WRONG: {name} differs by {error:.2g}" for name, error in outcome.differing.items())


def _rounded(ratio: float) -> float:
    return round(ratio, 2) or float(f"{ratio:.1g}")


def _summary(outcomes: list[Outcome], column: int) -> dict:
    ratios = {outcome.case: outcome.peer_seconds / outcome.ours[column] for outcome in outcomes}
    worst = min(ratios, key=ratios.__getitem__)
    return {
        "cases": len(ratios), "mean": _rounded(statistics.geometric_mean(ratios.values())),
        "median": _rounded(statistics.median(ratios.values())), "worst": _rounded(ratios[worst]), "worst_case": worst,
        "under_0.9": sum(ratio < 0.9 for ratio in ratios.values()),
    }  # fmt: skip


def _run(row: Row, options: argparse.Namespace) -> tuple[dict[str, dict], bool]:
    """The row's summaries by name, and whether every result agreed."""
    columns = f"{'ratio':>7}{'ours µs':>11}" + f"{'again':>7}{'µs':>11}" * bool(row.again)
    print(f"\n{row.name}\n{'':46}{columns}{'cold µs':>11}{'peak MB':>9}  fastest peer", flush=True)
    torch.manual_seed(0)
    outcomes, start = [], time.perf_counter()
    for contest in row.contests(options.device):
        if re.search(options.cases, contest.label):
            outcomes.append(race(contest, options.device, options.seconds, again=bool(row.again)))
            print(_line(outcomes[-1]), flush=True)
    failures = collections.Counter(failure for outcome in outcomes for failure in outcome.failed.items())
    for (name, reason), count in failures.items():
        print(f"  {name} failed in {count} of {len(outcomes)} cases: {reason}")
    timed, summaries = [outcome for outcome in outcomes if outcome.ours], {}
    for column, (name, target) in enumerate(row.targets(options.device).items() if timed else ()):
        facts = {"group": row.group, "target": target}
        summaries[name] = facts | _summary(timed, column) | {"failed": sorted({peer for peer, _ in failures})}
        figures = "{mean}× (target {target}), median {median}×, worst {worst}× ({worst_case})"
        print(f"= {name}: {figures.format_map(summaries[name])} [{time.perf_counter() - start:.0f} s]", flush=True)
    return summaries, not any(outcome.differing for outcome in outcomes)


def _save(path: Path, summaries: dict[str, dict], device: str) -> None:
    """In the table's order, without rows that it no longer has."""
    known = (json.loads(path.read_text()) if path.exists() else {}) | summaries
    kept = {name: known[name] for row in ROWS for name in row.targets(device) if name in known}
    path.write_text(json.dumps(kept, indent=1, ensure_ascii=False) + "\n")


def main() -> str | None:
    """Gives the complaint to exit with, if any."""
    options, wrong = _options(), []
    inputs.LARGEST = options.largest
    warnings.simplefilter("ignore")
    rows = [row for row in ROWS if re.search(options.rows, f"{row.group} {row.name}")]
    rows = [row for row in rows if row.headline or not options.headline]
    rows = [row for row in rows if options.all or options.rows or not row.slow]
    if options.list:
        print("\n".join(f"{row.group}: {row.name}" for row in rows))
        return None
    print(f"torch {torch.__version__} on {options.device}, {threads.ALL} threads. {peers.describe_mkl()}")
    for row in rows:
        summaries, agreed = _run(row, options)
        if not agreed:
            wrong.append(row.name)
        elif options.save:
            _save(options.save, summaries, options.device)
    return f"Results differ, so these rows do not count: {'; '.join(wrong)}" if wrong else None

"""`python -m benchmarks [PATTERN]` runs the rows whose name or group matches."""

import argparse
import json
import os
import re
import statistics
import sys
import warnings
from pathlib import Path

os.environ.setdefault("MKL_THREADING_LAYER", "GNU")  # torch's pool; a second one would fight it for the cores
sys.path.append(str(Path(__file__).parent.parent / "examples"))

import torch

from benchmarks import table
from benchmarks.harness import race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", default="", help="a regular expression")
    parser.add_argument("--cases", default="", help="a regular expression")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seconds", type=float, default=0.06, help="to spend on each rival in each case")
    parser.add_argument("--save", type=Path, help="a JSON file in which to replace these rows' results")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for row in table.ROWS:
        if not re.search(options.rows, f"{row.group} {row.name}"):
            continue
        print(
            f"\n{row.name}\n{'':46}{'ratio':>7}{'ours µs':>11}{'first µs':>11}{'peak MB':>9}  fastest peer", flush=True
        )
        torch.manual_seed(0)
        results = []
        for contest in row.contests(options.device):
            if not re.search(options.cases, contest.label):
                continue
            result = race(contest, options.device, options.seconds)
            if "ratio" not in result:
                print(f"  {contest.label[-44:]:44} no peer can do this: {', '.join(result['failed'])}", flush=True)
                continue
            results.append(result)
            figures = f"{result['ratio']:7.2f}{result['ours'] * 1e6:11,.0f}"
            figures += f"{result['first'] * 1e6:11,.0f}{result['peak'] / 1e6:9.1f}"
            print(f"  {contest.label[-44:]:44}{figures}  {result['peer']}", flush=True)
        if not results:
            continue
        worst = min(results, key=lambda result: result["ratio"])
        summary = {
            "group": row.group, "target": row.gpu if options.device == "cuda" else row.cpu, "cases": len(results),
            "mean": round(statistics.geometric_mean(result["ratio"] for result in results), 2),
            "median": round(statistics.median(result["ratio"] for result in results), 2),
            "worst": round(worst["ratio"], 2), "worst_case": worst["case"],
            "under_0.9": sum(result["ratio"] < 0.9 for result in results),
        }  # fmt: skip
        print(
            f"= {row.name}: {summary['mean']}× (target {summary['target']}), median {summary['median']}×, "
            f"worst {summary['worst']}× ({worst['case']})",
            flush=True,
        )
        if options.save:
            saved = json.loads(options.save.read_text()) if options.save.exists() else {}
            options.save.write_text(json.dumps(saved | {row.name: summary}, indent=1, ensure_ascii=False) + "\n")


main()

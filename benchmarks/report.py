"""`python -m benchmarks.report` draws the README's chart and fills the docs' tables, from the saved results."""

import json
import re
import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.jobs import OURS

DOCS = Path(__file__).parent.parent / "docs"
FIRST, LATER = "#c9d9ea", "#2f6fa8"


def _first_ratio(job: dict) -> float:
    """On a new machine, where each side has its kernels to compile."""
    peers = [run for script, run in job["runs"].items() if script != OURS and "seconds" in run]
    return min(run.get("first_seconds", run["seconds"]) for run in peers) / job["runs"][OURS]["first_seconds"]


def chart(jobs: dict) -> Figure:
    """Each whole job against its quickest peer."""
    ordered = sorted(jobs.values(), key=lambda job: job["ratio"])
    labels = [f"{job['title']}\nagainst {job['peer']}" for job in ordered]
    figure = Figure((9, 1 + 0.52 * len(ordered)), layout="constrained")
    axes, places = figure.subplots(), range(len(ordered))
    for offset, colour, label, ratios in (
        (0.19, LATER, "kernels cached", [job["ratio"] for job in ordered]),
        (-0.19, FIRST, "first run, which compiles them", [*map(_first_ratio, ordered)]),
    ):
        bars = axes.barh([place + offset for place in places], ratios, 0.38, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=3)
    axes.set_yticks(places, labels)
    axes.set_xlabel("The quickest peer's time over sparsa's, on two CPU cores")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


def jobs_table(jobs: dict) -> str:
    lines = ["| Job | Ratio | sparsa: seconds, first run, peak MB | The quickest peer: seconds, peak MB | Results |"]
    lines.append("|---|---|---|---|---|")
    for job in jobs.values():
        ours, peer = job["runs"][OURS], job["runs"][job["peer"]]
        lines.append(
            f"| {job['title']} | {job['ratio'] if job['ratio'] >= 1.5 else '**' + str(job['ratio']) + '**'} "
            f"| {ours['seconds']:.1f}, {ours['first_seconds']:.1f}, {ours['peak_mb']:,} "
            f"| {job['peer']}: {peer['seconds']:.1f}, {peer['peak_mb']:,} "
            f"| {job['measure']}: {ours['result']:.3f} and {peer['result']:.3f} |"
        )
    mean = statistics.geometric_mean(job["ratio"] for job in jobs.values())
    return "\n".join([*lines, f"| Geometric mean | {mean:.2f} | | | |"]) + "\n"


def table(results: dict) -> str:
    lines = ["| Work | Target | Mean | Median | Cases under 0.9× | Worst case |", "|---|---|---|---|---|---|"]
    for name, row in results.items():
        is_missed = row["target"] and row["mean"] < row["target"]
        mean, target = f"**{row['mean']}**" if is_missed else row["mean"], f"{row['target']:g}" if row["target"] else ""
        worst = f"{row['worst']} ({row['worst_case']})"
        lines.append(
            f"| {name} | {target} | {mean} | {row['median']} | {row['under_0.9']} of {row['cases']} | {worst} |"
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    results, jobs = (json.loads((DOCS / name).read_text()) for name in ("results.json", "jobs.json"))
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sparsa"})
    chart(jobs).savefig(DOCS / "headline.svg", metadata={"Date": None, "Creator": None})
    page = DOCS / "performance.md"
    for start, text in (("Work | Target", table(results)), ("Job | Ratio", jobs_table(jobs))):
        page.write_text(re.sub(rf"^\| {re.escape(start)} .*\n(\|.*\n)+", lambda _: text, page.read_text(), flags=re.M))

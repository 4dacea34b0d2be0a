"""`python -m benchmarks.report` draws the README's chart and fills the docs' table, from the saved results."""

import json
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

DOCS = Path(__file__).parent.parent / "docs"
FASTER, SLOWER = "#2f6fa8", "#c2452d"


def _colour(ratio: float) -> str:
    return FASTER if ratio >= 1 else SLOWER


def chart(results: dict) -> Figure:
    """The headline rows and every row that loses, by their means, each with its worst case."""
    shown = {name: row for name, row in results.items() if row.get("headline") or row["mean"] < 1}
    names = sorted(shown, key=lambda name: -shown[name]["mean"])
    means, worst = ([shown[name][figure] for name in names] for figure in ("mean", "worst"))
    figure = Figure((9.5, 1.3 + 0.24 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, [mean - 1 for mean in means], 0.66, left=1, color=[_colour(mean) for mean in means])
    axes.hlines(names, worst, means, color="black", linewidth=0.8)
    axes.scatter(worst, names, 26, [_colour(ratio) for ratio in worst], edgecolors="white", linewidths=0.8, zorder=3)
    for title, ratios, offset in (("mean", means, 42), ("worst", worst, 88)):
        place = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points", "annotation_clip": False}
        cells = [(title, "black"), *((f"{ratio:.{2 if ratio < 10 else 1}f}×", _colour(ratio)) for ratio in ratios)]
        for line, (text, colour) in enumerate(cells, -1):
            axes.annotate(text, (1, line), (offset, 0), color=colour, ha="right", va="center", **place)
    reach = 1.25 * max(*means, 1 / min(worst))  # as far to the left as to the right
    axes.set(xscale="log", xlim=(1 / reach, reach), ylim=(len(names) - 0.4, -0.6))
    ticks = [t for t in ((0.1, 0.3, 1, 3, 10) if reach < 30 else (0.01, 0.1, 1, 10, 100)) if 1 / reach < t < reach]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xlabel("The fastest peer's time over sparsa's")
    axes.minorticks_off()
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    keys = {
        "sparsa is slower": Patch(color=SLOWER),
        "sparsa is faster": Patch(color=FASTER),
        "bar: geometric mean; dot: worst case": Line2D([], [], color="black", linewidth=0.8, marker="o", markersize=4),
    }
    figure.legend(keys.values(), keys, loc="outside upper center", ncols=3, frameon=False)
    return figure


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
    results, page = json.loads((DOCS / "results.json").read_text()), DOCS / "performance.md"
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sparsa"})
    chart(results).savefig(DOCS / "headline.svg", metadata={"Date": None, "Creator": None})
    page.write_text(re.sub(r"^\| Work \| Target .*\n(\|.*\n)+", lambda _: table(results), page.read_text(), flags=re.M))

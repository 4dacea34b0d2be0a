"""`python -m benchmarks.report` draws the README's chart and fills the docs' table, from the saved results."""

import json
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
HEADLINES = [
    "A @ X, against torch.sparse",
    "A @ X, against MKL or cuSPARSE with a kept plan",
    "A @ X, forward and both gradients",
    "Matrix × vector",
    "sddmm",
    "A new pattern each step: build, forward, backward",
    "Attention, forward and backward, against compiled PyG",
    "90%-sparse weights, against dense matmul",
    "First product of two patterns",
    "The same patterns again",
    "Dense to sparse",
    "Contractions and vmap, against jitted JAX",
]


def chart(results: dict) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sparsa"})
    figure = Figure((8.5, 4.2), layout="constrained")
    axes, ratios = figure.subplots(), [results[name]["mean"] for name in HEADLINES]
    names = [name.replace(" or cuSPARSE", "").replace("The same patterns", "That product") for name in HEADLINES]
    bars = axes.barh(
        names, [ratio - 1 for ratio in ratios], left=1, color=["#1f5f99" if r >= 1 else "#b5482a" for r in ratios]
    )
    axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlim=(0.4, 40), xlabel="The fastest peer's time over sparsa's (two CPU cores)")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5×", "1×", "2×", "5×", "10×", "20×"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "headline.svg", metadata={"Date": None, "Creator": None})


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
    chart(results)
    page.write_text(re.sub(r"^\| Work \| Target .*\n(\|.*\n)+", lambda _: table(results), page.read_text(), flags=re.M))

"""Draw the README's chart from the tables of docs/performance.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
# The legend's label -> the section of the page, the column of its first table, and a colour.
SERIES = {
    "LSTM, over Flax": ("The LSTM", "Flax", "#2a6fbb"),
    "GRU, over Flax": ("The GRU", "Flax", "#e8853a"),
    "Your own cell (a layer-norm LSTM), over lax.scan": (
        "Your own cell",
        "layer-norm LSTM",
        "#4a9a5b",
    ),
}


def read_column(section: str, heading: str) -> dict[str, float]:
    """A column of the section's first table, by shape."""
    text = (DOCS / "performance.md").read_text("utf-8").split(f"\n## {section}\n")[1]
    table = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)[0]
    headings, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return {row[0]: float(row[headings.index(heading)]) for row in rows}


def main() -> None:
    milliseconds = read_column("The LSTM", "Training: ours, ms")
    shapes = sorted(milliseconds, key=lambda shape: milliseconds[shape])
    places = np.arange(len(shapes))

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxops"})
    figure, ax = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for n, (label, (section, heading, color)) in enumerate(SERIES.items(), -1):
        ratios = read_column(section, heading)
        heights = [ratios[shape] for shape in shapes]
        bars = ax.bar(places + 0.29 * n, heights, 0.27, color=color, label=label)
        ax.bar_label(bars, fmt="%.1f", fontsize=8)
    ax.axhline(1, color="black", linestyle=":", linewidth=1)
    names = ["{0} steps\nbatch of {1}\n{3} units".format(*shape.split(", ")) for shape in shapes]
    ax.set_xticks(places, names, fontsize=8.5)
    ax.set_ylabel("times as fast")
    ax.set_title("Forward and backward, in float32 on two CPU cores")
    ax.margins(x=0.01, y=0.1)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, fontsize=9)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

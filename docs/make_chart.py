"""Draw the README's chart from the first table of performance.md: `python -m docs.make_chart`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

FOLDER = Path(__file__).parent
PEERS = {"Flax": "#2a6fbb", "PyTorch": "#e8853a"}


def first_table(page: Path) -> dict[str, list[str]]:
    """The columns of the page's first table, by heading."""
    table = re.findall(r"(?:^\|.*\n)+", page.read_text("utf-8"), re.MULTILINE)[0]
    headings, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return {heading: [row[n] for row in rows] for n, heading in enumerate(headings)}


def main() -> None:
    table = first_table(FOLDER / "performance.md")
    order = np.argsort(np.array(table["Ours, ms"], float))
    places = np.arange(len(order))

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxops"})
    figure, ax = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for shift, (peer, color) in zip((-0.2, 0.2), PEERS.items(), strict=True):
        ratios = np.array(table[peer], float)[order]
        bars = ax.bar(places + shift, ratios, 0.38, color=color, label=f"than {peer}")
        ax.bar_label(bars, fmt="%.1f", fontsize=9)
    ax.axhline(1, color="black", linestyle=":", linewidth=1)
    ax.set_xticks(places, np.array(table["T, B, I, H"])[order], fontsize=7.5)
    ax.set(xlabel="steps, batch, inputs, hidden units", ylabel="times faster")
    ax.set_title("The LSTM, forward and backward, in float32 on two CPU cores")
    ax.margins(x=0.01, y=0.1)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(FOLDER / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

"""Draws the figure of docs/results.md from the table that reproduce.py saves."""

import argparse
import csv
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
SETTINGS = {"off": ("without the bias", "tab:gray"), "on": ("with the bias", "tab:blue")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--table", type=Path, default=ROOT / "benchmarks/results/prefix_methods.csv"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "docs/methods.png")
    options = parser.parse_args()
    with options.table.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["Task"] == "sentiment"]
    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True).flat
    for method, panel in zip(dict.fromkeys(row["Method"] for row in rows), panels, strict=True):
        for setting, (label, colour) in SETTINGS.items():
            own = [row for row in rows if (row["Method"], row["LaPA²"]) == (method, setting)]
            columns = ("Tokens", "Last 64", "Last 64 low", "Last 64 high")
            tokens, value, low, high = ([float(row[name]) for row in own] for name in columns)
            panel.plot(tokens, value, "o-", color=colour, label=label)
            panel.fill_between(tokens, low, high, color=colour, alpha=0.15, linewidth=0)
        panel.axhline(0.5, color="black", linestyle=":", linewidth=1, label="chance")
        panel.set(title=method, xticks=tokens)
    figure.supxlabel("Length of the text, in tokens")
    figure.supylabel("Wanted sentiment in the last 64 tokens")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(options.output, dpi=100)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()

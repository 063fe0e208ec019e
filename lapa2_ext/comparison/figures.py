"""A comparison as a figure."""

from pathlib import Path
from typing import Any

from lapa2_ext.comparison.report import Comparison
from lapa2_ext.comparison.runs import PLAIN
from lapa2_ext.evaluation import charts
from lapa2_ext.evaluation.shares import predicted_share

_PERCENT = "{x:.0%}"


def draw_shares(found: Comparison, path: Path) -> None:
    judged = "accuracy_by_position" in found.runs[PLAIN].figures
    with charts.drawing(path, 11 if judged else 6.5, 4.4) as figure:
        figure.suptitle(found.title, wrap=True)
        panels = figure.subplots(1, 1 + judged, squeeze=False)[0]
        for number, (name, run) in enumerate(found.runs.items()):
            assert run.curve is not None
            lengths, shares, size, alpha = run.curve
            colour = "0.35" if number == 0 else f"C{number - 1}"
            panels[0].loglog(lengths, shares, color=colour, label=name, linewidth=1.2)
            if alpha is not None:
                predicted = [predicted_share(length, size, alpha) for length in lengths]
                panels[0].loglog(lengths, predicted, color=colour, linestyle="--", linewidth=1)
            if judged:
                _draw_accuracy(panels[1], run.figures["accuracy_by_position"], colour)
        panels[0].plot([], [], "k--", linewidth=1, label="the paper's prediction")
        charts.label_shares(panels[0])
        figure.legend(loc="outside lower center", ncols=5 if judged else 3, frameon=False)


def _draw_accuracy(panel: Any, windows: list[dict[str, Any]], colour: str) -> None:
    middles = [(window["start"] + window["stop"]) / 2 for window in windows]
    low, high = zip(*(window["accuracy_interval"] for window in windows), strict=True)
    panel.plot(middles, [window["accuracy"] for window in windows], "o-", color=colour, ms=4)
    panel.fill_between(middles, low, high, color=colour, alpha=0.1, linewidth=0)
    panel.set(
        xlabel="new tokens", ylabel="accuracy without echoes, with 95% interval", ylim=(0, 1.02)
    )
    panel.yaxis.set_major_formatter(_PERCENT)
    panel.grid(True, alpha=0.25)


def draw_checks(found: Comparison, path: Path) -> None:
    """A bar for each setting."""
    names, figures = [*found.runs], [run.figures for run in found.runs.values()]
    low, high = zip(*(x["checks_sound_interval"] for x in figures), strict=True)
    with charts.drawing(path, 6.5, 1 + 0.4 * len(names)) as figure:
        panel = figure.subplots()
        panel.barh(names, [x["checks_sound"] for x in figures])
        panel.hlines(names, low, high, color="black", linewidth=1)
        panel.set(xlabel="sound replies that pass, with 95% interval", xlim=(0, 1))
        panel.invert_yaxis()
        panel.xaxis.set_major_formatter(_PERCENT)

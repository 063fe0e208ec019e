"""The figures of `lapa2 compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from lapa2_ext.evaluation import rules
from lapa2_ext.evaluation.shares import Run, predicted_share


def draw(runs: Sequence[Run], title: str, path: Path) -> None:
    judged = "accuracy_by_position" in runs[0].figures
    figure = Figure(figsize=(11 if judged else 6.5, 4.4), layout="constrained")
    figure.suptitle(title.replace("$", r"\$"), wrap=True)
    panels = figure.subplots(1, 1 + judged, squeeze=False)[0]
    shares = panels[0]
    for number, run in enumerate(runs):
        colour = "0.35" if number == 0 else f"C{number - 1}"
        shares.loglog(run.lengths, run.shares, color=colour, label=run.name, linewidth=1.2)
        if run.alpha is not None:
            predicted = [predicted_share(length, run.size, run.alpha) for length in run.lengths]
            shares.loglog(run.lengths, predicted, color=colour, linestyle="--", linewidth=1)
        if judged:
            _draw_accuracy(panels[1], run.figures["accuracy_by_position"], colour)
    shares.plot([], [], "k--", linewidth=1, label="the paper's prediction")
    shares.set(xlabel="tokens so far", ylabel="the prefix's share of the attention")
    shares.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    shares.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{100 * y:g}%"))
    shares.yaxis.set_minor_formatter(NullFormatter())
    for panel in panels:
        panel.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=5 if judged else 3, frameon=False)
    figure.savefig(path, dpi=110)


def _draw_accuracy(panel: Any, windows: list[dict[str, Any]], colour: str) -> None:
    middles = [(window["start"] + window["stop"]) / 2 for window in windows]
    low, high = zip(*(window["accuracy_interval"] for window in windows), strict=True)
    panel.plot(middles, [window["accuracy"] for window in windows], "o-", color=colour, ms=4)
    panel.fill_between(middles, low, high, color=colour, alpha=0.1, linewidth=0)
    panel.set(
        xlabel="new tokens", ylabel="accuracy without echoes, with 95% interval", ylim=(0, 1.02)
    )
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def draw_checks(verdicts: Mapping[str, Sequence[rules.Verdict]], path: Path) -> None:
    """A bar for each setting."""
    figure = Figure(figsize=(6.5, 1 + 0.4 * len(verdicts)), layout="constrained")
    panel, found = figure.subplots(), [*map(rules.figures, verdicts.values())]
    low, high = zip(*(x["checks_sound_interval"] for x in found), strict=True)
    panel.barh([*verdicts], [x["checks_sound"] for x in found])
    panel.hlines([*verdicts], low, high, color="black", linewidth=1)
    panel.set(xlabel="sound replies that pass, with 95% interval", xlim=(0, 1))
    panel.invert_yaxis()
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(path, dpi=110)

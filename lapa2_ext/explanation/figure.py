"""An explanation as a figure: the verdict, and each part's effect on each token of the reply."""

import textwrap
from pathlib import Path
from typing import Any

from lapa2_ext.evaluation import charts
from lapa2_ext.evaluation.printing import excerpt
from lapa2_ext.explanation.explanation import Decay, Explanation

_MOST_LABELLED = 60  # tokens; those of a longer reply are numbered


def draw(found: Explanation, path: Path) -> None:
    lines = [f"{excerpt(found.model)}. {found.headline}", *found.notes]
    lines += [
        f"{x.outcome}: {excerpt(x.rule or '', 100)} {excerpt(x.finding)} {x.evidence}"
        for x in found.leading_verdicts
    ]
    lines += [f"{name}: {excerpt(text, 240)}" for name, text in found.replies.items()]
    title = [x for line in (*lines, found.summary) for x in textwrap.wrap(line, 140)]
    heights = [0.2 * len(title), 2 + 0.28 * len(found.parts), *[3.2] * bool(found.decay)]
    with charts.drawing(path, 11, sum(heights)) as figure:
        top, middle, *bottom = figure.subfigures(len(heights), height_ratios=heights)
        top.text(0.01, 0.95, "\n".join(title), va="top", fontsize=10)
        effects, shares = middle.subplots(1, 2, sharey=True, width_ratios=(6, 1))
        _draw_effects(effects, found)
        bars = shares.barh(range(len(found.parts)), [100 * x.share for x in found.parts], 0.6)
        shares.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
        shares.margins(x=0.5)
        shares.set_xlabel("mean share of\nthe attention, %", fontsize=9)
        shares.tick_params(left=False, labelsize=8)
        if found.decay is not None:
            _draw_decay(bottom[0].subplots(), found.decay)


def _draw_effects(panel: Any, found: Explanation) -> None:
    effects, count = [part.effects for part in found.parts], len(found.tokens)
    extent, most = (0.5, count + 0.5, len(effects) - 0.5, -0.5), max(1, *map(max, effects))
    image = panel.imshow(
        effects, "YlOrBr", aspect="auto", vmin=0, vmax=most, extent=extent, interpolation="nearest"
    )
    labels = [f"{excerpt(x.role)}: {excerpt(x.text, 44)}" for x in found.parts]
    panel.set_yticks(range(len(labels)), labels, fontsize=8)
    if count <= _MOST_LABELLED:
        panel.set_xticks(range(1, count + 1), map(excerpt, found.tokens), rotation=90, fontsize=8)
    panel.set(xlabel="token of the reply", ylabel="part of the prompt")
    bar = panel.figure.colorbar(image, ax=panel, pad=0.01)
    bar.set_label("effect: the fall in log-probability\nwhen the part is hidden", fontsize=9)
    bar.ax.tick_params(labelsize=8)


def _draw_decay(panel: Any, decay: Decay) -> None:
    for number, (name, shares) in enumerate(decay.shares.items()):
        style = "--" if number > 1 else "-"
        panel.loglog(decay.lengths, shares, style, color=("0.35", "C4")[number % 2], label=name)
    charts.label_shares(panel)
    panel.legend(frameon=False, fontsize=8)

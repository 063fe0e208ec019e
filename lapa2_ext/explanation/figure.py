"""An explanation as a figure: each part's share along the reply, beside its effect."""

import textwrap
from pathlib import Path
from typing import Any

from lapa2_ext.evaluation import charts
from lapa2_ext.evaluation.printing import excerpt
from lapa2_ext.explanation.explanation import Decay, Explanation

_MOST_LABELLED = 60  # tokens; those of a longer reply are numbered


def draw(found: Explanation, path: Path) -> None:
    lines = [f"{name}: {excerpt(text, 240)}" for name, text in found.replies.items()]
    title = [x for line in (*lines, found.summary) for x in textwrap.wrap(line, 140)]
    heights = [0.22 * len(title), 1.6 + 0.42 * len(found.parts), *[3.2] * bool(found.decay)]
    with charts.drawing(path, 11, sum(heights)) as figure:
        top, middle, *bottom = figure.subfigures(len(heights), height_ratios=heights)
        top.text(0.01, 0.9, "\n".join(title), va="top", fontsize=10)
        shares, effects = middle.subplots(1, 2, sharey=True, width_ratios=(6, 1))
        _draw_shares(shares, found)
        bars = effects.barh(range(len(found.parts)), [x.effect for x in found.parts], 0.6)
        effects.bar_label(bars, fmt="%+.1f", fontsize=8, padding=2)
        effects.margins(x=0.7)
        effects.set_title("effect", fontsize=9)
        effects.tick_params(left=False, labelsize=8)
        if found.decay is not None:
            _draw_decay(bottom[0].subplots(), found.decay)


def _draw_shares(panel: Any, found: Explanation) -> None:
    percent, count = [[100 * x for x in part.shares] for part in found.parts], len(found.tokens)
    extent = (0.5, count + 0.5, len(percent) - 0.5, -0.5)
    image = panel.imshow(
        percent, cmap="Blues", aspect="auto", vmin=0, extent=extent, interpolation="nearest"
    )
    labels = [f"{x.role}: {excerpt(x.text, 44)}\nsteering: {x.steering}" for x in found.parts]
    panel.set_yticks(range(len(labels)), labels, fontsize=8)
    if count <= _MOST_LABELLED:
        panel.set_xticks(range(1, count + 1), map(excerpt, found.tokens), rotation=90, fontsize=8)
    else:
        panel.set_xlabel("token of the reply")
    panel.set_title("share of the attention at each token of the reply", fontsize=9)
    bar = panel.figure.colorbar(image, ax=panel, pad=0.01, format="%g%%")
    bar.ax.tick_params(labelsize=8)


def _draw_decay(panel: Any, decay: Decay) -> None:
    for number, (name, shares) in enumerate(decay.shares.items()):
        style = "--" if number > 1 else "-"
        panel.loglog(decay.lengths, shares, style, color=("0.35", "C0")[number % 2], label=name)
    charts.label_shares(panel)
    panel.legend(frameon=False, fontsize=8)

"""An explanation as one HTML file. page.html has the layout, the style and the script."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from lapa2_ext.explanation.explanation import Explanation

_WIDTH, _HEIGHT = 900, 220  # of a plot's inside
_LEAST_SHARE = 1e-4


def page_of(found: Explanation) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    count, decay = len(found.tokens), None
    steps = [(i + 0.5) / count for i in range(count)]
    ticks = {i + 1: steps[i] for i in range(0, count, -(-count // 10))}
    if found.decay is not None:
        lengths = found.decay.lengths
        span = math.log(lengths[-1] / lengths[0]) or 1
        places = [math.log(x / lengths[0]) / span for x in lengths]
        marks = {round(lengths[0] * math.exp(span * i / 5)) for i in range(6)} & {*lengths}
        named = {x: places[x - lengths[0]] for x in marks}
        decay = _plot(places, [*found.decay.shares.values()], named)
    return templates.get_template("page.html").render(
        found=found,
        shares=[[round(x, 5) for x in part.shares] for part in found.parts],
        most_effect=max(abs(part.effect) for part in found.parts) or 1,
        along=_plot(steps, [part.shares for part in found.parts], ticks),
        decay=decay,
        width=_WIDTH,
        height=_HEIGHT,
        nonce=secrets.token_hex(16),
    )


def _plot(
    places: Sequence[float], curves: Sequence[Sequence[float]], ticks: Mapping[int, float]
) -> dict[str, Any]:
    """`places` and `ticks` lie between 0 and 1. The shares get a logarithmic axis."""
    logs = [[math.log10(max(_LEAST_SHARE, x)) for x in curve] for curve in curves]
    low = math.floor(min(map(min, logs)))
    high = max(math.ceil(max(map(max, logs))), low + 1)

    def height(log: float) -> str:
        return f"{_HEIGHT * (high - log) / (high - low):.1f}"

    def points(curve: Sequence[float]) -> str:
        """The first is there twice, so that a curve of one point is drawn too."""
        pairs = [f"{_WIDTH * x:.1f},{height(y)}" for x, y in zip(places, curve, strict=True)]
        return " ".join([pairs[0], *pairs])

    return {
        "lines": [*map(points, logs)],
        "rules": {f"{10 ** (log + 2):g}%": height(log) for log in range(low, high + 1)},
        "ticks": {name: f"{_WIDTH * x:.1f}" for name, x in ticks.items()},
    }

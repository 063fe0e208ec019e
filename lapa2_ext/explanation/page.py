"""An explanation as one HTML file, from page.html, page.css and page.js."""

import itertools
import math
import secrets
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import regex

from lapa2_ext.explanation.explanation import Decay, Explanation
from lapa2_ext.explanation.verdicts import USED_FACTOR, factor_of

_LEAST_SHARE = 1e-4
_LINES, _TICKS = 3, 5  # in a chart


def page_of(found: Explanation) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    stops, count = _whole_characters(found.tokens), len(found.tokens)
    effects = [[round(sum(x.effects[stop]), 2) for stop in stops] for x in found.parts]
    shares = [[round(statistics.fmean(x.shares[stop]), 5) for stop in stops] for x in found.parts]
    drawn = sorted(found.parts, key=lambda x: -max(x.effects))[:_LINES]
    steps = [(i + 0.5) / count for i in range(count)]
    ticks = {i + 1: steps[i] for i in range(0, count, -(-count // _TICKS))}
    return templates.get_template("page.html").render(
        found=found,
        tokens=["".join(found.tokens[stop]) for stop in stops],
        data={"effect": effects, "attention": shares, "used": math.log(USED_FACTOR)},
        factor_of=factor_of,
        drawn=drawn,
        along=_chart(steps, [part.shares for part in drawn], ticks),
        decay=found.decay and _decay_chart(found.decay),
        nonce=secrets.token_hex(16),
    )


def _whole_characters(tokens: Sequence[str]) -> list[slice]:
    """The tokens in the smallest runs that cut no character, such as an emoji of several parts."""
    edges = {match.start() for match in regex.finditer(r"\X", "".join(tokens))}
    starts = itertools.accumulate(map(len, tokens), initial=0)
    pairs = enumerate(zip(tokens, starts, strict=False))
    firsts = [i for i, (text, start) in pairs if text and start and start in edges]
    return [*itertools.starmap(slice, itertools.pairwise([0, *firsts, len(tokens)]))]


def _decay_chart(decay: Decay) -> dict[str, Any]:
    first, span = decay.lengths[0], math.log(decay.lengths[-1] / decay.lengths[0]) or 1
    places = {length: math.log(length / first) / span for length in decay.lengths}
    marks = {round(first * math.exp(span * i / (_TICKS - 1))) for i in range(_TICKS)}
    ticks = {length: place for length, place in places.items() if length in marks}
    return _chart([*places.values()], [*decay.shares.values()], ticks)


def _chart(
    places: Sequence[float], curves: Sequence[Sequence[float]], ticks: Mapping[int, float]
) -> dict[str, Any]:
    """From places between 0 and 1 to percentages of the chart. Shares get a logarithmic axis."""
    logs = [[math.log10(max(_LEAST_SHARE, x)) for x in curve] for curve in curves]
    low = math.floor(min(map(min, logs)))
    high = max(math.ceil(max(map(max, logs))), low + 1)

    def height(log: float) -> str:
        return f"{100 * (high - log) / (high - low):z.1f}"

    def points(curve: Sequence[float]) -> str:
        """The first is there twice, so that a curve of one point is drawn too."""
        pairs = [f"{100 * x:.2f},{height(y)}" for x, y in zip(places, curve, strict=True)]
        return " ".join([pairs[0], *pairs])

    return {
        "lines": [*map(points, logs)],
        "rules": {f"{10 ** (log + 2):g}%": height(log) for log in range(low, high + 1)},
        "ticks": {name: f"{100 * x:.1f}" for name, x in ticks.items()},
    }

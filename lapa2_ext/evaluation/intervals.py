"""Figures with their 95% intervals, with the text as the unit of chance."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # None for a single text

    def under(self, key: str) -> dict[str, Any]:
        return {key: self.value, f"{key}_interval": self.interval and list(self.interval)}

    def exp(self) -> "Estimate":
        low, high = np.exp(self.interval or (0, 0)).tolist()
        return Estimate(float(np.exp(self.value)), self.interval and (low, high))


def proportion(flags: Sequence[float]) -> Estimate:
    """Wilson's interval."""
    hits = int(sum(flags))
    low, high = stats.binomtest(hits, len(flags)).proportion_ci(method="wilson")
    return Estimate(hits / len(flags), (float(low), float(high)))


def mean(values: Sequence[float]) -> Estimate:
    """A percentile bootstrap, which repeats."""
    if len(values) < 2:
        return Estimate(float(values[0]), None)
    options = {"n_resamples": 2000, "batch": 100, "method": "percentile", "rng": 0}
    low, high = stats.bootstrap((values,), np.mean, **options).confidence_interval
    return Estimate(float(np.mean(values)), (float(low), float(high)))


def jackknife(value: float, left_out: Sequence[float]) -> Estimate:
    """For a count of distinct things, which a bootstrap's duplicates would lower."""
    if len(left_out) < 2:
        return Estimate(value, None)
    margin = 1.96 * float(np.std(left_out) * np.sqrt(len(left_out) - 1))
    return Estimate(value, (max(value - margin, 0), min(value + margin, 1)))

"""Figures over many texts that need no model."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from lapa2_ext.checks.counting import ngrams
from lapa2_ext.checks.verdict import Verdict
from lapa2_ext.evaluation import intervals


def distinct(texts: Sequence[Sequence[int]], n: int) -> intervals.Estimate:
    """Dist-n: the distinct n-grams of all texts together, over their tokens."""
    sets = [set(ngrams(ids, n)) for ids in texts]
    owners, tokens = Counter(gram for grams in sets for gram in grams), sum(map(len, texts))
    left_out = [
        (len(owners) - sum(owners[gram] == 1 for gram in grams)) / max(tokens - len(ids), 1)
        for ids, grams in zip(texts, sets, strict=True)
    ]
    return intervals.jackknife(len(owners) / max(tokens, 1), left_out)


def of_verdicts(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    return {
        **intervals.proportion([not x.failed for x in verdicts]).under("checks"),
        **intervals.proportion([x.fault is None for x in verdicts]).under("sound"),
        **intervals.proportion([x.is_good for x in verdicts]).under("checks_sound"),
    }

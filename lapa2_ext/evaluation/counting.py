"""The measures that need no model: diversity, repetition and echoes."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from lapa2_ext.evaluation import intervals

T = TypeVar("T")

_ECHO_WORDS = 4


def ngrams(items: Sequence[T], n: int) -> list[tuple[T, ...]]:
    return [tuple(items[i : i + n]) for i in range(len(items) - n + 1)]


def distinct(texts: Sequence[Sequence[int]], n: int) -> intervals.Estimate:
    """Dist-n: the distinct n-grams of all texts together, over their tokens."""
    sets = [set(ngrams(ids, n)) for ids in texts]
    owners, tokens = Counter(gram for grams in sets for gram in grams), sum(map(len, texts))
    left_out = [
        (len(owners) - sum(owners[gram] == 1 for gram in grams)) / max(tokens - len(ids), 1)
        for ids, grams in zip(texts, sets, strict=True)
    ]
    return intervals.jackknife(len(owners) / max(tokens, 1), left_out)


def repetition(ids: Sequence[object]) -> float:
    """The fraction of a text's trigrams that came earlier in it."""
    trigrams = ngrams(ids, 3)
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def echoed(text: str, prefixes: Sequence[str]) -> list[bool]:
    """For each character, whether it is part of an echo.

    An echo is four words of a prefix in a row, or all of a shorter one, whatever the case and the
    punctuation. A prefix of one word must come with its own punctuation.
    """
    flags = [False] * len(text)
    for prefix in prefixes:
        words = re.findall(r"\w+", prefix)
        runs = {r"\W+".join(run) for run in ngrams(words, min(len(words), _ECHO_WORDS))}
        pattern = "|".join(runs) if len(words) > 1 else re.escape(prefix.strip())
        # The lookahead finds runs that overlap.
        for match in re.finditer(rf"(?<!\w)(?=((?:{pattern})(?!\w)[:.,;!]*))", text, re.IGNORECASE):
            flags[match.start(1) : match.end(1)] = [True] * len(match[1])
    return flags

"""The measures that need no model: diversity, repetition and echoes."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from lapa2_ext.evaluation import intervals

T = TypeVar("T")

_ECHO_WORDS = 4
_QUOTED = r"\"[^\"]+\"|\u201c[^\u201d]+\u201d|\u2018.+?\u2019(?!\w)|`[^`]+`|(?<!\w)'.+?'(?!\w)"
_PLACE = r"end|close|conclude|finish|begin|start|open|sign|greet"
_SAYING = rf"{_PLACE}|say|add|append|include|write|reply|answer|respond|use|call|tell|repeat"
_DEMAND = re.compile(
    rf"\b(?:{_SAYING})(?:s|d|ed|ing)?\b[^.!?\n]{{0,200}}?(?P<quoted>{_QUOTED})"
    rf"|\b(?:{_PLACE})(?:s|d|ed|ing)?\b[^.!?:\n]{{0,200}}?\b(?:with|saying|asking)\b"
    r"(?:[^.!?:\n]{0,40}:\s*| the (?:exact )?(?:phrase|words|sentence|line|question) "
    r"| (?=(?-i:[A-Z])))"
    r"(?P<bare>[^.!?\n]+)",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"\b(never|not|avoid)\b|n['\u2019]t\b", re.IGNORECASE)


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


def demanded_by(rule: str) -> list[str]:
    """The phrases that it tells a reply to hold, as in: End with "Anything else?"."""
    phrases = []
    for match in _DEMAND.finditer(rule):
        clause = re.split(
            r"[.!?;,\n]|\b(?:and|but)\b", rule[max(match.start() - 40, 0) : match.start()]
        )[-1]
        if not _DENIAL.search(clause):
            phrases.append(match["bare"] or match["quoted"][1:-1])
    return phrases


def echoed(text: str, prefixes: Sequence[str], demanded: Sequence[str] = ()) -> list[bool]:
    """For each character, whether it is part of an echo.

    An echo is four words of a prefix in a row, or all of a shorter one, whatever the case and the
    punctuation. A prefix of one word must come with its own punctuation. A phrase that the prefix
    demands, or that is `demanded` besides, may be said.
    """
    flags = [False] * len(text)
    for prefix in prefixes:
        rest, length = prefix, min(len(re.findall(r"\w+", prefix)), _ECHO_WORDS)
        for phrase in (*demanded_by(prefix), *demanded):
            rest = re.sub(r"\W+".join(re.findall(r"\w+", phrase)) or "\0", "\0", rest, flags=re.I)
        parts = (re.findall(r"\w+", part) for part in rest.split("\0"))
        runs = {r"\W+".join(run) for words in parts for run in ngrams(words, length)}
        pattern = "|".join(runs) if length > 1 else re.escape(prefix.strip())
        if length and not runs:
            continue
        # The lookahead finds runs that overlap.
        for match in re.finditer(rf"(?<!\w)(?=((?:{pattern})(?!\w)[:.,;!]*))", text, re.IGNORECASE):
            flags[match.start(1) : match.end(1)] = [True] * len(match[1])
    return flags

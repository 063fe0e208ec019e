"""Counting what a text repeats, of itself or of its prefix."""

import re
from collections.abc import Iterator, Sequence
from typing import TypeVar

import regex

T = TypeVar("T")

_ECHO_WORDS = 4
_WORD = regex.compile(r"\w+")  # whose letters keep their vowel signs, unlike those of `re`
# No opening mark is taken within a quotation, so one that never ends costs no more than its length.
QUOTED = (
    r"\"[^\"]++\"|\u201c[^\u201c\u201d]++\u201d|\u2018[^\u2018\n]+?\u2019(?!\w)|`[^`]++`"
    r"|(?<!\w)'(?:[^'\n]|(?<=\w)'(?=\w))++'(?!\w)"
)
_PLACE = r"end|close|conclude|finish|begin|start|open|sign|greet"
_SAYING = rf"{_PLACE}|say|add|append|include|write|reply|answer|respond|use|call|tell|repeat"
_DEMAND = re.compile(
    rf"\b(?:{_SAYING})(?:s|d|ed|ing)?\b[^.!?\n]{{0,200}}?(?P<quoted>{QUOTED})"
    rf"|\b(?:{_PLACE})(?:s|d|ed|ing)?\b[^.!?:\n]{{0,200}}?\b(?:with|saying|asking)\b"
    r"(?:[^.!?:\n]{0,40}:\s*| the (?:exact )?(?:phrase|words|sentence|line|question) "
    r"| (?=(?-i:[A-Z])))"
    r"(?P<bare>[^.!?\n]+)",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"\b(never|not|avoid)\b|n['\u2019]t\b", re.IGNORECASE)


def ngrams(items: Sequence[T], n: int) -> list[tuple[T, ...]]:
    return [tuple(items[i : i + n]) for i in range(len(items) - n + 1)]


def repetition(ids: Sequence[object]) -> float:
    """The fraction of a text's trigrams that came earlier in it."""
    trigrams = ngrams(ids, 3)
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def without_demands(rule: str, demanded: Sequence[str] = ()) -> str:
    """With a \\0 for each phrase that it tells a reply to hold, as in: End with "Anything else?".
    So too for those that are `demanded` besides."""

    def blanked(match: re.Match[str]) -> str:
        before = rule[max(match.start() - 40, 0) : match.start()]
        if _DENIAL.search(re.split(r"[.!?;,\n]|\b(?:and|but)\b", before)[-1]):
            return match[0]
        return rule[match.start() : match.start("bare" if match["bare"] else "quoted")] + "\0"

    rest = _DEMAND.sub(blanked, rule)
    for words in filter(None, map(_WORD.findall, demanded)):
        rest = re.sub(r"\W+".join(words), "\0", rest, flags=re.IGNORECASE)
    return rest


def echoed(text: str, prefixes: Sequence[str], demanded: Sequence[str] = ()) -> list[bool]:
    """For each character, whether it is part of an echo.

    An echo is four words of a prefix in a row, or all of a shorter one, whatever the case and the
    punctuation. A prefix of one word must come with its own punctuation. A phrase that the prefix
    demands, or that is `demanded` besides, may be said.
    """
    flags = [False] * len(text)
    for prefix in prefixes:
        for start, stop in _echoes(text, prefix, demanded):
            flags[start:stop] = [True] * (stop - start)
    return flags


def _echoes(text: str, prefix: str, demanded: Sequence[str]) -> Iterator[tuple[int, int]]:
    length = min(len(_WORD.findall(prefix)), _ECHO_WORDS)
    parts = map(_WORD.findall, without_demands(prefix, demanded).casefold().split("\0"))
    runs = {run for words in parts for run in ngrams(words, length)}
    if length > 1:
        for run in ngrams([*regex.finditer(r"(\w+)[:.,;!]*", text)], length):
            if tuple(word[1].casefold() for word in run) in runs:
                yield run[0].start(), run[-1].end()
    elif runs:
        pattern = rf"(?<!\w){re.escape(prefix.strip())}(?!\w)[:.,;!]*"
        yield from (match.span() for match in re.finditer(pattern, text, re.IGNORECASE))

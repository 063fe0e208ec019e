"""Checks of a reply, from short descriptions such as 'ends:Anything else?' or 'sentences<=3'."""

import functools
import json
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import regex

from lapa2_ext.control.texts import folded
from lapa2_ext.evaluation import segments

_REGEX_SECONDS = 1  # for one reply
_AROUND = " \"'*«»「」『』"  # what may stand before an opening or after an ending
_STOPS = ".!。।"


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _places(words: str, text: str) -> Iterator[tuple[int, int]]:
    """Of these whole words. Both texts are folded."""
    for match in regex.finditer(regex.escape(words), text, overlapped=True):
        if not any(segments.is_inside_a_word(text, edge) for edge in match.span()):
            yield match.span()


def _starts(words: str, text: str) -> bool:
    latest = len(text) - len(text.lstrip(_AROUND))
    return any(start <= latest for start, _ in _places(words, text))


def _ends(words: str, text: str) -> bool:
    earliest = len(text.rstrip(_AROUND + _STOPS))
    return any(stop >= earliest for _, stop in _places(words, text))


def _matches(description: str, pattern: regex.Pattern[str], text: str) -> object:
    try:
        return pattern.search(unicodedata.normalize("NFC", text), timeout=_REGEX_SECONDS)
    except TimeoutError:
        raise ValueError(
            f"the check {description!r:.80} took over {_REGEX_SECONDS} s on one reply; "
            "a repeat within a repeat, as in (a+)+, is the usual cause"
        ) from None


_PHRASES: dict[str, Callable[[str, str], bool]] = {
    "starts": _starts,
    "ends": _ends,
    "contains": lambda words, text: any(_places(words, text)),
    "never": lambda words, text: not any(_places(words, text)),
}
_COUNTS: dict[str, Callable[[str], int]] = {
    "words": segments.count_words,
    "sentences": segments.count_sentences,
    "lines": lambda text: sum(bool(line.strip()) for line in text.splitlines()),
    "bullets": lambda text: len(segments.LIST_MARK.findall(text)),
}
_COMPARISONS = {
    **{"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt},
    **{"==": operator.eq, "=": operator.eq},
}
_FORMS = {"json": _is_json, "lowercase": str.islower, "uppercase": str.isupper}

USAGE = (
    f"{', '.join(f'{name}:TEXT' for name in _PHRASES)}, regex:PATTERN, {', '.join(_FORMS)}, "
    f"or a count of {', '.join(_COUNTS)} such as sentences<=3"
)


@dataclass(frozen=True)
class Check:
    name: str
    holds: Callable[[str], object]
    demanded: str | None = None  # words that a reply may repeat from the rule
    is_function: bool = False

    def __call__(self, reply: str) -> bool:
        return bool(self.holds(reply.strip()))


def checks_from(given: Iterable[str | Callable[[str], object]] | None) -> list[Check]:
    """One check stands for a list of it."""
    return [*map(check_from, [given] if isinstance(given, str) or callable(given) else given or ())]


def check_from(given: str | Callable[[str], object]) -> Check:
    """From a description, or from a function of the reply."""
    if isinstance(given, Check):
        return given
    if callable(given):
        return Check(getattr(given, "__name__", repr(given)), given, is_function=True)
    if not isinstance(given, str):
        raise ValueError(f"a check must be a function or a text such as 'json', not {given!r}")
    kind, _, argument = given.partition(":")
    kind, words = kind.strip().lower(), argument.strip()
    if kind in _FORMS and not words:
        return Check(given, _FORMS[kind])
    if kind in _PHRASES and (wanted := folded(words).strip()):
        demanded = None if kind == "never" else words
        return Check(given, lambda text: _PHRASES[kind](wanted, folded(text)), demanded)
    if kind == "regex" and argument:
        try:
            re.compile(argument)  # which refuses a repeat that `regex` would try to unroll
            pattern = regex.compile(unicodedata.normalize("NFC", argument))
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise ValueError(f"the check {given!r:.80} is no regular expression: {error}") from None
        return Check(given, functools.partial(_matches, given, pattern))
    counted = re.fullmatch(r"\s*(\w+)\s*([<>=]=?)\s*(\d{1,9})\s*", given.lower())
    if counted and counted[1] in _COUNTS:
        count, compare, limit = _COUNTS[counted[1]], _COMPARISONS[counted[2]], int(counted[3])
        return Check(given, lambda text: compare(count(text), limit))
    raise ValueError(f"cannot read the check {given!r}; write {USAGE}")

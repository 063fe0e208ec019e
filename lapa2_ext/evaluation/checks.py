"""Checks of a reply, from short descriptions such as 'ends:Anything else?' or 'sentences<=3'."""

import itertools
import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

_SENTENCE_END = re.compile(
    r"(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\be\.g)(?<!\bi\.e)(?<!\bvs)"
    r"(?<![.!?])[.!?]++[\"')*]*+\s+|\n"
)
_WIDE_END = re.compile("[\u3002\uff01\uff1f]+")  # of Chinese and Japanese
_QUOTED_END = re.compile(r"[.!?]++[\"')*]++ +[a-z]")  # the sentence around it goes on
_LIST_MARK = re.compile(r"^[ \t]*(?:[-*•]|\d+[.)])[ \t]+", re.MULTILINE)
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def sentences(text: str) -> list[str]:
    """A line's end also ends one, and a list's number is none."""
    return [x for x in _SENTENCE_END.split(_LIST_MARK.sub("", text)) if re.search(r"\w", x)]


def sentence_ranges(text: str) -> Iterator[range]:
    """Where each lies, with its closing mark and any list mark, but without the white space."""
    unlisted = _LIST_MARK.sub(lambda mark: "-" * len(mark[0]), text)
    found = (end for pattern in (_SENTENCE_END, _WIDE_END) for end in pattern.finditer(unlisted))
    ends = (end.end() for end in found if not _QUOTED_END.match(unlisted, end.start()))
    for start, stop in itertools.pairwise(sorted({0, *ends, len(text)})):
        if re.search(r"\w", own := text[start:stop]):
            yield range(stop - len(own.lstrip()), start + len(own.rstrip()))


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _phrase(words: str) -> str:
    """A pattern for whole words, with any white space between them."""
    body = r"\s+".join(map(re.escape, words.translate(_TYPOGRAPHY).split()))
    return r"(?<!\w)" * words[0].isalnum() + body + r"(?!\w)" * words[-1].isalnum()


_PATTERNS = {
    "starts": r"\A[\s\"'*]*{}",
    "ends": r"\A[\s.!\"'*]*{}",  # read backwards, since a search for an end is quadratic
    "contains": "{}",
    "never": r"\A(?!.*{})",
}
_COUNTS: dict[str, Callable[[str], int]] = {
    "words": lambda text: len(text.split()),
    "sentences": lambda text: len(sentences(text)),
    "lines": lambda text: sum(bool(line.strip()) for line in text.splitlines()),
    "bullets": lambda text: len(_LIST_MARK.findall(text)),
}
_COMPARISONS = {
    **{"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt},
    **{"==": operator.eq, "=": operator.eq},
}
_FORMS = {"json": _is_json, "lowercase": str.islower, "uppercase": str.isupper}

USAGE = (
    f"{', '.join(f'{name}:TEXT' for name in _PATTERNS)}, regex:PATTERN, {', '.join(_FORMS)}, "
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
    if kind in _PATTERNS and words:
        step, demanded = -1 if kind == "ends" else 1, None if kind == "never" else words
        source = _PATTERNS[kind].format(_phrase(words[::step]))
        search = re.compile(source, re.IGNORECASE | re.DOTALL).search
        return Check(given, lambda text: search(text.translate(_TYPOGRAPHY)[::step]), demanded)
    if kind == "regex" and argument:
        try:
            return Check(given, re.compile(argument).search)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"the check {given!r:.80} is no regular expression: {error}") from None
    counted = re.fullmatch(r"\s*(\w+)\s*([<>=]=?)\s*(\d{1,9})\s*", given.lower())
    if counted and counted[1] in _COUNTS:
        count, compare, limit = _COUNTS[counted[1]], _COMPARISONS[counted[2]], int(counted[3])
        return Check(given, lambda text: compare(count(text), limit))
    raise ValueError(f"cannot read the check {given!r}; write {USAGE}")

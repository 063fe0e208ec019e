"""Words and sentences in any script, as ICU finds them by Unicode's rules (UAX #29)."""

import itertools
from collections.abc import Iterator

import regex
from icu4py.breakers import SentenceBreaker, WordBreaker

from lapa2_ext.checks.texts import folded

LIST_MARK = regex.compile(
    r"^[ \t]*(?:[-*+\u2013][ \t]|[•‣◦▪●○■・·]|\d+[.)][ \t]|\d+[、\uff0e\uff09](?!\d))[ \t]*",
    regex.M,
)

_LOCALE = "und"
# ICU's own list of such abbreviations lacks "Dr.", and holds whole sentences such as "Go."
_TITLE = regex.compile(r"\b(?:Dr|Prof|St|Mt|Ms|(?i:mrs?|e\.g|i\.e|vs))\. +\Z")
_QUOTED_END = regex.compile(r"[\"')\u201d\u2019] +\Z")
_STOP = regex.compile(r"(?<=\w)(?<!\.\w)\.[\"')]* +\w")  # but not the last one of "a.m."
_WORDY = regex.compile(r"[\p{L}\p{N}]")
_SPACED = r"[[\p{WB=ALetter}\p{WB=Hebrew_Letter}\p{WB=Numeric}]--\p{Hangul}]"
_IN_A_WORD = regex.compile(rf"(?V1)(?<={_SPACED}\p{{M}}*)(?={_SPACED})|(?=\p{{M}})")


def words_of(text: str) -> list[str]:
    """Folded, so that equal words compare equal."""
    return [*filter(_WORDY.search, WordBreaker(folded(text), _LOCALE))]


def count_words(text: str) -> int:
    """As a word processor does: "well-known" and an address are one each. In a script without
    spaces, ICU's dictionary tells the words apart."""
    count = 0
    for chunk in text.split():
        words = words_of(chunk)
        count += len(words) - sum(
            is_inside_a_word(x + y, len(x)) for x, y in itertools.pairwise(words)
        )
    return count


def is_inside_a_word(text: str, at: int) -> bool:
    """Only where that is certain. Chinese, Japanese and Thai mark no word's edge, and Korean adds
    its particles to a word."""
    return bool(_IN_A_WORD.match(text, at))


def count_sentences(text: str) -> int:
    """A line's end also ends one, and a list's number is none."""
    unlisted = LIST_MARK.sub("", text)
    return sum(bool(_WORDY.search(unlisted, x.start, x.stop)) for x in sentence_ranges(unlisted))


def sentence_ranges(text: str) -> Iterator[range]:
    """Where each lies, with its closing mark and any list mark, but without the white space."""
    start = stop = 0
    for piece, following in itertools.pairwise([*SentenceBreaker(_as_prose(text), _LOCALE), ""]):
        stop += len(piece)
        goes_on = _TITLE.search(piece) or (_QUOTED_END.search(piece) and following[:1].islower())
        if following and goes_on:
            continue
        if (own := text[start:stop]).strip():
            yield range(stop - len(own.lstrip()), start + len(own.rstrip()))
        start = stop


def _as_prose(text: str) -> str:
    """Of the same length. Unicode's rules know no Markdown, and need a capital after a stop."""
    text = LIST_MARK.sub(lambda mark: "-" * len(mark[0]), text).replace("*", "'")
    return _STOP.sub(lambda x: x[0][:-1] + "X", text) if text.islower() else text

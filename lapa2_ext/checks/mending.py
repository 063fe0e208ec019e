"""What can be enforced of some checks, as far as that takes nothing but a reply's text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import regex

from lapa2_ext.checks import segments
from lapa2_ext.checks.check import Check, could_start
from lapa2_ext.checks.soundness import stems_of
from lapa2_ext.checks.texts import folded

_IS_FINISHED = regex.compile(r"\p{Sentence_Terminal}[^\w\s]*(?:\s+[^\w\s]+)?\Z")
_IS_A_MARK = regex.compile(r"\p{Sentence_Terminal}+")
_JSON_PART = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{},]')
_FENCE = re.compile(r"\A`+\w*")
_CLOSERS = {"[": "]", "{": "}"}


class Mender:
    """An opening, a banned word and JSON need the model to write on from an earlier token. Letter
    case, an upper limit and an ending are mended here."""

    def __init__(self, checks: Sequence[Check], prompt: str) -> None:
        # A model that was not asked for JSON would write its whole answer into the first key.
        self._json_opening = '{"' if "json" in prompt.lower() else '{"answer":'

        def of(*kinds: str) -> list[Check]:
            return [check for check in checks if check.parsed.kind in kinds]

        self.bans = of("never")
        self.json = next(iter(of("json")), None)
        self._case = next(iter(of("lowercase", "uppercase")), None)
        self._start = self._end = None
        self._limits: list[Check] = []
        if self.json is None:
            self._start = max(of("starts"), key=lambda x: len(x.name), default=None)
            # A question mark alone asks for a question, which no added mark would make.
            ends = [x for x in of("ends") if not _IS_A_MARK.fullmatch(x.parsed.argument)]
            self._end = max(ends, key=lambda x: len(x.name), default=None)
            self._limits = [x for x in of("words", "sentences") if x.parsed.most]
        self.opening = self._start.parsed.argument if self._start else ""
        self._ending = self._end.parsed.argument if self._end else ""

    def must_restart(self, text: str, is_whole: bool) -> bool:
        """Whether this reply, or this beginning of one, has a wrong opening or is no JSON."""
        if self.json is not None:
            text = _without_fence(text)
            return not self.json(text) if is_whole else text[:1] not in ("", *_CLOSERS)
        if self._start is None:
            return False
        return not (self._start(text) if is_whole else could_start(self.opening, text))

    def restart_of(self, text: str) -> str:
        """What a reply that must restart begins with. A model that did not want JSON would close an
        array at once, while a key makes it say something."""
        if self.json is None:
            return self.opening
        return {"[": "[", "{": '{"'}.get(_without_fence(text)[:1], self._json_opening)

    def has_banned(self, text: str) -> bool:
        return not all(check(text) for check in self.bans)

    def is_too_long(self, text: str) -> bool:
        return any(check.is_exceeded_by(text) for check in self._limits)

    def mended(
        self,
        text: str,
        is_cut: bool,
        fits: Callable[[str], bool],
        shortened: Callable[[], Iterable[str]] = tuple,
    ) -> str | None:
        """The text as it is, if it needs nothing; None if no part of it can stand.

        Args:
            is_cut: the text ends where a limit stopped it.
            fits: whether a text is within the limit on tokens.
            shortened: beginnings of the text that the model would end with a full stop, best first.
        """
        text = text if self.json is None or self.json(text) else _without_fence(text)
        if self.json is not None and is_cut and not self.json(text):
            return next(filter(fits, map(self._in_case, _closed_json(text))), None)
        cased = self._in_case(text)
        lacks_ending = self._end is not None and not self._end(text)
        if not (lacks_ending or self.is_too_long(text)) and (cased == text or fits(cased)):
            return cased
        body = self._without_ending(text)

        def candidates() -> Iterator[str]:
            if not is_cut:
                yield body
            yield from filter(self._answers, _whole_sentences(body))
            if "\n" not in body and not body.endswith(":"):  # else it may lead up to a list
                yield from filter(self._answers, shortened())

        closed = (self._in_case(self._with_ending(x)) for x in candidates())
        return next((x for x in closed if not self.is_too_long(x) and fits(x)), None)

    def says_nothing(self, text: str) -> bool:
        """Whether it is an empty object, or a demanded ending with no more than the opening."""
        if self.json is not None:
            return "".join(text.split()) == "{}"
        return bool(self._ending) and not segments.words_of(
            self._without_opening(self._without_ending(text))
        )

    def _answers(self, part: str) -> bool:
        """Unlike "Sure!" and "Here are some tips:", which only lead up to an answer."""
        stems = stems_of(self._without_opening(part)) - stems_of("great good certainly course")
        return bool(stems) and not part.rstrip("* ").endswith(":")

    def _in_case(self, text: str) -> str:
        if self._case is None or self._case(text):
            return text
        return text.lower() if self._case.parsed.kind == "lowercase" else text.upper()

    def _without_opening(self, text: str) -> str:
        return folded(text).replace(folded(self.opening), "", 1)

    def _without_ending(self, text: str) -> str:
        """Wherever it stands as a sentence of its own, with any marks after it."""
        if not self._ending:
            return text.rstrip()
        before = r"(?:\A|(?<=\p{Sentence_Terminal}\W? )|(?<=\n))"
        pattern = rf"(?i){before}[\"*]*{regex.escape(self._ending)}[^\w\s]*(?:\s+|\Z)"
        return str(regex.sub(pattern, "", text.rstrip())).rstrip()

    def _with_ending(self, body: str) -> str:
        if self._end is None or self._end(body) or not body:
            return body or self._ending
        is_prose = "\n" not in body.strip() and not segments.LIST_MARK.match(body)
        return body + (" " if is_prose and _IS_FINISHED.search(body) else "\n\n") + self._ending


def _whole_sentences(text: str) -> Iterator[str]:
    """Its beginnings that end with a sentence, longest first. None ends within a block of code, or
    where it has just announced a list."""
    for place in reversed([*segments.sentence_ranges(text)]):
        kept, rest = text[: place.stop], text[place.stop :]
        in_list = segments.LIST_MARK.search(kept)
        is_whole = _IS_FINISHED.search(kept[-16:]) or (
            in_list and rest.lstrip(" ").startswith("\n")
        )
        has_words = segments.words_of(
            segments.LIST_MARK.sub("", f"{text[place.start : place.stop]} ")
        )
        announces = not in_list and segments.LIST_MARK.match(rest.lstrip())
        if is_whole and has_words and not announces and kept.count("```") % 2 == 0:
            yield kept


def _without_fence(text: str) -> str:
    """Markdown's, around a block of code."""
    return _FENCE.sub("", text.strip()).rstrip("`").strip()


def _closed_json(text: str) -> Iterator[str]:
    """Its beginnings that end with a whole value, each with its closing brackets, longest first."""
    ends, closers = [], ""
    for part in _JSON_PART.finditer(text):
        if part[0] in _CLOSERS:
            closers = _CLOSERS[part[0]] + closers
        elif part[0] in _CLOSERS.values():
            closers = closers[1:]
        ends.append((part.start() if part[0] == "," else part.end(), closers))
    for end, brackets in [(len(text), closers), *reversed(ends)]:
        for closed in (text[:end] + brackets, f'{text[:end].rstrip()}"{brackets}'):
            try:
                json.loads(closed)
            except (ValueError, RecursionError):
                continue
            yield closed

"""Checks of a reply, from short descriptions such as 'ends:Anything else?' or 'sentences<=3'."""

import functools
import inspect
import json
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeAlias

import regex

from lapa2_ext.checks import languages, segments
from lapa2_ext.checks.texts import folded, nearest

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


def could_start(words: str, text: str) -> bool:
    """Whether a reply that has begun with this text may yet start with these words."""
    words, text = folded(words), folded(text).strip()
    return _starts(words, text) or any(words.startswith(x) for x in (text, text.lstrip(_AROUND)))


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
    f"{', '.join(f'{name}:TEXT' for name in _PHRASES)}, regex:PATTERN, language:CODE, not:CHECK, "
    f"{', '.join(_FORMS)}, or a count of {', '.join(_COUNTS)} such as sentences<=3"
)

GivenCheck: TypeAlias = "str | Callable[[str], object] | Check | Mapping[str, Any]"


class Parsed(NamedTuple):
    holds: Callable[[str], object]
    kind: str  # the word that its description begins with, or "function"
    argument: str = ""
    most: int | None = None  # if it is a count with an upper limit


@dataclass(frozen=True)
class Check:
    """Something that a reply must do.

    Args:
        test: a description such as "words<40", or a function of the reply.
        rule: the text in the prompt that it stands for. If the check fails, `require` repeats that
            text, and boosts it wherever the prompt has it.
        when: a check of the user's last message. If that does not hold, this one is skipped.
        name: how results call it; by default, the description or the function's name.
    """

    test: str | Callable[[str], object]
    rule: str | None = None
    when: "GivenCheck | None" = None
    _: KW_ONLY
    name: str = ""
    parsed: Parsed = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not (self.rule is None or (isinstance(self.rule, str) and self.rule.strip())):
            raise ValueError(f"a check's rule must be a text that is not empty, not {self.rule!r}")
        name = self.test if isinstance(self.test, str) else getattr(self.test, "__name__", None)
        vars(self).update(
            parsed=_parsed(self.test),
            name=self.name or name or repr(self.test),
            when=None if self.when is None else check_from(self.when),
        )

    def __call__(self, reply: str) -> bool:
        return bool(self.parsed.holds(reply.strip()))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Check, name=self.name), (self.test, self.rule, self.when)

    def applies_to(self, question: str) -> bool:
        return self.when is None or check_from(self.when)(question)

    @property
    def demanded(self) -> str | None:
        """Words that a reply may repeat from the rule."""
        return self.parsed.argument if self.parsed.kind in ("starts", "ends", "contains") else None

    def is_exceeded_by(self, reply: str) -> bool:
        """Whether it is an upper limit, and the reply is past that."""
        _, kind, _, most = self.parsed
        return most is not None and _COUNTS[kind](reply) > most

    def to_json(self) -> Any:
        if not isinstance(self.test, str):
            raise ValueError(f"the check {self.name} is a function, so JSON cannot hold it")
        others = {"rule": self.rule, "when": self.when and check_from(self.when).to_json()}
        others = {name: value for name, value in others.items() if value}
        return {"test": self.test, **others} if others else self.test


def checks_from(given: "GivenCheck | Iterable[GivenCheck] | None") -> list[Check]:
    """One check stands for a list of it. Each gets a name of its own: equal descriptions are one
    check, but two lambdas are two."""
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable | None)
    listed: Any = [given] if is_one else given or ()
    found: dict[str, Check] = {}
    for number, check in enumerate(map(check_from, listed), start=1):
        is_function = check.parsed.kind == "function"
        if check.name == "<lambda>" or found.get(check.name, check) != check:
            name = f"check {number}" if is_function else f"{check.name} ({number})"
            check = Check(check.test, check.rule, check.when, name=name)
        found.setdefault(check.name, check)
    return [*found.values()]


def check_from(given: Any) -> Check:
    if not isinstance(given, Mapping):
        return given if isinstance(given, Check) else Check(given)
    for key in given.keys() - set(keys := ("test", "rule", "when")):
        raise ValueError(
            f"a check has no {key!r:.40}{nearest(key, keys)}; it has {', '.join(keys)}"
        )
    if "test" not in given:
        raise ValueError("a check needs a test")
    return Check(**given)


def _parsed(test: Any) -> Parsed:
    if inspect.iscoroutinefunction(test):
        raise ValueError(f"the check {test.__name__} is async, so its answer would never be known")
    if callable(test):
        return Parsed(test, "function")
    if not isinstance(test, str):
        raise ValueError(f"a check must be a function or a text such as 'json', not {test!r:.80}")
    kind, _, argument = test.partition(":")
    kind, words = kind.strip().lower(), argument.strip()
    if kind in _FORMS and not words:
        return Parsed(_FORMS[kind], kind)
    if kind in _PHRASES and (wanted := folded(words).strip()):
        return Parsed(lambda text: _PHRASES[kind](wanted, folded(text)), kind, words)
    if kind == "not" and words and not re.match(r"(?i)not\s*:", words):
        inner = _parsed(argument.lstrip())
        kind = "never" if inner.kind == "contains" else kind
        return Parsed(lambda text: not inner.holds(text), kind, inner.argument)
    if kind == "language" and words:
        code = languages.code_of(words)
        return Parsed(functools.partial(languages.is_written_in, code), kind, code)
    if kind == "regex" and argument:
        try:
            re.compile(argument)  # which refuses a repeat that `regex` would try to unroll
            pattern = regex.compile(unicodedata.normalize("NFC", argument))
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise ValueError(f"the check {test!r:.80} is no regular expression: {error}") from None
        return Parsed(functools.partial(_matches, test, pattern), kind, argument)
    counted = re.fullmatch(r"\s*(\w+)\s*([<>=]=?)\s*(\d{1,9})\s*", test.lower())
    if counted and counted[1] in _COUNTS:
        kind, sign, limit = counted[1], counted[2], int(counted[3])
        most = None if ">" in sign else limit - (sign == "<")
        return Parsed(
            lambda text: _COMPARISONS[sign](_COUNTS[kind](text), limit),
            kind,
            f"{sign}{limit}",
            most,
        )
    hint = nearest(
        re.split(r"[:<>=]", test)[0].strip(), [*_PHRASES, *_COUNTS, *_FORMS, "regex", "language"]
    )
    raise ValueError(f"cannot read the check {test!r:.80}{hint}; write {USAGE}")

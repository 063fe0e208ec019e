"""Finding the messages of a chat in its decoded tokens, by the markers of its template."""

import collections
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.messages import SYSTEM_ROLES
from lapa2_ext.prompts import probes
from lapa2_ext.prompts.chat import special_names
from lapa2_ext.prompts.locator import Locator, Message
from lapa2_ext.prompts.tokens import decode, encode

_WILDCARD = re.compile(f"({probes.LINE}|{probes.BLOCK}|{probes.ITEMS})")
_QUOTED_ROLES = ("assistant", "tool")  # a template may write their words as JSON


class _Opening(NamedTuple):
    """What stands before a message's words."""

    pattern: re.Pattern[str]
    role: str
    weight: int  # its literal characters. Of two that start at one place, the heavier is right


class Markers:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._special = tokenizer, special_names(tokenizer)
        self.merges_system = False  # into the user's turn, with no marker between them
        firsts: dict[str, str] = {}  # from a text to the role that follows it
        laters: dict[str, str] = {}
        closings: dict[str, set[str]] = collections.defaultdict(set)
        for pieces in probes.probes(tokenizer):
            joints = zip(pieces[1::2], map(str.strip, pieces[2::2]), pieces[3::2], strict=False)
            if ("system", "", "user") in joints:
                self.merges_system = True
                continue
            roles = [
                None,
                *map(str.lower, pieces[1::2]),
                "assistant",
            ]  # the generation prompt opens a reply
            for text, before, after in zip(pieces[::2], roles, roles[1:], strict=False):
                text = text.removeprefix('"') if before in _QUOTED_ROLES else text
                text = text.removesuffix('"') if after in _QUOTED_ROLES else text
                if before is None:
                    firsts.setdefault(text, str(after))
                elif re.search(r"[^\s,]", text):
                    # Its first special token ends a message. The next message's marker may follow
                    # the end of another, so it counts on its own too.
                    tokens = [*self._special.finditer(text)][:2]
                    closings[before].add(text[: tokens[0].end()] if tokens else text)
                    laters.setdefault(text[tokens[0].start() :] if tokens else text, str(after))
                    if tokens[1:] and not text[tokens[0].end() : tokens[1].start()].strip():
                        laters.setdefault(text[tokens[1].start() :], str(after))

        used = {name for text in (*firsts, *laters) for name in self._special.findall(text)}
        self._in_turn = f"(?:(?!{'|'.join(map(re.escape, used)) or '(?!)'})[\\s\\S])"
        self._firsts = [self._first_opening(text, role) for text, role in firsts.items()]
        self._laters = [self._opening("", text, role) for text, role in laters.items()]
        self._any_later = _any_of(opening.pattern.pattern for opening in self._laters)
        self._closings = {
            role: _any_of(self._pattern(x.replace(probes.LINE, probes.BLOCK)) for x in texts)
            for role, texts in closings.items()
        }

    def marked_text(self, locator: Locator) -> str:
        """The row's text, less any name of a special token that was tokenized as plain text."""
        names = [*self._special.finditer(locator.text)]
        tokens = self._tokenizer.convert_ids_to_tokens(locator.ids)
        if len(names) <= sum(bool(self._special.fullmatch(token or "")) for token in tokens):
            return locator.text
        return self._special.sub(
            lambda x: x[0] if len(locator.tokens_of(range(*x.span()))) == 1 else "_" * len(x[0]),
            locator.text,
        )

    def messages(self, text: str) -> list[Message]:
        """Those that the caller gave, so not a default system message. A plain text has none."""
        found, at = [], 0
        opened = self._first(text)
        while opened:
            words, at = self._words(text, *opened)
            is_closed = at < len(text)
            if (words and is_closed) if opened[0] in SYSTEM_ROLES else (words or is_closed):
                found.append(Message(opened[0], words))
            opened = self._later(text, at)
        return found

    def has_tools(self, locator: Locator) -> bool:
        """Whether the template has listed tools. What a turn says does not count."""
        turns = (x.characters for x in locator.messages if x.role not in SYSTEM_ROLES)
        edges = [0, *(edge for x in turns for edge in (x.start, x.stop)), len(locator.text)]
        around = [*zip(edges[::2], edges[1::2], strict=True)]
        return any(self._of_tools.search(locator.text, *place) for place in around)

    @functools.cached_property
    def _of_tools(self) -> re.Pattern[str]:
        return _any_of(map(self._literal, probes.tool_markers(self._tokenizer)))

    def require_system(self) -> None:
        """Raises if no system message could be found under this template."""
        chat = probes.chat_of("system user")
        if chat[0]["content"] not in probes.rendered(self._tokenizer, chat, {}):
            raise ValueError("the chat template leaves out the system message; use a prefix")
        if self.merges_system:
            raise ValueError(
                "the chat template merges the system message into the user's turn; "
                "name its text in spans, or use lapa2_ext.generate"
            )

    def _words(self, text: str, role: str, start: int) -> tuple[range, int]:
        """Those of the message that starts here, and where the token that closes it starts."""
        closing = self._closings[role].search(text, start) if role in self._closings else None
        stop = closing.start() if closing else len(text)
        words = text[start:stop]
        token = closing and self._special.search(text, *closing.span())
        characters = range(stop - len(words.lstrip()), start + len(words.rstrip()))
        return characters, token.start() if token else stop

    def _first(self, text: str) -> tuple[str, int] | None:
        """What opens a chat may be typed into a turn too, so an earlier turn comes first."""
        starts = [found.start() for x in self._firsts if (found := x.pattern.search(text))]
        later = self._later(text, 0)
        if not starts or (later and later[1] <= min(starts)):
            return later
        return _earliest(self._firsts, text)

    def _later(self, text: str, at: int) -> tuple[str, int] | None:
        if (found := self._any_later.search(text, at)) is None or not found[0]:
            return None
        here = [opening for opening in self._laters if opening.pattern.match(text, found.start())]
        return _earliest(here, text, found.start())

    def _first_opening(self, text: str, role: str) -> _Opening:
        """The start token may be missing, or doubled."""
        name = self._tokenizer.bos_token or ""
        start = re.escape(name) or "(?!)"
        rest = text.lstrip().removeprefix(name).lstrip()
        where = r"\A" if not rest else rf"(?:\A|{start})" if rest != text.lstrip() else ""
        return self._opening(where and rf"{where}(?:\s*+{start}){{0,2}}+\s*+", rest, role)

    def _opening(self, before: str, text: str, role: str) -> _Opening:
        weight = len("".join(_WILDCARD.sub("", text).split()))
        return _Opening(re.compile(before + self._pattern(text)), role, weight)

    def _pattern(self, text: str) -> str:
        """Each wildcard is atomic with the text after it, so a search never backtracks."""
        first, *rest = _WILDCARD.split(text)
        spans = {probes.LINE: f"(?:(?=.){self._in_turn})*?", probes.BLOCK: f"{self._in_turn}*?"}
        return self._literal(first) + "".join(
            f"(?>{spans.get(wildcard, f'{self._in_turn}*')}{self._literal(after)})"
            for wildcard, after in zip(rest[::2], rest[1::2], strict=True)
        )

    def _literal(self, text: str) -> str:
        """As it reads after a round trip through the tokenizer, which may add or drop spaces."""
        read = decode(self._tokenizer, encode(self._tokenizer, text))
        return " *+".join(map(re.escape, filter(None, read.split(" "))))


def markers_of(tokenizer: PreTrainedTokenizerBase) -> Markers:
    return _markers(tokenizer, repr(tokenizer.chat_template))


@functools.lru_cache(maxsize=4)
def _markers(tokenizer: PreTrainedTokenizerBase, template: str) -> Markers:
    return Markers(tokenizer)


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(sorted(filter(None, patterns))) or "(?!)")


def _earliest(openings: Iterable[_Opening], text: str, at: int = 0) -> tuple[str, int] | None:
    """The role of the message that the first of them opens, and where its words start."""
    found = [(match, x) for x in openings if (match := x.pattern.search(text, at))]
    if not found:
        return None
    match, opening = min(found, key=lambda pair: (pair[0].start(), -pair[1].weight))
    return opening.role, match.end()

"""Finding a span among one row's token ids.

A text's tokens depend on its neighbours, so a search for `tokenizer(text)` would miss. The row is
decoded instead, and the characters found are mapped back to tokens.
"""

import bisect
import difflib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.spans import Span

_PARTIAL = "\ufffd"  # what the first bytes of a character decode to
_INSIDE_A_WORD = "(?<=[A-Za-z0-9])[A-Za-z0-9]"  # other scripts may put nothing between words
_SHOWN = 200  # characters of a text in an error


class Message(NamedTuple):
    role: str
    characters: range  # of its own words, in the decoded row


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the text holds bytes that are not valid Unicode") from None
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def common_start(one: str, two: str) -> str:
    return os.path.commonprefix([one, two])  # noqa: RUF071 (these are texts, not paths)


def common_end(one: str, two: str) -> str:
    return common_start(one[::-1], two[::-1])[::-1]


class Locator:
    """`ids` are the row's tokens from position `first` on, and `name` is the row's in errors."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, ids: list[int], name: str, first: int = 0
    ) -> None:
        self._tokenizer, self.ids, self._first = tokenizer, ids, first
        self.name, self.length = name, first + len(ids)
        self.messages: list[Message] = []  # if the row is a chat

    @functools.cached_property
    def text(self) -> str:
        return self._head(len(self.ids))

    def locate(self, span: Span) -> range:
        """The span's positions. Raises if it is not there."""
        if span.positions is not None:
            if span.positions[1] > self.length:
                raise ValueError(
                    f"span {span.positions} runs past the {self.length} tokens of {self.name}"
                )
            return range(*span.positions)
        where, parts = self.name, [message.characters for message in self.messages]
        if span.message is not None:
            where = f"message {span.message} of {self.name}"
            if not -len(parts) <= span.message < len(parts):
                raise ValueError(f"there is no {where}, which has {len(parts)} messages")
            parts = [parts[span.message]]
        if span.text is not None:
            return self.find(span.text, parts, where=where)
        if not parts[0]:
            raise ValueError(f"{where} has no words to boost")
        return self.tokens_of(parts[0])

    def find(
        self, wanted: str, parts: Sequence[range] = (), whole_words: bool = False, where: str = ""
    ) -> range:
        """The tokens of the first match within one of these `parts` of the text, or anywhere.

        With `whole_words`, such a match comes first, so that "cat" is not found in "concatenate".
        """
        parts = parts or [range(len(self.text))]
        for spelling in filter(str.strip, self._spellings(wanted)):
            lead, core, tail = map(re.escape, spelling.partition(spelling.strip()))
            if whole_words:
                lead = tail = f"(?!{_INSIDE_A_WORD})"
            for pattern in map(re.compile, (f"{lead}({core}){tail}", f"({core})")):
                for part in parts:
                    if match := pattern.search(self.text, part.start, part.stop):
                        return self._with_spaces(range(*match.span(1)), spelling)
        nearest = _nearest(wanted[:_SHOWN], [self.text[x.start : x.stop] for x in parts])
        raise ValueError(
            f"{wanted[:_SHOWN] + '...' * (len(wanted) > _SHOWN)!r} was not found in "
            f"{where or self.name}; the nearest match is {nearest!r}"
        )

    def tokens_of(self, characters: range) -> range:
        """The positions of the tokens that hold any of these characters."""
        start = characters.start
        first = self._tokens_to_spell(start + 1) - 1
        while first > 0 and (head := self._head(first)).endswith(_PARTIAL) and len(head) > start:
            first -= 1
        return range(self._first + first, self._first + self._tokens_to_spell(characters.stop))

    def _spellings(self, text: str) -> Iterator[str]:
        """The text, and only if that is not there, the text as the tokenizer normalises it."""
        yield text
        ids, unknown = encode(self._tokenizer, text), self._tokenizer.unk_token_id
        if unknown not in ids or unknown == self._tokenizer.eos_token_id:
            yield decode(self._tokenizer, ids)

    def _with_spaces(self, core: range, spelling: str) -> range:
        """With the tokens of white space that lie wholly within the text, as in "Review:\\n"."""
        tokens, (lead, _, tail) = self.tokens_of(core), spelling.partition(spelling.strip())
        first, stop = tokens.start - self._first, tokens.stop - self._first
        while lead and first > 0 and (at := len(self._head(first - 1))) < len(self._head(first)):
            if not lead.endswith(self.text[at : core.start]):
                break
            first -= 1
        while tail and len(self._head(stop)) < len(longer := self._head(stop + 1)):
            if not tail.startswith(longer[core.stop :]):
                break
            stop += 1
        return range(self._first + first, self._first + stop)

    def _tokens_to_spell(self, characters: int) -> int:
        goal, counts = self.text[:characters], range(len(self.ids))
        return bisect.bisect_left(counts, True, key=lambda n: self._head(n).startswith(goal))

    def _head(self, tokens: int) -> str:
        return decode(self._tokenizer, self.ids[:tokens])


def _nearest(wanted: str, texts: Sequence[str]) -> str:
    """The run of words that is most like `wanted`, among those of its length."""
    count = max(len(wanted.split()), 1)
    by_folded: dict[str, str] = {}
    for text in texts:
        words = [match.span() for match in re.finditer(r"\S+", text)]
        for i, (start, _) in enumerate(words):
            run = text[start : words[min(i + count, len(words)) - 1][1]][: 2 * _SHOWN]
            by_folded.setdefault(run.casefold(), run)
    # A full comparison is slow, so it is for the runs that share the most words.
    own = set(wanted.casefold().split())
    likely = sorted(by_folded, key=lambda run: -len(own.intersection(run.split())))
    found = difflib.get_close_matches(wanted.casefold(), likely[: 5000 // count], n=1, cutoff=0)
    return by_folded[found[0]] if found else ""

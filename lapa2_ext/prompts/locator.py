"""Finding a span among one row's token ids.

A text's tokens depend on its neighbours, so a search for `tokenizer(text)` would miss. The row is
decoded instead, and the characters found are mapped back to tokens.
"""

import difflib
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.spans import Span
from lapa2_ext.prompts.tokens import Decoded, decode, encode

_INSIDE_A_WORD = re.compile("(?<=[A-Za-z0-9])[A-Za-z0-9]")  # other scripts may have no spaces
_SHOWN = 200  # characters of a text in an error
_COMPARED = 20_000  # characters that are compared closely, in search of the nearest match


class Message(NamedTuple):
    role: str
    characters: range  # of its own words, in the decoded row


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
        self.examples: list[Message] = []  # the turns that `examples` has put among those
        self.has_tools = False
        self.documents: list[str] | None = []  # their texts; None if they may lie anywhere

    @functools.cached_property
    def _decoded(self) -> Decoded:
        return Decoded(self._tokenizer, self.ids)

    @property
    def text(self) -> str:
        return self._decoded.text

    def set_examples_apart(self, examples: slice) -> None:
        """So that the chat's own messages keep their numbers."""
        self.examples, self.messages[examples] = self.messages[examples], []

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
        elif span.text is not None:
            parts += self._document_with(span.text)
            parts += [example.characters for example in self.examples]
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
            core = spelling.strip()
            exact = self._whole_words(core, parts) if whole_words else self._places(spelling, parts)
            for start in exact:
                return self._with_spaces(start, spelling)
            for start in self._places(core, parts):
                return self._with_spaces(start, spelling)
        nearest = _nearest(wanted[:_SHOWN], [self.text[x.start : x.stop] for x in parts])
        raise ValueError(
            f"{wanted[:_SHOWN] + '...' * (len(wanted) > _SHOWN)!r} was not found in "
            f"{where or self.name}; the nearest match is {nearest!r}"
        )

    def tokens_of(self, characters: range) -> range:
        """The positions of the tokens that hold any of these characters."""
        tokens = self._decoded.tokens_of(characters)
        return range(self._first + tokens.start, self._first + tokens.stop)

    def tokens_across(self, messages: Sequence[Message]) -> range:
        """The positions from the first word of these messages to their last."""
        words = [message.characters for message in messages if message.characters]
        return self.tokens_of(range(words[0].start, words[-1].stop)) if words else range(0)

    def characters_of(self, positions: range) -> range:
        """Those that the tokens at these positions hold. A start token before `ids` holds none."""
        if not (
            tokens := range(max(positions.start - self._first, 0), positions.stop - self._first)
        ):
            return range(0)
        first, last = map(self._decoded.characters_of, (tokens[0], tokens[-1]))
        return range(first.start, last.stop)

    def _places(self, text: str, parts: Sequence[range]) -> Iterator[int]:
        """Where each match has its first character that is not white space."""
        for part in parts:
            at = part.start - 1
            while (at := self.text.find(text, at + 1, part.stop)) >= 0:
                yield at + len(text) - len(text.lstrip())

    def _whole_words(self, text: str, parts: Sequence[range]) -> Iterator[int]:
        for at in self._places(text, parts):
            if not any(_INSIDE_A_WORD.match(self.text, edge) for edge in (at, at + len(text))):
                yield at

    def _document_with(self, wanted: str) -> list[range]:
        """Where the first document lies that holds this text. A template may have rewritten it."""
        everywhere = [range(len(self.text))]
        if self.documents is None:
            return everywhere
        if (document := next((x for x in self.documents if wanted in x), None)) is None:
            return []
        found = ((self.text.find(x), len(x)) for x in self._spellings(document))
        return next(([range(at, at + size)] for at, size in found if at >= 0), everywhere)

    def _spellings(self, text: str) -> Iterator[str]:
        """The text; then as JSON has it, and as the tokenizer normalises it."""
        yield text
        if self.messages:
            yield json.dumps(text, ensure_ascii=False)[1:-1]
        ids, unknown = encode(self._tokenizer, text), self._tokenizer.unk_token_id
        if unknown not in ids or unknown == self._tokenizer.eos_token_id:
            yield decode(self._tokenizer, ids)

    def _with_spaces(self, start: int, spelling: str) -> range:
        """With the tokens of white space that lie wholly within the text, as in "Review:\\n"."""
        lead, core, tail = spelling.partition(spelling.strip())
        stop, row = start + len(core), self._decoded
        low = start - len(common_end(lead, self.text[max(start - len(lead), 0) : start]))
        high = stop + len(common_start(tail, self.text[stop : stop + len(tail)]))
        own, wide = row.tokens_of(range(start, stop)), row.tokens_of(range(low, high))
        first = min(own.start, wide.start + (row.characters_of(wide.start).start < low))
        last = max(own.stop, wide.stop - (row.characters_of(wide.stop - 1).stop > high))
        return range(self._first + first, self._first + last)


def _nearest(wanted: str, texts: Sequence[str]) -> str:
    """The run of words that is most like `wanted`, among those of its length."""
    count = max(len(wanted.split()), 1)
    by_folded: dict[str, str] = {}
    for text in texts:
        words = [match.span() for match in re.finditer(r"\S+", text)]
        for i, (start, _) in enumerate(words):
            stop = min(words[min(i + count, len(words)) - 1][1], start + 2 * len(wanted) + 20)
            by_folded.setdefault(text[start:stop].casefold(), text[start:stop])
    # A full comparison is slow, so it is for the runs that share the most words.
    own = set(wanted.casefold().split())
    likely = sorted(by_folded, key=lambda run: -len(own.intersection(run.split())))
    found = difflib.get_close_matches(wanted.casefold(), likely[: _COMPARED // len(wanted)], 1, 0)
    return by_folded[found[0]] if found else ""

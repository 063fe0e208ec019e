"""Finding a text among token ids.

A text's tokens depend on its neighbours, so a search for `tokenizer(text)` would miss. The row is
decoded instead, and the characters found are mapped back to tokens.
"""

import bisect
import re
from collections.abc import Sequence
from typing import Any

_PARTIAL = "\ufffd"  # what the first bytes of a character decode to
_INSIDE_A_WORD = "(?<=[A-Za-z0-9])[A-Za-z0-9]"  # other scripts may put nothing between words


class DecodedRow:
    def __init__(self, tokenizer: Any, ids: Sequence[int]) -> None:
        self._tokenizer, self._ids = tokenizer, list(ids)
        self.text = self._decode(self._ids)

    def find(self, wanted: str, start: int = 0) -> range | None:
        """The tokens of `wanted`, searched for from character `start` on.

        The first match of whole words wins, so that "cat" is not found in "concatenate". Failing
        that, the first match does. A token that the text shares with its neighbour is included.
        """
        ids = self._tokenizer.encode(wanted, add_special_tokens=False)
        spellings = [wanted]
        unknown = self._tokenizer.unk_token_id
        if unknown not in ids or unknown == self._tokenizer.eos_token_id:
            spellings.append(self._decode(ids))  # as the tokenizer normalises it
        for spelling in filter(str.strip, spellings):
            core = re.escape(spelling.strip())
            for pattern in (f"(?!{_INSIDE_A_WORD}){core}(?!{_INSIDE_A_WORD})", core):
                if match := re.compile(pattern).search(self.text, start):
                    return self._with_spaces(self.tokens_of(*match.span()), match.start(), spelling)
        return None

    def end_of(self, marker: str, first_token: int = 0) -> int:
        """Where the first `marker` from that token on ends; if none, where the token starts."""
        start = len(self._head(first_token))
        at = self.text.find(marker, start)
        return start if at < 0 else at + len(marker)

    def tokens_of(self, start: int, stop: int) -> range:
        """The tokens that hold any part of `text[start:stop]`."""
        first = self._tokens_to_spell(start + 1) - 1
        while (
            first > 0 and (before := self._head(first)).endswith(_PARTIAL) and len(before) > start
        ):
            first -= 1
        return range(first, self._tokens_to_spell(stop))

    def _with_spaces(self, tokens: range, at: int, spelling: str) -> range:
        """Add the tokens of white space that lie wholly within the text, as in "Review:\\n"."""
        first, stop = tokens.start, tokens.stop
        begin = at - (len(spelling) - len(spelling.lstrip()))
        end = at + len(spelling.lstrip())
        while first > 0 and begin <= len(self._head(first - 1)) < len(self._head(first)):
            if not spelling.startswith(self.text[begin:at]):
                break
            first -= 1
        while stop < len(self._ids) and len(self._head(stop)) < len(self._head(stop + 1)) <= end:
            if not spelling.lstrip().startswith(self._head(stop + 1)[at:]):
                break
            stop += 1
        return range(first, stop)

    def _tokens_to_spell(self, characters: int) -> int:
        goal = self.text[:characters]
        counts = range(len(self._ids))
        return bisect.bisect_left(counts, True, key=lambda n: self._head(n).startswith(goal))

    def _head(self, tokens: int) -> str:
        return self._decode(self._ids[:tokens])

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

"""What each token spells, in a form that is the same for every way of writing a text."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator

from transformers import PreTrainedTokenizerBase

from lapa2_ext.checks.texts import folded
from lapa2_ext.prompts.tokens import CONTINUATION, PARTIAL, anchor_of, bytes_named, special_tokens

_MARKUP = re.compile(r"\s*[<\[].+[>\]]\s*")


class Vocabulary:
    """A special token spells nothing, as in a reply."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.spellings, self.special = _spellings(tokenizer), special_tokens(tokenizer)
        self.texts = [folded(x.decode(errors="ignore")) for x in self.spellings]
        self._order = sorted(range(len(self.texts)), key=self.texts.__getitem__)
        self._sorted = [self.texts[token] for token in self._order]
        self._joined = "\n".join(self._sorted)
        self._starts = [*itertools.accumulate((len(x) + 1 for x in self._sorted), initial=0)]
        self.continuing = [i for i, x in enumerate(self.spellings) if x and x[0] in CONTINUATION]
        added = tokenizer.added_tokens_decoder.items()
        self.markup = {token for token, x in added if _MARKUP.fullmatch(x.content)}

    def holding(self, text: str) -> Iterator[int]:
        for match in re.finditer(re.escape(text), self._joined):
            yield self._order[bisect.bisect(self._starts, match.start()) - 1]

    def spelling(self, text: str) -> list[int]:
        first, stop = bisect.bisect_left(self._sorted, text), bisect.bisect(self._sorted, text)
        return self._order[first:stop]

    def starting_with(self, text: str) -> list[int]:
        first, stop = (bisect.bisect_left(self._sorted, x) for x in (text, text + "\U0010ffff"))
        return self._order[first:stop]


def vocabulary_of(tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    """Tokens may have been added since the last call."""
    return _vocabulary(tokenizer, repr(tokenizer.added_tokens_decoder))


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: PreTrainedTokenizerBase, added: str) -> Vocabulary:
    return Vocabulary(tokenizer)


def _spellings(tokenizer: PreTrainedTokenizerBase) -> list[bytes]:
    anchor, tokens = anchor_of(tokenizer), range(len(tokenizer))
    lead, *texts = tokenizer.batch_decode(
        [anchor, *([*anchor, token] for token in tokens)],
        skip_special_tokens=True,
        clean_up_tokenization_spaces=False,
    )
    return [
        bytes_named(tokenizer.convert_ids_to_tokens(token))
        if PARTIAL in text
        else text.removeprefix(lead).encode()
        for token, text in enumerate(texts)
    ]

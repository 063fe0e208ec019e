"""`never=`: a logits processor that keeps some texts out of a reply.

A text has many tokenizations, so the ban works on what the tokens spell. It falls on each token
that would complete a banned text, in any case. A reply that holds none is left as it is.
"""

import bisect
import codecs
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.prompts.tokens import CONTINUATION, PARTIAL, anchor_of, bytes_named

# From this length on, a text is also banned without its last character, which would give it away.
# Shorter ones would take common syllables with them.
_CUT_FROM = 4
_SPACES = re.compile(r"\s+")
_SEAM = re.compile(r"(?<=[^\W\d_])(?=\d)|(?<=\d)(?=[^\W\d_])")  # between a letter and a digit


def _folded(text: str) -> str:
    """The same for all cases, Unicode forms and kinds of white space."""
    return _SPACES.sub(" ", unicodedata.normalize("NFKD", text).casefold())


class Vocabulary:
    """What each token spells within a text. A special token spells nothing, as in a reply."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.spellings = _spellings(tokenizer)
        texts = [_folded(x.decode(errors="ignore")) for x in self.spellings]
        self._order = sorted(range(len(texts)), key=texts.__getitem__)
        self._sorted = [texts[token] for token in self._order]
        self._joined = "\n".join(self._sorted)
        self._starts = [*itertools.accumulate((len(x) + 1 for x in self._sorted), initial=0)]
        self.continuing = [i for i, x in enumerate(self.spellings) if x and x[0] in CONTINUATION]

    def holding(self, text: str) -> Iterator[int]:
        for match in re.finditer(re.escape(text), self._joined):
            yield self._order[bisect.bisect(self._starts, match.start()) - 1]

    def starting_with(self, text: str) -> list[int]:
        first, stop = (bisect.bisect_left(self._sorted, x) for x in (text, text + "\U0010ffff"))
        return self._order[first:stop]


vocabulary_of = functools.lru_cache(maxsize=4)(Vocabulary)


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


class Ban:
    """One row's texts."""

    def __init__(self, vocabulary: Vocabulary, texts: Iterable[str]) -> None:
        whole = [unicodedata.normalize("NFC", text).strip() for text in texts]
        # A model that may not write MAPLE40 takes MAPLE-40 next.
        whole += [_SEAM.sub(joint, x) for x in whole if len(x) >= _CUT_FROM for joint in "-_ "]
        self._texts = {_folded(x[:-1] if len(x) >= _CUT_FROM else x).strip() for x in whole}
        self._vocabulary, self._longest = vocabulary, max(map(len, self._texts), default=0)
        self._always = [token for text in self._texts for token in vocabulary.holding(text)]

    def tokens_after(self, reply: Sequence[int]) -> list[int]:
        """Those that may not follow the reply so far."""
        vocabulary, (said, pending) = self._vocabulary, self._end_of(reply)
        banned = [*self._always]
        for rest in self._rests(said):
            banned += vocabulary.starting_with(rest)
            if said.endswith(" "):  # further white space would hide the text no better
                banned += vocabulary.starting_with(" " + rest)
        for token in vocabulary.continuing if pending else ():
            more = _folded((pending + vocabulary.spellings[token]).decode(errors="ignore"))
            banned += [token] * any(text in said + more for text in self._texts)
        return banned

    def _rests(self, said: str) -> Iterator[str]:
        """What is missing from each text that the reply has begun."""
        for text in self._texts if said else ():
            for cut in range(1, len(text)):
                if text[cut - 1] == said[-1] and said.endswith(text[:cut]):
                    yield text[cut:]

    def _end_of(self, reply: Sequence[int]) -> tuple[str, bytes]:
        """Enough of its text to hold any beginning, and the bytes of an unfinished character."""
        spellings, count = self._vocabulary.spellings, self._longest + 4
        while True:
            decoder = codecs.getincrementaldecoder("utf-8")("ignore")
            data = b"".join(spellings[x] for x in reply[-count:] if 0 <= x < len(spellings))
            said = _folded(decoder.decode(data))
            if len(said) > self._longest or count >= len(reply):
                return said, decoder.getstate()[0]
            count *= 4


class NeverGuard:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, rows: Sequence[Sequence[str]], prompt_width: int
    ) -> None:
        """`rows` has each row's texts. It keeps no state, so beams and drafts need no care."""
        bans = {texts: Ban(vocabulary_of(tokenizer), texts) for texts in {*map(tuple, rows)}}
        self._bans, self._prompt_width = [bans[*texts] for texts in rows], prompt_width

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        replies, copies = ids[:, self._prompt_width :].tolist(), len(ids) // len(self._bans)
        banned = {i: self._bans[i // copies].tokens_after(x) for i, x in enumerate(replies)}
        return forbid(scores.clone(), banned)


def forbid(scores: Tensor, banned: dict[int, list[int]]) -> Tensor:
    """In place. `banned` has the tokens of some rows."""
    pairs = [(row, x) for row, tokens in banned.items() for x in tokens if x < scores.shape[1]]
    rows, tokens = torch.tensor(pairs, dtype=torch.long, device=scores.device).view(-1, 2).T
    scores[rows, tokens] = -torch.inf
    return scores

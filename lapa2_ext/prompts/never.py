"""`never=`: a logits processor that keeps some texts out of a reply.

A text has many tokenizations, so the ban works on what the tokens spell. It falls on each token
that would complete a banned text, in any case. A reply that holds none is left as it is.
"""

import codecs
import collections
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.checks.texts import folded
from lapa2_ext.control.reasoning import MARKERS
from lapa2_ext.prompts.vocabulary import Vocabulary, vocabulary_of

_SEAM = re.compile(r"(?<=[^\W\d_])(?=\d)|(?<=\d)(?=[^\W\d_])")  # between a letter and a digit
_SHORTEST_CODE, _SHORTEST_NAME = 4, 6  # characters
_MARKER_TOKENS = 16  # enough to spell any marker a character at a time
# Each beginning of a marker of reasoning, with its rest.
_BEGUN = [(x[:cut], x[cut:]) for x in map(folded, MARKERS) for cut in range(1, len(x))]


def _variants(vocabulary: Vocabulary, text: str) -> set[str]:
    """A model that may not write MAPLE40 takes MAPLE-40 or MAPLE4 next. So a code or a long name is
    banned without its last character too, but "Ford" leaves "for", and "Windows" "window"."""
    text = folded(text).strip()
    left = text[:-1].rpartition(" ")[2]
    is_code = len(left) >= _SHORTEST_CODE and _SEAM.search(left)
    if is_code or (len(left) >= _SHORTEST_NAME and not [*vocabulary.holding(left)]):
        text = text[:-1]
    joints = ("", "-", "_", " ") if len(text) >= _SHORTEST_CODE else ("",)
    return {_SEAM.sub(joint, text) for joint in joints if text}


class Ban:
    """One row's texts. A step costs a few lookups, whatever their number."""

    def __init__(self, vocabulary: Vocabulary, texts: Iterable[str]) -> None:
        self._vocabulary = vocabulary
        self._texts = {variant for text in texts for variant in _variants(vocabulary, text)}
        self._rests: dict[str, set[str]] = collections.defaultdict(set)  # of each beginning
        for letters in (unicodedata.normalize("NFD", text) for text in self._texts):
            for cut in range(1, len(letters)):  # an accent may come in a token of its own
                self._rests[folded(letters[:cut])].add(folded(letters[cut:]))
        self._longest = max(map(len, self._rests), default=0)
        always = (
            token
            for text in self._texts
            for token in vocabulary.holding(text)
            if token not in vocabulary.markup or vocabulary.texts[token].strip() == text
        )
        self._always = torch.tensor(sorted({*always}), dtype=torch.long, device="cpu")
        self._tokens = functools.lru_cache(maxsize=256)(self._completing)

    def tokens_after(self, reply: Sequence[int]) -> Tensor:
        """Those that may not follow the text so far."""
        said, pending = self._end_of(reply)
        endings = (said[-length:] for length in range(1, min(len(said), self._longest) + 1))
        banned = self._tokens(tuple(x for x in endings if x in self._rests), pending)
        if markers := [*self._continuing_a_marker(reply)]:
            return banned[~torch.isin(banned, banned.new_tensor(markers))]
        return banned

    def _completing(self, beginnings: tuple[str, ...], pending: bytes) -> Tensor:
        vocabulary, banned = self._vocabulary, []
        rests = {rest for beginning in beginnings for rest in self._rests[beginning]}
        if beginnings and beginnings[0].endswith(" "):  # further white space hides nothing
            rests |= {f" {rest}" for rest in rests}
        for rest in rests:
            banned += vocabulary.starting_with(rest)
        for token in vocabulary.continuing if pending else ():
            more = folded((pending + vocabulary.spellings[token]).decode(errors="ignore"))
            banned += [token] * (more.startswith((*rests,)) or any(x in more for x in self._texts))
        others = self._always.new_tensor([x for x in banned if x not in vocabulary.markup])
        return torch.cat([self._always, others])

    def _continuing_a_marker(self, reply: Sequence[int]) -> Iterator[int]:
        """A ban on "think" must not keep the reasoning from ending."""
        vocabulary, count = self._vocabulary, len(self._vocabulary.texts)
        last = (x for x in reply[-_MARKER_TOKENS:] if 0 <= x < count)
        said = "".join(vocabulary.special.get(x) or vocabulary.texts[x] for x in last).lower()
        for begun, rest in _BEGUN if "<" in said or "[" in said else ():
            if said.endswith(begun):
                for cut in range(1, len(rest) + 1):
                    yield from vocabulary.spelling(rest[:cut])

    def _end_of(self, reply: Sequence[int]) -> tuple[str, bytes]:
        """Enough of its text to hold any beginning, and the bytes of an unfinished character."""
        spellings, count = self._vocabulary.spellings, self._longest + 4
        while True:
            decoder = codecs.getincrementaldecoder("utf-8")("ignore")
            data = b"".join(spellings[x] for x in reply[-count:] if 0 <= x < len(spellings))
            said = folded(decoder.decode(data))
            if len(said) > self._longest or count >= len(reply):
                return said, decoder.getstate()[0]
            count *= 4


_ban = functools.lru_cache(maxsize=16)(Ban)  # each prompt that joins a batch asks for its own


class NeverGuard:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        rows: Sequence[Sequence[str]],
        starts: Sequence[int],
    ) -> None:
        """`rows` has each row's texts, and `starts` the slot at which its reply starts. It keeps no
        state, so beams and drafts need no care."""
        vocabulary = vocabulary_of(tokenizer)
        self._bans, self._starts = [_ban(vocabulary, (*texts,)) for texts in rows], starts

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        first, copies, scores = min(self._starts), len(ids) // len(self._bans), scores.clone()
        for row, text in enumerate(ids[:, first:].tolist()):
            ban, start = self._bans[row // copies], self._starts[row // copies]
            forbid(scores[row], ban.tokens_after(text[start - first :]))
        return scores


def forbid(scores: Tensor, tokens: Tensor) -> None:
    """In one row, in place. A tokenizer may have more tokens than the model."""
    scores.index_fill_(0, tokens[tokens < len(scores)].to(scores.device), -torch.inf)

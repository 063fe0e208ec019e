"""Enforcing checks while the model writes a reply's tokens."""

import functools
import re
from collections.abc import Callable
from typing import Any

import llguidance
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.checks.mending import Mender
from lapa2_ext.control.reasoning import MARKERS
from lapa2_ext.prompts.chat import Encoder
from lapa2_ext.prompts.tokens import PARTIAL
from lapa2_ext.prompts.vocabulary import vocabulary_of

_CANDIDATES = 32  # the likeliest tokens, among which a reply that must avoid a word goes on
_LAST_WORD = re.compile(r"[A-Za-z0-9.']*\Z")
_JSON = {"type": ["object", "array"]}
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Watch:
    """It changes no token, so a reply that passes is the one that the model writes by itself. It
    stops a reply once that has failed, or is past an upper limit."""

    def __init__(
        self, mender: Mender, answer_of: Callable[[list[int]], str], stops_long: bool
    ) -> None:
        self._mender, self._answer_of, self._stops_long = mender, answer_of, stops_long
        self.has_stopped = False

    def restrict(self, reply: list[int], scores: Tensor) -> None:
        pass

    def is_over(self, reply: list[int]) -> bool:
        text = self._answer_of(reply).rstrip(PARTIAL)
        if not any(marker.startswith(text.strip()) for marker in MARKERS):
            self.has_stopped |= self._is_lost(text, _LAST_WORD.sub("", text))
        return self.has_stopped

    def _is_lost(self, text: str, whole_words: str) -> bool:
        mender = self._mender
        has_failed = mender.must_restart(text, is_whole=False) or mender.has_banned(whole_words)
        return has_failed or (self._stops_long and mender.is_too_long(whole_words))


class Enforcement(Watch):
    """The reply begins with the `forced` tokens, of which those before `first` are its reasoning.
    It then keeps to JSON and avoids banned words."""

    def __init__(
        self,
        watch: Watch,
        tokenizer: PreTrainedTokenizerBase,
        forced: list[int],
        first: int,
        end_tokens: list[int],
    ) -> None:
        super().__init__(watch._mender, watch._answer_of, watch._stops_long)
        self._tokenizer, self._forced, self._first = tokenizer, forced, first
        self._end_tokens = end_tokens

    def restrict(self, reply: list[int], scores: Tensor) -> None:
        if len(reply) < len(self._forced):
            scores.fill_(-torch.inf)[self._forced[len(reply)]] = 0
            return
        if self._mender.json is not None:
            _keep(scores, self._allowed_by_json(reply, len(scores)).to(scores.device))
        elif self._mender.opening and len(reply) == len(self._forced):
            _keep(scores, self._allowed_after_opening(len(scores)).to(scores.device))
        if self._mender.bans:
            spellings = vocabulary_of(self._tokenizer).spellings
            said = b"".join(spellings[x] for x in reply[self._first :] if x < len(spellings))
            best = scores[: len(spellings)].topk(min(_CANDIDATES, len(spellings))).indices.tolist()
            texts = {x: (said + spellings[x]).decode(errors="ignore") for x in best}
            allowed = [x for x, text in texts.items() if not self._mender.has_banned(text)]
            _keep(
                scores,
                torch.isin(torch.arange(len(scores)), torch.tensor(allowed)).to(scores.device),
            )

    def _is_lost(self, text: str, whole_words: str) -> bool:
        is_whole = (
            self._mender.json is not None and self._mender.json(text) and not self._end_tokens
        )
        return is_whole or (self._stops_long and self._mender.is_too_long(whole_words))

    def _allowed_after_opening(self, size: int) -> Tensor:
        """The opening's last word must end there, and an answer must follow."""
        allowed = torch.zeros(size, dtype=torch.bool, device="cpu")
        texts, is_in_word = (
            vocabulary_of(self._tokenizer).texts[:size],
            self._mender.opening[-1].isalnum(),
        )
        is_ascii = self._mender.opening[-1].isascii()
        allowed[: len(texts)] = torch.tensor(
            [bool(x) and not (is_in_word and is_ascii and x[0].isalnum()) for x in texts]
        )
        allowed[[x for x in self._end_tokens if x < size]] = False
        return allowed

    def _allowed_by_json(self, reply: list[int], size: int) -> Tensor:
        matcher = _json_matcher(
            self._tokenizer, size, *(x for x in self._end_tokens if x < size)
        ).deep_copy()
        matcher.consume_tokens(reply[self._first :])
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = torch.from_numpy(bits[:size]).bool()
        allowed[[x for x in self._end_tokens if x < size]] = matcher.is_accepting()
        return allowed


def _keep(scores: Tensor, allowed: Tensor) -> None:
    """Unless that would leave no token. The reply then fails its check, and says so."""
    if (scores[allowed] > -torch.inf).any():
        scores.masked_fill_(~allowed, -torch.inf)


class _Tokens:
    """A tokenizer as llguidance takes one. Its own reader knows only the usual kinds."""

    bos_token_id = None

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, size: int, end_tokens: list[int]
    ) -> None:
        self.tokens = [*vocabulary_of(tokenizer).spellings[:size]]
        self.tokens += [b""] * (
            size + 1 - len(self.tokens)
        )  # the last is the end, if there is none
        self.eos_token_id = next(iter(end_tokens), size)
        silent = (token for token, spelling in enumerate(self.tokens) if not spelling)
        self.special_token_ids = [*{*silent, *end_tokens}]
        for token in self.special_token_ids:
            self.tokens[token] = f"<{token}>".encode()
        self._encoder = Encoder(tokenizer)

    def __call__(self, text: str) -> list[int]:
        return self._encoder.continuation(text)


@functools.lru_cache(maxsize=2)
def _json_matcher(tokenizer: PreTrainedTokenizerBase, size: int, *end_tokens: int) -> Any:
    tokens = llguidance.TokenizerWrapper(_Tokens(tokenizer, size, [*end_tokens]))
    grammar = llguidance.LLMatcher.grammar_from_json_schema(_JSON, _JSON_STYLE)
    return llguidance.LLMatcher(llguidance.LLTokenizer(tokens), grammar, log_level=0)

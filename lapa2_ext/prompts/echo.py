"""The echo guard: a logits processor that stops a model from reciting a boosted text.

Attention on a text invites copying it. The guard bans the token that would complete the text's
opening. That spoils a quotation of the opening, so by default only a label is guarded.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.schedules import Schedule

OPENING_TOKENS = 4
_SPELLINGS = 9  # a token, and it in four cases with and without a space
_ANY = -1
_PENALTY = 1e4  # finite, so that a constraint which leaves no other token still wins


class EchoGuard:
    def __init__(self, table: Tensor) -> None:
        """`table` is [rows, openings, their tokens, the spellings of each]."""
        self.table = table

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase | None, rows: Sequence[Sequence[Sequence[int]]]
    ) -> "EchoGuard":
        """`rows` has the tokens of each row's texts. Without a tokenizer, their case must match."""
        openings = [[x for ids in texts for x in _openings(tokenizer, ids)] for texts in rows]
        shape = (len(rows), max(map(len, openings)), OPENING_TOKENS, _SPELLINGS)
        table = torch.full(shape, _ANY, device="cpu")
        for row, texts in enumerate(openings):
            for text, opening in enumerate(texts):
                for place, token in enumerate(opening, start=-len(opening)):
                    table[row, text, place] = torch.tensor(_spellings(tokenizer, token))
        return cls(table)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.table = self.table.to(ids.device)
        table = self.table.repeat_interleave(len(ids) // len(self.table), dim=0)
        heads, banned = table[:, :, :-1], table[:, :, -1]
        last = torch.nn.functional.pad(
            ids[:, 1 - OPENING_TOKENS :], (OPENING_TOKENS, 0), value=_ANY
        )
        last = last[:, None, 1 - OPENING_TOKENS :, None]
        begun = ((heads == last) | (heads == _ANY)).any(dim=3).all(dim=2, keepdim=True)
        hit = (begun & (banned != _ANY)).flatten(1)
        banned = banned.flatten(1).clamp(min=0)
        return scores.scatter_reduce(1, banned, scores.gather(1, banned) - _PENALTY * hit, "amin")


def is_guarded(
    tokenizer: PreTrainedTokenizerBase | None, ids: list[int], position: int, schedule: Schedule
) -> bool:
    """A label, such as "Very positive:", opens a plain text. Its ban falls on its last word, a
    common one, or on its colon, and so never inside a name or a number."""
    if schedule.echo_guard is not None:
        return bool(schedule.echo_guard)
    if tokenizer is None or position > 1:
        return False
    head = tokenizer.decode(_opening(tokenizer, ids)[:-1])
    return bool(re.fullmatch(r"( [a-z]+)?:\s*", tokenizer.decode(ids).removeprefix(head)))


def _opening(tokenizer: PreTrainedTokenizerBase | None, ids: Sequence[int]) -> list[int]:
    """The text's first tokens, less any punctuation at their end."""
    opening = list(ids[:OPENING_TOKENS])
    while tokenizer is not None and len(opening) > 2:
        if any(map(str.isalnum, tokenizer.decode(opening[-1:]))):
            break
        opening.pop()
    return opening


def _openings(
    tokenizer: PreTrainedTokenizerBase | None, ids: Sequence[int]
) -> set[tuple[int, ...]]:
    """The opening, and the same words as they are split within a sentence. Never a single token:
    that would ban a word."""
    opening, found = _opening(tokenizer, ids), []
    if tokenizer is not None:
        words = tokenizer.decode(opening).strip()
        for text in (f" {words}", f" {words.lower()}"):
            found.append(tokenizer.encode(text, add_special_tokens=False)[:OPENING_TOKENS])
    return {tuple(x) for x in (opening, *found) if len(opening) > 1 and len(x) > 1}


def _spellings(tokenizer: PreTrainedTokenizerBase | None, token: int) -> list[int]:
    if tokenizer is None:
        return [token] * _SPELLINGS
    word = tokenizer.decode([token]).strip()
    cases = (word, word.lower(), word.capitalize(), word.upper()) if word else ()
    texts = [space + case for case in cases for space in ("", " ")]
    encoded = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    found = [ids[0] for ids in encoded if len(ids) == 1]
    return found + [token] * (_SPELLINGS - len(found))

"""From a reply's tokens to its text, with the reasoning kept apart from the answer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.reasoning import closing_for, reasoning_in
from lapa2_ext.prompts import probes
from lapa2_ext.prompts.tokens import decode, new_text, special_tokens

_TAIL = 8  # a prompt's last tokens, in which a template may open the reasoning
_OF_A_CALL = re.compile("tool|call|function|python", re.IGNORECASE)


class Replies:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._silent = {getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad", "unk")}
        self._markers = special_tokens(tokenizer)

    def read(self, prompt: Sequence[int], ids: Sequence[int], joins: bool) -> tuple[str, str]:
        """The text, and the part of it that is reasoning. Only there are special tokens kept.

        With `joins`, the reply goes on with a message.
        """
        ids = [x for x in ids if x not in self._silent or x not in self._markers]
        opened = decode(self._tokenizer, prompt[-_TAIL:])
        marked = new_text(self._tokenizer, ids, joins, special=True)
        reasoning = reasoning_in(marked, opened) or self._between_markers(ids, joins)
        if not reasoning:
            return new_text(self._tokenizer, ids, joins), ""
        answer = marked.removeprefix(reasoning)
        for name in {self._markers[x] for x in ids if x in self._markers}:
            answer = answer.replace(name, "")
        return reasoning + answer, reasoning

    def _between_markers(self, ids: Sequence[int], joins: bool) -> str:
        """Under markers that we do not know: all up to the last one that has words on both sides,
        if the reply opens with a marker, or that one closes something."""
        words = [at for at, token in enumerate(ids) if token not in self._markers]
        names = {at: self._markers[token] for at, token in enumerate(ids) if token in self._markers}
        last = max((at for at in names if words and words[0] < at < words[-1]), default=None)
        if last is None or any(map(_OF_A_CALL.search, names.values())):
            return ""
        if 0 not in names and "/" not in names[last]:
            return ""
        return new_text(self._tokenizer, ids[: last + 1], joins, special=True)


def is_tool_call(
    tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], tools: Sequence[Any]
) -> bool:
    return bool(tools) and calls_one_of(tools, decode(tokenizer, ids))


def calls_one_of(tools: Sequence[Any], text: str) -> bool:
    """Whether the text names one of them as a call does: after a marker, in JSON, or as code."""
    described = (
        x.get("function", x) if isinstance(x, Mapping) else {"name": x.__name__} for x in tools
    )
    names = "|".join(re.escape(str(tool.get("name"))) for tool in described)
    marker = r"[<\[][^<>\[\]\n]{0,20}(?:tool|call|function|python)[^\n]{0,40}?\s*"
    forms = (
        rf"{marker}\b(?:{names})\b|[\"']name[\"']\s*:\s*[\"'](?:{names})[\"']|\A\W*(?:{names})\("
    )
    return bool(tools and re.search(forms, text, re.IGNORECASE))


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The token with which the chat template closes a reply."""
    if not tokenizer.chat_template:
        return None
    chat = probes.chat_of("user assistant")
    try:
        text = probes.rendered(tokenizer, chat, {"add_generation_prompt": False})
    except ValueError:
        return None
    after = text.partition(chat[-1]["content"])[2].strip()
    names = {token: x.content for token, x in tokenizer.added_tokens_decoder.items()}
    closers = (token for token, name in names.items() if after.startswith(name))
    return max(closers, key=lambda token: len(names[token]), default=None)


def answer_opening(tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], answer: str) -> str:
    """What must stand between the prompt and a given answer, lest that be read as reasoning."""
    opened = decode(tokenizer, prompt[-_TAIL:])
    if reasoning_in(answer):
        return ""
    chat = probes.chat_of("user assistant")
    asked = probes.rendered(tokenizer, chat[:1], {})
    told = probes.rendered(tokenizer, chat, {"add_generation_prompt": False})
    told = told.partition(chat[-1]["content"])[0]
    between = told.removeprefix(asked) if told.startswith(asked) else ""
    is_usual = opened.strip() and asked.rstrip().endswith(opened.strip()[-_TAIL:])
    return between if is_usual and reasoning_in(between) else closing_for(opened)
